"""Checked training data, wherever it lives, and the summaries that a fit takes of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast._memory import budget
from klr_fast._slicing import CHUNK_ENTRIES, row_width, spans
from klr_fast._solver.rows import LocalRows, Rows
from klr_fast._typing import Array, Matrix

#: Maps targets and weights as given to the solver's: (k, n) and (n,).
Encoder = Callable[[Array, Array], tuple[Array, Array]]


class Table(ABC):
    """Rows X, targets y and weights, in one part or several."""

    n_rows: int
    n_features: int
    #: Stored entries in an average row.
    row_width: float
    #: The shape of one row's target.
    target_shape: tuple[int, ...]

    @abstractmethod
    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Return function(X, y, weight, *args) for each part."""

    @abstractmethod
    def rows(self, encode: Encoder, seed: int) -> Rows:
        """Hand the data to the solver."""

    def memory(self, max_memory: object) -> float:
        """The budget, in bytes, where the data lives."""
        return budget(max_memory)

    def weight_and_variance(self, of_targets: bool) -> tuple[float, Any, Array]:
        """Return the total weight, and the mean and variance of X's entries or y's columns."""
        with np.errstate(over="ignore", invalid="ignore"):
            total = check_total(sum(self.each(_weight)))
            mean = sum(self.each(_moment, of_targets, 1, 0.0)) / total
            variance = sum(self.each(_moment, of_targets, 2, mean)) / total
        if not np.isfinite(variance).all():
            # None among the targets becomes NaN only after scikit-learn has checked them.
            subject = "y has missing values, or its variance" if of_targets else "The variance of X"
            raise ValueError(f"{subject} overflows. Clean or scale it.")
        # The mean's own rounding error is no spread.
        return total, mean, np.where(np.sqrt(variance) > 1e-14 * np.abs(mean), variance, 0)


@dataclass
class LocalTable(Table):
    X: Matrix
    y: Array
    weight: Array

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


def _moment(X: Matrix, y: Array, weight: Array, of_targets: bool, power: int, about: Any) -> Any:
    """Sum the rows' weighted moments: for each column of y, or averaged over X's columns."""
    if of_targets:
        if y.dtype.kind not in "fiub":
            raise TypeError(f"y must hold numbers, not strings or dates; got dtype {y.dtype}.")
        return weight @ (y.reshape(len(y), -1).astype(np.float64) - about) ** power
    total, d = 0.0, X.shape[1]
    for rows in spans(len(weight), CHUNK_ENTRIES / 8 / row_width(X)):
        part = X[rows]
        if sparse.issparse(part):
            counts = np.diff(part.indptr)
            total += np.repeat(weight[rows], counts) @ (part.data.astype(float) - about) ** power
            total += weight[rows] @ (d - counts) * np.power(-about, power)
        elif power == 1:
            total += (weight[rows] @ part).sum()
        else:
            part = np.subtract(part, about, dtype=np.float64)
            total += weight[rows] @ np.einsum("ij,ij->i", part, part)
    return total / d
