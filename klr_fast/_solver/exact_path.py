"""Exact fits from start to end: the choice of precision, a path of C, and shared passes."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from klr_fast._kernels.base import FLOAT32, FLOAT64
from klr_fast._solver.audit import audit
from klr_fast._solver.basis import GrowingBasis
from klr_fast._solver.block import Block
from klr_fast._solver.exact import ExactSolver, NeedsFloat64, Passes
from klr_fast._solver.problem import Expansion, Observer, Solution, Task
from klr_fast._solver.ridge_grid import RidgeGrid
from klr_fast._solver.rows import LocalRows
from klr_fast._solver.workspace import Workspace
from klr_fast._typing import Array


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


def _export(
    work: Workspace, task: Task, basis: GrowingBasis, coef: Array, G: Array | float = 0.0
) -> Expansion:
    A = basis.dual_coef(coef[:, 1:], G)
    used = np.count_nonzero(A, axis=0) + task.settings.trial > 0
    used[0] |= not used.any()
    support = np.flatnonzero(used)
    centres = work.X if used.all() else work.X[support]
    return Expansion(np.ascontiguousarray(A[:, support]), centres, coef[:, 0].copy(), support)


def _for_user(task: Task, model: Expansion) -> Expansion:
    if task.positions is None:
        return model
    return replace(model, support=task.positions[model.support])


def _scores(block: Block) -> Array:
    return block.scores


class _Path:
    """A task's progress, which survives a change of precision."""

    def __init__(self, task: Task) -> None:
        self.task, self.n_done, self.guess = task, 0, task.guess

    def suits_float32(self) -> bool:
        task = self.task
        # Beyond these weights, or below this tol, the later checks would nearly always refuse it.
        moderate = 1e-6 < task.Cs[0] * task.weight.max() <= 3000
        return moderate and task.settings.tol >= 5e-7 and not task.settings.loss.quadratic

    def run(self, work: Workspace) -> Passes[None]:
        """Solve for the remaining values of C, as far as the workspace's precision allows."""
        task, k = self.task, len(self.task.targets)
        rows = LocalRows.of(work.points, task.targets, task.weight, task.settings.seed)
        basis = GrowingBasis(rows, work.n, work.plain, work.dtype, work.allowance)
        export = partial(_export, work, task, basis)
        pass_cost = work.matrix.cost(k * work.n_tasks) / work.n_tasks
        costs = pass_cost, work.plain.cost(work.points)
        solver = ExactSolver(
            basis,
            k,
            task.settings,
            *costs,
            task.observer,
            lambda coef: _for_user(task, export(coef)),
        )
        guess = self.guess
        try:
            if guess is None:
                yield from solver.start(task.Cs[self.n_done], None, None, 0.0)
            else:
                function, A = partial(work.values, guess), _row_coefficients(work, guess)
                yield from solver.start(task.Cs[self.n_done], function, A, guess.intercept)
            for C in task.Cs[self.n_done :]:
                yield from solver.solve(
                    C, polish=task.dense or (solver.is_tiny and not task.settings.trial)
                )
                self._finish(work, solver)
        except NeedsFloat64:
            if solver.n_passes:
                self.guess = export(solver.point.coef)

    def _finish(self, work: Workspace, solver: ExactSolver) -> None:
        task, point = self.task, solver.point
        # Outside the pivots the optimum is G @ K, and with no curvature there, G is final.
        complete = task.dense and solver.pivots_suffice and not solver.halted
        G = point.C * solver.dual_point() if complete else 0.0
        model = _export(work, task, solver.basis, point.coef, G)
        scores = solver.basis.rows.joined(_scores)
        objective, gap = point.objective, solver.gap
        if solver.single:
            objective, gap = audit(work, task, solver, model, scores)
        self.n_done += 1
        task.report(
            Solution(_for_user(task, model), objective, gap, solver.interrupted),
            scores + point.coef[:, :1],
        )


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


def _solve_ridge_grid(work: Workspace, paths: list[_Path]) -> None:
    """Solve a search's strongest ridge penalties together, as far as that works."""
    tasks = [path.task for path in paths]
    work.use(FLOAT64)
    targets = np.stack([task.targets for task in tasks], axis=1)
    weights, Cs = np.array([task.weight for task in tasks]), np.transpose([t.Cs for t in tasks])
    grid = RidgeGrid(work, targets, weights, Cs, tasks[0].settings)
    solved = {}

    def solve(number: int) -> Passes[None]:
        solved[number] = yield from grid.solve(number)

    _share_passes(work, map(solve, range(grid.prepare())), tasks[0].observer)
    while results := solved.pop(paths[0].n_done, None):
        for path, (solution, scores, n_steps) in zip(paths, results, strict=True):
            path.n_done += 1
            path.task.observer.n_iter += n_steps
            path.task.report(solution, scores)


def solve_exact(work: Workspace, tasks: Sequence[Task]) -> None:
    """Solve the tasks, in float32 as far as that keeps the promise, and the rest in float64."""
    paths = [_Path(task) for task in tasks]
    if tasks[0].settings.trial and tasks[0].settings.loss.quadratic:
        _solve_ridge_grid(work, paths)
    if work.can_round and (quick := [path for path in paths if path.suits_float32()]):
        work.use(FLOAT32)
        # Recomputed pivots need float64, so two batches must fit, with their huge pages.
        if work.allowance.panel_bytes >= 4 * 256 * work.n + 1e7 and np.isfinite(work.points).all():
            _share_passes(work, [path.run(work) for path in quick], tasks[0].observer)
    if rest := [path for path in paths if path.n_done < len(path.task.Cs)]:
        work.use(FLOAT64)
        _share_passes(work, [path.run(work) for path in rest], tasks[0].observer)
