"""Sending a problem down the right path of the solver."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from klr_fast._estimators.table import LocalTable, Table
from klr_fast._estimators.targets import Targets
from klr_fast._kernels.base import Kernel
from klr_fast._memory import require
from klr_fast._solver import fixed
from klr_fast._solver.allowance import least_exact, least_landmarks, least_shared
from klr_fast._solver.direct import solve_direct
from klr_fast._solver.exact_path import solve_exact
from klr_fast._solver.problem import Expansion, Observer, Result, Settings, Task
from klr_fast._solver.repeats import merged_weights
from klr_fast._solver.workspace import Workspace
from klr_fast._typing import Matrix

# With more features than rows and than this, the linear kernel's matrix is the smaller problem.
_WIDE = 1000
# So it is for sparse rows, up to this many; unlike their features, it copes with any C.
_FEW_SPARSE_ROWS = 2000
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


def uses_features(kernel: Kernel, table: Table) -> bool:
    """Whether an exact fit takes the features as its basis."""
    if not kernel.linear:
        return False
    if table.n_features <= max(table.n_rows, _WIDE):
        return True
    if not isinstance(table, LocalTable):
        return False
    return (sparse.issparse(table.X) and table.n_rows > _FEW_SPARSE_ROWS) or _is_uneven(table.X)


def _train_exact(
    table: LocalTable,
    targets: Targets,
    kernel: Kernel,
    Cs: Sequence[float],
    settings: Settings,
    observer: Observer,
    guess: Expansion | None,
) -> Iterator[Result]:
    kernel, X = kernel.bind(table.X, table.objects)
    table = replace(table, X=X)
    encoded, weight = targets(table.y, table.weight)
    dense = settings.loss.quadratic and int(np.count_nonzero(weight)) <= _DENSE_ROWS
    # Merging copies the rows that remain, and the fit may convert that copy.
    n, row_bytes = table.n_rows, 8 * table.row_width
    needed = least_shared(n, row_bytes, 2 * n * row_bytes) + least_exact(n, len(encoded), row_bytes)
    if not dense and needed <= settings.memory:
        weight = merged_weights(table.X, encoded, weight)
    memory, kept = settings.memory, np.flatnonzero(weight)
    if len(kept) < len(weight):
        # Rows without weight would only lengthen the passes.
        copy_bytes = len(kept) * table.row_width * (X.dtype.itemsize + 8 * sparse.issparse(X))
        X, encoded, weight = X[kept], np.ascontiguousarray(encoded[:, kept]), weight[kept]
        memory -= copy_bytes
    task = Task(encoded, weight, Cs, settings, observer, guess, dense, kept)
    for _, result in solve_exact(Workspace(kernel, X, len(encoded), memory), [task]):
        yield result


def _fixed_basis(
    table: Table,
    targets: Targets,
    kernel: Kernel,
    landmarks: int | Matrix | None,
    settings: Settings,
    observer: Observer,
) -> fixed.FixedBasis:
    """Return the basis of the landmarks, or of the features if there are none."""
    shape = fixed.Shape(table.n_rows, table.n_features, table.row_width, targets.n_scores)
    if landmarks is None:
        assert isinstance(table, LocalTable)
        rows = table.rows(targets, settings.seed)
        return fixed.linear_basis(rows, shape, sparse.issparse(table.X), settings)
    if isinstance(table, LocalTable):
        kernel, X = kernel.bind(table.X, table.objects)
        table = replace(table, X=X)
    rows = table.rows(targets, settings.seed)
    return fixed.landmark_basis(rows, shape, kernel, landmarks, settings, observer)


def _train_unpenalised(
    table: Table,
    targets: Targets,
    kernel: Kernel,
    landmarks: int | Matrix | None,
    settings: Settings,
    observer: Observer,
) -> Result:
    n, k = table.n_rows, targets.n_scores
    # Sparse features would be made dense here, so very many of them go through the kernel.
    too_wide = table.n_features > max(n, _WIDE) and table.row_width < table.n_features
    if landmarks is None and (too_wide or not uses_features(kernel, table)):
        landmarks = n  # all rows together span the kernel's whole space
        needed = least_landmarks(n, k, n, False, 12 * table.row_width)
        require(needed, settings.memory, ", raise alpha or set n_components")
    basis = _fixed_basis(table, targets, kernel, landmarks, settings, observer)
    result = solve_direct(basis, k, settings)
    return replace(result, objective=result.objective * targets.weight_scale)


def train(
    table: Table,
    targets: Targets,
    kernel: Kernel,
    landmarks: int | Matrix | None,
    Cs: Sequence[float],
    settings: Settings,
    observer: Observer,
    guess: Expansion | None,
) -> Iterator[Result]:
    """Yield the result at each of the rising Cs, in the solver's units. Ridge's may be infinite."""
    finite = [C * targets.weight_scale for C in Cs if math.inf > C]
    if finite and landmarks is None and not uses_features(kernel, table):
        assert isinstance(table, LocalTable)
        yield from _train_exact(table, targets, kernel, finite, settings, observer, guess)
    elif finite:
        basis = _fixed_basis(table, targets, kernel, landmarks, settings, observer)
        yield from fixed.solve_fixed(basis, targets.n_scores, finite, settings, observer, guess)
        del basis
    for _ in Cs[len(finite) :]:
        yield _train_unpenalised(table, targets, kernel, landmarks, settings, observer)
