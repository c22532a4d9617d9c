"""Exact fits from start to end: the choice of precision, a path of C, and shared passes."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import FLOAT32, FLOAT64, Kernel
from klr_fast._kernels.compiled import CompiledKernel
from klr_fast._slicing import row_width
from klr_fast._solver import kernel_matrix
from klr_fast._solver.allowance import plan_exact
from klr_fast._solver.basis import GrowingBasis
from klr_fast._solver.block import Block
from klr_fast._solver.exact import ExactSolver, NeedsFloat64, Passes
from klr_fast._solver.problem import Expansion, Observer, Settings, Solution
from klr_fast._solver.rows import LocalRows
from klr_fast._typing import Array, Matrix

# Smaller problems are too quick for float32 to matter.
_FLOAT32_ROWS = 2000
# Rows at which a float32 model's scores are checked in float64.
_N_PROBES = 64
# Exponentials below these add nothing, and their products would be slow, subnormal numbers.
_CUTOFF = {FLOAT32: -25.0, FLOAT64: -100.0}


@dataclass(frozen=True)
class Task:
    """One model to fit on shared rows, at each C in turn. Rows outside it have no weight."""

    targets: Array
    weight: Array
    Cs: Sequence[float]
    settings: Settings
    observer: Observer
    #: Is given each solution, with the scores of all rows.
    report: Callable[[Solution, Array], None]
    guess: Expansion | None = None
    #: Whether to give every row its coefficient, even where the landmarks' alone would serve.
    dense: bool = False
    #: Whether the objective must be right to within the gap, which may take a float64 pass.
    certify: bool = True


class Workspace:
    """The training rows, and their kernel matrix in one precision at a time."""

    def __init__(self, kernel: Kernel, X: Matrix, k: int, memory: float, n_tasks: int = 1) -> None:
        self.kernel, self.X, self.n = kernel, X, X.shape[0]
        self.k, self.memory, self.n_tasks = k, memory, n_tasks
        self.dtype: np.dtype | None = None
        self.can_round = False
        if isinstance(kernel, CompiledKernel) and kernel.stationary and not sparse.issparse(X):
            self.can_round = self.n >= _FLOAT32_ROWS and 1e-25 < kernel.spec.gamma < 1e25

    def use(self, dtype: np.dtype) -> None:
        """Switch to this precision, or raise MemoryError if a fit cannot start in it."""
        if self.dtype is not None and dtype == self.dtype:
            return
        self.matrix = self.points = None  # type: ignore[assignment]
        kernel, X, plain = self.kernel, self.X, self.kernel
        if isinstance(kernel, CompiledKernel):
            plain = CompiledKernel(kernel.spec._replace(cutoff=_CUTOFF[dtype]))
            # Centring saves float32's digits, and keeps many features on the BLAS path.
            wanted = dtype == FLOAT32 or kernel.scale is not None or X.shape[1] > 16
            if wanted and kernel.stationary and not sparse.issparse(X):
                kernel = replace(kernel, origin=np.median(X[:: self.n // 64 + 1] * 1.0, axis=0))
        row_bytes = row_width(X) * (12 if sparse.issparse(X) else dtype.itemsize)
        copy_bytes = 0 if kernel.is_ready(X, dtype) else self.n * row_bytes
        wanted_bytes = kernel_matrix.stored_bytes(plain, X, dtype)
        self.allowance = plan_exact(
            self.memory, self.n, self.k, row_bytes, copy_bytes, wanted_bytes, self.n_tasks
        )
        self.plain, self.points, self.dtype = plain, kernel.points(X, dtype), dtype
        self.matrix = kernel_matrix.KernelMatrix(
            plain, self.points, dtype, self.allowance.matrix_bytes
        )

    def values(self, model: Expansion, rows: Array | slice) -> Array:
        """Return a model's scores at some training rows, less the intercept, in float64."""
        X = self.X[rows]
        return self.kernel.near(X, model.centres).expand(X, model.centres, model.coef)


def _row_coefficients(work: Workspace, model: Expansion) -> Array | None:
    """Return a model's coefficients by training row, if its centres are still those rows."""
    support = model.support
    if support is None or not len(support) or support.max() >= work.n:
        return None
    rows = work.X[support]
    if sparse.issparse(rows) != sparse.issparse(model.centres) or (rows != model.centres).sum():
        return None
    A = np.zeros((len(model.coef), work.n))
    A[:, support] = model.coef
    return A


def _export(work: Workspace, basis: GrowingBasis, coef: Array, G: Array | float = 0.0) -> Expansion:
    A = basis.dual_coef(coef[:, 1:], G)
    used = A.any(axis=0)
    used[0] |= not used.any()
    support = np.flatnonzero(used)
    centres = work.X if used.all() else work.X[support]
    return Expansion(np.ascontiguousarray(A[:, support]), centres, coef[:, 0].copy(), support)


def _scores(block: Block) -> Array:
    return block.scores


def _audit(
    work: Workspace, task: Task, solver: ExactSolver, model: Expansion, scores: Array
) -> tuple[float, float]:
    """Measure what float32 did to a model, and return its objective and a gap that allows for it."""
    point, loss = solver.point, solver.loss
    # Rounding is worst far from the origin and beside large coefficients.
    far = np.einsum("ij,ij->i", work.points, work.points).argsort()[-4:]
    assert model.support is not None
    heavy = model.support[np.abs(model.coef).max(axis=0).argsort()[-4:]]
    probes = np.concatenate([far, heavy, np.linspace(0, work.n - 1, _N_PROBES - 8, dtype=int)])
    errors = np.abs(work.values(model, probes) - scores[:, probes])
    if errors.max() > 2 * task.settings.small_move:
        raise NeedsFloat64
    typical = float(np.sqrt(np.mean(errors[:, 8:] ** 2)))
    # The gap feels the errors in second order, through curvatures of at most 2; `objective` feels
    # them in first order, at random and through a bias of the kernel's values.
    total = point.C * task.weight.sum() * (1 if loss.probabilistic else 2 * solver.k)
    gap = 1.1 * solver.gap + total * (2 * typical) ** 2 / 2
    if gap > task.settings.tol * point.objective >= solver.gap:
        raise NeedsFloat64
    G_norm = point.C * float(np.linalg.norm(solver.dual_point()))
    slack = 2 * typical * G_norm + 2e-7 * point.objective
    if gap + slack <= task.settings.tol * point.objective or solver.halted:
        return point.objective, gap + slack
    if not task.certify:
        return point.objective, gap
    exact = work.values(model, slice(None))
    value = primitives.residuals(loss.name, exact, model.intercept, task.targets, task.weight)[0]
    return point.C * value + float(np.vdot(model.coef, exact[:, model.support])) / 2, gap


class _Path:
    """A task's progress, which survives a change of precision."""

    def __init__(self, task: Task) -> None:
        self.task, self.n_done, self.guess = task, 0, task.guess

    def suits_float32(self) -> bool:
        task = self.task
        moderate = 1e-6 < task.Cs[0] * task.weight.max() <= 3000
        return moderate and task.settings.tol >= 5e-7 and not task.settings.loss.quadratic

    def run(self, work: Workspace) -> Passes[None]:
        """Solve for the remaining values of C, as far as the workspace's precision allows."""
        task, k = self.task, len(self.task.targets)
        assert work.dtype is not None
        rows = LocalRows.of(work.points, task.targets, task.weight, task.settings.seed)
        basis = GrowingBasis(rows, work.n, work.plain, work.dtype, work.allowance)
        export = partial(_export, work, basis)
        pass_cost = work.matrix.cost(k * work.n_tasks) / work.n_tasks
        solver = ExactSolver(basis, k, task.settings, pass_cost, task.observer, export)
        guess = self.guess
        try:
            if guess is None:
                yield from solver.start(task.Cs[self.n_done], None, None, 0.0)
            else:
                function, A = partial(work.values, guess), _row_coefficients(work, guess)
                yield from solver.start(task.Cs[self.n_done], function, A, guess.intercept)
            for C in task.Cs[self.n_done :]:
                yield from solver.solve(C, polish=task.dense)
                self._finish(work, solver)
        except NeedsFloat64:
            if solver.n_passes:
                self.guess = export(solver.point.coef)

    def _finish(self, work: Workspace, solver: ExactSolver) -> None:
        task, point = self.task, solver.point
        # Outside the pivots the optimum is G @ K, and with no curvature there, G is final.
        complete = task.dense and solver.pivots_suffice and not solver.halted
        G = point.C * solver.dual_point() if complete else 0.0
        model = _export(work, solver.basis, point.coef, G)
        scores = np.hstack(list(solver.basis.rows.each(_scores)))
        objective, gap = point.objective, solver.gap
        if solver.single:
            objective, gap = _audit(work, task, solver, model, scores)
        self.n_done += 1
        task.report(Solution(model, objective, gap, solver.interrupted), scores + point.coef[:, :1])


def _share_passes(
    work: Workspace, fits: Iterable[Generator[Array, Array, None]], observer: Observer
) -> None:
    """Run fits in step, with one product by the kernel matrix for all that they ask."""
    waiting = [(fit, U) for fit in fits if (U := next(fit, None)) is not None]
    while waiting:
        stacked = np.vstack([U for _, U in waiting])
        product = work.matrix.times(stacked, partial(observer.on_work, "pass"))
        served, waiting = waiting, []
        for fit, U in served:
            mine, product = product[: len(U)], product[len(U) :]
            try:
                waiting.append((fit, fit.send(mine)))
            except StopIteration:
                continue


def solve_exact(work: Workspace, tasks: Sequence[Task]) -> None:
    """Solve the tasks, in float32 as far as that keeps the promise, and the rest in float64."""
    paths = [_Path(task) for task in tasks]
    if work.can_round and (quick := [path for path in paths if path.suits_float32()]):
        work.use(FLOAT32)
        if work.allowance.stored_pivots(FLOAT32) >= 256 and np.isfinite(work.points).all():
            _share_passes(work, [path.run(work) for path in quick], tasks[0].observer)
    if rest := [path for path in paths if path.n_done < len(path.task.Cs)]:
        work.use(FLOAT64)
        _share_passes(work, [path.run(work) for path in rest], tasks[0].observer)
