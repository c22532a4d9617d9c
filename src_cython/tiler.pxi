# Preparing for tiles of kernel values between rows of X and at most TILE rows of Y, the "columns".
#
# There are four ways to reduce the pairs:
# - PACKED copies the columns feature-major, so that vector lanes run across them, and takes
#   direct differences. It serves few features, and every reduction.
# - BLAS takes inner products, and expands |x - y|^2 from them. It serves many features.
# - SKIPPING does the same, but about each feature's usual value, and skips a row's entries that
#   have it. It serves pixels, counts and one-hot codes, standardised or not.
# - PAIRS runs the lanes across the features. It serves rows too few to repay a packed copy.

cdef enum Method:
    PACKED, BLAS, SKIPPING, PAIRS

cdef enum:
    # With fewer rows, packing the columns costs more than PAIRS does in all.
    FEW_ROWS = 4
    # SKIPPING sums one row at a time, and needs eight vectors to keep the adders busy.
    WIDE_STRIP_BYTES = 8 * VECTOR_BYTES
    # The part of a wide strip that L1 can hold beside the rows.
    RUN_BYTES = 32768
    # With more features a wide strip no longer fits in L2.
    MOST_SKIPPING = 1024
    # Rows that are sampled for the usual values, and rows that are compressed at a time.
    N_SAMPLED = 32
    N_COMPRESSED = 8 * TILE

cdef struct Tiler:
    Spec spec
    Method method
    Py_ssize_t n_features
    const void* columns
    Py_ssize_t n_columns
    void* packed  # n_features x TILE, in strips
    void* norms  # the columns', squared
    void* reduced  # up to TILE x TILE
    # For SKIPPING: the usual values, and the current rows' other entries, as in a CSR matrix.
    const void* usual
    const void* rows
    void* values
    int* features
    int* starts


cdef double find_usual(const real[:, ::1] X, real* usual) noexcept nogil:
    """Guess each feature's commonest value by majority vote; return a row's count of others."""
    cdef int votes[MOST_SKIPPING]
    cdef Py_ssize_t d = X.shape[1], n_others = 0, i, f
    cdef const real* x
    for f in range(d):
        votes[f], usual[f] = 0, 0
    for i in range(N_SAMPLED):
        x = &X[i * X.shape[0] // N_SAMPLED, 0]
        for f in range(d):
            usual[f] = usual[f] if votes[f] else x[f]
            votes[f] += 1 if x[f] == usual[f] else -1
    for i in range(N_SAMPLED):
        x = &X[(2 * i + 1) * X.shape[0] // (2 * N_SAMPLED), 0]
        for f in range(d):
            n_others += x[f] != usual[f]
    return n_others / <double>N_SAMPLED


cdef Method choose_method(
    const Spec* spec, const real[:, ::1] X, Py_ssize_t n_rows, Py_ssize_t n_columns, real* usual,
) noexcept nogil:
    """Choose for a thread that has `n_rows` of X and `n_columns`."""
    cdef Py_ssize_t d = X.shape[1]
    if X.shape[0] < FEW_ROWS:
        return PAIRS
    # In multiply-adds of BLAS for each pair: packing or compressing an entry costs a cycle, an
    # unusual entry costs 2.5 as it needs a load, and PACKED would save the expansion's 12.
    cdef double overhead = 12 + d * (2.0 * VECTOR_BYTES / sizeof(real)) * (
        1.0 / max(1, min(n_rows, <Py_ssize_t>N_COMPRESSED)) + 1.0 / max(1, n_columns)
    )
    # Skipping with narrower vectors would not beat BLAS, which picks its own.
    if spec.reduction == SQEUCLIDEAN and VECTOR_BYTES >= 32 and 2 * overhead < d <= MOST_SKIPPING:
        if overhead + 2.5 * find_usual(X, usual) < d:
            return SKIPPING
    # Direct differences cost two operations a feature and BLAS one, but it adds fixed work per
    # entry. BLAS picks its own instruction set, so it wins sooner against narrow vectors.
    if spec.reduction in (DOT, SQEUCLIDEAN) and d >= (8 if VECTOR_BYTES == 16 else VECTOR_BYTES):
        return BLAS
    return PACKED


cdef Py_ssize_t tiler_bytes(Method method, Py_ssize_t d, Py_ssize_t itemsize) noexcept nogil:
    if method == SKIPPING:
        return (1 + TILE + 2 * d) * TILE * itemsize + (d * TILE + N_COMPRESSED + 1) * sizeof(int)
    return (1 + (TILE if method == BLAS else 4) + d * (method == PACKED)) * TILE * itemsize


cdef Tiler new_tiler(
    const Spec* spec, Method method, Py_ssize_t d, const real* usual, real* memory,
) noexcept nogil:
    cdef Tiler tiler
    memset(&tiler, 0, sizeof(Tiler))
    tiler.spec, tiler.method, tiler.n_features, tiler.usual = spec[0], method, d, usual
    tiler.norms, tiler.reduced = memory, memory + TILE
    tiler.packed = memory + (1 + (TILE if method in (BLAS, SKIPPING) else 4)) * TILE
    if method == SKIPPING:
        tiler.values = <real*>tiler.packed + d * TILE
        tiler.features = <int*>(<real*>tiler.values + d * TILE)
        tiler.starts = tiler.features + d * TILE
    return tiler


cdef Py_ssize_t set_rows(Tiler* tiler, const real* rows, Py_ssize_t n) noexcept nogil:
    """Prepare as many of the n rows as there is room for, and return their number."""
    if tiler.method != SKIPPING:
        return n
    cdef Py_ssize_t d = tiler.n_features, i = 0, f, count = 0
    cdef const real* usual = <const real*>tiler.usual
    cdef real* values = <real*>tiler.values
    cdef int* features = tiler.features
    tiler.rows, tiler.starts[0] = rows, 0
    while i < min(n, <Py_ssize_t>N_COMPRESSED) and count + d <= d * TILE:
        for f in range(d):
            features[count] = f
            count += not rows[i * d + f] == usual[f]
        for f in range(tiler.starts[i], count):
            values[f] = rows[i * d + features[f]] - usual[features[f]]
        i += 1
        tiler.starts[i] = count
    return i if i == n else i - i % TILE


cdef void pack(Tiler* tiler, const real* columns, Py_ssize_t width) noexcept nogil:
    """Copy the columns feature-major, in strips. The last column fills up the last strip."""
    cdef Py_ssize_t d = tiler.n_features, n = tiler.n_columns, start, j, f
    cdef const real* sources[4]
    cdef real* strip
    for start from 0 <= start < (n + width - 1) // width * width by 4:
        strip = <real*>tiler.packed + start // width * width * d + start % width
        for j in range(4):
            sources[j] = columns + min(start + j, n - 1) * d
        for f in range(d):
            for j in range(4):
                strip[f * width + j] = sources[j][f]


cdef void centre_packed(Tiler* tiler, real* norms) noexcept nogil:
    """Subtract the usual values from the packed columns, and take their squared norms."""
    cdef Py_ssize_t d = tiler.n_features, width = WIDE_STRIP_BYTES // sizeof(real), start, j, f
    cdef double sums[128]  # the widest strip
    cdef real* values = <real*>tiler.packed
    cdef real usual
    for start from 0 <= start < tiler.n_columns by width:
        for j in range(width):
            sums[j] = 0
        for f in range(d):
            usual = (<const real*>tiler.usual)[f]
            for j in range(width):
                values[j] -= usual
                sums[j] += <double>values[j] * values[j]
            values += width
        for j in range(width):
            norms[start + j] = <real>sums[j]


cdef void set_columns(Tiler* tiler, const real* columns, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t d = tiler.n_features, j
    cdef real* norms = <real*>tiler.norms
    tiler.columns, tiler.n_columns = columns, n
    if tiler.method == PACKED:
        pack(tiler, columns, STRIP_BYTES // sizeof(real))
    elif tiler.method == SKIPPING:
        pack(tiler, columns, WIDE_STRIP_BYTES // sizeof(real))
        centre_packed(tiler, norms)
    elif tiler.method == BLAS and tiler.spec.reduction == SQEUCLIDEAN:
        for j in range(n):
            norms[j] = reduce_pair(<Dot>NULL, columns + j * d, columns + j * d, d)
