# BLAS for row-major matrices of either precision.

from scipy.linalg.cython_blas cimport dgemm, dgemv, sgemm, sgemv


cdef inline void gemm(
    bint transpose_b, int m, int n, int depth, const real* a, int ld_a, const real* b, int ld_b,
    real beta, real* out, int ld_out,
) noexcept nogil:
    """out = beta * out + a @ b, or a @ b.T, for row-major matrices; out is m x n."""
    cdef real one = 1
    cdef char plain = b"N"
    cdef char op = b"T" if transpose_b else b"N"
    if real is float:
        sgemm(&op, &plain, &n, &m, &depth, &one, <float*>b, &ld_b, <float*>a, &ld_a,
              &beta, out, &ld_out)
    else:
        dgemm(&op, &plain, &n, &m, &depth, &one, <double*>b, &ld_b, <double*>a, &ld_a,
              &beta, out, &ld_out)


cdef inline void gemv(
    bint right, int m, int n, const real* tile, int ld, const real* x, real* out,
) noexcept nogil:
    """out += tile @ x if `right`, else x @ tile, where the tile is m x n and row-major."""
    cdef real one = 1
    cdef int step = 1
    cdef char op = b"T" if right else b"N"
    if real is float:
        sgemv(&op, &n, &m, &one, <float*>tile, &ld, <float*>x, &step, &one, out, &step)
    else:
        dgemv(&op, &n, &m, &one, <double*>tile, &ld, <double*>x, &step, &one, out, &step)
