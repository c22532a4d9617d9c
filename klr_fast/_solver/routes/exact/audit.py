"""Checking in float64 a model that was fitted in float32.

The constants that bound rounding errors are measured, not proved: `python -m tools.check_float32`
prints the worst case beside each. The figures below are from 1,291 of its fits, most of them smooth
problems with noisy labels and a large C. A is a model's coefficients and G its dual point, and a
unit is the precision times |A - G|^2.
"""

import numpy as np

from klr_fast._solver.problem import Expansion
from klr_fast._solver.routes.exact.growth import ExactState
from klr_fast._solver.routes.exact.workspace import Workspace
from klr_fast._typing import Array

# Rows at which the model's scores are checked.
_N_PROBES = 64
# Rows from which the objective is first estimated, and the standard errors that are allowed for. A
# normal error exceeds four of them once in 16,000 times.
_N_SAMPLED, _SIGMAS = 256, 4
# The solver's gap is a^2 / 2 for a norm a that has an error e, and for any t > 0,
# (a + e)^2 <= (1 + t) a^2 + (1 + 1 / t) e^2. This is t = 0.2; the next two allow for e.
_WIDENING = 1.2
# A descent may stray along directions whose norms are mostly rounding, which leaves A far from
# G. Outside the pivots' span, the widened gap then missed up to 950 units. The tail is long,
# so the margin is wide.
_CEILING = 6000
# Small pivots magnify the rounding of G @ L. Within their span, the root of what the widened gap
# missed was up to 6 times the precision times |G| over the least pivot.
_MAGNIFIED = 10
# A gap that is measured by a float32 product with K was off by about one unit at most.
_PRODUCT_UNITS = 4
# A gap that cannot harm the probabilities, over the square of the permitted move: 5e-4 at the
# default tol. A gap grows with the square of the error, and by that law no fit would have had a
# probability off by 1e-3 below 14,600.
_HARMLESS = 5600
# The ceiling is far above the usual error, so it spares a pass up to this many times what is
# harmless. By the same law, no fit would have had a probability off by 1e-3 below 14 times.
_TRUSTED = 5


def _recount(
    work: Workspace, model: Expansion, scores: Array, G: Array, room: float, seed: int
) -> tuple[float, float]:
    """Return the penalty in float64 plus the loss's error, and a margin of at most `room`.

    Both are sums of the scores' errors over the rows. The errors are correlated, so the largest
    terms alone would mislead. Every row has a chance to be drawn, in proportion to its factor.
    """
    half = np.zeros(scores.shape)
    half[:, model.support] = model.coef / 2
    factors = half - G
    size, uniform = np.linalg.norm(factors, axis=0), np.random.default_rng(seed).random(work.n)
    rate, errors = _N_SAMPLED / (size.sum() + 1e-100), np.full(work.n, np.nan)
    while True:
        drawn = uniform < rate * size
        new = np.flatnonzero(drawn & np.isnan(errors))
        if len(new):
            exact = work.values(model, new)
            errors[new] = np.einsum("ci,ci->i", factors[:, new], exact - scores[:, new])
        chance = np.minimum(rate * size[drawn], 1)
        terms = errors[drawn] / chance
        margin = _SIGMAS * float(np.sqrt(terms**2 @ (1 - chance)))
        if not margin > room:
            return float(np.vdot(half, scores) + terms.sum()), margin
        rate *= 2


def _hidden_gap(work: Workspace, state: ExactState, model: Expansion, G: Array) -> float:
    """Allow for what rounding hid from the gap, which is half the squared norm of (A - G) @ K.

    It is infinite if that could harm the predictions.
    """
    noise, settings, difference = state.basis.noise, state.settings, -G
    difference[:, model.support] += model.coef
    unit = noise * float(np.vdot(difference, difference))
    least_pivot = state.basis.factor.diagonal().min()
    magnified = float(_MAGNIFIED * noise * np.linalg.norm(G) / least_pivot) ** 2
    ceiling = _CEILING * unit + magnified
    harmless = _HARMLESS * settings.small_move**2 if state.loss.probabilistic else np.inf
    slight = state.gap / 10  # beside what the stopping rule has accepted
    # Half of what `tol` has left is kept for the objective's margin.
    fits = ceiling <= (settings.tol * state.point.objective - state.gap) / 2
    if state.halted or (fits and _CEILING * unit <= max(_TRUSTED * harmless, slight)):
        return ceiling
    state.progress.n_products += 1
    product = work.matrix.times(difference.astype(work.dtype), lambda _: None)
    measured = abs(float(np.vdot(difference, product))) / 2 + _PRODUCT_UNITS * unit
    return measured if measured <= max(harmless, slight) else np.inf


def audit(
    work: Workspace, state: ExactState, total_weight: float, model: Expansion, scores: Array
) -> tuple[float, float] | None:
    """Measure what float32 did to a model; return its objective and a gap that allows for it.

    Returns None if the model needs float64.
    """
    point, loss = state.point, state.loss
    # Rounding is worst far from the origin and beside large coefficients.
    far = np.einsum("ij,ij->i", work.points, work.points).argpartition(-4)[-4:]
    assert model.support is not None
    heavy = model.support[np.abs(model.coef).max(axis=0).argsort()[-4:]]
    probes = np.concatenate([far, heavy, np.linspace(0, work.n - 1, _N_PROBES - 8, dtype=int)])
    errors = np.abs(work.values(model, probes) - scores[:, probes])
    if errors.max() > 2 * state.settings.small_move:  # a probability moves by a quarter of that
        return None
    typical = float(np.sqrt(np.mean(errors[:, 8:] ** 2)))
    # The gap feels the errors in second order, through the loss's curvature. The probes' typical
    # error is doubled since they are few.
    total = point.C * total_weight * (1 if loss.probabilistic else loss.max_curvature * state.k)
    G = point.C * state.basis.dual_point()
    second_order = total * (2 * typical) ** 2 / 2
    gap = _WIDENING * state.gap + second_order + _hidden_gap(work, state, model, G)
    if gap == np.inf or gap > state.settings.tol * point.objective >= state.gap:
        return None
    if state.settings.for_scoring:
        return point.objective, gap
    # The objective feels them in first order. Its margin stays just within what `tol` leaves.
    room = abs(state.settings.tol * point.objective - gap) * 0.99
    rest, margin = _recount(work, model, scores, G, room, state.settings.seed)
    return point.C * point.loss + rest, gap + margin
