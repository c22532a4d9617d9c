# Sweeps over a tall matrix L (n x r) that is held as a sequence of row-major panels, side by side.
# A basis grows by a panel at a time, and is never copied.

from cython.parallel cimport prange

import numpy as np


cdef class Panels:
    """Pointers into the panels, which the caller keeps alive."""

    cdef Scratch memory
    cdef Panel* items
    cdef Py_ssize_t count, n_rows, width


cdef Panels read_panels(panels, const real[:, ::1] first):
    cdef Panels L = Panels()
    cdef const real[:, ::1] view
    L.memory = Scratch(1, len(panels) * sizeof(Panel))
    L.items = <Panel*>L.memory.of(0)
    L.n_rows = first.shape[0]
    for panel in panels:
        view = panel
        if view.shape[1] > 0:
            L.items[L.count] = Panel(NULL, L.width, view.shape[1], view.shape[1])
            if L.n_rows:
                L.items[L.count].data = &view[0, 0]
            L.count += 1
            L.width += view.shape[1]
    return L


cdef inline void rows_left(
    Panels L, Py_ssize_t i, Py_ssize_t m, const real* u, Py_ssize_t ld_u, Py_ssize_t k, real* out,
    bint alone,
) noexcept nogil:
    """out (k x r) += u (k x m) @ L[i:i + m]. It fetches the second half of the next rows, or
    all if it is `alone` in the sweep."""
    cdef Py_ssize_t p, width, n_bytes, n_left
    cdef const real* tile
    for p in range(L.count):
        width = L.items[p].width
        tile, n_bytes = <const real*>L.items[p].data + i * width, m * width * sizeof(real)
        n_left = n_bytes if alone else n_bytes // 2
        add_left(u, ld_u, k, tile, width, m, width, out + L.items[p].start, L.width,
                 <size_t>tile + 2 * n_bytes - n_left, n_left)


def products(
    const real[:, ::1] first, panels, const real[:, ::1] U, const real[:, ::1] V,
    int n_parts, int n_threads,
):
    """Return U @ L and V @ L.T in float64. U or V may be None; its product is then empty."""
    cdef Panels L = read_panels(panels, first)
    cdef bint has_u = U is not None, has_v = V is not None
    cdef Py_ssize_t k = U.shape[0] if has_u else V.shape[0], n = L.n_rows, r = L.width
    cdef Py_ssize_t start, last, i, m
    cdef int part
    left, right = np.zeros((n_parts, k, r * has_u)), np.empty((k, n * has_v))
    cdef double[:, :, ::1] lefts = left
    cdef double[:, ::1] rights = right
    cdef Py_ssize_t n_right = k * ROWS, ld_v = in_lines(r, sizeof(real))
    cdef Scratch scratch = Scratch(n_parts, (k * ld_v + n_right + k * r) * sizeof(real))
    cdef real* v
    cdef real* sums
    for part in prange(n_parts, nogil=True, schedule="static", num_threads=n_threads):
        v = <real*>scratch.of(part)
        sums = v + k * ld_v
        if has_v and r:
            copy_rows(&V[0, 0], r, k, r, v, ld_v)
        last = share(n, part + 1, n_parts)
        for start from share(n, part, n_parts) <= start < last by TILE:
            memset(sums + n_right, 0, has_u * k * r * sizeof(real))
            for i from start <= i < min(last, start + TILE) by ROWS:
                m = min(ROWS, last - i)
                if has_v:
                    clear(&rights[0, i], k, m, n)
                    set_right(v, ld_v, k, Rows(L.items, L.count, i, m), sums, True)
                    add_to_totals(sums, ROWS, k, m, &rights[0, i], n)
                if has_u and r:
                    rows_left(L, i, m, &U[0, i], n, k, sums + n_right, not has_v)
            if has_u and r:
                add_to_totals(sums + n_right, r, k, r, &lefts[part, 0, 0], r)
    return add_parts(left), right


def loss_gradient(
    loss, const real[:, ::1] first, panels, const real[:, ::1] W, const double[::1] intercept,
    const double[:, ::1] targets, const double[::1] weight, int n_parts, int n_threads,
):
    """Return the loss, the correct rows' weight and G @ [1, L] of the scores W @ L.T + intercept.

    G holds the weighted residuals, so that the last result is minus the gradient.
    """
    cdef Loss kind = LOSSES[loss]
    cdef Panels L = read_panels(panels, first)
    cdef Py_ssize_t k = W.shape[0], n = L.n_rows, r = L.width, start, last, i, m, c, j
    cdef int part
    negative, total = np.zeros((n_parts, k, 1 + r)), np.empty((n_parts, 2))
    cdef double[:, :, ::1] negatives = negative
    cdef double[:, ::1] totals = total
    cdef Py_ssize_t n_right = k * ROWS, ld_w = in_lines(r, sizeof(real))
    cdef Scratch narrow = Scratch(n_parts, (k * ld_w + n_right + k * r) * sizeof(real))
    cdef Scratch wide = Scratch(n_parts, (2 * k + 2) * ROWS * sizeof(double))
    cdef real* w
    cdef real* tile
    cdef double* z
    cdef double* sums
    for part in prange(n_parts, nogil=True, schedule="static", num_threads=n_threads):
        w, z = <real*>narrow.of(part), <double*>wide.of(part)
        tile = w + k * ld_w
        if r:
            copy_rows(&W[0, 0], r, k, r, w, ld_w)
        sums = z + k * ROWS  # by lane: the residuals of each score, the loss, the correct weight
        memset(sums, 0, (k + 2) * ROWS * sizeof(double))
        last = share(n, part + 1, n_parts)
        for start from share(n, part, n_parts) <= start < last by TILE:
            memset(tile + n_right, 0, k * r * sizeof(real))
            for i from start <= i < min(last, start + TILE) by ROWS:
                m = min(ROWS, last - i)
                set_right(w, ld_w, k, Rows(L.items, L.count, i, m), tile, True)
                for c in range(k):
                    for j in range(m):
                        z[c * ROWS + j] = tile[c * ROWS + j] + intercept[c]
                evaluate_loss(kind, z, &targets[0, i], n, &weight[i], k, m, sums + k * ROWS)
                for c in range(k):
                    weigh(z + c * ROWS, &weight[i], m, tile + c * ROWS, sums + c * ROWS)
                rows_left(L, i, m, tile, ROWS, k, tile + n_right, False)
            add_to_totals(tile + n_right, r, k, r, &negatives[part, 0, 0] + 1, 1 + r)
        for c in range(k):
            negatives[part, c, 0] = sum_lanes(sums + c * ROWS)
        totals[part, 0] = sum_lanes(sums + k * ROWS)
        totals[part, 1] = sum_lanes(sums + (k + 1) * ROWS)
    value, correct = add_parts(total).tolist()
    return value, correct, add_parts(negative)


cdef inline void weigh(
    const double* residual, const double* weight, Py_ssize_t m, real* out, double* sums,
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(m):
        sums[j] += weight[j] * residual[j]
        out[j] = <real>(weight[j] * residual[j])


cdef inline double sum_lanes(const double* lanes) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t j
    for j in range(ROWS):
        total += lanes[j]
    return total


def residuals(
    loss, const double[:, ::1] scores, const double[::1] intercept, const double[:, ::1] targets,
    const double[::1] weight, int n_parts, int n_threads,
):
    """Return the loss, the correct weight and unweighted residuals of `scores` + `intercept`."""
    cdef Loss kind = LOSSES[loss]
    cdef Py_ssize_t k = scores.shape[0], n = scores.shape[1], last, i, m, c, j
    cdef int part
    residual, total = np.empty((k, n)), np.empty((n_parts, 2))
    cdef double[:, ::1] out = residual, totals = total
    cdef Scratch wide = Scratch(n_parts, (k + 2) * ROWS * sizeof(double))
    cdef double* z
    for part in prange(n_parts, nogil=True, schedule="static", num_threads=n_threads):
        z = <double*>wide.of(part)
        memset(z + k * ROWS, 0, 2 * ROWS * sizeof(double))
        last = share(n, part + 1, n_parts)
        for i from share(n, part, n_parts) <= i < last by ROWS:
            m = min(ROWS, last - i)
            for c in range(k):
                for j in range(m):
                    z[c * ROWS + j] = scores[c, i + j] + intercept[c]
            evaluate_loss(kind, z, &targets[0, i], n, &weight[i], k, m, z + k * ROWS)
            for c in range(k):
                memcpy(&out[c, i], z + c * ROWS, m * sizeof(double))
        totals[part, 0] = sum_lanes(z + k * ROWS)
        totals[part, 1] = sum_lanes(z + (k + 1) * ROWS)
    value, correct = add_parts(total).tolist()
    return value, correct, residual


def transform(real[:, ::1] new, panels, const real[:, ::1] M, int n_parts, int n_threads):
    """Overwrite `new` with [L, new] @ M, and return the squared norms of its rows."""
    cdef Panels L = read_panels((*panels, new), new)
    cdef Py_ssize_t n = L.n_rows, b = new.shape[1], last, i, m, p, width, j
    cdef int part
    norm = np.empty(n)
    cdef double[::1] norms = norm
    cdef Scratch scratch = Scratch(n_parts, TILE * b * sizeof(real))
    cdef real* tile
    for part in prange(n_parts, nogil=True, schedule="static", num_threads=n_threads):
        tile = <real*>scratch.of(part)
        last = share(n, part + 1, n_parts)
        for i from share(n, part, n_parts) <= i < last by TILE:
            m = min(TILE, last - i)
            for p in range(L.count):
                width = L.items[p].width
                gemm(False, m, b, width, <const real*>L.items[p].data + i * width, width,
                     &M[L.items[p].start, 0], b, <real>(p > 0), tile, b)
            memcpy(&new[i, 0], tile, m * b * sizeof(real))
            for j in range(m):
                norms[i + j] = reduce_pair(<Dot>NULL, tile + j * b, tile + j * b, b)
    return norm
