"""Kernels whose values come from elsewhere: a function, or a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import kernel_metrics

from klr_fast._kernels.base import FLOAT64, Kernel, diagonal_of
from klr_fast._slicing import count_rows, row_width, take_rows
from klr_fast._typing import Array, Matrix
from klr_fast._user_code import call_user


def _write(values: Any, out: Array) -> None:
    values = values.toarray() if sparse.issparse(values) else np.asarray(values)
    if values.shape != out.shape:
        raise ValueError(
            f"The kernel must map blocks of {out.shape[0]} and {out.shape[1]} rows to a matrix of "
            f"shape {out.shape}, but returned shape {values.shape}."
        )
    out[:] = values
    if not np.isfinite(out).all():
        raise ValueError(
            "The kernel overflowed or returned NaN. If X has NaN, which a kernel function gets as "
            "it is, impute it; otherwise scale the features."
        )


@dataclass(frozen=True)
class FunctionKernel(Kernel):
    """A function from two blocks of rows to their Gram block."""

    function: Callable[[Any, Any], Any]
    #: Multiply-adds that one value is worth; by default, a few NumPy operations on one thread.
    overhead: float = 500

    def cost(self, X: Matrix) -> float:
        return self.overhead + 4 * row_width(X)

    def fill(self, X: Matrix, Y: Matrix, out: Array) -> None:
        _write(self.function(X.copy(), Y.copy()), out)  # it may write to its arguments


def _on_columns(function: Callable[[Any, Any], Any], columns: Array, X: Matrix, Y: Matrix) -> Any:
    return function(X[:, columns], Y[:, columns])


def scikit_learn_kernel(name: str, columns: Array | None, **params: Any) -> Kernel:
    """Return the kernel that scikit-learn's function of this name evaluates."""
    if np.ndim(params.get("gamma", 1)):
        raise ValueError(f"This {name} kernel takes one gamma, not one for each feature.")
    function = partial(kernel_metrics()[name], **{key: float(params[key]) for key in params})
    return FunctionKernel(function if columns is None else partial(_on_columns, function, columns))


@dataclass(frozen=True)
class UserKernel(FunctionKernel):
    """A user's function, to which booleans and integers may mean more than numbers."""

    def points(self, X: Matrix, dtype: np.dtype = FLOAT64) -> Matrix:
        if X.dtype.kind == "f":
            return super().points(X, dtype)
        # NumPy's products of narrow integers, such as pixels, would wrap round silently.
        narrow = X.dtype.kind in "iu" and X.dtype.itemsize < 8
        return X.astype(np.int64) if narrow else X

    def hold(self, centres: Matrix, objects: Any) -> Matrix:
        return self.points(centres)

    def predict(self, X: Matrix, centres: Matrix, coef: Array) -> Array:
        # A function that was trained on floats gets floats.
        return self.expand(
            X.astype(FLOAT64, copy=False) if centres.dtype.kind == "f" else X, centres, coef
        )

    def fill(self, X: Matrix, Y: Matrix, out: Array) -> None:
        _write(call_user(self.function, X.copy(), Y.copy()), out)


def row_positions(n: int) -> Array:
    """Return the rows that a `PositionKernel` takes."""
    return np.arange(n)[:, None]


class PositionKernel(Kernel):
    """A kernel that holds the data itself. Its "rows" are a column of positions in that data."""

    def points(self, X: Matrix, dtype: np.dtype = FLOAT64) -> Matrix:
        return X


@dataclass(frozen=True)
class ObjectKernel(PositionKernel):
    """A user's function between two collections of anything, such as strings or graphs."""

    kernel: FunctionKernel
    left: Any = None
    right: Any = None

    takes_objects = True

    def bind(self, X: Matrix, objects: Any) -> tuple[Kernel, Matrix]:
        return replace(self, left=objects, right=objects), X

    def hold(self, centres: Matrix, objects: Any) -> Any:
        return take_rows(objects, centres[:, 0])

    def predict(self, X: Any, centres: Any, coef: Array) -> Array:
        positions = row_positions(count_rows(X)), row_positions(count_rows(centres))
        return replace(self, left=X, right=centres).expand(*positions, coef)

    def cost(self, X: Matrix) -> float:
        return self.kernel.overhead

    def fill(self, X: Matrix, Y: Matrix, out: Array) -> None:
        blocks = take_rows(self.left, X[:, 0]), take_rows(self.right, Y[:, 0])
        _write(call_user(self.kernel.function, *blocks), out)


@dataclass(frozen=True)
class MatrixKernel(PositionKernel):
    """A precomputed matrix."""

    matrix: Matrix = None

    pairwise = True

    def bind(self, X: Matrix, objects: Any) -> tuple[Kernel, Matrix]:
        if X.shape[0] != X.shape[1]:
            raise ValueError(f"A precomputed kernel matrix must be square; got {X.shape}.")
        return MatrixKernel(X), row_positions(X.shape[0])

    def hold(self, centres: Matrix, objects: Any) -> Matrix:
        return centres

    def predict(self, X: Matrix, centres: Matrix, coef: Array) -> Array:
        return (X[:, centres[:, 0]] @ coef.T).T

    def cost(self, X: Matrix) -> float:
        return 100

    def fill(self, X: Matrix, Y: Matrix, out: Array) -> None:
        rows, columns = _as_index(X), _as_index(Y)
        if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
            rows = rows[:, None]
        _write(self.matrix[rows, columns], out)

    def diagonal(self, X: Matrix) -> Array:
        return diagonal_of(self.matrix)[X[:, 0]]


def _as_index(positions: Array) -> Array | slice:
    """A slice where the positions are consecutive, which is far cheaper to read."""
    index = positions[:, 0]
    return slice(index[0], index[-1] + 1) if np.all(np.diff(index) == 1) else index
