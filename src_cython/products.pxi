# Products of one row-major tile with a few vectors. `ld_*` is the distance between rows.
#
# BLAS would first wait for a tile to arrive from memory and then multiply it. The loops here fetch
# the next tile while they multiply, which halves the time of a sweep with several scores.

from libc.string cimport memcpy, memset

# One type for each number of rows that `accumulate` holds in registers, which is its size.
ctypedef struct Rows1:
    char size[1]
ctypedef struct Rows2:
    char size[2]
ctypedef struct Rows3:
    char size[3]
ctypedef struct Rows4:
    char size[4]
ctypedef struct Rows5:
    char size[5]
ctypedef struct Rows6:
    char size[6]
ctypedef struct Rows8:
    char size[8]

ctypedef fused Height:
    Rows1
    Rows2
    Rows3
    Rows4
    Rows5
    Rows6
    Rows8

cdef enum:
    # With narrower vectors BLAS wins, since it picks its own instruction set.
    OWN_LOOPS = VECTOR_BYTES >= 32
    # Terms that are summed in registers. Longer sums would lose digits in float32.
    DEPTH = 64
    STRIP_LINES = STRIP_BYTES // CACHE_LINE

cdef struct Ahead:
    # The next address to fetch, which need not be valid, and the step to the one after.
    size_t address
    size_t hop


cdef inline Ahead plan_ahead(size_t address, size_t n_bytes, size_t n_fetches) noexcept nogil:
    return Ahead(address, min(<size_t>CACHE_LINE, n_bytes // max(n_fetches, <size_t>1)))


cdef inline void accumulate(
    Height* _, Py_ssize_t width, int n_fetches, Py_ssize_t depth, const real* a, Py_ssize_t ld_a,
    const real* b, Py_ssize_t ld_b, real* out, Py_ssize_t ld_out, Ahead* ahead,
) noexcept nogil:
    """out (height x width) += a @ b. The first three arguments must be constants.

    Sums run backwards: a basis has its largest terms first, and they would round off the others.
    """
    cdef real sums[6 * 64]  # six of the widest strips
    cdef real factor
    cdef Py_ssize_t height = sizeof(Height), i, j, t
    cdef size_t address = ahead.address
    for i in range(height):
        for j in range(width):
            sums[i * width + j] = 0
    for t in range(depth - 1, -1, -1):
        for i in range(n_fetches):
            prefetch(address)
            address += ahead.hop
        for i in range(height):
            factor = a[i * ld_a + t]
            for j in range(width):
                sums[i * width + j] += factor * b[t * ld_b + j]
    for i in range(height):
        for j in range(width):
            out[i * ld_out + j] += sums[i * width + j]
    ahead.address = address


cdef void left_strip(
    Height* height, Py_ssize_t m, const real* u, Py_ssize_t ld_u, const real* tile, Py_ssize_t ld,
    real* out, Py_ssize_t ld_out, Ahead* ahead,
) noexcept nogil:
    accumulate(height, STRIP_BYTES // sizeof(real), STRIP_LINES, m, u, ld_u, tile, ld,
               out, ld_out, ahead)


cdef void add_left(
    const real* u, Py_ssize_t ld_u, Py_ssize_t k, const real* tile, Py_ssize_t ld,
    Py_ssize_t m, Py_ssize_t n, real* out, Py_ssize_t ld_out, size_t wanted, size_t n_wanted,
) noexcept nogil:
    """out (k x n) += u (k x m) @ tile (m x n), while fetching `n_wanted` bytes from `wanted`."""
    cdef Py_ssize_t width = STRIP_BYTES // sizeof(real), n_strips = OWN_LOOPS * n // width
    cdef Py_ssize_t n_groups = (k + 5) // 6, group, c, height, strip, j
    cdef Ahead ahead = plan_ahead(wanted, n_wanted, STRIP_LINES * m * n_strips * n_groups)
    cdef const real* a
    cdef real* sums
    for strip in range(n_strips):
        j, c = strip * width, 0
        for group in range(n_groups):
            height = (k + group) // n_groups
            a, sums = u + c * ld_u, out + c * ld_out + j
            if height == 1:
                left_strip(<Rows1*>NULL, m, a, ld_u, tile + j, ld, sums, ld_out, &ahead)
            elif height == 2:
                left_strip(<Rows2*>NULL, m, a, ld_u, tile + j, ld, sums, ld_out, &ahead)
            elif height == 3:
                left_strip(<Rows3*>NULL, m, a, ld_u, tile + j, ld, sums, ld_out, &ahead)
            elif height == 4:
                left_strip(<Rows4*>NULL, m, a, ld_u, tile + j, ld, sums, ld_out, &ahead)
            elif height == 5:
                left_strip(<Rows5*>NULL, m, a, ld_u, tile + j, ld, sums, ld_out, &ahead)
            else:
                left_strip(<Rows6*>NULL, m, a, ld_u, tile + j, ld, sums, ld_out, &ahead)
            c += height
    j = n_strips * width
    if j < n and k == 1:
        gemv(False, m, n - j, tile + j, ld, u, out + j)
    elif j < n:
        gemm(False, k, n - j, m, u, ld_u, tile + j, ld, <real>1, out + j, ld_out)


cdef struct Layout:
    # Entry (c, i) of a matrix with a row for each score is at c * score + i * item.
    Py_ssize_t score
    Py_ssize_t item


cdef inline Py_ssize_t padded(Py_ssize_t k, Py_ssize_t itemsize) noexcept nogil:
    """k in whole vectors, or just k if the scores would fill at most half of one."""
    cdef Py_ssize_t lanes = VECTOR_BYTES // itemsize
    return (k + lanes - 1) // lanes * lanes if across_scores(k, itemsize) else k


cdef inline bint across_scores(Py_ssize_t k, Py_ssize_t itemsize) noexcept nogil:
    return OWN_LOOPS and 2 * k * itemsize > VECTOR_BYTES


cdef inline Layout right_layout(Py_ssize_t k, Py_ssize_t n, Py_ssize_t itemsize) noexcept nogil:
    """How `add_right` wants its k x n operands, which take padded(k) * n items."""
    return Layout(1, padded(k, itemsize)) if across_scores(k, itemsize) else Layout(n, 1)


cdef void arrange(
    const real* v, Py_ssize_t ld, Py_ssize_t k, Py_ssize_t n, real* out, Layout layout,
) noexcept nogil:
    """Copy v (k x n) into a layout whose padding is zero already."""
    cdef Py_ssize_t c, j
    for c in range(k):
        for j in range(n):
            out[c * layout.score + j * layout.item] = v[c * ld + j]


cdef void right_strip(
    Height* height, bint double_width, Py_ssize_t depth, const real* tile, Py_ssize_t ld,
    const real* v, real* out, Py_ssize_t ld_scores, Ahead* ahead,
) noexcept nogil:
    cdef Py_ssize_t lanes = VECTOR_BYTES // sizeof(real)
    if double_width:
        accumulate(height, 2 * lanes, 1, depth, tile, ld, v, ld_scores, out, ld_scores, ahead)
    else:
        accumulate(height, lanes, 1, depth, tile, ld, v, ld_scores, out, ld_scores, ahead)


cdef void add_right(
    const real* v, Layout of_v, Py_ssize_t k, const real* tile, Py_ssize_t ld,
    Py_ssize_t m, Py_ssize_t n, real* out, Layout of_out, size_t wanted, size_t n_wanted,
) noexcept nogil:
    """out (k x m) += v (k x n) @ tile.T. If `across_scores`, fetch as `add_left` does."""
    if across_scores(k, sizeof(real)):
        right_across_scores(v, of_v.item, tile, ld, m, n, out, wanted, n_wanted)
    elif k == 1:
        gemv(True, m, n, tile, ld, v, out)
    else:
        gemm(True, k, m, n, v, of_v.score, tile, ld, <real>1, out, of_out.score)


cdef void right_across_scores(
    const real* v, Py_ssize_t scores, const real* tile, Py_ssize_t ld, Py_ssize_t m, Py_ssize_t n,
    real* out, size_t wanted, size_t n_wanted,
) noexcept nogil:
    # Eight rows of two vectors need the 32 registers of AVX-512.
    cdef Py_ssize_t lanes = VECTOR_BYTES // sizeof(real), width = VECTOR_BYTES // 32 * lanes
    cdef Py_ssize_t start, depth, c, i
    cdef Ahead ahead = plan_ahead(wanted, n_wanted, m // 8 * n * ((scores + width - 1) // width))
    cdef bint two
    cdef const real* b
    for start from (n - 1) // DEPTH * DEPTH >= start >= 0 by DEPTH:
        depth = min(DEPTH, n - start)
        for c from 0 <= c < scores by width:
            two, b = min(width, scores - c) > lanes, v + start * scores + c
            for i from 0 <= i < m - 7 by 8:
                right_strip(<Rows8*>NULL, two, depth, tile + i * ld + start, ld, b,
                            out + i * scores + c, scores, &ahead)
            for i in range(m - m % 8, m):
                right_strip(<Rows1*>NULL, two, depth, tile + i * ld + start, ld, b,
                            out + i * scores + c, scores, &ahead)


cdef inline void drain(
    real* partial, Layout layout, Py_ssize_t k, Py_ssize_t n, double* total, Py_ssize_t ld_total,
) noexcept nogil:
    """Move partial sums (k x n) into float64 totals, so that float32 errors do not pile up."""
    cdef Py_ssize_t c, j
    for c in range(k):
        for j in range(n):
            total[c * ld_total + j] += partial[c * layout.score + j * layout.item]
            partial[c * layout.score + j * layout.item] = 0
