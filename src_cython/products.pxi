# Products of one row-major tile with a few vectors. `ld_*` is the distance between rows.
#
# BLAS would first wait for a tile to arrive from memory and then multiply it. The loops here fetch
# the next tile while they multiply, which halves the time of a sweep with several scores.

from libc.string cimport memcpy, memset

# One type for each number of scores that a loop holds in registers, which is its size.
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

ctypedef fused Height:
    Rows1
    Rows2
    Rows3
    Rows4
    Rows5
    Rows6

cdef enum:
    # Scores whose sums with four rows fit in the registers.
    MOST_DOTTED = 3 + 3 * (VECTOR_BYTES // 64)
    STRIP_LINES = (STRIP_BYTES + CACHE_LINE - 1) // CACHE_LINE

cdef struct Ahead:
    # The next address to fetch, which need not be valid, and the step to the one after.
    size_t address
    size_t hop


cdef inline bint own_loops(Py_ssize_t k) noexcept nogil:
    """Whether to do without BLAS for k scores. It may pick wider vectors than the baseline build
    has. But for several scores it copies the tile first, which takes over a dozen to repay."""
    return VECTOR_BYTES >= 32 or 1 < k <= 12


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
    cdef Py_ssize_t width = STRIP_BYTES // sizeof(real), n_strips = own_loops(k) * n // width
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


cdef struct Panel:
    # Columns `start` to `start + width` of a matrix, with `ld` items between rows.
    const void* data
    Py_ssize_t start
    Py_ssize_t width
    Py_ssize_t ld

cdef struct Rows:
    # At most ROWS rows of panels that stand side by side.
    const Panel* panels
    Py_ssize_t n_panels
    Py_ssize_t first
    Py_ssize_t n_rows


cdef inline void_merged add_products(
    Height* _, const real* x, const real* v, Py_ssize_t ld_v, real* sums,
) noexcept nogil:
    cdef Py_ssize_t lanes = VECTOR_BYTES // sizeof(real), c, j
    for c in range(<Py_ssize_t>sizeof(Height)):
        for j in range(lanes):
            sums[4 * c * lanes + j] += v[c * ld_v + j] * x[j]
            sums[(4 * c + 1) * lanes + j] += v[c * ld_v + j] * x[lanes + j]
            sums[(4 * c + 2) * lanes + j] += v[c * ld_v + j] * x[2 * lanes + j]
            sums[(4 * c + 3) * lanes + j] += v[c * ld_v + j] * x[3 * lanes + j]


cdef void_apart dot_rows(
    Height* _, const real* v, Py_ssize_t ld_v, const Rows* L, const real* ramp, real* out,
    size_t hop, size_t n_hops,
) noexcept nogil:
    """Write v @ L.T for `height` rows of v, each entry as a vector of partial sums.

    Panels narrower than a vector are left out. `ramp` is a vector of zeros and one of ones. Each
    step fetches two addresses of the next rows, `hop` bytes apart. Earlier calls on these rows
    have made `n_hops` such fetches for each vector of a row, and this one goes on from there.
    """
    cdef real sums[4 * 6 * 16]  # of the widest vectors
    cdef real x[4 * 16]
    cdef Py_ssize_t height = sizeof(Height), lanes = VECTOR_BYTES // sizeof(real)
    cdef Py_ssize_t row, p, ld, t, i, c, j, ld_out = (L.n_rows + 3) // 4 * 4 * lanes
    cdef size_t address, width
    cdef const real* starts[4]
    cdef const real* tile
    cdef const real* b
    for row from 0 <= row < L.n_rows by 4:
        for c in range(height):
            for j in range(4 * lanes):
                sums[4 * c * lanes + j] = 0
        for p in range(L.n_panels - 1, -1, -1):
            width, ld, b = L.panels[p].width, L.panels[p].ld, v + L.panels[p].start
            if width < <size_t>lanes:
                continue
            tile = <const real*>L.panels[p].data + L.first * ld
            address = <size_t>tile + ROWS * ld * sizeof(real)
            address += width // lanes * (n_hops + row // 2) * hop
            for i in range(4):
                starts[i] = tile + min(row + i, L.n_rows - 1) * ld
            if width % lanes:  # the last vector overlaps the one before
                t = width - lanes
                for i in range(4):
                    for j in range(lanes):
                        x[i * lanes + j] = starts[i][t + j] * ramp[width % lanes + j]
                add_products(_, x, b + t, ld_v, sums)
            for t in range(<Py_ssize_t>(width // lanes)):
                prefetch(address)
                prefetch(address + hop)
                address += 2 * hop
                for i in range(4):
                    for j in range(lanes):
                        x[i * lanes + j] = starts[i][t * lanes + j]
                add_products(_, x, b + t * lanes, ld_v, sums)
        for c in range(height):
            for j in range(4 * lanes):
                out[c * ld_out + row * lanes + j] = sums[4 * c * lanes + j]


cdef inline void add_pairs(const real* items, Py_ssize_t n, real* out) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n):
        out[j] = items[2 * j] + items[2 * j + 1]


cdef inline void sum_vectors(real* vectors, Py_ssize_t k, Py_ssize_t m, real* out) noexcept nogil:
    """Sum each of the vectors that `dot_rows` wrote. Half as much room again must follow them."""
    cdef Py_ssize_t lanes = VECTOR_BYTES // sizeof(real), n_rows = (m + 3) // 4 * 4, c
    cdef real* halves = vectors + k * n_rows * lanes
    while lanes > 2:
        lanes //= 2
        add_pairs(vectors, k * n_rows * lanes, halves)
        vectors, halves = halves, vectors
    for c in range(k):
        add_pairs(vectors + 2 * c * n_rows, m, out + c * ROWS)


cdef void set_right(
    const real* v, Py_ssize_t ld_v, Py_ssize_t k, Rows L, real* out, bint fetch,
) noexcept nogil:
    """out (k x ROWS) = v @ L.T, and perhaps `fetch` the first half of the next ROWS rows."""
    cdef char memory[9 * ROWS * 64 + CACHE_LINE]  # six scores of the widest vectors, and half that
    cdef real* partial = <real*>(memory + (CACHE_LINE - <size_t>memory % CACHE_LINE))
    cdef real ramp[2 * 16]
    cdef Py_ssize_t n_groups = own_loops(k) * ((k - 1) // MOST_DOTTED + 1), c = 0, group, height, j
    cdef size_t hop = fetch * VECTOR_BYTES // max(1, n_groups), n_hops
    cdef const real* b
    cdef Panel panel
    for j in range(<Py_ssize_t>(VECTOR_BYTES // sizeof(real))):
        ramp[j], ramp[j + VECTOR_BYTES // sizeof(real)] = 0, 1
    for group in range(n_groups):
        height, b, n_hops = (k + group) // n_groups, v + c * ld_v, group * ROWS // 2
        if height == 1:
            dot_rows(<Rows1*>NULL, b, ld_v, &L, ramp, partial, hop, n_hops)
        elif height == 2:
            dot_rows(<Rows2*>NULL, b, ld_v, &L, ramp, partial, hop, n_hops)
        elif height == 3:
            dot_rows(<Rows3*>NULL, b, ld_v, &L, ramp, partial, hop, n_hops)
        elif height == 4:
            dot_rows(<Rows4*>NULL, b, ld_v, &L, ramp, partial, hop, n_hops)
        elif height == 5:
            dot_rows(<Rows5*>NULL, b, ld_v, &L, ramp, partial, hop, n_hops)
        else:
            dot_rows(<Rows6*>NULL, b, ld_v, &L, ramp, partial, hop, n_hops)
        sum_vectors(partial, height, L.n_rows, out + c * ROWS)
        c += height
    if not own_loops(k):
        memset(out, 0, k * ROWS * sizeof(real))
    for j in range(L.n_panels - 1, -1, -1):
        panel = L.panels[j]
        if not own_loops(k) or panel.width * sizeof(real) < VECTOR_BYTES:
            b = <const real*>panel.data + L.first * panel.ld
            if k == 1:
                gemv(True, L.n_rows, panel.width, b, panel.ld, v + panel.start, out)
            else:
                gemm(True, k, L.n_rows, panel.width, v + panel.start, ld_v, b, panel.ld,
                     <real>1, out, ROWS)


cdef inline Py_ssize_t in_lines(Py_ssize_t n, Py_ssize_t itemsize) noexcept nogil:
    """Round n items up to whole cache lines."""
    return (n * itemsize + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE // itemsize


cdef inline void copy_rows(
    const real* v, Py_ssize_t ld_v, Py_ssize_t k, Py_ssize_t n, real* out, Py_ssize_t ld_out,
) noexcept nogil:
    """Give a thread its own v for `set_right`. Lines that are shared or straddled load slowly."""
    cdef Py_ssize_t c
    for c in range(k):
        memcpy(out + c * ld_out, v + c * ld_v, n * sizeof(real))


cdef inline void clear(double* total, Py_ssize_t k, Py_ssize_t n, Py_ssize_t ld) noexcept nogil:
    """Zero k x n totals. Adding to np.zeros would fault twice on each fresh page, and the second
    fault interrupts every other thread."""
    cdef Py_ssize_t c
    for c in range(k):
        memset(total + c * ld, 0, n * sizeof(double))


cdef inline void add_to_totals(
    const real* partial, Py_ssize_t ld, Py_ssize_t k, Py_ssize_t n,
    double* total, Py_ssize_t ld_total,
) noexcept nogil:
    """Add partial sums (k x n) to float64 totals, so that float32 errors do not pile up."""
    cdef Py_ssize_t c, j
    for c in range(k):
        for j in range(n):
            total[c * ld_total + j] += partial[c * ld + j]
