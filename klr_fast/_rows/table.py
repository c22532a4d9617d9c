"""Checked training data, wherever it lives, and the summaries that a fit takes of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast._resources.budget import budget
from klr_fast._rows.rows import LocalRows, Rows
from klr_fast._slicing import CHUNK_ENTRIES, row_width, spans
from klr_fast._typing import Array, Matrix

#: Maps targets and weights as given to the solver's: (k, n) and (n,).
Encoder = Callable[[Array, Array], tuple[Array, Array]]

# The squares of smaller deviations underflow, so those are measured again after magnifying them.
_TINY, _MAGNIFY = 1e-140, 2.0**700


class Table(ABC):
    """Rows X, targets y and weights, in one part or several."""

    n_rows: int
    n_features: int
    #: Stored entries in an average row.
    row_width: float
    #: The shape of one row's target.
    target_shape: tuple[int, ...]
    #: Rows that are no table of numbers, such as strings. X then holds positions among them.
    objects: Any = None
    #: The labels of X's and y's columns, if they came as frames.
    names: list[Any] | None = None
    target_names: list[Any] | None = None

    @abstractmethod
    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Return function(X, y, weight, *args) for each part."""

    @abstractmethod
    def rows(self, encode: Encoder, seed: int) -> Rows:
        """Hand the data to the solver."""

    def memory(self, max_memory: object) -> float:
        """The budget, in bytes, where the data lives."""
        return budget(max_memory)

    def largest_sum(self, task_bytes: float) -> float:
        """The bytes that a sum over blocks may take, where a task needs `task_bytes` besides."""
        return np.inf

    def weight_and_spread(self, of_targets: bool) -> tuple[float, Any, Array]:
        """Return the total weight, and the mean and deviation of X's entries or y's columns."""
        with np.errstate(over="ignore", invalid="ignore"):
            total = check_total(sum(self.each(_weight)))
            mean = sum(self.each(_moment, of_targets, 1, 0.0)) / total
            variance = sum(self.each(_moment, of_targets, 2, mean)) / total
            spread = np.sqrt(variance)
            if np.any(spread < _TINY):
                magnified = sum(self.each(_moment, of_targets, 2, mean, _MAGNIFY)) / total
                spread = np.where(spread < _TINY, np.sqrt(magnified) / _MAGNIFY, spread)
        if not np.isfinite(variance).all():
            # None among the targets becomes NaN only after scikit-learn has checked them.
            subject = "y has missing values, or its variance" if of_targets else "The variance of X"
            raise ValueError(f"{subject} overflows. Clean or scale it.")
        # The mean's own rounding error is no spread.
        return total, mean, np.where(spread > 1e-14 * np.abs(mean), spread, 0)


@dataclass
class LocalTable(Table):
    X: Matrix
    y: Array
    weight: Array
    objects: Any = None
    names: list[Any] | None = None
    target_names: list[Any] | None = None

    def __post_init__(self) -> None:
        self.n_rows, self.n_features = self.X.shape
        self.row_width, self.target_shape = row_width(self.X), self.y.shape[1:]

    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return [function(self.X, self.y, self.weight, *args)]

    def rows(self, encode: Encoder, seed: int) -> Rows:
        return LocalRows.of(self.X, *encode(self.y, self.weight), seed)


def check_total(weight: float) -> float:
    if not 0 < weight < np.inf:
        raise ValueError("sample_weight must have a finite sum, and not be all zero.")
    return weight


def _weight(X: Matrix, y: Array, weight: Array) -> float:
    return float(weight.sum())


def _moment(
    X: Matrix, y: Array, weight: Array, of_targets: bool, power: int, about: Any, factor: float = 1
) -> Any:
    """Sum the rows' weighted moments: for each column of y, or averaged over X's columns."""

    def deviations(values: Any) -> Array:
        differences = np.subtract(values, about, dtype=np.float64)
        return differences if factor == 1 else differences * factor

    if of_targets:
        if y.dtype.kind not in "fiub":
            raise TypeError(f"y must hold numbers, not strings or dates; got dtype {y.dtype}.")
        return weight @ deviations(y.reshape(len(y), -1)) ** power
    total, d = 0.0, X.shape[1]
    for rows in spans(len(weight), CHUNK_ENTRIES / 8 / row_width(X)):
        part = X[rows]
        if sparse.issparse(part):
            counts = np.diff(part.indptr)
            total += np.repeat(weight[rows], counts) @ deviations(part.data) ** power
            total += weight[rows] @ (d - counts) * deviations(0.0) ** power
        elif power == 1:
            total += (weight[rows] @ part).sum()
        else:
            part = deviations(part)
            total += weight[rows] @ np.einsum("ij,ij->i", part, part)
    return total / d
