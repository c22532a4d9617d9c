"""Where the values of the leading basis functions come from when they are not stored."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import FLOAT64, Kernel, check_finite
from klr_fast._typing import Array, Matrix


@dataclass(frozen=True)
class Landmarks:
    """Kernel columns. The basis applies its inverse Cholesky factor to the coefficients."""

    kernel: Kernel
    points: Matrix

    @property
    def width(self) -> int:
        return self.points.shape[0]

    def __call__(self, X: Matrix) -> Array:
        K = self.kernel.block(X, self.points)
        return K if self.kernel.stationary else check_finite(K)


@dataclass(frozen=True)
class Centred:
    """The linear kernel's basis: the input columns, centred to keep the intercept apart."""

    kernel: Kernel
    mean: Array

    @property
    def width(self) -> int:
        return len(self.mean)

    def __call__(self, X: Matrix) -> Array:
        out = primitives.aligned_empty(X.shape, FLOAT64)
        np.subtract(X.toarray() if sparse.issparse(X) else X, self.mean, out=out)
        return np.ascontiguousarray(self.kernel.on_own_columns(out))


class SparsePrimitives:
    """The sweeps for one sparse panel: the linear kernel's basis on wide, sparse input."""

    @staticmethod
    def products(panels: list[Matrix], U: Array | None, V: Array | None) -> tuple[Array, Array]:
        (L,), empty = panels, np.zeros(0)
        return empty if U is None else U @ L, empty if V is None else (L @ V.T).T.copy()

    @staticmethod
    def loss_gradient(
        loss: str, panels: list[Matrix], coef: Array, targets: Array, weight: Array
    ) -> tuple[float, float, Array]:
        scores = SparsePrimitives.products(panels, None, coef[:, 1:])[1]
        value, correct, G = primitives.residuals(loss, scores, coef[:, 0], targets, weight)
        G *= weight
        return value, correct, np.column_stack([G.sum(axis=1), G @ panels[0]])

    @staticmethod
    def curvature(
        panels: list[Matrix], rows: Array, weight: Array, starts: Array, first: int, size: int
    ) -> tuple[Array, Array]:
        blocks, diagonals = [], []
        for some in map(slice, starts[:-1], starts[1:]):
            root = np.sqrt(weight[some])[:, None]
            A = sparse.hstack([root, panels[0][rows[some]].multiply(root)], format="csr")
            blocks.append((A[:, first:size].T @ A[:, :size]).toarray())
            diagonals.append(np.ravel(A.power(2).sum(axis=0)))
        return np.array(blocks), np.array(diagonals)
