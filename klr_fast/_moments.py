"""Weighted means and standard deviations of data that may come in several parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast._slicing import CHUNK_ENTRIES, row_width, spans
from klr_fast._typing import Array, Matrix

#: each(function, *args) returns function(X, y, weight, *args) for each part of the data.
Each = Callable[..., list[Any]]

#: Below this standard deviation, squared distances underflow and their gamma overflows.
LEAST_SPREAD = 1e-150
# The squares of smaller deviations underflow, so those are measured again after magnifying them.
_TINY, _MAGNIFY = 1e-140, 2.0**700


def check_total(weight: float) -> float:
    if not 0 < weight < np.inf:
        raise ValueError("sample_weight must have a finite sum, and not be all zero.")
    return weight


def _weight(X: Matrix, y: Array, weight: Array) -> float:
    return float(weight.sum())


def _deviations(values: Any, about: Any, factor: float) -> Array:
    differences = np.subtract(values, about, dtype=np.float64)
    return differences if factor == 1 else differences * factor


def _of_targets(X: Matrix, y: Array, weight: Array, power: int, about: Any, factor: float) -> Array:
    """Sum the rows' weighted moments for each column of y."""
    if y.dtype.kind not in "fiub":
        raise TypeError(f"y must hold numbers, not strings or dates; got dtype {y.dtype}.")
    return weight @ _deviations(y.reshape(len(y), -1), about, factor) ** power


def _of_entries(
    columns: Array | None, X: Matrix, y: Array, weight: Array, power: int, about: Any, factor: float
) -> float:
    """Sum the rows' weighted moments, averaged over these columns of X or over all."""
    total, d = 0.0, X.shape[1] if columns is None else len(columns)
    for rows in spans(len(weight), CHUNK_ENTRIES / 8 / row_width(X)):
        part = X[rows] if columns is None else X[rows][:, columns]
        if sparse.issparse(part):
            counts = np.diff(part.indptr)
            total += (
                np.repeat(weight[rows], counts) @ _deviations(part.data, about, factor) ** power
            )
            total += weight[rows] @ (d - counts) * _deviations(0.0, about, factor) ** power
        elif power == 1:
            total += (weight[rows] @ part).sum()
        else:
            part = _deviations(part, about, factor)
            total += weight[rows] @ np.einsum("ij,ij->i", part, part)
    return total / d


def _summarise(each: Each, moment: Callable[..., Any], subject: str) -> tuple[float, Any, Array]:
    with np.errstate(over="ignore", invalid="ignore"):
        total = check_total(sum(each(_weight)))
        mean = sum(each(moment, 1, 0.0, 1)) / total
        spread = np.sqrt(sum(each(moment, 2, mean, 1)) / total)
        if not np.isfinite(spread).all():
            raise ValueError(f"{subject} overflows. Clean or scale it.")
        if np.any(spread < _TINY):
            magnified = np.sqrt(sum(each(moment, 2, mean, _MAGNIFY)) / total)
            spread = np.where(spread < _TINY, magnified / _MAGNIFY, spread)
    # The mean's own rounding error is no spread.
    return total, mean, np.where(spread > 1e-14 * np.abs(mean), spread, 0)


def target_moments(each: Each) -> tuple[float, Array, Array]:
    """Return the total weight, and the mean and standard deviation of each column of y."""
    # None among the targets becomes NaN only after scikit-learn has checked them.
    return _summarise(each, _of_targets, "y has missing values, or its variance")


def feature_spread(each: Each, columns: Array | None = None, least: float = LEAST_SPREAD) -> float:
    """Return the standard deviation of X's entries, unless it is too small to compute with."""
    spread = float(_summarise(each, partial(_of_entries, columns), "The variance of X")[2])
    if 0 < spread < least:
        raise ValueError(
            f"The standard deviation of X is {spread:.2g}, outside the range from {least:g} to "
            "1e+150 in which the kernel's scale can be found. Scale the features."
        )
    return spread
