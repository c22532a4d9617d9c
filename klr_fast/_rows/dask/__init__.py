"""Rows held by Dask. Only this package imports it, and only when given a Dask array."""
