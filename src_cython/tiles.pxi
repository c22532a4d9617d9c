# One tile of kernel values, by each of the methods of tiler.pxi.

cdef void reduce_packed(
    reduction op, const Tiler* tiler, const real* x0, Py_ssize_t n_rows,
) noexcept nogil:
    """Reduce four rows against every strip, in registers. Short groups repeat their last row."""
    cdef Py_ssize_t d = tiler.n_features, width = STRIP_BYTES // sizeof(real), start = 0, f, j
    cdef const real* x1 = x0 + min(1, n_rows - 1) * d
    cdef const real* x2 = x0 + min(2, n_rows - 1) * d
    cdef const real* x3 = x0 + min(3, n_rows - 1) * d
    cdef const real* strip = <const real*>tiler.packed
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


cdef void multiply_unusual(
    const Tiler* tiler, const int* starts, Py_ssize_t m, real* out,
) noexcept nogil:
    """Write the inner products of m compressed rows with the packed columns."""
    cdef Py_ssize_t width = WIDE_STRIP_BYTES // sizeof(real), d = tiler.n_features
    cdef Py_ssize_t start, run, stop, i, j, entry
    cdef const real* strip = <const real*>tiler.packed
    cdef const real* feature
    cdef real sums[128]  # the widest strip
    cdef real value
    cdef int next_entry[TILE]
    # All rows take a run of features while it is in L1. Each run costs a row about as much as
    # eight entries, so it must have twice as many.
    cdef Py_ssize_t n_runs = max(1, min(
        d * WIDE_STRIP_BYTES // RUN_BYTES + 1, (starts[m] - starts[0]) // (16 * m)
    ))
    for start from 0 <= start < tiler.n_columns by width:
        memcpy(next_entry, starts, m * sizeof(int))
        for run in range(n_runs):
            stop = d * (run + 1) // n_runs
            for i in range(m):
                if run:
                    for j in range(width):
                        sums[j] = out[i * TILE + start + j]
                else:
                    for j in range(width):
                        sums[j] = 0
                entry = next_entry[i]
                while entry < starts[i + 1] and tiler.features[entry] < stop:
                    value = (<const real*>tiler.values)[entry]
                    feature = strip + tiler.features[entry] * width
                    for j in range(width):
                        sums[j] += value * feature[j]
                    entry += 1
                next_entry[i] = entry
                for j in range(width):
                    out[i * TILE + start + j] = sums[j]
        strip += d * width


cdef inline real least_sound(real norms, real grace) noexcept nogil:
    """The least distance that keeps enough bits, for a pair whose squared norms sum to `norms`."""
    cdef real least = norms * <real>(1.0 / 1024), strict = norms * <real>(1.0 / 16) - grace
    return strict if real is float and strict > least else least


cdef inline void expand_distances(
    const Tiler* tiler, const real* x, real norm, real* row,
) noexcept nogil:
    """Turn one row of inner products into squared distances.

    |x|^2 + |y|^2 - 2 x.y cancels for points that are close and far from the origin. Pairs that
    lose more than 4 bits in float32, or 10 in float64, or overflow, are redone by differences.
    In float32, exp(-t) with t = gamma D is then off by 16 t exp(-t) units, at most 6. A `grace` of
    1 / (8 gamma) makes that 16 (t + 1/8) exp(-t), at most 7, and spares most close pairs.
    """
    cdef Py_ssize_t d = tiler.n_features, n = tiler.n_columns, j
    cdef const real* norms = <const real*>tiler.norms
    cdef real grace = <real>(0.125 / tiler.spec.gamma if tiler.spec.formula == EXPONENTIAL else 0)
    cdef int n_unsound = 0
    cdef uint64_t n_wide = 0
    cdef DoubleBits flag
    for j in range(n):
        row[j] = (norm + norms[j]) - <real>2 * row[j]
        if real is float:
            n_unsound += not row[j] > least_sound(norm + norms[j], grace)
        else:  # SSE2 cannot count comparisons of doubles, but it can shift the one bit of 2.0
            flag.value = 0.0 if row[j] > least_sound(norm + norms[j], grace) else 2.0
            n_wide += flag.bits >> 62
    n_unsound, j = n_unsound + <int>n_wide, 0
    while n_unsound and j < n:
        if not row[j] > least_sound(norm + norms[j], grace):
            row[j] = reduce_pair(<SqEuclidean>NULL, x, <const real*>tiler.columns + j * d, d)
            n_unsound -= 1
        j += 1


cdef void fill_tile(
    const Tiler* tiler, const real* rows, Py_ssize_t m, real* out, Py_ssize_t ld,
) noexcept nogil:
    """Write the kernel values of m <= TILE of the current rows against the current columns."""
    cdef Py_ssize_t d = tiler.n_features, n = tiler.n_columns, i
    cdef real* reduced = <real*>tiler.reduced
    cdef const real* x
    cdef const int* starts
    cdef real norm
    if tiler.method == SKIPPING:
        starts = tiler.starts + (rows - <const real*>tiler.rows) // d
        multiply_unusual(tiler, starts, m, reduced)
        for i in range(m):
            x = <const real*>tiler.values + starts[i]
            norm = reduce_pair(<Dot>NULL, x, x, starts[i + 1] - starts[i])
            expand_distances(tiler, rows + i * d, norm, reduced + i * TILE)
            apply_formula(&tiler.spec, reduced + i * TILE, n, out + i * ld)
    elif tiler.method == BLAS:
        gemm(True, m, n, d, rows, d, <const real*>tiler.columns, d, <real>0, reduced, TILE)
        for i in range(m):
            if tiler.spec.reduction == SQEUCLIDEAN:
                x = rows + i * d
                expand_distances(tiler, x, reduce_pair(<Dot>NULL, x, x, d), reduced + i * TILE)
            apply_formula(&tiler.spec, reduced + i * TILE, n, out + i * ld)
    elif tiler.spec.reduction == DOT:
        fill_directly(<Dot>NULL, tiler, rows, m, out, ld)
    elif tiler.spec.reduction == SQEUCLIDEAN:
        fill_directly(<SqEuclidean>NULL, tiler, rows, m, out, ld)
    elif tiler.spec.reduction == MANHATTAN:
        fill_directly(<Manhattan>NULL, tiler, rows, m, out, ld)
    else:
        fill_directly(<Sobolev>NULL, tiler, rows, m, out, ld)
