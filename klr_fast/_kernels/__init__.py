"""Kernels: from rows to blocks of kernel values and products with them."""
