"""Minimising in a given basis, and the rule that says when to stop."""

from collections.abc import Callable

import numpy as np

from klr_fast._solver import block as blocks
from klr_fast._solver import descent
from klr_fast._solver.basis import Basis
from klr_fast._solver.descent import Point
from klr_fast._solver.precondition import Preconditioner
from klr_fast._solver.problem import Expansion, Observer, Progress, Settings, Status
from klr_fast._typing import Array

# L-BFGS-B steps in a round, after which the preconditioner is made anew.
_ROUND = 10
# Once the loss has changed by this factor, so has the curvature, and the round ends early.
# Anything from 1.5 to 2.5 is about as fast.
_STALE = 2
# So it has, too, once a prediction has moved this far.
_STALE_MOVE = 0.15
# The gap's goal follows the objective only up to this much for each row.
_OBJECTIVE_PER_ROW = 20
#: Entries of L up to which a problem is polished.
TINY = 4000


class Solver:
    """Minimises C * loss + penalty in a basis. `export` turns its coefficients into a model."""

    def __init__(
        self,
        basis: Basis,
        k: int,
        settings: Settings,
        max_hessian: int,
        observer: Observer,
        progress: Progress,
        export: Callable[[Array], Expansion],
    ) -> None:
        self.basis, self.k, self.settings, self.max_hessian = basis, k, settings, max_hessian
        self.observer, self.export, self.loss = observer, export, settings.loss
        self.point = Point(np.zeros((k, 1 + basis.size)), np.inf, 0, np.zeros(0), 1.0)
        self.gap = np.inf
        self.progress, self.converged = progress, False
        self._scaling: Preconditioner | None = None
        self._spare: Array | None = None
        self._scaled_at = np.inf
        self._effort = 1.0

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
        # A large C inflates the objective, but not the error that a probability may have.
        most = _OBJECTIVE_PER_ROW * self.basis.n_rows if self.loss.probabilistic else np.inf
        return self.settings.tol * min(self.point.objective, most)

    @property
    def is_tiny(self) -> bool:
        """Whether polishing is nearly free. It makes weights equal repeated rows to rounding."""
        return self.basis.n_rows * self.basis.size <= TINY

    def move_to(self, coef: Array, C: float) -> None:
        """Restart from `coef`, padded with zeros for the functions that it lacks."""
        padded = np.zeros((self.k, 1 + self.basis.size))
        padded[:, : coef.shape[1]] = coef
        self.basis.update_scores(self.loss, padded)
        self.point = descent.from_scores(self.basis, C, padded)
        self.change_C(C)

    def change_C(self, C: float) -> None:
        self.point, self._scaling, self.gap = self.point._replace(C=C), None, np.inf

    def try_start(self, coef: Array) -> None:
        """Move to a guess if it is better than the current point."""
        C = self.point.C
        with np.errstate(over="ignore", invalid="ignore"):
            better = (
                descent.evaluate(self.basis, self.loss, C, coef).objective < self.point.objective
            )
        if better:
            self.move_to(coef, C)

    def converge(self, outside: float = 0.0, polish: bool = False) -> None:
        """Descend until the stopping rule holds, where the basis misses at most `outside`.

        With `polish`, go on to rounding error.
        """
        n_idle = 0
        while n_idle < 2:
            before, gap = self.point.objective, self.gap
            goal = max(self.gap_goal - outside, self.gap_goal / 2) / (2 * before + 1e-300)
            self.descend(1e-2, min(goal, 1e-23) if polish else goal)
            moved = self._settle()
            self._set_gap(self.point.inside_gap + outside)
            if self._certify(moved if self.basis.shows_on_rows else np.inf) or self.halted:
                return
            n_idle = 0 if self._advanced(before, gap) else n_idle + 1
        if not self.basis.shows_on_rows:
            # Beside a column of huge values the gap cannot become small enough to bound the scores.
            self._certify(max(moved, self._next_move()))

    def _next_move(self) -> float:
        """Estimate how far a Newton step would move a new row within the data's range."""
        scaling = self._precondition()
        step = scaling.step(scaling.gradient(self.point.gradient))[:, 1:]
        sizes = np.max(list(self.basis.rows.each(blocks.largest_values)), axis=0)
        return float(np.linalg.norm(step * sizes, axis=1).max())

    def _advanced(self, objective: float, gap: float) -> bool:
        """Whether the objective or the gap has fallen from these by more than rounding."""
        noise = 1e-6 if self.basis.dtype.itemsize == 4 else 1e-13
        return self.gap < 0.8 * gap or self.point.objective < objective * (1 - noise)

    def _set_gap(self, gap: float) -> None:
        # No loss is negative, so the objective bounds its own excess.
        self.gap = min(gap, self.point.objective)
        self.observer.on_gap(self.point.objective, self.gap)

    def _certify(self, moved: float) -> bool:
        """Apply the stopping rule, and record whether it holds."""
        # A descent that was cut short moves little, however far it had to go.
        moved = np.inf if self.halted else moved
        settled = self.settings.is_settled(self.gap * self.basis.scale, moved)
        self.converged = bool(self.gap <= self.gap_goal and settled)
        return self.converged

    def _settle(self) -> float:
        """Finish the intercept, and return how far any prediction moved since the last call."""
        basis, coef = self.basis, self.point.coef
        if self.settings.fit_intercept:
            coef = descent.finish_intercept(basis, self.loss, coef)
            self.point = descent.from_scores(basis, self.point.C, coef)
        return self._mark()

    def _mark(self) -> float:
        self.basis.rows = self.basis.rows.map(blocks.with_mark, self.loss, self.point.coef[:, 0])
        moved = max(self.basis.rows.each(blocks.moved))
        if moved > _STALE_MOVE and self._scaled_at != self.point.loss and not self.loss.quadratic:
            self._scaling = None
        return moved

    def _precondition(self) -> Preconditioner:
        if self._scaling is None:
            fit_intercept, C = self.settings.fit_intercept, self.point.C
            self._scaling = Preconditioner(
                self.basis, self.loss, C, fit_intercept, self._effort, self.max_hessian, self._spare
            )
            self._scaled_at, self._spare = self.point.loss, self._scaling.factors
        return self._scaling

    def _is_stale(self) -> bool:
        near = self._scaled_at / _STALE <= self.point.loss <= self._scaled_at * _STALE
        return not (near or self.loss.quadratic)

    def descend(self, reduction: float, inside_share: float = np.inf) -> None:
        """Run rounds until the excess in the basis has shrunk by the factor `reduction`, and the
        gap there is at most `inside_share` of the objective, or until rounding stops them."""
        excess = descent.decrement(self.point, self._precondition())
        goal, best, n_idle, n_steps = reduction * excess, excess, 0, 0
        rounding = 100 * float(np.finfo(self.basis.dtype).eps) ** 2

        def reached() -> bool:
            objective = self.point.objective
            if excess <= rounding * objective:
                return True
            return excess <= goal and max(excess, self.point.inside_gap) <= inside_share * objective

        def should_stop(point: Point, estimate: float) -> bool:
            nonlocal excess, n_steps
            # Only a step beyond the limit halts the fit, so one that needs no more can converge.
            if self.progress.n_iter >= self.settings.max_iter:
                self.progress.halt = "max_iter"
                return True
            self.point, excess, n_steps = point, estimate, n_steps + 1
            self.progress.n_iter += 1
            if self.observer.on_step(point, lambda: self.export(point.coef)):
                self.progress.halt = "stopped"
            return self.halted or reached() or (n_steps >= 3 and self._is_stale())

        while not (self.halted or reached() or n_idle == 2):
            before, scaling, n_steps = self.point, self._precondition(), 0
            # With a diagonal part, a new preconditioner gains less than L-BFGS-B's lost history.
            length = int(_ROUND * self._effort * (4 if scaling.tail.size else 1))
            beyond = descent.run_round(self.basis, self.loss, scaling, before, length, should_stop)
            self.basis.update_scores(self.loss, self.point.coef)
            advanced = excess < 0.5 * best or self._advanced(before.objective, 0)
            # A sound preconditioner gains far more than 30-fold in a round. At 16 times the effort
            # its sample is as good as all rows.
            if not (self._is_stale() or reached()) and advanced and excess > 0.03 * best:
                self._effort = min(2 * self._effort, 16)
            if self._is_stale() or not reached():
                self._scaling = scaling = None  # type: ignore[assignment]
            if self.loss.kinked and beyond is not None and excess > 0.5 * best and not reached():
                # Steps die at the margin of a heavy row, whose curvature shows only beyond it.
                self.basis.update_scores(self.loss, beyond)
                self._precondition()
                self.basis.update_scores(self.loss, self.point.coef)
            best, n_idle = min(best, excess), 0 if advanced else n_idle + 1
