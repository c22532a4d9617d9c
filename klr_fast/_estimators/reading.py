"""From the data that users give an estimator to checked rows and tables."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_consistent_length, check_X_y, validate_data

from klr_fast._checks import (
    ROWS,
    check_function_rows,
    check_objects,
    check_weights,
    holds_objects,
    is_dask,
    names_of,
    refuse_masked,
    refuse_nat,
    tidy,
)
from klr_fast._estimators.kernel_choice import KernelChoice
from klr_fast._kernels.external import row_positions
from klr_fast._kernels.named import name_of
from klr_fast._rows.table import LocalTable, Table
from klr_fast._slicing import count_rows
from klr_fast._typing import Array, Matrix


def _function_rows(estimator: Any, X: Any, objects: bool, reset: bool) -> Any:
    """Check rows for a user's kernel function, and note or compare any columns they have."""
    rows = check_objects(X) if objects else check_function_rows(X)
    if not objects or names_of(X) is not None:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    return rows


def read_new_rows(estimator: Any, X: Any, choice: KernelChoice) -> Any:
    """Check rows to predict against those of the fit."""
    if callable(choice.source):
        if not choice.objects and holds_objects(X):
            raise ValueError(
                "X must be a 2D table of numbers, as it was in fit. To have the kernel function "
                "take rows of any length, fit on a one-dimensional array of objects."
            )
        return _function_rows(estimator, X, choice.objects, reset=False)
    refuse_masked(X=X)
    return tidy(refuse_nat("X", X, validate_data(estimator, X, reset=False, **ROWS)))


def _check_chunk(
    y_checks: dict[str, Any], for_function: bool, X: Any, y: Any, weight: Any
) -> tuple[Matrix, Array, Array]:
    refuse_masked(X=X, y=y)
    if for_function:
        rows = check_function_rows(X)
        y = check_X_y(row_positions(rows.shape[0]), y, **y_checks)[1]
    else:
        rows, y = check_X_y(X, y, **ROWS, **y_checks)
    return tidy(refuse_nat("X", X, rows)), y, check_weights(weight, len(y))


def _read_dask(estimator: Any, X: Any, y: Any, weight: Any, y_checks: dict[str, Any]) -> Table:
    name = name_of(estimator.kernel)
    if estimator.n_components is None or name == "precomputed":
        raise ValueError(
            "An exact or precomputed fit needs all rows in one process, and will not gather a "
            "Dask array. Set n_components, such as 1000, or pass X.compute()."
        )
    from klr_fast._rows.dask.table import DaskTable

    table = DaskTable(X, y, weight, partial(_check_chunk, y_checks, name is None))
    estimator.n_features_in_ = table.n_features
    return table


def read_table(estimator: Any, X: Any, y: Any, weight: Any, y_checks: dict[str, Any]) -> Table:
    """Check the training data, and note its width and its feature names on the estimator."""
    if is_dask(X):
        return _read_dask(estimator, X, y, weight, y_checks)
    if is_dask(y) or is_dask(weight):
        raise TypeError("y and sample_weight can be Dask arrays only if X is one.")
    refuse_masked(X=X, y=y)
    objects = None
    if name_of(estimator.kernel) is None:
        targets, opaque = validate_data(estimator, y=y, **y_checks), holds_objects(X)
        rows = _function_rows(estimator, X, opaque, reset=True)
        if opaque:
            objects, rows = rows, row_positions(count_rows(rows))
        check_consistent_length(rows, targets)
    else:
        rows, targets = validate_data(estimator, X, y, **ROWS, **y_checks)
        rows = tidy(refuse_nat("X", X, rows))
    if sparse.issparse(targets):
        targets = targets.toarray()
    if targets.dtype.kind in "mM" and np.isnat(targets).any():
        raise ValueError("y has missing dates or durations (NaT). Drop those rows.")
    weight = check_weights(weight, len(targets))
    return LocalTable(rows, targets, weight, objects, names_of(X), names_of(y))
