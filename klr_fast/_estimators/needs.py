"""The least memory that a whole fit needs, known before any of its steps begins."""

import numpy as np
from scipy import sparse

from klr_fast._estimators.table import LocalTable, Table
from klr_fast._estimators.training import uses_features
from klr_fast._kernels.base import FLOAT64, Kernel
from klr_fast._memory import prediction_bytes
from klr_fast._slicing import row_width
from klr_fast._solver import allowance
from klr_fast._typing import Matrix


def row_bytes(X: Matrix, itemsize: int | None = None) -> float:
    """What a copy of an average row takes, with entries of this size or of X's own."""
    index = X.indices.itemsize if sparse.issparse(X) else 0
    return row_width(X) * ((itemsize or X.dtype.itemsize) + index)


def least_memory(table: Table, k: int, kernel: Kernel, landmarks: int | Matrix | None) -> float:
    """Bytes that suffice for a fit with k scores, and then to predict its own rows."""
    predicting = prediction_bytes(table.X, table.n_rows) if isinstance(table, LocalTable) else 0
    return max(predicting, _fitting(table, k, kernel, landmarks))


def _fitting(table: Table, k: int, kernel: Kernel, landmarks: int | Matrix | None) -> float:
    """The most that any way which the solver may take needs at least."""
    n = table.n_rows
    if landmarks is not None:
        given = not isinstance(landmarks, int)
        count = min(landmarks, n) if isinstance(landmarks, int) else landmarks.shape[0]
        return allowance.least_landmarks(n, k, count, given, 12 * table.row_width)
    assert isinstance(table, LocalTable)
    if uses_features(kernel, table):
        setup_bytes = 36 * n * table.row_width * sparse.issparse(table.X)
        return allowance.least_fixed(n, k, table.n_features, setup_bytes)
    kernel, X = kernel.bind(table.X, table.objects)
    point_bytes, n_kept = row_bytes(X, 8), int(np.count_nonzero(table.weight))
    # Stationary kernels work on centred rows. Rows with weight are copied apart from the others.
    converted = kernel.stationary or not kernel.is_ready(X, FLOAT64)
    copy_bytes = n * point_bytes * converted + n_kept * row_bytes(X, 8) * (n_kept < n)
    return allowance.least_shared(n, point_bytes, copy_bytes) + allowance.least_exact(
        n, k, point_bytes
    )
