# Products of one row-major tile with a few vectors. `ld_*` is the distance between rows.

from libc.string cimport memcpy, memset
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


cdef inline void add_left(
    const real* u, Py_ssize_t ld_u, Py_ssize_t k,
    const real* tile, Py_ssize_t ld, Py_ssize_t m, Py_ssize_t n, real* out, Py_ssize_t ld_out,
) noexcept nogil:
    """out (k x n) += u (k x m) @ tile (m x n)."""
    if k > 1:
        gemm(False, k, n, m, u, ld_u, tile, ld, <real>1, out, ld_out)
    else:
        gemv(False, m, n, tile, ld, u, out)


cdef inline void add_right(
    const real* v, Py_ssize_t ld_v, Py_ssize_t k,
    const real* tile, Py_ssize_t ld, Py_ssize_t m, Py_ssize_t n, real* out, Py_ssize_t ld_out,
) noexcept nogil:
    """out (k x m) += v (k x n) @ tile.T (n x m)."""
    if k > 1:
        gemm(True, k, m, n, v, ld_v, tile, ld, <real>1, out, ld_out)
    else:
        gemv(True, m, n, tile, ld, v, out)


cdef inline void drain(
    real* partial, Py_ssize_t ld, Py_ssize_t k, Py_ssize_t n, double* total, Py_ssize_t ld_total,
) noexcept nogil:
    """Move partial sums (k x n) into float64 totals, so that float32 errors do not pile up."""
    cdef Py_ssize_t c, j
    for c in range(k):
        for j in range(n):
            total[c * ld_total + j] += partial[c * ld + j]
            partial[c * ld + j] = 0
