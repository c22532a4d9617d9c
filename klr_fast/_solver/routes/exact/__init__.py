"""The exact route, whose basis grows until the duality gap is closed. Start at `loop.py`."""
