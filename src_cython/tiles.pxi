# One tile of kernel values between rows of X and at most TILE rows of Y, the tile's "columns".
#
# There are three ways to reduce the pairs:
# - PACKED copies the columns feature-major, so that vector lanes run across them, and takes
#   direct differences. It serves few features, and every reduction.
# - BLAS takes inner products, and expands |x - y|^2 from them. It serves many features.
# - PAIRS runs the lanes across the features. It serves rows too few to repay a packed copy.

cdef enum Method:
    PACKED, BLAS, PAIRS

cdef enum:
    # With fewer rows, packing the columns costs more than PAIRS does in all.
    FEW_ROWS = 4

cdef struct Tiler:
    Spec spec
    Method method
    Py_ssize_t n_features
    const void* columns
    Py_ssize_t n_columns
    void* prepared  # the packed columns, or their squared norms
    void* reduced  # TILE x TILE


cdef Method choose_method(const Spec* spec, Py_ssize_t n_rows, Py_ssize_t d) noexcept nogil:
    if n_rows < FEW_ROWS:
        return PAIRS
    # Direct differences cost two operations a feature and BLAS one, but it adds fixed work per
    # entry. BLAS picks its own instruction set, so it wins sooner against narrow vectors.
    if spec.reduction in (DOT, SQEUCLIDEAN) and d >= (8 if VECTOR_BYTES == 16 else VECTOR_BYTES):
        return BLAS
    return PACKED


cdef Py_ssize_t tiler_bytes(Method method, Py_ssize_t d, Py_ssize_t itemsize) noexcept nogil:
    if method == PACKED:
        return (4 + d) * TILE * itemsize
    return ((TILE if method == BLAS else 1) + 1) * TILE * itemsize


cdef Tiler new_tiler(const Spec* spec, Method method, Py_ssize_t d, real* memory) noexcept nogil:
    cdef Tiler tiler
    tiler.spec = spec[0]
    tiler.method = method
    tiler.n_features = d
    tiler.columns = NULL
    tiler.n_columns = 0
    tiler.prepared = memory
    tiler.reduced = memory + (d if method == PACKED else 1) * TILE
    return tiler


cdef void set_columns(Tiler* tiler, const real* columns, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t d = tiler.n_features, width = STRIP_BYTES // sizeof(real), j, f
    cdef real* prepared = <real*>tiler.prepared
    cdef real* strip
    tiler.columns = columns
    tiler.n_columns = n
    if tiler.method == PACKED:
        for j in range((n + width - 1) // width * width):
            strip = prepared + j // width * width * d + j % width
            for f in range(d):
                strip[f * width] = columns[min(j, n - 1) * d + f]
    elif tiler.method == BLAS and tiler.spec.reduction == SQEUCLIDEAN:
        for j in range(n):
            prepared[j] = reduce_pair(<Dot>NULL, columns + j * d, columns + j * d, d)


cdef void reduce_packed(
    reduction op, const Tiler* tiler, const real* x0, Py_ssize_t n_rows,
) noexcept nogil:
    """Reduce four rows against every strip, in registers. Short groups repeat their last row."""
    cdef Py_ssize_t d = tiler.n_features, width = STRIP_BYTES // sizeof(real), start = 0, f, j
    cdef const real* x1 = x0 + min(1, n_rows - 1) * d
    cdef const real* x2 = x0 + min(2, n_rows - 1) * d
    cdef const real* x3 = x0 + min(3, n_rows - 1) * d
    cdef const real* strip = <const real*>tiler.prepared
    cdef real* out = <real*>tiler.reduced
    cdef real a0[64]
    cdef real a1[64]
    cdef real a2[64]
    cdef real a3[64]
    while start < tiler.n_columns:
        for j in range(width):
            a0[j] = term(op, x0[0], strip[j])
            a1[j] = term(op, x1[0], strip[j])
            a2[j] = term(op, x2[0], strip[j])
            a3[j] = term(op, x3[0], strip[j])
        for f in range(1, d):
            for j in range(width):
                a0[j] = merge(op, a0[j], term(op, x0[f], strip[f * width + j]))
                a1[j] = merge(op, a1[j], term(op, x1[f], strip[f * width + j]))
                a2[j] = merge(op, a2[j], term(op, x2[f], strip[f * width + j]))
                a3[j] = merge(op, a3[j], term(op, x3[f], strip[f * width + j]))
        for j in range(width):
            out[start + j] = a0[j]
            out[start + TILE + j] = a1[j]
            out[start + 2 * TILE + j] = a2[j]
            out[start + 3 * TILE + j] = a3[j]
        strip += d * width
        start += width


cdef void fill_directly(
    reduction op, const Tiler* tiler, const real* rows, Py_ssize_t m, real* out, Py_ssize_t ld,
) noexcept nogil:
    cdef Py_ssize_t d = tiler.n_features, n = tiler.n_columns, i, j
    cdef real* reduced = <real*>tiler.reduced
    for i in range(m):
        if tiler.method == PAIRS:
            for j in range(n):
                reduced[j] = reduce_pair(op, rows + i * d, <const real*>tiler.columns + j * d, d)
            apply_formula(&tiler.spec, reduced, n, out + i * ld)
        else:
            if i % 4 == 0:
                reduce_packed(op, tiler, rows + i * d, m - i)
            apply_formula(&tiler.spec, reduced + i % 4 * TILE, n, out + i * ld)


cdef inline void expand_distances(const Tiler* tiler, const real* x, real* row) noexcept nogil:
    """Turn one row of inner products into squared distances.

    |x|^2 + |y|^2 - 2 x.y cancels for points that are close and far from the origin. Pairs that
    lose more than 4 bits in float32, or 10 in float64, or overflow, are redone by differences.
    """
    cdef Py_ssize_t d = tiler.n_features, n = tiler.n_columns, j
    cdef const real* norms = <const real*>tiler.prepared
    cdef real norm = reduce_pair(<Dot>NULL, x, x, d)
    cdef real kept = <real>(1.0 / 16 if real is float else 1.0 / 1024)
    cdef int n_sound = 0
    for j in range(n):
        row[j] = (norm + norms[j]) - <real>2 * row[j]
        n_sound += row[j] > kept * (norm + norms[j])
    if n_sound < n:
        for j in range(n):
            if not row[j] > kept * (norm + norms[j]):
                row[j] = reduce_pair(<SqEuclidean>NULL, x, <const real*>tiler.columns + j * d, d)


cdef void fill_tile(
    const Tiler* tiler, const real* rows, Py_ssize_t m, real* out, Py_ssize_t ld,
) noexcept nogil:
    """Write the kernel values of m <= TILE rows against the current columns."""
    cdef Py_ssize_t d = tiler.n_features, n = tiler.n_columns, i
    cdef real* reduced = <real*>tiler.reduced
    if tiler.method == BLAS:
        gemm(True, m, n, d, rows, d, <const real*>tiler.columns, d, <real>0, reduced, TILE)
        for i in range(m):
            if tiler.spec.reduction == SQEUCLIDEAN:
                expand_distances(tiler, rows + i * d, reduced + i * TILE)
            apply_formula(&tiler.spec, reduced + i * TILE, n, out + i * ld)
    elif tiler.spec.reduction == DOT:
        fill_directly(<Dot>NULL, tiler, rows, m, out, ld)
    elif tiler.spec.reduction == SQEUCLIDEAN:
        fill_directly(<SqEuclidean>NULL, tiler, rows, m, out, ld)
    elif tiler.spec.reduction == MANHATTAN:
        fill_directly(<Manhattan>NULL, tiler, rows, m, out, ld)
    else:
        fill_directly(<Sobolev>NULL, tiler, rows, m, out, ld)
