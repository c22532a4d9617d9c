# The mathematics of the kernels. A kernel reduces a pair of rows to one number, feature by
# feature, and applies a formula to that. The names are those of klr_fast._primitives.spec.

from libc.math cimport fabs, fabsf, sqrt, sqrtf
from libc.string cimport memcpy

cdef enum Reduction:
    DOT, SQEUCLIDEAN, MANHATTAN, SOBOLEV

cdef enum Formula:
    IDENTITY, EXPONENTIAL, POLYNOMIAL, MATERN_1, MATERN_3, MATERN_5

REDUCTIONS = {"dot": DOT, "sqeuclidean": SQEUCLIDEAN, "manhattan": MANHATTAN, "sobolev": SOBOLEV}
FORMULAS = {
    "identity": IDENTITY, "exponential": EXPONENTIAL, "polynomial": POLYNOMIAL,
    "matern_1": MATERN_1, "matern_3": MATERN_3, "matern_5": MATERN_5,
}

cdef struct Spec:
    Reduction reduction
    Formula formula
    double gamma
    double coef0
    int degree
    double cutoff

# One pointer type per reduction: as a fused argument it makes Cython write a loop for each.
ctypedef char* Dot
ctypedef short* SqEuclidean
ctypedef int* Manhattan
ctypedef float* Sobolev

ctypedef fused reduction:
    Dot
    SqEuclidean
    Manhattan
    Sobolev


cdef Spec read_spec(spec, Py_ssize_t itemsize):
    # Below these exponents exp is subnormal, and `decay` cannot build it.
    cutoff = max(spec.cutoff, -87.0 if itemsize == 4 else -708.0)
    gamma = abs(spec.gamma)  # `decay` divides by it, so -0.0 must lose its sign
    return Spec(
        REDUCTIONS[spec.reduction], FORMULAS[spec.formula], gamma, spec.coef0, spec.degree, cutoff,
    )


cdef inline int neutral(reduction _) noexcept nogil:
    return reduction is Sobolev


cdef inline real merge(reduction _, real a, real b) noexcept nogil:
    if reduction is Sobolev:
        return a * b
    else:
        return a + b


cdef inline real term(reduction _, real x, real y) noexcept nogil:
    """What one feature contributes to the reduction."""
    if reduction is Dot:
        return x * y
    elif reduction is SqEuclidean:
        return (x - y) * (x - y)
    elif reduction is Sobolev:
        # 1 + B(|x - y| / 2) + B((x + y) / 2) with B(t) = t^2 - t + 1/6, multiplied out.
        return <real>(4.0 / 3) + <real>0.5 * (x * x + y * y) - (x if x > y else y)
    elif real is float:
        return fabsf(x - y)
    else:
        return fabs(x - y)


cdef inline real reduce_pair(
    reduction op, const real* x, const real* y, Py_ssize_t d,
) noexcept nogil:
    # Explicit lanes: a compiler may not reorder a floating-point sum by itself.
    cdef real wide[32]
    cdef real lanes[8]
    cdef real total = neutral(op)
    cdef Py_ssize_t j, done = 0
    if d >= 8:
        if d >= 32:
            for j in range(32):
                wide[j] = term(op, x[j], y[j])
            done = 32
            while done + 32 <= d:
                for j in range(32):
                    wide[j] = merge(op, wide[j], term(op, x[done + j], y[done + j]))
                done += 32
            for j in range(8):
                lanes[j] = merge(
                    op, merge(op, wide[j], wide[j + 8]), merge(op, wide[j + 16], wide[j + 24])
                )
        else:
            for j in range(8):
                lanes[j] = neutral(op)
        while done + 8 <= d:
            for j in range(8):
                lanes[j] = merge(op, lanes[j], term(op, x[done + j], y[done + j]))
            done += 8
        for j in range(4):
            lanes[j] = merge(op, lanes[j], lanes[j + 4])
        total = merge(op, merge(op, lanes[0], lanes[2]), merge(op, lanes[1], lanes[3]))
    for j in range(done, d):
        total = merge(op, total, term(op, x[j], y[j]))
    return total


cdef inline real root(real x) noexcept nogil:
    if real is float:
        return sqrtf(x)
    else:
        return sqrt(x)


cdef void apply_formula(
    const Spec* spec, const real* reduced, Py_ssize_t n, real* out,
) noexcept nogil:
    """Turn n reduced values into kernel values; `out` must not overlap them."""
    cdef Py_ssize_t j
    cdef int _
    cdef real gamma = <real>spec.gamma, coef0 = <real>spec.coef0, cutoff = <real>spec.cutoff
    cdef real t, scale, linear, square
    if spec.formula == IDENTITY:
        memcpy(out, reduced, n * sizeof(real))
    elif spec.formula == EXPONENTIAL:
        for j in range(n):
            out[j] = decay(reduced[j], gamma, cutoff)
    elif spec.formula == POLYNOMIAL:
        for j in range(n):
            out[j] = 1
        for _ in range(spec.degree):
            for j in range(n):
                out[j] *= gamma * reduced[j] + coef0
    else:
        # Matern: (1 + linear t + square t^2) exp(-t) with t^2 = 4 nu gamma |x - y|^2.
        scale = gamma * (2 if spec.formula == MATERN_1 else 6 if spec.formula == MATERN_3 else 10)
        linear = spec.formula != MATERN_1
        square = <real>(1.0 / 3) if spec.formula == MATERN_5 else 0
        for j in range(n):
            t = root(scale * reduced[j])
            t = t if t < <real>1e3 else <real>1e3  # or an infinite t would give inf * 0
            t = (<real>1 + t * (linear + t * square)) * decay(t, <real>1, cutoff)
            out[j] = t if t < <real>1 else <real>1
