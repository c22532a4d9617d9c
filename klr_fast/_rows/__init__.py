"""The training rows, in this process or on Dask workers, and the work done on blocks of them."""
