"""The exact problem: the basis grows by pivots and by passes until the gap is closed."""

from collections.abc import Callable, Generator
from typing import TypeVar

import numpy as np

from klr_fast._solver import block as blocks
from klr_fast._solver import descent, pacing, pivots
from klr_fast._solver.basis import GrowingBasis, Growth
from klr_fast._solver.problem import Expansion, Observer, Progress, Settings
from klr_fast._solver.solver import TINY, Solver
from klr_fast._typing import Array

T = TypeVar("T")
#: Work that needs passes. It yields row coefficients U and must be sent U @ K, so that several
#: fits can share each pass.
Passes = Generator[Array, Array, T]

# A descent shrinks the excess within the basis at least this far. Less would cost passes.
_REDUCTION = 0.01
# Descents before the first pass, at most: enough to bring a fit from zero near its optimum.
_FIRST_DESCENTS = 4
# Passes to watch before judging their rate.
_PATIENCE = 5
# The scores' float32 errors grow with |G|. In the worst fit of `python -m tools.check_float32`,
# they would move a probability by 1e-3 at a norm of 4,400.
_FLOAT32_NORM = 4000
# A gap that rises by this factor shows that rounding errors are steering the fit.
_ASTRAY = 20
# The share of the permitted gap that a float32 fit keeps back for its rounding errors.
_FLOAT32_RESERVE = 0.2
# Errors in a kernel's values above this share of its diagonal are not float64's own.
_FOREIGN_NOISE = 1e-9


def _rate(outsides: list[float]) -> float:
    """The share of the error that a recent pass has left, given the gaps that they found."""
    recent = outsides[-max(_PATIENCE, len(outsides) // 2) :]
    if len(recent) < 2 or not recent[0]:
        return 0.3
    return min(0.98, (min(recent[1:]) / recent[0]) ** (0.5 / (len(recent) - 1)))


class ExactSolver(Solver):
    """Minimises over the kernel's whole function space.

    A pass and a kernel value cost `pass_cost` and `value_cost` multiply-adds. `expand` makes a
    model of row coefficients and an intercept.
    """

    basis: GrowingBasis

    def __init__(
        self,
        basis: GrowingBasis,
        k: int,
        settings: Settings,
        pass_cost: float,
        value_cost: float,
        observer: Observer,
        progress: Progress,
        expand: Callable[[Array, Array], Expansion],
    ) -> None:
        # The closure must not hold the solver, or its basis would wait for the garbage collector.
        def export(coef: Array) -> Expansion:
            return expand(basis.dual_coef(coef[:, 1:], basis.remainder), coef[:, 0].copy())

        max_hessian = basis.allowance.max_hessian
        super().__init__(basis, k, settings, max_hessian, observer, progress, export)
        self.single = basis.dtype.itemsize == 4
        self.max_pivots = basis.allowance.max_pivots
        self.costs = pacing.Costs(
            basis.n_rows, k, pass_cost, value_cost, basis.entry_cost, self.loss.quadratic
        )
        self.n_passes = 0
        #: Whether float32 cannot keep the promise on this problem, or would be the slower way.
        self.needs_float64 = False
        #: The penalty of the model's part outside the basis, which `point` leaves out.
        self.outside_penalty = 0.0

    @property
    def needs_shift(self) -> bool:
        """Whether errors in the kernel's values keep the problem from being solved as it is."""
        noisy = not self.single and self.basis.noise > _FOREIGN_NOISE
        return self.basis.indefinite or (noisy and self.status == "stalled")

    @property
    def gap_goal(self) -> float:
        return super().gap_goal * (1 - _FLOAT32_RESERVE * self.single)

    @property
    def pivots_suffice(self) -> bool:
        """Whether no function was added, and next to no curvature is left outside the pivots."""
        return self.basis.size == self.basis.n_pivots and self._bound()[1] < 1e-3

    def start(
        self,
        C: float,
        guess: Callable[[Array], Array] | None,
        rows: Array | None,
        intercept: Array | float,
        old_pivots: Array | None,
    ) -> Passes[bool]:
        """Draw the first pivots, and start from a guess if that is better than zero.

        The guess is a function to evaluate at the landmarks, or coefficients of the `rows`. If it
        comes from another basis, that one's `old_pivots` hold it without loss.
        Returns False if the basis proves unfit before the fit can start.
        """
        basis = self.basis
        warm = guess is not None or rows is not None
        if old_pivots is not None:
            basis.adopt_pivots(old_pivots[: self.max_pivots])
        elif basis.n_rows > pivots.FEW_ROWS:
            self._grow(3 * pivots.BATCH if warm else pivots.BATCH, by_curvature=False)
        elif not basis.complete:
            # Smaller pivots than this would change the bound by less than the gap's goal. With
            # very few rows the basis is made complete, to be polished.
            floor = min(1e-8, self.settings.tol / (C * basis.n_rows * basis.scale))
            basis.add_pivots(basis.n_rows, None, floor * (basis.n_rows**2 > TINY))
        if self._must_leave:
            return False
        self.move_to(self.point.coef, C)
        if not (warm and basis.size):
            return True
        if rows is not None:
            W = yield from self._absorb(rows)
            self.move_to(self.point.coef, C)
        else:
            assert guess is not None
            W = basis.interpolate(guess(basis.positions))
        self.try_start(np.column_stack([np.broadcast_to(intercept, self.k), W]))
        return True

    @property
    def _must_leave(self) -> bool:
        return self.needs_float64 or self.basis.indefinite

    def reweigh(self, weight: Array) -> None:
        """Give the rows other weights, which are zero where the old ones were."""
        self.basis.rows = self.basis.rows.map(blocks.with_weight, weight)
        self.move_to(self.point.coef, self.point.C)

    def solve(self, C: float, polish: bool = False) -> Passes[None]:
        """Minimise at this C, from the current model. `polish` is as in `converge`."""
        if self.basis.remainder is not None:
            self._set_remainder(None, None)
        if self.point.C != C:
            self.change_C(C)
        self.converged = False
        self._descend_first()
        yield from self._extend_and_descend(polish)
        self.needs_float64 |= self.single and self.status == "stalled"

    def _extend_and_descend(self, polish: bool) -> Passes[None]:
        basis = self.basis
        outsides: list[float] = []
        n_idle, best_gap, unresolved, faint = 0, np.inf, 0.0, False
        # The gap of a slow fit falls unevenly, so it gets longer to show progress.
        while n_idle < 3 + len(outsides) // 4 and not self._must_leave:
            # Slow passes have more still to move than the last one did.
            moved = max(unresolved, self._mark() * max(1, 1 / (1 - _rate(outsides)) - 1))
            # The last pass's gap still holds, since the objective has only fallen.
            if outsides and self._certify(moved):
                return
            bound, stiffness = self._bound()
            if bound <= self._negligible():
                self.converge(bound, polish)
                bound, stiffness = self._bound()
                if bound <= 2 * self._negligible() or self.halted:
                    self._set_gap(self.point.inside_gap + bound)
                    if not (self.halted or (self.converged and self.gap <= self.gap_goal)):
                        self.converge(bound, polish)
                    return
                self.converged = False
            if outsides and bound < self.gap_goal and moved <= self.settings.small_move:
                # Only the gap is left to show, and the bound may do that in place of a pass.
                self._settle()
                self._set_gap(min(self.gap, self.point.inside_gap + bound))
                if self._certify(moved):
                    return
            n_pivots = 0 if self.halted else self._pivots_wanted(bound, stiffness, outsides)
            if n_pivots > basis.n_pivots:
                yield from self._restart(n_pivots)
                if not self._must_leave:
                    self.descend(self._reduction(self._bound()[1]))
                outsides, best_gap, unresolved = [], np.inf, 0.0
                continue
            if self.needs_float64:
                return
            before = self.point.objective
            self._settle()
            inside, G = self.point.inside_gap, self.dual_point()
            self.needs_float64 = self.single and self._norm(G) > _FLOAT32_NORM
            if self.needs_float64:
                return
            U, growth = yield from self._pass(G)
            outsides.append(growth.square_norm / 2)
            unresolved = self._unresolved(growth)
            matters = outsides[-1] > self.gap_goal / 2 or unresolved > self.settings.small_move
            was_faint, faint = faint, matters and not (self.single or growth.values.size)
            # Refinement needs a dual point that is final within the basis.
            if faint and (was_faint or inside <= max(self.gap_goal / 2, outsides[-1])):
                assert growth.faint is not None
                yield from self._refine(U, growth.faint, inside)
                return
            self._set_gap(inside + outsides[-1])
            if self._certify(max(moved, unresolved) if len(outsides) > 1 else np.inf):
                return
            self.needs_float64 = self.single and self.gap > _ASTRAY * best_gap
            if self.halted or self._must_leave:
                return
            if faint:
                self._descend_fully()
            else:
                self._descend_after_pass(outsides, stiffness)
            n_idle = 0 if self._advanced(before, best_gap) else n_idle + 1
            best_gap = min(best_gap, self.gap)
            # Beyond this many, added functions cost more in sweeps than they save in passes.
            most = min(basis.allowance.max_added, max(basis.n_pivots, 15 * self.k + 100))
            if basis.size - basis.n_pivots + self.k > most:
                yield from self._restart(basis.n_pivots, keep_gap=True)

    def _descend_first(self) -> None:
        """Descend while most of the gap lies in the basis, where it is cheapest to close."""
        for attempt in range(_FIRST_DESCENTS):
            bound, stiffness = self._bound()
            if bound <= self._negligible() or (attempt and self.point.inside_gap <= bound):
                return
            if attempt:
                self._mark()  # which renews the preconditioner after a long move
            # A first basis is likely to grow, so it gets no more than rough descents.
            self.descend(self._reduction(stiffness) if self.n_passes else _REDUCTION)

    def _descend_after_pass(self, outsides: list[float], stiffness: float) -> None:
        """Descend only as far as the next pass can use, unless that may be the last."""
        expected, goal = outsides[-1] * _rate(outsides) ** 2, self.gap_goal
        last = expected < 2 * goal < 2 * self.gap
        inside = 0.3 * max(goal, expected) / self.point.objective if last else np.inf
        self.descend(self._reduction(stiffness), inside)

    def _descend_fully(self) -> None:
        self.descend(_REDUCTION, self.gap_goal / (10 * self.point.objective + 1e-300))

    def _bound(self) -> tuple[float, float]:
        """Bound the gap outside the basis without a pass; and sum the curvature out there."""
        basis, C = self.basis, self.point.C
        # Any part of G in the added functions may be taken away first. After a pass or two that is
        # nearly all of it, but only a small unexplained diagonal then makes the bound useful.
        useful = basis.size > basis.n_pivots and basis.mean_unexplained < 0.01
        U = self._unspanned(self.dual_point()) if useful else None
        # float32 errors in the diagonal grow with the root of the rank. The float64 bound is loose
        # enough for half a unit, and more would force passes on very large fits.
        noise = basis.noise * (10 if self.single else 0.5)
        sums, stiffness = basis.rows.sum(pivots.outside_bound, self.loss, U, noise)
        return float(np.square(C * sums).sum()) / 2, C * float(stiffness.max())

    def _unspanned(self, G: Array) -> Array:
        """Take from G / C its part in the added functions. The rest shrinks with the gap."""
        return G - self.basis.atoms(self.point.pull[:, 1:])

    def _reduction(self, stiffness: float) -> float:
        """How far to shrink the excess in the basis: as far as a pass will shrink that outside."""
        spread = pacing.spread_of(stiffness, self.basis.n_pivots)
        return min(_REDUCTION, max(1e-5, (spread / 4) ** 2))

    def _negligible(self) -> float:
        """An outside gap so small that it can neither matter in the gap nor move a prediction."""
        # A score moves by at most sqrt(2 gap d). New rows may have a far larger d than these.
        reach = self.basis.scale * min(1, 1e4 * max(self.basis.largest_unexplained, 1e-16))
        return min(self.gap_goal / 4, self.settings.small_move**2 / (2 * reach + 1e-300))

    def _pivots_wanted(self, bound: float, stiffness: float, outsides: list[float]) -> int:
        """Weigh more pivots against more passes, and both against a change to float64."""
        basis, r = self.basis, self.basis.n_pivots
        if 0 < len(outsides) < _PATIENCE or not r or (basis.complete and not self.single):
            return r
        # A fit ends at a few per cent of the gap's goal, and never below rounding error.
        gap = min(outsides, default=self.point.objective)
        digits = np.log1p(50 * gap / max(self.gap_goal, 1e-15 * self.point.objective, 1e-300))
        surprise = 1.0
        if outsides:
            seen = pacing.spread_seen(_rate(outsides))
            # A larger surprise is a stall from rounding, which pivots would not cure.
            surprise = min(30, seen / (pacing.spread_of(stiffness, r) + 1e-9))
        restarts = basis.size > r
        wanted, cost = self.costs.best_size(r, stiffness, basis.decay, digits, surprise, restarts)
        stuck = basis.complete or r == self.max_pivots < basis.allowance.max_pivots
        self.needs_float64 = self.single and stuck and wanted > 2 * r
        if not restarts:
            goals = self.gap_goal / 4, self._negligible()
            enough = min(basis.n_rows, pacing.pivots_without_pass(r, basis.decay, bound, *goals))
            self.needs_float64 |= self.single and 2 * self.costs.growth(0, enough) < cost
            if not self.single and self.costs.growth(r, enough) < cost:
                wanted = min(int(enough), 4 * r + 32)
        if stuck or self.needs_float64:
            return r
        return min(wanted, self.max_pivots)

    def _grow(self, n_pivots: int, by_curvature: bool) -> None:
        basis, n_pivots = self.basis, min(n_pivots, self.max_pivots)
        while basis.n_pivots < n_pivots and not basis.complete:
            if self.single and not basis.can_store(pivots.BATCH):
                self.max_pivots = basis.n_pivots  # recomputed pivots need float64
                break
            basis.add_pivots(n_pivots, self.loss if by_curvature else None)
            if by_curvature and not self.single and self._bound()[0] < self._negligible() / 2:
                break
            self.observer.on_work("pivots", basis.n_pivots / n_pivots)
            # float64 is complete with about four times the pivots, and then needs no pass.
            cheap = self.costs.growth(0, 4 * basis.n_pivots) < 1.5 * self.costs.one_pass
            if self.single and basis.mean_unexplained <= basis.floor and cheap:
                self.needs_float64 = True
                break

    def _restart(self, n_pivots: int, keep_gap: bool = False) -> Passes[None]:
        """Grow to `n_pivots`, and keep of the added functions only those of the current model."""
        basis, coef, gap = self.basis, self.point.coef, self.gap
        before = self.point.objective
        n_old, atoms = basis.n_pivots, basis.atoms(coef[:, 1:])
        self._scaling = None
        basis.drop_added()
        self._grow(n_pivots, by_curvature=True)
        coef = coef[:, : 1 + n_old]
        if atoms.any():
            coef = np.hstack([coef, (yield from self._absorb(atoms))[:, n_old:]])
        self.move_to(coef, self.point.C)
        if keep_gap:
            # The dual bound still holds, so the gap changes only as the objective has, by rounding.
            self.gap = gap + max(0, self.point.objective - before)

    def _absorb(self, A: Array) -> Passes[Array]:
        """Add the functions A @ K to the basis, and return their coefficients in it."""
        U = self.basis.direction(A)
        if U.any():
            self.basis.add_functions(U, (yield from self._times_kernel(U)))
        return self.basis.project(A)

    def dual_point(self) -> Array:
        """Return G / C."""
        return self.basis.rows.joined(blocks.dual_point)

    def _norm(self, G: Array) -> float:
        """Return the largest norm of a score's dual coefficients, given G / C."""
        return self.point.C * float(np.sqrt(np.einsum("ci,ci->c", G, G).max()))

    def _times_kernel(self, U: Array) -> Passes[Array]:
        self.progress.n_products += 1
        return (yield U)

    def _direction(self, G: Array) -> Array:
        """Return row coefficients with G's part outside the basis, and less rounding than G."""
        return self.basis.direction(self.point.C * self._unspanned(G))

    def _pass(self, G: Array) -> Passes[tuple[Array, Growth]]:
        """Add the functions that would close the gap outside the basis, given G / C."""
        basis, point, U = self.basis, self.point, self._direction(G)
        growth = basis.add_functions(U, (yield from self._times_kernel(U)))
        self.n_passes += 1
        zeros = np.zeros((self.k, growth.values.shape[1]))
        self.point = point._replace(
            coef=np.hstack([point.coef, zeros]), pull=np.hstack([point.pull, G @ growth.values])
        )
        if not (self._scaling and self._scaling.extend()):
            self._scaling = None
        return U, growth

    def _unresolved(self, growth: Growth) -> float:
        """How far the functions that were too faint to add would move a prediction."""
        return 0.0 if growth.faint is None else self._size_of_move(growth.faint)

    def _size_of_move(self, change: Array) -> float:
        return float(np.abs(change).max()) / (4 if self.loss.probabilistic else 1)

    def _set_remainder(self, U: Array | None, R: Array | None) -> None:
        """Make the part of U @ K outside the basis, whose values are R, a part of the model."""
        self.basis.remainder = U
        self.basis.rows = self.basis.rows.map(blocks.with_offset, R)
        self.outside_penalty = 0.0 if U is None or R is None else float(np.vdot(U, R)) / 2
        self.basis.update_scores(self.loss, self.point.coef)
        self.point = descent.from_scores(self.basis, self.point.C, self.point.coef)

    def _refine(self, U: Array, R: Array, inside: float) -> Passes[None]:
        """Finish by iterative refinement, when U @ K outside the basis is too faint to normalise.

        Its norm is then mostly the error of the kernel's values, but its values R are still right
        for the matrix as it is. The optimum holds that part of the dual point in full, so the model
        takes it in full. Only the loss's curvature along the change is then left of the outside
        gap, which is of second order in that error.
        """
        basis, old = self.basis, np.zeros(R.shape)
        # Without refinement the measured norm says nothing, and its ceiling is all that is known.
        ceiling = 10 * basis.noise * basis.scale * float(np.vdot(U, U))
        self._set_gap(inside + max(ceiling, abs(float(np.vdot(U, R)))) / 2)
        worthwhile = self.gap
        while not self._must_leave:
            square = basis.rows.sum(blocks.weighted_square, R - old)
            gap = inside + self.point.C * self.loss.max_curvature * square / 2
            if not gap < worthwhile:
                return
            self._set_remainder(U, R)
            self._descend_fully()
            moved = max(self._settle(), self._size_of_move(R - old))
            self._set_gap(gap)
            if self._certify(moved) or self.halted:
                return
            old, worthwhile, inside = R, 0.8 * gap, self.point.inside_gap
            U = self._direction(self.dual_point())
            R = basis.split(U, (yield from self._times_kernel(U)))[1]
