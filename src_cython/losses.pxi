# The losses, on at most ROWS rows at a time. Each turns scores (k x ROWS) into residuals, in
# place, and writes each row's loss. A residual is minus the loss's derivative by the score.
# Class targets are 1 for the row's class and 0 elsewhere.

from libc.math cimport NAN

cdef enum Loss:
    LOGISTIC, SOFTMAX, SQUARED_HINGE, SQUARED_ERROR

LOSSES = {
    "logistic": LOGISTIC, "softmax": SOFTMAX,
    "squared_hinge": SQUARED_HINGE, "squared_error": SQUARED_ERROR,
}

# Probabilities below exp(-60) are zero. Smaller ones would slow float32 products as subnormals.
cdef double LEAST_LOG_PROBABILITY = -60


cdef inline void logistic(double* z, const double* y, Py_ssize_t m, double* loss) noexcept nogil:
    cdef Py_ssize_t i
    cdef double sign, margin, odds, cutoff = LEAST_LOG_PROBABILITY
    for i in range(m):
        sign = 2 * y[i] - 1
        margin = sign * z[i]
        odds = decay(fabs(margin), 1.0, cutoff)
        loss[i] = log_one_plus(odds) - (margin if margin < 0 else 0)
        z[i] = sign * (1 if margin < 0 else odds) / (1 + odds)


cdef inline void softmax(
    double* z, const double* y, Py_ssize_t ld, Py_ssize_t k, Py_ssize_t m,
    const double* own, const double* rival, double* loss,
) noexcept nogil:
    # The other classes' terms are summed apart, so that 1 - p keeps its digits when p is near 1.
    cdef double top[ROWS]
    cdef double others[ROWS]
    cdef double inverse[ROWS]
    cdef double mine, cutoff = LEAST_LOG_PROBABILITY
    cdef Py_ssize_t c, i
    for i in range(m):
        top[i] = own[i] if own[i] > rival[i] else rival[i]
        others[i] = 0
    for c in range(k):
        for i in range(m):
            z[c * ROWS + i] = decay(top[i] - z[c * ROWS + i], 1.0, cutoff) * (1 - y[c * ld + i])
            others[i] += z[c * ROWS + i]
    for i in range(m):
        mine = decay(top[i] - own[i], 1.0, cutoff)
        inverse[i] = 1 / (mine + others[i])
        loss[i] = log_one_plus(others[i] + (mine - 1)) + (top[i] - own[i])
    for c in range(k):
        for i in range(m):
            z[c * ROWS + i] = (y[c * ld + i] * others[i] - z[c * ROWS + i]) * inverse[i]


cdef inline void squared_hinge(
    double* z, const double* y, Py_ssize_t m, double* loss,
) noexcept nogil:
    """Add one score's max(0, 1 - margin)^2."""
    cdef Py_ssize_t i
    cdef double sign, slack
    for i in range(m):
        sign = 2 * y[i] - 1
        slack = 1 - sign * z[i]
        slack = slack if slack > 0 else 0
        loss[i] += slack * slack
        z[i] = 2 * sign * slack


cdef inline void squared_error(
    double* z, const double* y, Py_ssize_t m, double* loss,
) noexcept nogil:
    """Add one score's (y - z)^2 / 2."""
    cdef Py_ssize_t i
    for i in range(m):
        z[i] = y[i] - z[i]
        loss[i] += 0.5 * z[i] * z[i]


cdef void evaluate_loss(
    Loss kind, double* z, const double* y, Py_ssize_t ld, const double* weight,
    Py_ssize_t k, Py_ssize_t m, double* totals,
) noexcept nogil:
    """Replace scores by residuals. Add the weighted loss to `totals` (2 x ROWS),
    and below it the weight of the rows that are classified correctly."""
    cdef double loss[ROWS]
    cdef double own[ROWS]
    cdef double rival[ROWS]
    cdef double score, other
    cdef Py_ssize_t c, i
    for i in range(m):
        loss[i] = 0
        own[i] = 0
        rival[i] = -1e300
    for c in range(k):
        for i in range(m):
            score = z[c * ROWS + i]
            own[i] += y[c * ld + i] * score
            other = score if y[c * ld + i] == 0 else -1e300
            rival[i] = other if other > rival[i] else rival[i]
    if k == 1:
        for i in range(m):
            totals[ROWS + i] += weight[i] * (y[i] if z[i] > 0 else 1 - y[i])
    else:
        for i in range(m):
            score = weight[i]
            totals[ROWS + i] += score if own[i] > rival[i] else 0

    if kind == LOGISTIC:
        logistic(z, y, m, loss)
    elif kind == SOFTMAX:
        softmax(z, y, ld, k, m, own, rival, loss)
    elif kind == SQUARED_HINGE:
        for c in range(k):
            squared_hinge(z + c * ROWS, y + c * ld, m, loss)
    elif kind == SQUARED_ERROR:
        for c in range(k):
            squared_error(z + c * ROWS, y + c * ld, m, loss)
    else:  # a loss that was listed without a branch must not pass for another
        for i in range(m):
            loss[i] = NAN
    for i in range(m):
        totals[i] += weight[i] * loss[i]
