"""Growing the basis under a model: by pivots, and by the directions that passes find."""

from collections.abc import Callable, Generator
from typing import TypeVar

import numpy as np

from klr_fast._solver import accuracy, tuning
from klr_fast._solver.basis.growing import GrowingBasis, Outside
from klr_fast._solver.descent.state import State
from klr_fast._solver.plan.cost import Costs, pivots_without_pass
from klr_fast._solver.routes.exact import bounds
from klr_fast._typing import Array

T = TypeVar("T")
ExactState = State[GrowingBasis]
#: Work that needs passes. It yields row coefficients U and must be sent U @ K, so that several
#: fits can share each pass.
Passes = Generator[Array, Array, T]


def times_kernel(state: ExactState, U: Array) -> Passes[Array]:
    state.progress.n_products += 1
    return (yield U)


def outside_direction(state: ExactState) -> Array:
    """Return row coefficients that have the dual point's part outside the basis.

    They are smaller than the dual point itself, and so are their rounding errors.
    """
    return state.basis.for_pass(state.point.C * bounds.unspanned(state))


def extend(state: ExactState) -> Passes[tuple[Array, Outside]]:
    """Make a pass, and add the directions that would close the gap outside the basis."""
    U = outside_direction(state)
    outside = state.basis.add_directions(U, (yield from times_kernel(state, U)))
    state.append_functions(state.basis.dual_point() @ outside.values)
    return U, outside


def pivots_wanted(state: ExactState, costs: Costs, bound: float, trace: float) -> int | None:
    """Weigh more pivots against more passes. Returns None if float64 would be the faster way."""
    basis, r = state.basis, state.basis.n_pivots
    if state.halted or not r or (basis.complete and not basis.is_float32):
        return r
    # A fit ends at a few per cent of the gap's goal, and never below rounding error.
    objective = state.point.objective
    digits = np.log1p(50 * objective / max(state.gap_goal, 1e-15 * objective, 1e-300))
    wanted, cost = costs.best_size(r, trace, basis.decay, digits, bool(basis.n_directions))
    stuck = basis.complete or not basis.has_room
    if basis.is_float32 and stuck and wanted > 2 * r:
        return None
    if not basis.n_directions:
        goals = state.gap_goal / 4, bounds.negligible(state)
        enough = min(basis.n_rows, pivots_without_pass(r, basis.decay, bound, *goals))
        if basis.is_float32 and 2 * costs.growth(0, enough) < cost:
            return None
        if not basis.is_float32 and costs.growth(r, enough) < cost:
            wanted = min(int(enough), 4 * r + 32)
    return r if stuck else max(r, min(wanted, basis.memory.max_pivots))


def _add_pivots(state: ExactState, costs: Costs, n_pivots: int, by_curvature: bool) -> bool:
    """Grow to `n_pivots`, and return False if that shows the basis unfit for the problem."""
    basis, n_pivots = state.basis, min(n_pivots, state.basis.memory.max_pivots)
    while basis.n_pivots < n_pivots and basis.has_room and not basis.complete:
        basis.add_pivots(n_pivots, state.loss if by_curvature else None)
        state.observer.on_work("pivots", basis.n_pivots / n_pivots)
        if basis.is_float32:
            # float64 is complete with about four times the pivots, and then needs no pass.
            cheap = costs.growth(0, 4 * basis.n_pivots) < 1.5 * costs.one_pass
            if cheap and basis.mean_residual <= basis.floor:
                return False
        elif by_curvature and bounds.outside_gap_and_trace(state)[0] < bounds.negligible(state) / 2:
            break
    return not basis.indefinite


def _absorb(state: ExactState, A: Array) -> Passes[Array]:
    """Add the functions A @ K to the basis, and return their coefficients in it."""
    U = state.basis.for_pass(A)
    if U.any():
        state.basis.add_directions(U, (yield from times_kernel(state, U)))
    return state.basis.project(A)


def rebuild(state: ExactState, costs: Costs, n_pivots: int) -> Passes[bool]:
    """Grow to `n_pivots`, and keep of the directions only those of the current model.

    Returns False if the basis has proved unfit. The model is intact either way.
    """
    basis, coef = state.basis, state.point.coef
    n_old, A = basis.n_pivots, basis.direction_coef(coef[:, 1:])
    state.drop_preconditioner()
    basis.drop_directions()
    fit = _add_pivots(state, costs, n_pivots, by_curvature=True)
    coef = coef[:, : 1 + n_old]
    if A.any():
        coef = np.hstack([coef, (yield from _absorb(state, A))[:, n_old:]])
    state.move_to(coef, state.point.C)
    return fit


def is_crowded(state: ExactState) -> bool:
    """Whether more directions would cost more in sweeps than they save in passes, or not fit."""
    basis = state.basis
    most = min(basis.memory.max_directions, max(basis.n_pivots, 15 * state.k + 100))
    return basis.n_directions + state.k > most


def compress(state: ExactState, costs: Costs) -> Passes[None]:
    """Replace the directions by the current model's."""
    gap, before = state.gap, state.point.objective
    yield from rebuild(state, costs, state.basis.n_pivots)
    # The dual bound still holds, so the gap changes only as the objective has, by rounding.
    state.gap = gap + max(0, state.point.objective - before)


def first_pivots(state: ExactState, costs: Costs, C: float, old_pivots: Array | None) -> bool:
    """Start the basis, from another one's pivots if they are given, and set the model to zero.

    Returns False if the basis proves unfit.
    """
    basis = state.basis
    if old_pivots is not None:
        basis.adopt_pivots(old_pivots[: basis.memory.max_pivots])
    elif basis.n_rows > tuning.FEW_ROWS:
        if not _add_pivots(state, costs, tuning.BATCH, by_curvature=False):
            return False
    elif not basis.complete:
        # Smaller pivots than this would change the bound by less than the gap's goal. With very
        # few rows the basis is made complete, to be polished.
        floor = min(1e-8, state.settings.tol / (C * basis.n_rows * basis.scale))
        basis.add_pivots(basis.n_rows, None, floor * (basis.n_rows**2 > accuracy.POLISHED_ENTRIES))
    if not basis.indefinite:
        state.move_to(state.point.coef, C)
    return not basis.indefinite


def start_from(
    state: ExactState, A: Array | None, values: Callable[[Array], Array], intercept: Array
) -> Passes[None]:
    """Move to a guess if it is better than zero.

    The guess is taken whole from its row coefficients A, or else from its `values` at the pivots.
    """
    if not state.basis.size:
        return
    if A is None:
        W = state.basis.interpolate(values(state.basis.positions))
    else:
        W = yield from _absorb(state, A)
        state.move_to(state.point.coef, state.point.C)
    state.try_start(np.column_stack([intercept, W]))
