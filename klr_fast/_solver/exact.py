"""The exact problem: the basis grows by pivots and by passes until the gap is closed."""

from collections.abc import Callable, Generator
from typing import TypeVar

import numpy as np

from klr_fast._solver import block as blocks
from klr_fast._solver import pacing, pivots
from klr_fast._solver.basis import GrowingBasis
from klr_fast._solver.problem import Expansion, Observer, Settings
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
# float32 leaves errors of up to 2.5e-7 |G| in the scores; above this norm they would pass 1e-3.
_FLOAT32_NORM = 4000
# A gap that rises by this factor shows that rounding errors are steering the fit.
_ASTRAY = 20
# The share of the permitted gap that a float32 fit keeps back for its rounding errors.
_FLOAT32_RESERVE = 0.2


class NeedsFloat64(Exception):
    """float32 cannot keep the promise on this problem, or would be the slower way."""


def _rate(outsides: list[float]) -> float:
    """The share of the error that a recent pass has left, given the gaps that they found."""
    recent = outsides[-max(_PATIENCE, len(outsides) // 2) :]
    if len(recent) < 2 or not recent[0]:
        return 0.3
    return min(0.98, (min(recent[1:]) / recent[0]) ** (0.5 / (len(recent) - 1)))


class ExactSolver(Solver):
    """Minimises over the kernel's whole function space.

    A pass and a kernel value cost `pass_cost` and `value_cost` multiply-adds.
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
        export: Callable[[Array], Expansion],
    ) -> None:
        super().__init__(basis, k, settings, basis.allowance.max_hessian, observer, export)
        self.single = basis.dtype.itemsize == 4
        self.max_pivots = basis.allowance.max_pivots
        self.costs = pacing.Costs(
            basis.n_rows, k, pass_cost, value_cost, basis.entry_cost, self.loss.quadratic
        )
        self.n_passes = 0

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
    ) -> Passes[None]:
        """Draw the first pivots, and start from a guess if that is better than zero.

        The guess is a function to evaluate at the landmarks, or coefficients of the `rows`.
        """
        basis = self.basis
        warm = guess is not None or rows is not None
        n_pivots = 3 * pivots.BATCH if warm else pivots.BATCH
        if basis.n_rows > pivots.FEW_ROWS:
            self._grow(n_pivots, by_curvature=False)
        elif not basis.complete:
            # Smaller pivots than this would change the bound by less than the gap's goal. With
            # very few rows the basis is made complete, to be polished.
            floor = min(1e-8, self.settings.tol / (C * basis.n_rows * basis.scale))
            basis.add_pivots(basis.n_rows, None, floor * (basis.n_rows**2 > TINY))
        self.move_to(self.point.coef, C)
        if not (warm and basis.size):
            return
        if rows is not None:
            W = yield from self._absorb(rows)
            self.move_to(self.point.coef, C)
        else:
            assert guess is not None
            W = basis.interpolate(guess(basis.positions))
        self.try_start(np.column_stack([np.broadcast_to(intercept, self.k), W]))

    def solve(self, C: float, polish: bool = False) -> Passes[None]:
        """Minimise at this C, from the current model. `polish` is as in `converge`."""
        basis = self.basis
        if self.point.C != C:
            self.change_C(C)
        self._descend_first()
        outsides: list[float] = []
        n_idle, best_gap = 0, np.inf
        # The gap of a slow fit falls unevenly, so it gets longer to show progress.
        while n_idle < 3 + len(outsides) // 4:
            # Slow passes have more still to move than the last one did.
            moved = self._mark() * max(1, 1 / (1 - _rate(outsides)) - 1)
            # The last pass's gap still holds, since the objective has only fallen.
            if outsides and self._is_done(moved):
                return
            bound, stiffness = self._bound()
            if bound <= self._negligible():
                self.converge(bound, polish)
                bound, stiffness = self._bound()
                if bound <= 2 * self._negligible() or self.halted:
                    self._set_gap(self.point.inside_gap + bound)
                    return
            if outsides and bound < self.gap_goal and moved <= self.settings.small_move:
                # Only the gap is left to show, and the bound may do that in place of a pass.
                self._settle()
                self._set_gap(min(self.gap, self.point.inside_gap + bound))
                if self._is_done(moved):
                    return
            n_pivots = 0 if self.halted else self._pivots_wanted(bound, stiffness, outsides)
            if n_pivots > basis.n_pivots:
                yield from self._restart(n_pivots)
                self.descend(self._reduction(self._bound()[1]))
                outsides, best_gap = [], np.inf
                continue
            before = self.point.objective
            self._settle()
            inside = self.point.inside_gap
            outsides.append((yield from self._pass()))
            self._set_gap(inside + outsides[-1])
            if self.halted or self._is_done(moved if len(outsides) > 1 else np.inf):
                return
            if self.single and self.gap > _ASTRAY * best_gap:
                raise NeedsFloat64
            self._descend_after_pass(outsides, stiffness)
            n_idle = 0 if self._advanced(before, best_gap) else n_idle + 1
            best_gap = min(best_gap, self.gap)
            # Beyond this many, added functions cost more in sweeps than they save in passes.
            most = min(basis.allowance.max_added, max(basis.n_pivots, 15 * self.k + 100))
            if basis.size - basis.n_pivots + self.k > most:
                yield from self._restart(basis.n_pivots, keep_gap=True)
        if self.single:
            raise NeedsFloat64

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
        """Weigh more pivots against more passes."""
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
        if self.single and stuck and wanted > 2 * r:
            raise NeedsFloat64
        if not restarts:
            goals = self.gap_goal / 4, self._negligible()
            enough = min(basis.n_rows, pacing.pivots_without_pass(r, basis.decay, bound, *goals))
            if self.single and 2 * self.costs.growth(0, enough) < cost:
                raise NeedsFloat64
            if not self.single and self.costs.growth(r, enough) < cost:
                wanted = min(int(enough), 4 * r + 32)
        if stuck:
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
                raise NeedsFloat64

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
            self.basis.add_functions(U, (yield U))
        return self.basis.project(A)

    def dual_point(self) -> Array:
        """Return G / C."""
        return self.basis.rows.joined(blocks.dual_point)

    def _pass(self) -> Passes[float]:
        """Return the gap outside the basis, and add the functions that would close it."""
        basis, point, G = self.basis, self.point, self.dual_point()
        if self.single and point.C**2 * np.einsum("ci,ci->c", G, G).max() > _FLOAT32_NORM**2:
            raise NeedsFloat64
        U = basis.direction(point.C * self._unspanned(G))  # smaller than G, so with less rounding
        outside, values = basis.add_functions(U, (yield U))
        self.n_passes += 1
        zeros = np.zeros((self.k, values.shape[1]))
        self.point = point._replace(
            coef=np.hstack([point.coef, zeros]), pull=np.hstack([point.pull, G @ values])
        )
        if not (self._scaling and self._scaling.extend()):
            self._scaling = None
        return self._outside_gap(outside, U)

    def _outside_gap(self, outside: float, U: Array) -> float:
        """Turn the measured squared norm of U @ K outside the basis into a gap."""
        basis, point = self.basis, self.point
        # Rounding alone can give a measurement this large, which then cannot count against tol.
        # Ridge's tol is close to that, so it gets all that `add_functions` discards as noise.
        noise = 0 if self.single else basis.noise * (10 if self.loss.quadratic else 2)
        rounding = noise * basis.scale * float(np.vdot(U, U))
        if outside > rounding:
            return outside / 2
        # But if it is a visible share of the objective, the optimum is out of this precision's
        # reach, and the gap must say so. A kernel that came rounded is taken as it is.
        # The measurement is one draw of the error, and `rounding` its ceiling, far above.
        most = (2e-8 if basis.noise < 1e-12 else 1e-3) * point.objective
        slight = outside <= most and rounding <= 100 * most
        return min(outside, self.gap_goal) / 2 if slight else rounding / 2
