"""The benchmark suite. Run it with `python run.py bench`."""
