"""Merging repeated rows into weights, which leaves the problem as it is and shortens the work."""

import numpy as np
from scipy import sparse

from klr_fast._slicing import CHUNK_ENTRIES, spans
from klr_fast._typing import Array, Matrix

# Fewer rows are quick anyway, and wider ones seldom repeat.
_LEAST_ROWS, _MOST_FEATURES = 2000, 32
# The share of repeats that repays a copy of the other rows.
_WORTHWHILE = 0.05


def may_repeat(X: Matrix) -> bool:
    """Whether a search for repeats among these rows is worth its time."""
    return not sparse.issparse(X) and len(X) >= _LEAST_ROWS and X.shape[1] <= _MOST_FEATURES


def merged_weights(X: Matrix, targets: Array, weight: Array) -> Array:
    """Move the weight of rows with equal features and targets to the first that has any.

    Returns `weight` itself if there is little to gain.
    """
    if not may_repeat(X):
        return weight
    n, d = X.shape
    # Column by column, equal rows get equal keys; BLAS may round them differently.
    keys, factors = np.zeros(n), np.sin(np.arange(1.0, 1 + d + len(targets)))
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in spans(n, CHUNK_ENTRIES / 8 / d):
            for factor, column in zip(factors, [*X[rows].T, *targets[:, rows]], strict=True):
                keys[rows] += np.multiply(column, factor, dtype=np.float64)
    ordered = np.sort(keys)
    if np.count_nonzero(ordered[1:] == ordered[:-1]) < _WORTHWHILE * n:
        return weight
    order = np.argsort(keys)
    same = np.append(False, ordered[1:] == ordered[:-1])
    for column in [*X.T, *targets]:
        column = column[order]
        same[1:] &= column[1:] == column[:-1]
    starts, merged = np.flatnonzero(~same), np.zeros(n)
    firsts = np.minimum.reduceat(order + n * (weight[order] == 0), starts) % n
    merged[firsts] = np.add.reduceat(weight[order], starts)
    return merged
