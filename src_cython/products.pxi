# Products of one row-major tile with a few vectors. `ld_*` is the distance between rows.

from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport dgemm, sgemm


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


cdef inline void add_left(
    const real* u, Py_ssize_t ld_u, Py_ssize_t k,
    const real* tile, Py_ssize_t ld, Py_ssize_t m, Py_ssize_t n, real* out, Py_ssize_t ld_out,
) noexcept nogil:
    """out (k x n) += u (k x m) @ tile (m x n)."""
    cdef Py_ssize_t i = 0, j
    cdef real u0, u1, u2, u3
    cdef const real* row
    if k > 1:
        gemm(False, k, n, m, u, ld_u, tile, ld, <real>1, out, ld_out)
        return
    while i + 4 <= m:
        u0, u1, u2, u3 = u[i], u[i + 1], u[i + 2], u[i + 3]
        row = tile + i * ld
        for j in range(n):
            out[j] += (u0 * row[j] + u1 * row[ld + j]) + (
                u2 * row[2 * ld + j] + u3 * row[3 * ld + j]
            )
        i += 4
    while i < m:
        u0 = u[i]
        for j in range(n):
            out[j] += u0 * tile[i * ld + j]
        i += 1


cdef inline void add_right(
    const real* v, Py_ssize_t ld_v, Py_ssize_t k,
    const real* tile, Py_ssize_t ld, Py_ssize_t m, Py_ssize_t n, real* out, Py_ssize_t ld_out,
) noexcept nogil:
    """out (k x m) += v (k x n) @ tile.T (n x m)."""
    cdef Py_ssize_t i
    if k > 1:
        gemm(True, k, m, n, v, ld_v, tile, ld, <real>1, out, ld_out)
        return
    for i in range(m):
        out[i] += reduce_pair(<Dot>NULL, tile + i * ld, v, n)


cdef inline void drain(
    real* partial, Py_ssize_t ld, Py_ssize_t k, Py_ssize_t n, double* total, Py_ssize_t ld_total,
) noexcept nogil:
    """Move partial sums (k x n) into float64 totals, so that float32 errors do not pile up."""
    cdef Py_ssize_t c, j
    for c in range(k):
        for j in range(n):
            total[c * ld_total + j] += partial[c * ld + j]
            partial[c * ld + j] = 0
