# The preconditioner's linear algebra, in parallel over the classes. Matrices are row-major and
# lower triangular, which BLAS and LAPACK see as column-major and upper triangular.

from cython.parallel cimport prange, threadid
from scipy.linalg.cython_blas cimport dgemm, dsyrk, dtrsm, dtrsv, sgemm, ssyrk, strsm, strsv
from scipy.linalg.cython_lapack cimport dpotrf, spotrf

import numpy as np


cdef inline void gather_row(
    Panels L, Py_ssize_t i, real scale, real* out, real* squares,
) noexcept nogil:
    """Write scale * [1, L[i]] to `out`, and add its squares to `squares`."""
    cdef Py_ssize_t p, j
    cdef const real* row
    out[0] = scale
    for p in range(L.count):
        row = <const real*>L.items[p].data + i * L.items[p].width
        for j in range(L.items[p].width):
            out[1 + L.items[p].start + j] = scale * row[j]
    for j in range(1 + L.width):
        squares[j] += out[j] * out[j]


cdef inline void add_outer(
    real* rows, int m, int ld, int first, int size, real* out,
) noexcept nogil:
    """Add rows `first` to `size` of the lower triangle of rows.T @ rows to `out`."""
    cdef real one = 1
    cdef int new = size - first
    if real is float:
        sgemm("N", "T", &first, &new, &m, &one, rows, &ld, rows + first, &ld, &one, out, &size)
        ssyrk("U", "N", &new, &m, &one, rows + first, &ld, &one, out + first, &size)
    else:
        dgemm("N", "T", &first, &new, &m, &one, rows, &ld, rows + first, &ld, &one, out, &size)
        dsyrk("U", "N", &new, &m, &one, rows + first, &ld, &one, out + first, &size)


def curvature(
    const real[:, ::1] panel, panels, const Py_ssize_t[::1] rows, const double[::1] weight,
    const Py_ssize_t[::1] starts, Py_ssize_t first, Py_ssize_t size, int n_parts, int n_threads,
):
    """Return H[first:size, :size], below its diagonal, and the diagonal of H, for each class.

    H = sum_i w_i [1, L_i].T [1, L_i] over entries starts[c] to starts[c + 1] of `rows`, `weight`.
    """
    cdef Panels L = read_panels(panels, panel)
    cdef Py_ssize_t k = starts.shape[0] - 1, ld = 1 + L.width, job, c, count, last, i, j, m
    cdef int piece, n_pieces = max(1, n_parts // k)
    dtype = np.float32 if real is float else np.float64
    block = np.empty((n_pieces, k, size - first, size), dtype)
    diagonal = np.zeros((n_pieces, k, ld), dtype)
    cdef real[:, :, :, ::1] blocks = block
    cdef real[:, :, ::1] diagonals = diagonal
    cdef Scratch scratch = Scratch(n_threads, TILE * ld * sizeof(real))
    cdef real* tile
    for job in prange(k * n_pieces, nogil=True, schedule="dynamic", num_threads=n_threads):
        tile = <real*>scratch.of(threadid())
        c, piece = job // n_pieces, job % n_pieces
        if size > first:
            memset(&blocks[piece, c, 0, 0], 0, (size - first) * size * sizeof(real))
        count = starts[c + 1] - starts[c]
        last = starts[c] + share(count, piece + 1, n_pieces)
        for i from starts[c] + share(count, piece, n_pieces) <= i < last by TILE:
            m = min(TILE, last - i)
            for j in range(m):
                gather_row(L, rows[i + j], <real>sqrt(weight[i + j]), tile + j * ld,
                           &diagonals[piece, c, 0])
            if size > first:
                add_outer(tile, m, ld, first, size, &blocks[piece, c, 0, 0])
    return add_parts(block), add_parts(diagonal)


cdef inline int extend_factor(real* factor, int ld, int first, int size) noexcept nogil:
    cdef real one = 1, minus = -1
    cdef int new = size - first, info = 0
    cdef real* border = factor + <Py_ssize_t>first * ld
    if real is float:
        strsm("L", "U", "T", "N", &first, &new, &one, factor, &ld, border, &ld)
        ssyrk("U", "T", &new, &first, &minus, border, &ld, &one, border + first, &ld)
        spotrf("U", &new, border + first, &ld, &info)
    else:
        dtrsm("L", "U", "T", "N", &first, &new, &one, factor, &ld, border, &ld)
        dsyrk("U", "T", &new, &first, &minus, border, &ld, &one, border + first, &ld)
        dpotrf("U", &new, border + first, &ld, &info)
    return info


def factorize(real[:, :, ::1] factors, const real[:, :, ::1] border, int n_parts, int n_threads):
    """Extend Cholesky factors by the next rows of their matrices. Return whether all exist."""
    cdef int c, size = border.shape[2], first = size - border.shape[1], n_failed = 0
    cdef Py_ssize_t i
    for c in prange(factors.shape[0], nogil=True, schedule="static", num_threads=n_threads):
        for i in range(first, size):
            memcpy(&factors[c, i, 0], &border[c, i - first, 0], (i + 1) * sizeof(real))
        n_failed += extend_factor(&factors[c, 0, 0], factors.shape[2], first, size) != 0
    return n_failed == 0


def substitute(
    const real[:, :, ::1] factors, real[:, ::1] x, bint transposed, int n_parts, int n_threads,
):
    """Overwrite each x[c] with inv(F) @ x[c], or inv(F).T @ x[c], F the corner of factors[c]."""
    cdef int c, size = x.shape[1], ld = factors.shape[2], step = 1
    cdef char op = b"N" if transposed else b"T"
    cdef real* factor
    for c in prange(x.shape[0], nogil=True, schedule="static", num_threads=n_threads):
        factor = <real*>&factors[c % factors.shape[0], 0, 0]
        if real is float:
            strsv("U", &op, "N", &size, factor, &ld, &x[c, 0], &step)
        else:
            dtrsv("U", &op, "N", &size, factor, &ld, &x[c, 0], &step)
