"""The state of a fit in one basis: minimising there, and the rule that says when to stop."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from klr_fast._rows import sweeps
from klr_fast._solver import accuracy, tuning
from klr_fast._solver.basis.basis import Basis
from klr_fast._solver.descent.intercept import optimise_intercept
from klr_fast._solver.descent.lbfgs import newton_decrement, run_round
from klr_fast._solver.descent.point import Point, evaluate, from_scores
from klr_fast._solver.descent.preconditioner import Preconditioner
from klr_fast._solver.problem import Expansion, Observer, Problem, Progress, Status
from klr_fast._typing import Array

B = TypeVar("B", bound=Basis)


class State(Generic[B]):
    """The current model and what is known of it. `export` turns its coefficients into a model."""

    def __init__(
        self,
        problem: Problem,
        basis: B,
        max_hessian: int,
        observer: Observer,
        progress: Progress,
        export: Callable[[Array], Expansion],
    ) -> None:
        self.loss, self.settings, self.k = problem.loss, problem.settings, problem.k
        self.basis, self.max_hessian = basis, max_hessian
        self.observer, self.progress, self.export = observer, progress, export
        self.point = Point(np.zeros((self.k, 1 + basis.size)), np.inf, 0, np.zeros(0), 1.0)
        self.gap, self.converged = np.inf, False
        self._preconditioner: Preconditioner | None = None
        #: The loss at which the preconditioner was made, and the factor on the size of its sample.
        self._preconditioned_at, self._sample_factor = np.inf, 1.0

    @property
    def halted(self) -> bool:
        return self.progress.halt is not None

    @property
    def status(self) -> Status:
        if self.converged and self.progress.halt != "stopped":
            return "converged"
        return self.progress.halt or "stalled"

    @property
    def gap_goal(self) -> float:
        objective = self.point.objective
        if self.loss.probabilistic:
            objective = min(objective, accuracy.OBJECTIVE_PER_ROW * self.basis.n_rows)
        reserve = accuracy.FLOAT32_RESERVE * self.basis.is_float32
        return self.settings.tol * objective * (1 - reserve)

    @property
    def is_tiny(self) -> bool:
        return self.basis.n_rows * self.basis.size <= accuracy.POLISHED_ENTRIES

    # Moving the model.

    def move_to(self, coef: Array, C: float) -> None:
        """Restart from `coef`, padded with zeros for the functions that it lacks."""
        padded = np.zeros((self.k, 1 + self.basis.size))
        padded[:, : coef.shape[1]] = coef
        self.basis.update_scores(self.loss, padded)
        self.point = from_scores(self.basis, C, padded)
        self._preconditioner, self.gap, self.converged = None, np.inf, False

    def refresh(self) -> None:
        """Evaluate the same coefficients again, after a small change of the rows' scores."""
        self.basis.update_scores(self.loss, self.point.coef)
        self.point = from_scores(self.basis, self.point.C, self.point.coef)

    def set_C(self, C: float) -> None:
        if self.point.C != C:
            self.point, self._preconditioner = self.point._replace(C=C), None
        self.gap, self.converged = np.inf, False

    def try_start(self, coef: Array) -> None:
        """Move to a guess if it is better than the current point."""
        with np.errstate(over="ignore", invalid="ignore"):
            objective = evaluate(self.basis, self.loss, self.point.C, coef).objective
        if objective < self.point.objective:
            self.move_to(coef, self.point.C)

    def append_functions(self, negative_gradient: Array) -> None:
        """Give zero coefficients to functions that have joined the basis, with this gradient."""
        self.point = self.point._replace(
            coef=np.hstack([self.point.coef, np.zeros(negative_gradient.shape)]),
            negative_gradient=np.hstack([self.point.negative_gradient, negative_gradient]),
        )
        if not (self._preconditioner and self._preconditioner.extend()):
            self._preconditioner = None

    def drop_preconditioner(self) -> None:
        self._preconditioner = None

    # The stopping rule.

    def set_gap(self, gap: float) -> None:
        # No loss is negative, so the objective bounds its own excess.
        self.gap = min(gap, self.point.objective)
        self.observer.on_gap(self.point.objective, self.gap)

    def measure_move(self) -> float:
        """Return how far any prediction has moved since the last call."""
        intercept = self.point.coef[:, 0]
        self.basis.update(sweeps.with_checkpoint, self.loss, intercept, accuracy.SCORE_SHARE)
        moved = max(self.basis.rows.each(sweeps.moved))
        aged = self._preconditioned_at != self.point.loss and not self.loss.quadratic
        if aged and moved > tuning.STALE_MOVE:
            self._preconditioner = None
        return moved

    def make_dual_feasible(self) -> float:
        """Optimise the intercept, so that the residuals give a dual point; then `measure_move`."""
        if self.settings.fit_intercept:
            coef = optimise_intercept(self.basis, self.loss, self.point.coef)
            self.point = from_scores(self.basis, self.point.C, coef)
        return self.measure_move()

    def certify(self, moved: float) -> bool:
        """Apply the stopping rule, and record whether it holds."""
        # A descent that was cut short moves little, however far it had to go.
        moved = np.inf if self.halted else moved
        settled = self.settings.is_settled(self.gap * self.basis.scale, moved)
        self.converged = bool(self.gap <= self.gap_goal and settled)
        return self.converged

    def has_advanced(self, objective: float, gap: float) -> bool:
        """Whether the objective or the gap has fallen from these by more than rounding."""
        noise = 1e-6 if self.basis.is_float32 else 1e-13
        return self.gap < 0.8 * gap or self.point.objective < objective * (1 - noise)

    # Minimising.

    def converge(self, outside: float = 0.0, polish: bool = False) -> None:
        """Minimise until the stopping rule holds, given a bound on the gap `outside` the basis.

        With `polish`, go on to rounding error.
        """
        n_idle = 0
        while n_idle < 2:
            before = self.point.objective, self.gap
            goal = max(self.gap_goal - outside, self.gap_goal / 2) / (2 * before[0] + 1e-300)
            self.minimise(tuning.REDUCTION, min(goal, 1e-23) if polish else goal)
            moved = self.make_dual_feasible()
            self.set_gap(self.point.inside_gap + outside)
            if self.certify(moved if self.basis.scores_determine_model else np.inf) or self.halted:
                return
            n_idle = 0 if self.has_advanced(*before) else n_idle + 1
        if not self.basis.scores_determine_model:
            # Beside a column of huge values the gap cannot become small enough to bound the scores.
            self.certify(max(moved, self._next_move()))

    def _next_move(self) -> float:
        """Estimate how far a Newton step would move a new row within the data's range."""
        preconditioner = self._precondition()
        step = preconditioner.step(preconditioner.gradient(self.point.gradient))[:, 1:]
        sizes = np.max(list(self.basis.rows.each(sweeps.largest_values)), axis=0)
        return float(np.linalg.norm(step * sizes, axis=1).max())

    def _precondition(self) -> Preconditioner:
        if self._preconditioner is None:
            options = self.settings.fit_intercept, self._sample_factor, self.max_hessian
            self._preconditioner = Preconditioner(self.basis, self.loss, self.point.C, *options)
            self._preconditioned_at = self.point.loss
        return self._preconditioner

    def _precondition_at(self, coef: Array) -> None:
        """Take the curvature from beyond the current point.

        A heavily weighted row just outside the hinge's margin has no curvature, so the
        preconditioner ignores it, and every step ends where it crosses the margin.
        """
        self.basis.update_scores(self.loss, coef)
        self._precondition()
        self.basis.update_scores(self.loss, self.point.coef)

    def _is_stale(self) -> bool:
        """Whether the loss, and with it the curvature, has changed since the preconditioner."""
        then, factor = self._preconditioned_at, tuning.STALE_LOSS
        return not (self.loss.quadratic or then / factor <= self.point.loss <= then * factor)

    def _accept(self, point: Point) -> None:
        """Take a step of L-BFGS-B, unless it is one too many."""
        # Only a step beyond the limit halts the fit, so one that needs no more can converge.
        if self.progress.n_iter >= self.settings.max_iter:
            self.progress.halt = "max_iter"
            return
        self.point = point
        self.progress.n_iter += 1
        values = point.objective, point.loss, point.correct
        if self.observer.on_step(*values, lambda: self.export(point.coef)):
            self.progress.halt = "stopped"

    def minimise(self, reduction: float, inside_share: float = np.inf) -> None:
        """Run rounds of L-BFGS-B until the excess in the basis has shrunk by the factor `reduction`
        and the gap there is at most `inside_share` of the objective, or rounding stops them."""
        excess = newton_decrement(self.point, self._precondition())
        goal, best, n_idle, n_steps = reduction * excess, excess, 0, 0
        rounding = 100 * float(np.finfo(self.basis.dtype).eps) ** 2

        def reached() -> bool:
            objective = self.point.objective
            if excess <= rounding * objective:
                return True
            return excess <= goal and max(excess, self.point.inside_gap) <= inside_share * objective

        def should_stop(point: Point, decrement: float) -> bool:
            nonlocal excess, n_steps
            self._accept(point)
            excess, n_steps = decrement, n_steps + 1
            return self.halted or reached() or (n_steps >= 3 and self._is_stale())

        while not (self.halted or reached() or n_idle == 2):
            before, n_steps = self.point, 0
            # With a diagonal part, a new preconditioner gains less than L-BFGS-B's lost history.
            length = (
                tuning.ROUND * self._sample_factor * (4 if self._precondition().tail.size else 1)
            )
            overshoot = run_round(
                self.basis, self.loss, self._precondition(), before, int(length), should_stop
            )
            self.basis.update_scores(self.loss, self.point.coef)
            advanced = excess < 0.5 * best or self.has_advanced(before.objective, 0)
            stale, unfinished = self._is_stale(), not reached()
            if unfinished and not stale and advanced and excess > tuning.SLOW_ROUND * best:
                self._sample_factor = min(2 * self._sample_factor, tuning.MOST_SAMPLE_FACTOR)
            if stale or unfinished:
                self._preconditioner = None
            if self.loss.kinked and overshoot is not None and unfinished and excess > 0.5 * best:
                self._precondition_at(overshoot)
            best, n_idle = min(best, excess), 0 if advanced else n_idle + 1
