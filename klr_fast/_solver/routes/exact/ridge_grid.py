"""Ridge for all folds and penalties of a search at once.

A squared loss has the same curvature at every model, so its fits need no basis of their own: one
set of pivots preconditions conjugate gradients for them all, and each pass serves them all.

With B = [1, L] and weights s, the dual coefficients a solve (K + 1 / (C s)) a = y - b. The
preconditioner P has L @ L.T in place of K. For a residual r and z = inv(P) r = C s (r - B w), the
scores K a + B w belong to a model whose duality gap is <r, z> / 2.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from klr_fast import _primitives as primitives
from klr_fast._rows.block import Block
from klr_fast._rows.rows import LocalRows
from klr_fast._slicing import CALL_WORK, spans
from klr_fast._solver import accuracy, tuning
from klr_fast._solver.basis.growing import GrowingBasis
from klr_fast._solver.plan import cost
from klr_fast._solver.problem import Expansion, Progress, Result, Settings
from klr_fast._solver.routes.exact.growth import Passes
from klr_fast._solver.routes.exact.workspace import Workspace
from klr_fast._typing import Array

# Arrays with a row for each fold and target that a penalty holds, its share of the pass included.
_N_ARRAYS = 16
# Matrices are made a few rows at a time, so that Ctrl-C is heard; but BLAS needs this many.
_LEAST_STEP = 32


def _hessians(block: Block, weights: Array, first: int, size: int) -> Array:
    assert block.panels is not None
    own = weights[:, block.span]
    folds, rows = np.nonzero(own)
    starts = np.searchsorted(folds, np.arange(len(own) + 1))
    return primitives.curvature(block.panels, rows.copy(), own[folds, rows], starts, first, size)[0]


@dataclass
class RidgeGrid:
    """`targets` is (k, folds, n), `weights` is (folds, n), and `Cs` is (penalties, folds)."""

    work: Workspace
    targets: Array
    weights: Array
    Cs: Array
    settings: Settings
    #: What `prepare` finds: the pivots, how many coefficients each penalty's preconditioner has,
    #: and B.T diag(s) B for each fold.
    basis: GrowingBasis = field(init=False)
    sizes: Array = field(init=False)
    hessians: Array = field(init=False)

    def prepare(self) -> int:
        """Keep the leading penalties that can be solved here, and return their number."""
        work, n = self.work, self.work.n
        # The growing bases are not yet made, so their memory is free.
        memory = work.n_fits * work.memory.panel_bytes
        memory -= 8 * _N_ARRAYS * len(self.Cs) * self.targets.size
        if self._bytes(tuning.BATCH) > memory:
            return 0
        rows = LocalRows.of(work.points, np.zeros((0, n)), self.weights.mean(0), self.settings.seed)
        unlimited = replace(work.memory, panel_bytes=np.inf)
        self.basis = GrowingBasis(rows, n, work.kernel, work.dtype, unlimited)
        condition = (self.Cs * self.weights.sum(axis=1)).max(axis=1) * self.basis.scale
        self.Cs = self.Cs[: np.count_nonzero(np.cumprod(condition < accuracy.MOST_CONDITION))]
        if not len(self.Cs) or self.basis.complete:
            return 0
        self._add_pivots(memory)
        size = self.sizes.max()
        self.hessians = np.zeros((len(self.weights), size, size))
        for span in spans(size, CALL_WORK / (self.weights.size * size) + _LEAST_STEP):
            border = self.basis.rows.sum(_hessians, self.weights, span.start, span.stop)
            self.hessians[:, span, : span.stop] = border
        if not self.settings.fit_intercept:
            self.hessians[:, :, 0] = 0
        return len(self.Cs)

    def _add_pivots(self, memory: float) -> None:
        """Add batches while they pay, and note for each penalty how many serve it best."""
        basis, best = self.basis, np.full(len(self.Cs), np.inf)
        self.sizes = np.zeros(len(self.Cs), int)
        while not basis.complete and self._bytes(basis.size + tuning.BATCH) <= memory:
            basis.add_pivots(basis.size + tuning.BATCH, None)
            trace = basis.rows.sum(_residual_trace)
            costs = np.array([self._cost(C.max() * trace) for C in self.Cs])
            self.sizes[costs < best], gain = 1 + basis.size, np.maximum(best - costs, 0).sum()
            best = np.minimum(best, costs)
            # The next batch costs a product with the basis, and another for each fold's Hessian.
            if gain < self.work.n * tuning.BATCH * basis.size * (1 + len(self.weights)):
                break

    def _bytes(self, r: int) -> float:
        """The memory for r pivots."""
        panels = -(-r // tuning.BATCH) * primitives.allocated_bytes(8 * self.work.n * tuning.BATCH)
        factors = len(self.Cs) * primitives.allocated_bytes(8 * len(self.weights) * (1 + r) ** 2)
        # The pivots' own factor with three copies, and each fold's Hessian with one.
        return panels + factors + 8 * r**2 * (4 + 2 * len(self.weights))

    def _cost(self, trace: float) -> float:
        """Multiply-adds for one penalty, whose Hessian has this trace outside the pivots."""
        n, r, (k, n_folds, _) = self.work.n, self.basis.size, self.targets.shape
        digits = -np.log(max(self.settings.tol, 1e-15))
        n_steps = cost.passes_needed(cost.top_eigenvalue(trace, r), digits)
        solves = k * n_folds * (n**2 + 2 * n * r + primitives.READ_COST * r**2)
        shared = self.work.matrix.cost(0) / len(self.Cs) + 2 * n * r * primitives.READ_COST
        return n_steps * (solves + shared) + n_folds * r**3

    def _factors(self, C: Array, size: int) -> Array | None:
        factors = primitives.aligned_empty((len(C), size, size), self.work.dtype)
        penalty = np.ones(size)
        penalty[0] = not self.settings.fit_intercept
        for span in spans(size, CALL_WORK / (len(C) * size**2) + _LEAST_STEP):
            border = self.hessians[:, span, : span.stop] * C[:, None, None]
            np.einsum("cii->ci", border[:, :, span])[...] += penalty[span]
            if not primitives.factorize(factors, border):
                return None
        return factors

    def _project(self, factors: Array, weighted: Array) -> tuple[Array, Array]:
        """Return w and B w for the residuals times C s."""
        basis, size = self.basis, factors.shape[1]
        w = np.zeros((len(weighted), 1 + basis.size))
        w[:, 0], w[:, 1:] = (
            weighted.sum(axis=1) * self.settings.fit_intercept,
            basis.project(weighted),
        )
        head = w[:, :size].copy()
        primitives.substitute(factors, head, transposed=False)
        primitives.substitute(factors, head, transposed=True)
        w[:, :size], w[:, size:] = head, 0
        return w, basis.values(w[:, 1:]) + w[:, :1]

    def solve(self, number: int) -> Passes[list[Result]]:
        """Return each fold's result for one penalty, or nothing if that fails."""
        (k, n_folds, n), C, settings = self.targets.shape, self.Cs[number], self.settings
        factors = self._factors(C, self.sizes[number])
        if factors is None:
            return []
        y, h = self.targets.reshape(-1, n), np.tile(C[:, None] * self.weights, (k, 1))
        # The step is h * direction. Leaving h out spares a division by weights that may be zero.
        a, Ka, direction, before = (np.zeros(y.shape) for _ in range(4))
        r, last = y.copy(), np.full(len(y), np.inf)
        n_steps = np.zeros(n_folds, int)
        for _ in range(int(min(settings.max_iter, tuning.MOST_GRID_STEPS))):
            w, Bw = self._project(factors, h * r)
            rest, scores = r - Bw, Ka + Bw
            # <r, z>, as a sum of squares.
            product = np.einsum("ci,ci,ci->c", h, rest, rest) + np.square(w[:, 1:]).sum(axis=1)
            gap = product.reshape(k, -1).sum(axis=0) / 2
            dual = np.einsum("ci,ci->c", a, y + r).reshape(k, -1).sum(axis=0) / 2
            moved = np.abs(scores - before).reshape(k, n_folds, n).max(axis=(0, 2))
            closed = gap <= settings.tol * dual
            done = closed & settings.is_settled(gap * self.basis.scale, moved)
            if done.all():
                coef = (a + self.basis.dual_coef(w[:, 1:])).reshape(k, n_folds, n)
                intercepts, scores = w[:, 0].reshape(k, -1), scores.reshape(k, n_folds, n)
                parts = coef.swapaxes(0, 1), intercepts.T, scores.swapaxes(0, 1), dual, gap, n_steps
                return list(map(self._result, range(n_folds), *parts))
            n_steps += ~done
            direction = rest + direction * (product / last)[:, None]
            step = h * direction
            K_step = yield step
            change = K_step + direction
            curvature = np.einsum("ci,ci->c", step, change)
            # A fold that is done stands still, so that it owes nothing to the others' targets.
            going = (curvature > 0) & ~np.tile(done, k)
            length = np.divide(product, curvature, where=going, out=np.zeros(len(y)))[:, None]
            a, Ka, r = a + length * step, Ka + length * K_step, r - length * change
            before, last = scores, np.where(going, product, np.inf)
        return []

    def _result(
        self,
        fold: int,
        coef: Array,
        intercept: Array,
        scores: Array,
        dual: float,
        gap: float,
        n_steps: int,
    ) -> Result:
        work, progress = self.work, Progress(int(n_steps), int(n_steps))
        model = Expansion(coef.copy(), work.X, intercept.copy(), np.arange(work.n))
        loss = float(np.square(self.targets[:, fold] - scores).sum(axis=0) @ self.weights[fold]) / 2
        values = float(dual + gap), float(gap), loss
        planned = work.memory.planned_bytes
        return Result(model, *values, "converged", progress, "exact", planned, scores=scores)


def _residual_trace(block: Block) -> float:
    return float(np.maximum(block.residual_share, 0) @ (block.weight * block.diagonal))
