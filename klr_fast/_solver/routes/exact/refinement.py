"""Iterative refinement, for a part of the dual point that is too small to join the basis.

Its norm is then mostly the error of the kernel's values, but its values R are still right for the
matrix as it is. The optimum holds that part of the dual point in full, so the model takes it in
full. Only the loss's curvature along the change is then left of the gap outside the basis, which is
of second order in that error.
"""

import numpy as np

from klr_fast._rows import sweeps
from klr_fast._solver import accuracy, tuning
from klr_fast._solver.basis.growing import Outside
from klr_fast._solver.routes.exact.growth import ExactState, Passes, outside_direction, times_kernel
from klr_fast._typing import Array


def size_of_move(state: ExactState, change: Array | None) -> float:
    """How far this change of the scores can move a prediction."""
    if change is None:
        return 0.0
    return float(np.abs(change).max()) * state.loss.slope


def is_needed(state: ExactState, outside: Outside) -> bool:
    """Whether a pass could add no direction, although what it found matters."""
    if outside.leftover is None or outside.values.size:
        return False
    moves = size_of_move(state, outside.leftover) > state.settings.small_move
    return moves or outside.gap > state.gap_goal / 2


def inside_share(state: ExactState) -> float:
    """Refinement's goal for the gap within the basis, over the objective: a tenth of the total."""
    return state.gap_goal / (10 * state.point.objective + 1e-300)


def refine(state: ExactState, U: Array, outside: Outside, inside: float) -> Passes[None]:
    """Finish a fit whose last pass, of U, found `outside` at a point with this `inside` gap."""
    basis, R = state.basis, outside.leftover
    assert R is not None
    # Without refinement the measured gap says nothing, and its ceiling is all that is known.
    ceiling = accuracy.LEAST_DIRECTION_UNITS / 2 * basis.noise * basis.scale * float(np.vdot(U, U))
    state.set_gap(inside + max(ceiling, outside.gap))
    coef, gap = state.point.coef, state.gap
    yield from _iterate(state, U, R, inside)
    # The steps can diverge, so a model that is not certified to be close is taken back.
    if not (state.converged or state.gap <= accuracy.REFINED_SHARE * state.point.objective):
        basis.set_remainder(None, None)
        state.move_to(coef, state.point.C)
        state.set_gap(gap)


def _iterate(state: ExactState, U: Array, R: Array, inside: float) -> Passes[None]:
    basis, old, worthwhile = state.basis, np.zeros(R.shape), state.gap
    while not basis.indefinite:
        square = basis.rows.sum(sweeps.weighted_square, R - old)
        gap = inside + state.point.C * state.loss.max_curvature * square / 2
        if not gap < worthwhile:
            return
        basis.set_remainder(U, R)
        state.refresh()
        state.minimise(tuning.REDUCTION, inside_share(state))
        moved = max(state.make_dual_feasible(), size_of_move(state, R - old))
        state.set_gap(gap)
        if state.certify(moved) or state.halted:
            return
        old, worthwhile, inside = R, 0.8 * gap, state.point.inside_gap
        U = outside_direction(state)
        R = basis.split(U, (yield from times_kernel(state, U)))[1]
