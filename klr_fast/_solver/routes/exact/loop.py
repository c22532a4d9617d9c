"""The main loop: minimise in the basis, certify by the duality gap, and extend the basis."""

import numpy as np

from klr_fast._solver import accuracy, tuning
from klr_fast._solver.plan.cost import Costs
from klr_fast._solver.routes.exact import bounds, growth, refinement
from klr_fast._solver.routes.exact.growth import ExactState, Passes


def solve(state: ExactState, costs: Costs, polish: bool) -> Passes[bool]:
    """Minimise over the kernel's whole function space, from the current model.

    Returns False if that needs float64, or a shift of the kernel's diagonal.
    """
    _minimise_roughly(state)
    while True:  # Add pivots for as long as they cost less than the passes that they save.
        state.measure_move()
        bound, trace = bounds.outside_gap_and_trace(state)
        if bound <= bounds.negligible(state):
            if _converge_without_pass(state, bound, polish):
                return _is_final(state)
            bound, trace = bounds.outside_gap_and_trace(state)
        wanted = growth.pivots_wanted(state, costs, bound, trace)
        if wanted == state.basis.n_pivots:
            break
        if wanted is None or not (yield from growth.rebuild(state, costs, wanted)):
            return False
        state.minimise(bounds.reduction(state, bounds.outside_gap_and_trace(state)[1]))
    return (yield from _converge_by_passes(state, costs, bounds.reduction(state, trace)))


def _converge_by_passes(state: ExactState, costs: Costs, reduction: float) -> Passes[bool]:
    history = _History()
    while not history.is_stalled:
        # Certify and extend: one pass measures the gap outside the basis, and adds what closes it.
        before = state.point.objective
        state.make_dual_feasible()
        if _is_too_large_for_float32(state):
            return False
        inside = state.point.inside_gap
        U, outside = yield from growth.extend(state)
        history.outside_gaps.append(outside.gap)
        if history.calls_for_refinement(refinement.is_needed(state, outside), state, inside):
            yield from refinement.refine(state, U, outside, inside)
            break
        state.set_gap(inside + outside.gap)
        unresolved = refinement.size_of_move(state, outside.leftover)
        if state.certify(max(history.moved, unresolved)) or state.halted:
            break
        if state.basis.indefinite or history.is_diverging(state):
            return False
        # Minimise. The gap still holds afterwards, since the objective only falls.
        state.minimise(reduction, refinement.inside_share(state) if history.leftover else np.inf)
        history.record(state, before)
        moved = max(history.moved, unresolved)
        if state.certify(moved) or _certify_by_bound(state, moved):
            break
        if growth.is_crowded(state):
            yield from growth.compress(state, costs)
    return _is_final(state)


class _History:
    """What the passes so far say about the fit's progress."""

    def __init__(self) -> None:
        self.outside_gaps: list[float] = []
        #: How far the predictions are likely still to move.
        self.moved = np.inf
        #: Whether the last pass found only directions too small to add.
        self.leftover = False
        self._n_idle, self._best_gap = 0, np.inf

    @property
    def is_stalled(self) -> bool:
        # The gap of a slow fit falls unevenly, so it gets longer to show progress.
        return self._n_idle >= 3 + len(self.outside_gaps) // 4

    def is_diverging(self, state: ExactState) -> bool:
        return state.basis.is_float32 and state.gap > tuning.DIVERGENCE * self._best_gap

    def calls_for_refinement(self, leftover: bool, state: ExactState, inside: float) -> bool:
        """Refinement needs a dual point that is final within the basis, as after a full descent."""
        had_leftover, self.leftover = self.leftover, leftover
        return leftover and (
            had_leftover or inside <= max(state.gap_goal / 2, self.outside_gaps[-1])
        )

    def record(self, state: ExactState, objective_before: float) -> None:
        advanced = state.has_advanced(objective_before, self._best_gap)
        self._n_idle = 0 if advanced else self._n_idle + 1
        self._best_gap = min(self._best_gap, state.gap)
        # The moves form a geometric series, whose tail exceeds the last one if the rate is slow.
        rate = self._rate()
        self.moved = state.measure_move() * max(1, rate / (1 - rate))

    def _rate(self) -> float:
        """The share of the error that a recent pass has left. The gap falls as its square."""
        recent = self.outside_gaps[-max(tuning.RECENT_PASSES, len(self.outside_gaps) // 2) :]
        if len(recent) < 2 or not recent[0]:
            return 0.0
        return min(0.98, (min(recent[1:]) / recent[0]) ** (0.5 / (len(recent) - 1)))


def _minimise_roughly(state: ExactState) -> None:
    """Minimise while most of the gap lies in the basis, where it is cheapest to close."""
    for attempt in range(tuning.FIRST_DESCENTS):
        bound, trace = bounds.outside_gap_and_trace(state)
        if bound <= bounds.negligible(state) or (attempt and state.point.inside_gap <= bound):
            return
        if attempt:
            state.measure_move()  # which renews the preconditioner after a long move
        # A basis of pivots alone is likely to grow, so it gets no more than rough descents.
        state.minimise(
            bounds.reduction(state, trace) if state.basis.n_directions else tuning.REDUCTION
        )


def _converge_without_pass(state: ExactState, bound: float, polish: bool) -> bool:
    """Finish within the basis, and return whether the gap outside it has stayed negligible."""
    state.converge(bound, polish)
    bound = bounds.outside_gap_and_trace(state)[0]
    if bound > 2 * bounds.negligible(state) and not state.halted:
        state.converged = False
        return False
    state.set_gap(state.point.inside_gap + bound)
    if not (state.halted or (state.converged and state.gap <= state.gap_goal)):
        state.converge(bound, polish)
    return True


def _certify_by_bound(state: ExactState, moved: float) -> bool:
    """Once only the gap is left to show, a smooth problem's bound can stand in for a pass."""
    if moved > state.settings.small_move or state.basis.mean_residual >= tuning.SMOOTH_RESIDUAL:
        return False
    state.make_dual_feasible()
    bound = bounds.outside_gap_and_trace(state, bounds.unspanned(state))[0]
    state.set_gap(min(state.gap, state.point.inside_gap + bound))
    return state.certify(moved)


def _is_too_large_for_float32(state: ExactState) -> bool:
    if not state.basis.is_float32:
        return False
    G = state.basis.dual_point()
    return state.point.C**2 * np.einsum("ci,ci->c", G, G).max() > accuracy.FLOAT32_NORM**2


def _is_final(state: ExactState) -> bool:
    """Whether the fit has ended, and neither float64 nor a shift would take it further."""
    basis = state.basis
    curable = basis.is_float32 or basis.noise > accuracy.FOREIGN_NOISE
    return not (basis.indefinite or (curable and state.status == "stalled"))
