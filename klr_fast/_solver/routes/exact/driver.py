"""Running exact fits in step, through the plan's precisions and any shift of the diagonal."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import takewhile
from typing import Any

import numpy as np

from klr_fast._kernels.base import FLOAT32, FLOAT64
from klr_fast._kernels.indefinite import find_shift
from klr_fast._rows.table import LocalTable
from klr_fast._solver.plan import duration
from klr_fast._solver.plan.plan import Plan
from klr_fast._solver.problem import Observer, Problem, Result
from klr_fast._solver.routes.exact.fit import ExactFit, Run
from klr_fast._solver.routes.exact.ridge_grid import RidgeGrid
from klr_fast._solver.routes.exact.workspace import Distances, Workspace
from klr_fast._typing import Array

#: Returns U @ K for a workspace's kernel matrix K.
Product = Callable[[Workspace, Array], Array]


def solve_exact(
    problems: Sequence[Problem], plan: Plan, observer: Observer, distances: Distances | None = None
) -> Iterator[tuple[int, Result]]:
    """Yield each problem's results in the order of its values of C, with the problem's number."""
    first, kept = problems[0], None if plan.weight is None else np.flatnonzero(plan.weight)
    assert isinstance(first.table, LocalTable)
    kernel, seed = first.kernel, first.settings.seed
    X = first.table.X if kept is None else first.table.X[kept]

    # A long fit is announced once: at once if a sample shows that it needs passes, or at the first.
    seconds = duration.estimate(kernel, X, first.k * len(problems), first.settings.budget)
    announce = cache(partial(duration.check, seconds, X.shape[0]))
    if seconds > duration.WARNING_SECONDS and not duration.is_smooth(kernel, X, seed):
        announce()

    def product(work: Workspace, U: Array) -> Array:
        announce()
        return work.matrix.times(U, partial(observer.on_work, "pass"))

    fits = [ExactFit(problem, plan, kept, observer) for problem in problems]
    precisions, shift = list(plan.precisions), 0.0
    while any(fit.stages for fit in fits):
        dtype = precisions.pop(0) if len(precisions) > 1 else precisions[0]
        work = Workspace(kernel, X, dtype, plan.precisions[dtype], len(fits), shift, distances)
        if plan.conjugate_gradients:
            yield from _solve_ridge_grid(work, fits, product)
        if dtype != FLOAT32 or np.isfinite(work.points).all():
            runs = {number: fit.run(work) for number, fit in enumerate(fits) if fit.stages}
            yield from _in_step(work, runs, product)
        del work  # before the next is made
        if dtype == FLOAT64 and (noises := [fit.noise for fit in fits if fit.stages]):
            shift = find_shift(kernel, X, shift, max(noises), seed)


def _resume(run: Run, reply: Array | None) -> Any:
    """Return what a run yields next, or None at its end."""
    try:
        return run.send(reply)
    except StopIteration:
        return None


def _in_step(work: Workspace, runs: dict[int, Run], product: Product) -> Iterator[tuple[int, Any]]:
    """Serve all that the runs ask by one product at a time, and yield their results by number."""
    replies: dict[int, Array | None] = dict.fromkeys(runs)
    while replies:
        requests = {}
        for number, reply in replies.items():
            item = _resume(runs[number], reply)
            while not (item is None or isinstance(item, np.ndarray)):
                yield number, item
                item = _resume(runs[number], None)
            if item is not None:
                requests[number] = item
        replies = {}
        if requests:
            rest = product(work, np.vstack(list(requests.values())))
            for number, U in requests.items():
                replies[number], rest = rest[: len(U)], rest[len(U) :]


def _solve_ridge_grid(
    work: Workspace, fits: list[ExactFit], product: Product
) -> Iterator[tuple[int, Result]]:
    """Solve a search's strongest ridge penalties together, as far as that works."""
    targets = np.stack([fit.targets for fit in fits], axis=1)
    weights = np.array([fit.weight for fit in fits])
    Cs = np.transpose([[C for C, _ in fit.stages] for fit in fits])
    grid = RidgeGrid(work, targets, weights, Cs, fits[0].problem.settings)

    def solve(number: int) -> Run:
        yield (yield from grid.solve(number))

    runs = {number: solve(number) for number in range(grid.prepare())}
    solved = dict(_in_step(work, runs, product))
    for results in takewhile(len, map(solved.pop, runs)):
        for fit in fits:
            del fit.stages[0]
        yield from enumerate(results)
