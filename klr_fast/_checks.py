"""Checks of parameters and arrays that the estimators and the functions share."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, check_scalar

from klr_fast._slicing import count_rows
from klr_fast._typing import Array, Matrix

#: Arguments of `check_array` for rows. Narrow dtypes stay, and are converted a block at a time.
ROWS: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.dtype(code) for code in ["f8", "f4", "u1", "i1", "u2", "i2", "i4", "i8", "?"]],
}
# What NaT becomes when dates or durations are converted to numbers.
_NAT = float(np.iinfo(np.int64).min)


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
        parts = array if isinstance(array, list | tuple) else [array]
        if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
            raise ValueError(f"{name} has masked entries. Drop or impute them.")


def check_rows(X: Any, name: str = "X") -> Matrix:
    refuse_masked(**{name: X})
    return tidy(refuse_nat(name, X, check_array(X, input_name=name, **ROWS)))


def refuse_nat(name: str, given: Any, converted: Matrix) -> Matrix:
    """Return the converted array, unless it has turned a missing date into a number."""
    numeric = sparse.issparse(given) or (
        isinstance(given, np.ndarray) and given.dtype.kind in "biuf"
    )
    if not numeric and converted.min() <= _NAT and (converted == _NAT).any():
        raise ValueError(f"{name} has missing dates or durations (NaT). Drop or impute them.")
    return converted


def holds_objects(X: Any) -> bool:
    """Whether X is something other than a table of numbers, such as a list of strings."""
    if sparse.issparse(X):
        return False
    if isinstance(X, list | tuple):
        is_row = [isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in X]
        if not all(is_row) or len(set(map(len, X))) != 1:
            return True
    try:
        array = np.asarray(X)
    except ValueError:  # the rows' own items differ in length
        return True
    if array.ndim == 2 and array.dtype.kind == "O":
        return not all(isinstance(cell, numbers.Real | np.bool_) for cell in array.flat)
    return array.ndim != 2 or array.dtype.kind not in "biuf"


def check_objects(X: Any, name: str = "X") -> Any:
    """Check a collection of rows that only the user's kernel function understands."""
    refuse_masked(**{name: X})
    shape = getattr(X, "shape", ())
    if isinstance(X, str | bytes) or not (isinstance(X, Sequence) or shape):
        raise TypeError(f"{name} must be a list, an array or a frame; got {type(X).__name__}.")
    if not count_rows(X):
        raise ValueError(f"{name} has 0 samples.")
    return X


def check_function_rows(X: Any, name: str = "X") -> Matrix:
    """Check a table for a user's kernel function, which keeps its booleans, integers and NaNs."""
    refuse_masked(**{name: X})
    if not sparse.issparse(X) and (array := np.asarray(X)).dtype.kind in "biu":
        X = array.astype(array.dtype.newbyteorder("="), copy=False)
    options = ROWS | {
        "dtype": [*ROWS["dtype"], np.uint32, np.uint64],
        "ensure_all_finite": "allow-nan",
    }
    return tidy(check_array(X, input_name=name, **options))


def names_of(frame: Any) -> list[Any] | None:
    """Return the labels of a frame's columns, or None for anything else."""
    return list(frame.columns) if hasattr(frame, "columns") else None


def order_by_name(given: Any, names: list[Any] | None, what: str) -> Array | slice:
    """Return the index that puts a frame's columns, or a Series, in the order of `names`.

    They are taken by position if either side has no names, and refused if the names differ.
    """
    labels = list(given.index) if hasattr(given, "iloc") and given.ndim == 1 else names_of(given)
    if labels is None or names is None or labels == names:
        return slice(None)
    if len(labels) == len(set(labels)) == len(names) and set(labels) == set(names):
        places = {label: place for place, label in enumerate(labels)}
        return np.array([places[name] for name in names])
    if all(isinstance(label, str) for label in [*labels, *names]):
        raise ValueError(f"{what} has the names {labels}, but the data's columns are {names}.")
    return slice(None)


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
