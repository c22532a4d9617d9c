"""Sending a problem down the right path of the solver."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from klr_fast._estimators.recipe import Recipe, build_kernel
from klr_fast._estimators.table import LocalTable, Table
from klr_fast._estimators.targets import Targets
from klr_fast._kernels.base import Kernel
from klr_fast._kernels.external import MatrixKernel
from klr_fast._losses import SQUARED_HINGE
from klr_fast._solver import fixed
from klr_fast._solver.allowance import least_exact, least_shared
from klr_fast._solver.exact_path import solve_exact
from klr_fast._solver.problem import Expansion, Observer, Settings, Solution, Task
from klr_fast._solver.repeats import merged_weights
from klr_fast._solver.workspace import Workspace
from klr_fast._typing import Matrix

# With more features than rows and than this, the linear kernel's matrix is the smaller problem.
_WIDE = 1000
# So it is for sparse rows, up to this many; unlike their features, it copes with any C.
_FEW_SPARSE_ROWS = 2000
# The squared hinge is solved from at most this C upwards, a factor of ten at a time.
_EASY_HINGE = 100
# A column this many times the others' spread leaves them half of an inner product's digits.
_UNEVEN = 1e4
# Up to this many rows, ridge gives every row its coefficient as scikit-learn does.
_DENSE_ROWS = 20_000


def _is_uneven(X: Matrix) -> bool:
    """Whether inner products would round most columns away, as beside a timestamp."""
    ends = X.min(axis=0), X.max(axis=0)
    low, high = (np.ravel(end.toarray() if sparse.issparse(X) else end) * 1.0 for end in ends)
    spreads = (high - low)[high > low]
    return bool(spreads.size and max(high.max(), -low.min()) > _UNEVEN * np.median(spreads))


def uses_features(recipe: Recipe, table: Table) -> bool:
    """Whether an exact fit takes the features as its basis."""
    if recipe[0] != "linear":
        return False
    if table.n_features <= max(table.n_rows, _WIDE):
        return True
    if not isinstance(table, LocalTable):
        return False
    return (sparse.issparse(table.X) and table.n_rows > _FEW_SPARSE_ROWS) or _is_uneven(table.X)


def kernel_and_rows(recipe: Recipe, table: LocalTable) -> tuple[Kernel, Matrix]:
    """Return the kernel, and the rows as it takes them."""
    if recipe[0] != "precomputed":
        return build_kernel(recipe), table.X
    if table.n_rows != table.n_features:
        raise ValueError(f"A precomputed kernel matrix must be square; got {table.X.shape}.")
    return MatrixKernel(table.X), MatrixKernel.positions(table.n_rows)


def _train_exact(
    table: LocalTable,
    targets: Targets,
    kernel: Kernel,
    Cs: Sequence[float],
    settings: Settings,
    observer: Observer,
    guess: Expansion | None,
    report: Callable[[Solution], object],
) -> None:
    encoded, weight = targets(table.y, table.weight)
    dense = settings.loss.quadratic and int(np.count_nonzero(weight)) <= _DENSE_ROWS
    # Merging copies the rows that remain, and the fit may convert that copy.
    n, row_bytes = table.n_rows, 8 * table.row_width
    needed = least_shared(n, row_bytes, 2 * n * row_bytes) + least_exact(n, len(encoded), row_bytes)
    if not dense and needed <= settings.memory:
        weight = merged_weights(table.X, encoded, weight)
    X, memory, kept = table.X, settings.memory, np.flatnonzero(weight)
    if len(kept) < len(weight):
        # Rows without weight would only lengthen the passes.
        copy_bytes = len(kept) * table.row_width * (X.dtype.itemsize + 8 * sparse.issparse(X))
        X, encoded, weight = X[kept], np.ascontiguousarray(encoded[:, kept]), weight[kept]
        memory -= copy_bytes
        if guess is not None and guess.support is not None:
            guess = replace(guess, support=np.searchsorted(kept, guess.support))

    task = Task(
        encoded,
        weight,
        Cs,
        settings,
        observer,
        lambda solution, _: report(solution),
        guess,
        dense,
        kept,
    )
    solve_exact(Workspace(kernel, X, len(encoded), memory), [task])


def _after(n_skipped: int, report: Callable[[Solution], object]) -> Callable[[Solution], object]:
    calls = itertools.count()
    return lambda solution: next(calls) >= n_skipped and report(solution)


def train(
    table: Table,
    targets: Targets,
    recipe: Recipe,
    landmarks: int | Matrix | None,
    Cs: Sequence[float],
    settings: Settings,
    observer: Observer,
    guess: Expansion | None,
    report: Callable[[Solution], object],
) -> None:
    """Solve at each C in turn, and report the solution in the solver's units."""
    k, Cs = targets.n_scores, [C * targets.weight_scale for C in Cs]
    if settings.loss is SQUARED_HINGE and Cs[0] > _EASY_HINGE:
        # At a large C each row that crosses its margin cuts a step short, unless the active rows
        # are known from a smaller one.
        steps = np.arange(np.ceil(np.log10(Cs[0] / _EASY_HINGE)), 0, -1)
        Cs, report = [*(Cs[0] / 10**steps).tolist(), *Cs], _after(len(steps), report)
    shape = fixed.Shape(table.n_rows, table.n_features, table.row_width, k)
    if landmarks is not None:
        if isinstance(table, LocalTable):
            kernel, X = kernel_and_rows(recipe, table)
            table = replace(table, X=X)
        else:
            kernel = build_kernel(recipe)
        rows = table.rows(targets, settings.seed)
        basis = fixed.landmark_basis(rows, shape, kernel, landmarks, settings, observer)
    else:
        assert isinstance(table, LocalTable)
        if not uses_features(recipe, table):
            kernel, X = kernel_and_rows(recipe, table)
            _train_exact(
                replace(table, X=X), targets, kernel, Cs, settings, observer, guess, report
            )
            return
        rows = table.rows(targets, settings.seed)
        basis = fixed.linear_basis(rows, shape, sparse.issparse(table.X), settings)
    for solution in fixed.solve_fixed(basis, k, Cs, settings, observer, guess):
        report(solution)
