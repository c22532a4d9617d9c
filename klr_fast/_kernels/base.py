"""What the solver and the estimators ask of a kernel."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast import _primitives as primitives
from klr_fast._slicing import CALL_WORK, CHUNK_ENTRIES, row_width, spans, take
from klr_fast._typing import Array, Matrix

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Kernel(ABC):
    """Turns rows into blocks of kernel values. It knows no labels.

    `points` converts rows as users give them; `fill` and `products` take its results.
    """

    #: Whether the kernel is known to be positive semi-definite, to float64 rounding.
    trusted = False
    #: Whether it depends on differences of rows alone, with values in [0, 1].
    stationary = False
    #: Whether it is the inner product of some columns, so that a function is a weight for each.
    linear = False
    #: Whether users give its values in place of rows.
    pairwise = False
    #: Whether users' rows are objects, such as strings, and not a table of numbers.
    takes_objects = False

    def bind(self, X: Matrix, objects: Any) -> tuple["Kernel", Matrix]:
        """Return the kernel on this training data, and the rows as it takes them."""
        return self, X

    def hold(self, centres: Matrix, objects: Any) -> Any:
        """Convert some of the rows that `bind` gave to the form in which a model holds them."""
        if sparse.issparse(centres):
            return centres.astype(FLOAT64, copy=False)
        return np.ascontiguousarray(centres, FLOAT64)

    def predict(self, X: Any, centres: Any, coef: Array) -> Array:
        """Return coef @ K(centres, X), for rows as users give them and centres as they are held."""
        return self.near(X, centres).expand(X, centres, coef)

    def on_own_columns(self, X: Matrix) -> Matrix:
        """Return rows with zeros in the columns that the kernel leaves out."""
        return X

    def allows_float32(self, X: Matrix) -> bool:
        """Whether values between these rows can be computed in float32."""
        return False

    def for_fit(self, X: Matrix, dtype: np.dtype) -> tuple["Kernel", "Kernel"]:
        """Return a kernel that converts these rows to points once, and one of those points."""
        return self, self

    def points(self, X: Matrix, dtype: np.dtype = FLOAT64) -> Matrix:
        """Convert rows for evaluation in `dtype`, without a copy where possible."""
        if sparse.issparse(X):
            return X.astype(FLOAT64, copy=False)
        return np.ascontiguousarray(X, dtype)

    @abstractmethod
    def cost(self, X: Matrix) -> float:
        """Rough multiply-adds for one value between rows like X's."""

    @abstractmethod
    def fill(self, X: Matrix, Y: Matrix, out: Array) -> None:
        """Write K(X, Y) into `out`, in one step."""

    def diagonal(self, X: Matrix) -> Array:
        """Return K(x, x) for each row."""
        values = np.empty(X.shape[0])
        for rows in spans(len(values), 64):
            values[rows] = diagonal_of(self.block(X[rows], self.points(X[rows])))
        return check_finite(values)

    def block(self, X: Matrix, Y: Matrix, dtype: np.dtype = FLOAT64) -> Array:
        """Return K(X, Y) for rows X and points Y."""
        out = primitives.aligned_empty((X.shape[0], Y.shape[0]), dtype)
        for rows in spans(len(out), self.rows_per_step(X, Y, dtype)):
            self.fill(self.points(take(X, rows), dtype), Y, out[rows])
        return out

    def rows_per_step(self, X: Matrix, Y: Matrix, dtype: np.dtype) -> float:
        """How many rows of X to convert and evaluate against Y at once."""
        by_memory = CHUNK_ENTRIES / max(Y.shape[0], row_width(X))
        return min(by_memory, CALL_WORK / (Y.shape[0] * self.cost(X)))

    def products(
        self, X: Matrix, Y: Matrix, U: Array | None, V: Array | None
    ) -> tuple[Array, Array]:
        """Return U @ K and V @ K.T for K = K(X, Y), holding a bounded part of it at a time."""
        lefts, rights = np.zeros(()), []
        for rows in spans(X.shape[0], self.rows_per_step(X, Y, FLOAT64)):
            K = np.empty((rows.stop - rows.start, Y.shape[0]))
            self.fill(take(X, rows), Y, K)
            left, right = primitives.products([K], None if U is None else U[:, rows], V)
            lefts = lefts + left
            rights.append(right)
        return lefts, np.hstack(rights)

    def expand(self, X: Matrix, Y: Matrix, coef: Array, dtype: np.dtype = FLOAT64) -> Array:
        """Return coef @ K(Y, X), the values at rows X of functions centred on rows Y."""
        n, m = X.shape[0], Y.shape[0]
        values = np.zeros((len(coef), n))
        # Up to 2,048 rows keep every thread busy; wide rows are converted fewer at a time.
        step = min(n, max(2048, CHUNK_ENTRIES / m), CHUNK_ENTRIES / row_width(X) + 32)
        centres_step = CALL_WORK / (step * (self.cost(X) + len(coef)))
        if not self.is_ready(Y, dtype):
            centres_step = min(centres_step, CHUNK_ENTRIES / row_width(Y))
        for centres in spans(m, centres_step):
            Q, weights = self.points(take(Y, centres), dtype), coef[:, centres]
            for rows in spans(n, step):
                P = self.points(take(X, rows), dtype)
                # The compiled loops run across columns, so a handful of rows must not be those.
                if P.shape[0] < 8 or not self.trusted:
                    values[:, rows] += self.products(P, Q, None, weights)[1]
                else:
                    values[:, rows] += self.products(Q, P, weights, None)[0]
        return values

    def is_bounded(self, X: Matrix, Y: Matrix) -> bool:
        """Whether values between these rows are sure not to overflow."""
        return self.stationary

    def near(self, X: Matrix, Y: Matrix) -> "Kernel":
        """The same kernel, set up to be accurate between these rows."""
        return self

    def is_ready(self, X: Matrix, dtype: np.dtype) -> bool:
        """Whether these rows are points already, so that converting them takes no memory."""
        return isinstance(X, np.ndarray) and X.dtype == dtype and X.flags.c_contiguous


def diagonal_of(K: Matrix) -> Array:
    """Return the diagonal in float64.

    A zero in a row that is not all zero shows an indefinite matrix. Such a row would get no pivot,
    and so no later check, so it is given the smallest negative value instead.
    """
    diagonal = K.diagonal().astype(FLOAT64)
    empty = np.flatnonzero(diagonal == 0)
    for some in spans(len(empty), CHUNK_ENTRIES / K.shape[1]):
        is_wrong = np.ravel(abs(K[empty[some]]).sum(axis=1)) > 0
        diagonal[empty[some][is_wrong]] = -np.finfo(float).tiny
    if len(empty) == len(diagonal) and diagonal.any():
        raise ValueError(
            "The kernel is zero between a row and itself but not between it and others, so it is "
            "not positive semi-definite. If these are distances D, use exp(-gamma * D)."
        )
    return diagonal


def check_finite(values: Array) -> Array:
    """Refuse kernel values, or sums of them, that have overflowed."""
    if not np.isfinite(values).all():
        raise ValueError(
            "The kernel overflowed or returned NaN. Scale the features, or lower gamma or degree."
        )
    return values
