# Kernel matrices, and products with them, in parallel over tiles.

from cython.parallel cimport prange

import numpy as np


def gram(
    spec, const real[:, ::1] X, const real[:, ::1] Y, real[:, :] out, int n_parts, int n_threads,
):
    """Write K(X, Y) into `out`, whose rows are contiguous."""
    cdef Spec c_spec = read_spec(spec, sizeof(real))
    cdef Py_ssize_t n = X.shape[0], m = Y.shape[0], d = X.shape[1]
    cdef Py_ssize_t ld = out.strides[0] // sizeof(real), i, j, first, stop, last
    cdef int part
    cdef real usual[MOST_SKIPPING]
    cdef Method method = choose_method(&c_spec, X, n // n_parts, m, usual)
    cdef Scratch scratch = Scratch(n_parts, tiler_bytes(method, d, sizeof(real)))
    cdef Tiler tiler
    # Each thread writes a run of whole rows, so that no two fault in the same pages. It finishes
    # a few at a time, while those pages are in the cache.
    cdef Py_ssize_t most = N_COMPRESSED if method == SKIPPING else TILE if m > TILE else n
    for part in prange(n_parts, nogil=True, schedule="static", num_threads=n_threads):
        tiler = new_tiler(&c_spec, method, d, usual, <real*>scratch.of(part))
        first, last = share(n, part, n_parts), share(n, part + 1, n_parts)
        while first < last:
            stop = first + set_rows(&tiler, &X[first, 0], min(most, last - first))
            for j from 0 <= j < m by TILE:
                set_columns(&tiler, &Y[j, 0], min(TILE, m - j))
                for i from first <= i < stop by TILE:
                    fill_tile(&tiler, &X[i, 0], min(TILE, stop - i), &out[i, j], ld)
            first = stop


def finish(
    spec, const real[:, ::1] reduced, real[:, ::1] out, int n_parts, int n_threads,
):
    """Apply the kernel's formula to a matrix of reduced values."""
    cdef Spec c_spec = read_spec(spec, sizeof(real))
    cdef Py_ssize_t i
    for i in prange(reduced.shape[0], nogil=True, schedule="static", num_threads=n_threads):
        apply_formula(&c_spec, &reduced[i, 0], reduced.shape[1], &out[i, 0])


def combine(
    str operation, double weight, const real[:, ::1] values, real[:, :] out,
    int n_parts, int n_threads,
):
    """Assign, add or multiply `weight * values` into `out`, whose rows are contiguous."""
    cdef bint adds = operation == "add", multiplies = operation == "multiply"
    cdef Py_ssize_t m = values.shape[1], i, j
    cdef real factor = <real>weight
    cdef const real* source
    cdef real* target
    for i in prange(values.shape[0], nogil=True, schedule="static", num_threads=n_threads):
        source, target = &values[i, 0], &out[i, 0]
        if adds:
            for j in range(m):
                target[j] = target[j] + factor * source[j]
        elif multiplies:
            for j in range(m):
                target[j] = target[j] * (factor * source[j])
        else:
            for j in range(m):
                target[j] = factor * source[j]


def mirror(real[:, ::1] K, int n_parts, int n_threads):
    """Copy the lower triangle of a square matrix onto the upper one."""
    cdef Py_ssize_t n = K.shape[0], number, band, start, i, j
    for number in prange(n // ROWS + 1, nogil=True, schedule="dynamic", num_threads=n_threads):
        band = number * ROWS
        for start from band <= start < n by ROWS:
            for i in range(band, min(n, band + ROWS)):
                for j in range(max(start, i + 1), min(n, start + ROWS)):
                    K[i, j] = K[j, i]


cdef void multiply_tile(
    const Tiler* tiler, const real* rows, Py_ssize_t m, Py_ssize_t k, real* work,
    const real* u, double* left, const real* v, double* right,
    Py_ssize_t n_rows, Py_ssize_t n_columns,
) noexcept nogil:
    """Add one tile's share of U @ K to `left` and of V @ K.T to `right`, where not NULL."""
    cdef real* tile = work
    cdef real* left_sums = tile + TILE * TILE
    cdef real* right_sums = left_sums + k * TILE
    cdef Py_ssize_t n = tiler.n_columns, i, count
    cdef real* part = tile
    cdef Panel panel
    cdef bint whole = tiler.method in (BLAS, SKIPPING)  # they reuse the columns across the rows
    if whole:
        fill_tile(tiler, rows, m, tile, TILE)
    memset(left_sums, 0, k * TILE * sizeof(real))
    for i from 0 <= i < m by ROWS:
        count = min(ROWS, m - i)
        if whole:
            part = tile + i * TILE
        else:
            fill_tile(tiler, rows + i * tiler.n_features, count, tile, TILE)
        if left != NULL:
            add_left(u + i, n_rows, k, part, TILE, count, n, left_sums, TILE, <size_t>part, 0)
        if right != NULL:
            panel = Panel(part, 0, n, TILE)
            set_right(v, TILE, k, Rows(&panel, 1, 0, count), right_sums, False)
            add_to_totals(right_sums, ROWS, k, count, right + i, n_rows)
    if left != NULL:
        add_to_totals(left_sums, TILE, k, n, left, n_columns)


def kernel_products(
    spec, const real[:, ::1] X, const real[:, ::1] Y, const real[:, ::1] U, const real[:, ::1] V,
    int n_parts, int n_threads,
):
    """Return U @ K and V @ K.T in float64, for K = K(X, Y), which is never stored.

    U or V may be None; its product is then empty.
    """
    cdef Spec c_spec = read_spec(spec, sizeof(real))
    cdef Py_ssize_t n = X.shape[0], m = Y.shape[0], d = X.shape[1], i, j
    cdef bint has_u = U is not None, has_v = V is not None
    cdef Py_ssize_t k = U.shape[0] if has_u else V.shape[0]
    cdef int part, row_part, column_part
    # Threads split the longer side. Each then has its own sums along the shorter one.
    cdef int row_parts = n_parts if n >= m else 1, column_parts = n_parts // row_parts
    cdef Py_ssize_t first, stop, last_row, last_column
    left = np.empty((row_parts, k, m * has_u))
    right = np.empty((column_parts, k, n * has_v))
    cdef double[:, :, ::1] lefts = left, rights = right
    cdef real usual[MOST_SKIPPING]
    cdef Method method = choose_method(&c_spec, X, n // row_parts, m // column_parts, usual)
    cdef Scratch scratch = Scratch(n_parts, tiler_bytes(method, d, sizeof(real)))
    # The columns' share of V, a tile, and the sums along its two sides.
    cdef Scratch work = Scratch(n_parts, (TILE * TILE + k * (2 * TILE + ROWS)) * sizeof(real))
    cdef real* v
    cdef Tiler tiler
    for part in prange(n_parts, nogil=True, schedule="static", num_threads=n_threads):
        tiler = new_tiler(&c_spec, method, d, usual, <real*>scratch.of(part))
        v = <real*>work.of(part)
        row_part, column_part = part % row_parts, part % column_parts
        first, last_row = share(n, row_part, row_parts), share(n, row_part + 1, row_parts)
        last_column = share(m, column_part + 1, column_parts)
        j = share(m, column_part, column_parts)
        if has_u and j < last_column:
            clear(&lefts[row_part, 0, j], k, last_column - j, m)
        if has_v and first < last_row:
            clear(&rights[column_part, 0, first], k, last_row - first, n)
        while first < last_row:
            stop = first + set_rows(&tiler, &X[first, 0], last_row - first)
            for j from share(m, column_part, column_parts) <= j < last_column by TILE:
                set_columns(&tiler, &Y[j, 0], min(TILE, last_column - j))
                if has_v:
                    copy_rows(&V[0, j], m, k, tiler.n_columns, v, TILE)
                for i from first <= i < stop by TILE:
                    multiply_tile(
                        &tiler, &X[i, 0], min(TILE, stop - i), k, v + k * TILE,
                        &U[0, i] if has_u else NULL, &lefts[row_part, 0, j] if has_u else NULL,
                        v, &rights[column_part, 0, i] if has_v else NULL, n, m,
                    )
            first = stop
    return add_parts(left), add_parts(right)


cdef add_parts(sums):
    return sums[0] if len(sums) == 1 else sums.sum(axis=0)
