"""Checks of parameters and arrays that the estimators and the functions share."""

import math
import numbers
import sys
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, check_scalar

from klr_fast._typing import Array, Matrix

#: Arguments of `check_array` for rows. Narrow dtypes stay, and are converted a block at a time.
ROWS: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.dtype(code) for code in ["f8", "f4", "u1", "i1", "u2", "i2", "i4", "i8", "?"]],
}


def check_real(
    value: Any, name: str, least: float = -math.inf, most: float = math.inf, strict: bool = False
) -> float:
    """Return a finite number within bounds; `strict` excludes the lower one."""
    boundaries = "right" if strict else "both"
    check_scalar(
        value, name, numbers.Real, min_val=least, max_val=most, include_boundaries=boundaries
    )
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value}.")
    return float(value)


def is_dask(X: object) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(X)


def tidy(X: Matrix) -> Matrix:
    """Make a checked sparse matrix a CSR array without repeated entries; leave the original be."""
    if not sparse.issparse(X):
        return X
    X = sparse.csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def refuse_masked(**arrays: Any) -> None:
    """scikit-learn's checks drop a mask, and would take the filler beneath it for data."""
    for name, array in arrays.items():
        if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
            raise ValueError(f"{name} has masked entries. Drop or impute them.")


def check_rows(X: Any, name: str = "X") -> Matrix:
    refuse_masked(**{name: X})
    return tidy(check_array(X, input_name=name, **ROWS))


def check_weights(weight: Any, n_rows: int) -> Array:
    """Return `sample_weight` as an array, which may be the caller's own."""
    if weight is None:
        return np.ones(n_rows)
    if isinstance(weight, numbers.Real):
        weight = np.full(n_rows, weight)
    refuse_masked(sample_weight=weight)
    weight = check_array(
        weight,
        ensure_2d=False,
        dtype=np.float64,
        order="C",
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {n_rows} rows.")
    return weight


def result_dtype(*inputs: Matrix) -> np.dtype:
    """float32 if all inputs are, else float64."""
    return np.dtype(np.float32 if all(X.dtype == np.float32 for X in inputs) else np.float64)
