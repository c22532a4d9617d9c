"""Functions that are orthonormal in the kernel's space, known by their values on the rows."""
