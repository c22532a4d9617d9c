"""What the residual diagonal says about the gap outside the basis, without a pass."""

import numpy as np

from klr_fast._solver import accuracy, tuning
from klr_fast._solver.basis import pivots
from klr_fast._solver.basis.growing import GrowingBasis
from klr_fast._solver.descent.state import State
from klr_fast._solver.plan import cost
from klr_fast._typing import Array


def unspanned(state: State[GrowingBasis]) -> Array:
    """Return G / C less its part along the directions. What is left shrinks with the gap."""
    spanned = state.basis.direction_coef(state.point.negative_gradient[:, 1:])
    return state.basis.dual_point() - spanned


def outside_gap_and_trace(
    state: State[GrowingBasis], U: Array | None = None
) -> tuple[float, float]:
    """Bound the gap outside the basis, and return the trace of the loss's Hessian out there.

    The bound is tighter if U is `unspanned`.
    """
    basis, C = state.basis, state.point.C
    noise = basis.noise * accuracy.HIDDEN_UNITS[basis.dtype.itemsize]
    sums, trace = basis.rows.sum(pivots.outside_sums, state.loss, U, noise)
    return float(np.square(C * sums).sum()) / 2, C * float(trace.max())


def negligible(state: State[GrowingBasis]) -> float:
    """An outside gap so small that it can neither matter in the gap nor move a prediction."""
    # A score moves by at most sqrt(2 gap d), for a residual diagonal d.
    share = accuracy.NEW_ROW_RESIDUAL * max(state.basis.largest_residual, 1e-16)
    reach = state.basis.scale * min(1, share)
    return min(state.gap_goal / 4, state.settings.small_move**2 / (2 * reach + 1e-300))


def reduction(state: State[GrowingBasis], trace: float) -> float:
    """How far to shrink the excess in the basis: as far as a pass will shrink that outside."""
    top = cost.top_eigenvalue(trace, state.basis.n_pivots)
    return min(tuning.REDUCTION, max(1e-5, (top / 4) ** 2))
