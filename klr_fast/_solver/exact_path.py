"""Exact fits from start to end: the choice of precision, a path of C, and shared passes."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast._kernels.base import FLOAT32, FLOAT64
from klr_fast._solver.audit import audit
from klr_fast._solver.basis import GrowingBasis
from klr_fast._solver.block import Block
from klr_fast._solver.exact import ExactSolver, Passes
from klr_fast._solver.problem import Expansion, Observer, Progress, Result, Task, stages
from klr_fast._solver.ridge_grid import RidgeGrid
from klr_fast._solver.rows import LocalRows
from klr_fast._solver.workspace import Workspace
from klr_fast._typing import Array

#: Work that asks for passes as `Passes` does, and yields its results in between.
Fit = Generator[Array | Result, Any, None]

# The share of ridge's penalty that must be left after taking a shift of the diagonal from it.
_LEAST_PENALTY = 0.02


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


def _expansion(work: Workspace, task: Task, A: Array, intercept: Array) -> Expansion:
    """Make a model of row coefficients, with its support as positions in the user's data."""
    used = np.count_nonzero(A, axis=0) + task.settings.trial > 0
    used[0] |= not used.any()
    support = np.flatnonzero(used)
    centres = work.X if used.all() else work.X[support]
    positions = support if task.positions is None else task.positions[support]
    return Expansion(np.ascontiguousarray(A[:, support]), centres, intercept, positions)


def _for_solver(task: Task, model: Expansion) -> Expansion:
    """Give a model's support as positions among the task's rows."""
    if task.positions is None or model.support is None:
        return model
    return replace(model, support=np.searchsorted(task.positions, model.support))


def _scores(block: Block) -> Array:
    return block.scores


class _Path:
    """The state of a task, which survives a change of precision or a shift of the diagonal."""

    def __init__(self, task: Task) -> None:
        self.task, self.progress = task, Progress()
        #: What is left to solve.
        self.stages = stages(task.Cs, task.settings.loss)
        #: The model to go on from, and the pivots that it was found with.
        self.guess = task.guess
        self.pivots: Array | None = None
        #: The error in the kernel's values that ended the last run, if that is what did.
        self.noise = 0.0

    def suits_float32(self) -> bool:
        settings = self.task.settings
        if not self.stages or settings.loss.quadratic:
            return False
        # Beyond these weights, or below this tol, the later checks would nearly always refuse it.
        return 1e-6 < self.stages[0][0] * self.task.weight.max() <= 3000 and settings.tol >= 5e-7

    def run(self, work: Workspace) -> Fit:
        """Yield the results of the remaining stages, as far as the workspace allows."""
        task, solver = self.task, self._solver(work)
        if (yield from self._start(work, solver)):
            while self.stages:
                C, wanted = self.stages[0]
                compensated = self._compensate(work, solver, C)
                tiny = solver.is_tiny and not task.settings.trial
                yield from solver.solve(C, polish=task.dense or tiny)
                if solver.needs_float64 or solver.needs_shift:
                    break
                if wanted:
                    if (result := self._result(work, solver)) is None:
                        break
                    yield replace(result, compensated=compensated)
                    self.progress = solver.progress = Progress()
                del self.stages[0]
            if self.stages:
                self.guess, self.pivots = solver.export(solver.point.coef), solver.basis.positions
        self.noise = solver.basis.noise

    def _solver(self, work: Workspace) -> ExactSolver:
        task, k = self.task, len(self.task.targets)
        rows = LocalRows.of(work.points, task.targets, task.weight, task.settings.seed)
        basis = GrowingBasis(rows, work.n, work.plain, work.dtype, work.allowance)
        costs = work.matrix.cost(k * work.n_tasks) / work.n_tasks, work.plain.cost(work.points)
        expand = partial(_expansion, work, task)
        return ExactSolver(basis, k, task.settings, *costs, task.observer, self.progress, expand)

    def _start(self, work: Workspace, solver: ExactSolver) -> Passes[bool]:
        C = self.stages[0][0]
        if self.guess is None:
            return solver.start(C, None, None, 0.0, None)
        guess = _for_solver(self.task, self.guess)
        # Pivots that were chosen among rounding errors are of no use once those are covered.
        pivots = None if work.shift else self.pivots
        function, A = partial(work.values, guess), _row_coefficients(work, guess)
        return solver.start(C, function, A, guess.intercept, pivots)

    def _compensate(self, work: Workspace, solver: ExactSolver, C: float) -> bool:
        """Undo a shift of the diagonal through the weights if possible, and return whether it was.

        Ridge solves (K + 1 / (C s)) a = y, so what K has gained can be taken from 1 / (C s).
        """
        if not (work.shift and solver.loss.quadratic):
            return False
        weight = self.task.weight
        left = 1 - C * weight * work.shift
        possible = bool(left.min() > _LEAST_PENALTY)
        solver.reweigh(weight / left if possible else weight)
        return possible

    def _result(self, work: Workspace, solver: ExactSolver) -> Result | None:
        """Return the solver's result, or None if that needs float64."""
        task, point, basis = self.task, solver.point, solver.basis
        outside = basis.remainder
        # Outside the pivots the optimum is G @ K, and with no curvature there, G is final.
        if outside is None and task.dense and solver.pivots_suffice and not solver.halted:
            outside = point.C * solver.dual_point()
        A = basis.dual_coef(point.coef[:, 1:], outside)
        model, scores = (
            _expansion(work, task, A, point.coef[:, 0].copy()),
            basis.rows.joined(_scores),
        )
        values: tuple[float, float] | None = point.objective + solver.outside_penalty, solver.gap
        if solver.single:
            values = audit(work, task, solver, _for_solver(task, model), scores)
        return values and Result(
            model,
            *values,
            point.loss,
            solver.status,
            self.progress,
            "exact",
            work.allowance.planned_bytes,
            work.dtype.name,
            work.shift,
            scores=scores + point.coef[:, :1],
        )


def _resume(fit: Generator[Any, Any, None], reply: Array | None) -> Any:
    """Run a fit to what it yields next, or to its end and return None."""
    try:
        return fit.send(reply)
    except StopIteration:
        return None


def _in_step(
    work: Workspace, fits: dict[int, Generator[Any, Any, None]], observer: Observer
) -> Iterator[tuple[int, Any]]:
    """Run fits with one product by the kernel matrix for all that they ask; yield their results."""
    replies: dict[int, Array | None] = dict.fromkeys(fits)
    while replies:
        requests = {}
        for number, reply in replies.items():
            item = _resume(fits[number], reply)
            while not (item is None or isinstance(item, np.ndarray)):
                yield number, item
                item = _resume(fits[number], None)
            if item is not None:
                requests[number] = item
        replies = {}
        if requests:
            work.expect_passes()
            stacked = np.vstack(list(requests.values()))
            product = work.matrix.times(stacked, partial(observer.on_work, "pass"))
            for number, U in requests.items():
                replies[number], product = product[: len(U)], product[len(U) :]


def _solve_ridge_grid(work: Workspace, paths: list[_Path]) -> Iterator[tuple[int, Result]]:
    """Solve a search's strongest ridge penalties together, as far as that works."""
    tasks = [path.task for path in paths]
    work.use(FLOAT64)
    targets = np.stack([task.targets for task in tasks], axis=1)
    weights, Cs = np.array([task.weight for task in tasks]), np.transpose([t.Cs for t in tasks])
    grid = RidgeGrid(work, targets, weights, Cs, tasks[0].settings)

    def solve(number: int) -> Generator[Any, Any, None]:
        yield (yield from grid.solve(number))

    fits = {number: solve(number) for number in range(grid.prepare())}
    solved = dict(_in_step(work, fits, tasks[0].observer))
    for results in takewhile(len, map(solved.pop, fits)):
        for path in paths:
            del path.stages[0]
        yield from enumerate(results)


def solve_exact(work: Workspace, tasks: Sequence[Task]) -> Iterator[tuple[int, Result]]:
    """Yield each task's results in the order of its Cs, each with the task's number.

    The tasks run in float32 as far as that keeps the promise, and then in float64.
    """
    paths, observer = [_Path(task) for task in tasks], tasks[0].observer
    work.foresee_passes(tasks[0].settings.seed)
    if tasks[0].settings.trial and tasks[0].settings.loss.quadratic:
        yield from _solve_ridge_grid(work, paths)
    if work.can_round and (quick := [i for i, path in enumerate(paths) if path.suits_float32()]):
        work.use(FLOAT32)
        # Recomputed pivots need float64, so two batches must fit, with their huge pages.
        if work.allowance.panel_bytes >= 4 * 256 * work.n + 1e7 and np.isfinite(work.points).all():
            yield from _in_step(work, {i: paths[i].run(work) for i in quick}, observer)
    while rest := [i for i, path in enumerate(paths) if path.stages]:
        work.use(FLOAT64)
        yield from _in_step(work, {i: paths[i].run(work) for i in rest}, observer)
        if noises := [path.noise for path in paths if path.stages]:
            work.raise_diagonal(max(noises), tasks[0].settings.seed)
