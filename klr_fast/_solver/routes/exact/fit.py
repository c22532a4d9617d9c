"""One exact fit along its values of C. It outlives a change of precision or of the diagonal."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast._rows import sweeps
from klr_fast._rows.rows import LocalRows
from klr_fast._rows.table import LocalTable
from klr_fast._solver import accuracy
from klr_fast._solver.basis.growing import GrowingBasis
from klr_fast._solver.descent.state import State
from klr_fast._solver.plan.cost import Costs
from klr_fast._solver.plan.plan import Plan
from klr_fast._solver.problem import Expansion, Observer, Problem, Progress, Result
from klr_fast._solver.routes.exact import bounds, growth, loop
from klr_fast._solver.routes.exact.audit import audit
from klr_fast._solver.routes.exact.growth import ExactState, Passes
from klr_fast._solver.routes.exact.workspace import Workspace
from klr_fast._typing import Array

#: Work that asks for passes as `Passes` does, and yields its results in between.
Run = Generator[Any, Any, None]


class ExactFit:
    """The problem's rows at the positions `kept`, or all of them, and how far its fit has come."""

    def __init__(
        self, problem: Problem, plan: Plan, kept: Array | None, observer: Observer
    ) -> None:
        self.problem, self.dense, self.kept, self.observer = problem, plan.dense, kept, observer
        assert isinstance(problem.table, LocalTable)
        self.targets, self.weight = problem.encoding(problem.table.y, problem.table.weight)
        if plan.weight is not None:
            self.targets, self.weight = (
                np.ascontiguousarray(self.targets[:, kept]),
                plan.weight[kept],
            )
        #: What is left to solve, and the work done towards the next result.
        self.stages, self.progress = problem.stages, Progress()
        #: The model to go on from, and the pivots that it was found with.
        self.guess = problem.guess
        self.pivots: Array | None = None
        #: The relative error in the kernel's values that the last run met.
        self.noise = 0.0

    def run(self, work: Workspace) -> Run:
        """Yield the results of the remaining stages, as far as the workspace allows."""
        state, costs = self._new_state(work)
        # Pivots that were chosen among rounding errors are of no use once a shift covers those.
        if growth.first_pivots(
            state, costs, self.stages[0][0], None if work.shift else self.pivots
        ):
            if self.guess is not None:
                yield from self._start_from(work, state, self.guess)
            yield from self._solve_stages(work, state, costs)
            if self.stages:
                self.guess, self.pivots = state.export(state.point.coef), state.basis.positions
        self.noise = state.basis.noise

    def _solve_stages(self, work: Workspace, state: ExactState, costs: Costs) -> Run:
        while self.stages:
            C, wanted = self.stages[0]
            compensated = self._prepare(work, state, C)
            polish = self.dense or (state.is_tiny and not state.settings.for_scoring)
            if not (yield from loop.solve(state, costs, polish)):
                return
            if wanted:
                if (result := self._result(work, state)) is None:
                    return
                yield replace(result, compensated=compensated)
                self.progress = state.progress = Progress()
            del self.stages[0]

    def _new_state(self, work: Workspace) -> tuple[ExactState, Costs]:
        problem, k = self.problem, self.problem.k
        rows = LocalRows.of(work.points, self.targets, self.weight, problem.settings.seed)
        basis = GrowingBasis(rows, work.n, work.kernel, work.dtype, work.memory)

        def export(coef: Array) -> Expansion:
            return self._for_user(self._expansion(work, basis, coef, basis.remainder))

        state = State(problem, basis, work.memory.max_hessian, self.observer, self.progress, export)
        one_pass = work.matrix.cost(k * work.n_fits) / work.n_fits
        one_value = work.kernel.cost(work.points)
        return state, Costs(
            work.n, k, one_pass, one_value, basis.entry_cost, problem.loss.quadratic
        )

    def _start_from(self, work: Workspace, state: ExactState, guess: Expansion) -> Passes[None]:
        A, support = None, guess.support
        if support is not None and len(support):
            support = support if self.kept is None else np.searchsorted(self.kept, support)
            if support.max() < work.n and _are_equal(work.X[support], guess.centres):
                A = np.zeros((len(guess.coef), work.n))
                A[:, support] = guess.coef
        return growth.start_from(state, A, partial(work.values, guess), guess.intercept)

    def _prepare(self, work: Workspace, state: ExactState, C: float) -> bool:
        """Set the state up for this C, and return whether the weights undo a shift.

        Ridge solves (K + 1 / (C s)) a = y, so what K has gained can be taken from 1 / (C s).
        """
        compensated = False
        if state.basis.remainder is not None:
            state.basis.set_remainder(None, None)
            state.refresh()
        if work.shift and state.loss.quadratic:
            left = 1 - C * self.weight * work.shift
            compensated = bool(left.min() > accuracy.LEAST_PENALTY_LEFT)
            state.basis.update(
                sweeps.with_weight, self.weight / left if compensated else self.weight
            )
            state.move_to(state.point.coef, C)
        state.set_C(C)
        return compensated

    def _expansion(
        self, work: Workspace, basis: GrowingBasis, coef: Array, outside: Array | None
    ) -> Expansion:
        A = basis.dual_coef(coef[:, 1:], outside)
        used = np.count_nonzero(A, axis=0) + self.problem.settings.for_scoring > 0
        used[0] |= not used.any()
        support = np.flatnonzero(used)
        centres = work.X if used.all() else work.X[support]
        return Expansion(np.ascontiguousarray(A[:, support]), centres, coef[:, 0].copy(), support)

    def _for_user(self, model: Expansion) -> Expansion:
        """Give the support as positions among all of the problem's rows."""
        return model if self.kept is None else replace(model, support=self.kept[model.support])

    def _result(self, work: Workspace, state: ExactState) -> Result | None:
        """Return the state's result, or None if the audit finds that it needs float64."""
        point, basis = state.point, state.basis
        outside = basis.remainder
        # Outside the pivots the optimum is G @ K, and with no curvature there, G is final.
        by_pivots = self.dense and outside is None and not (state.halted or basis.n_directions)
        if by_pivots and bounds.outside_gap_and_trace(state)[1] < accuracy.NO_CURVATURE:
            outside = point.C * basis.dual_point()
        model = self._expansion(work, basis, point.coef, outside)
        scores = basis.rows.joined(sweeps.scores)
        values: tuple[float, float] | None = point.objective + basis.remainder_penalty, state.gap
        if basis.is_float32:
            values = audit(work, state, float(self.weight.sum()), model, scores)
        return values and Result(
            self._for_user(model),
            *values,
            point.loss,
            state.status,
            self.progress,
            "exact",
            work.memory.planned_bytes,
            work.dtype.name,
            work.shift,
            scores=scores + point.coef[:, :1],
        )


def _are_equal(X: Any, Y: Any) -> bool:
    return sparse.issparse(X) == sparse.issparse(Y) and not (X != Y).sum()
