"""Checked training data, wherever it lives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from klr_fast._resources.budget import budget
from klr_fast._rows.rows import LocalRows, Rows
from klr_fast._slicing import row_width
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
