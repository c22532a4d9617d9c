"""Kernels that the primitives evaluate."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from klr_fast import _primitives as primitives
from klr_fast._kernels import sparse_rows
from klr_fast._kernels.base import FLOAT32, FLOAT64, Kernel
from klr_fast._primitives import Spec
from klr_fast._slicing import CALL_WORK, CHUNK_ENTRIES, row_width, spans
from klr_fast._typing import Array, Matrix

# Within this many length scales of the origin, rounding a feature costs a kernel value under 1e-13.
_FAR = 100
# In a fit, exponentials below these add nothing, and their products would be slow subnormals.
_CUTOFF = {FLOAT32: -25.0, FLOAT64: -100.0}


def _check_unit_cube(X: Matrix) -> None:
    values = X.data if sparse.issparse(X) else X
    # The slack admits a scaler's rounding, in float32 too.
    if values.size and (values.min() < -1e-6 or values.max() > 1 + 1e-6):
        raise ValueError(
            f"The Sobolev kernel needs features in [0, 1], but they span [{values.min():.4g}, "
            f"{values.max():.4g}]. Put MinMaxScaler(clip=True) before it."
        )


@dataclass(frozen=True)
class CompiledKernel(Kernel):
    """The kernel `spec` of the points (x[columns] - origin) * scale."""

    spec: Spec
    origin: Array | None = None
    scale: Array | None = None
    columns: Array | None = None

    trusted = True

    @property
    def stationary(self) -> bool:  # type: ignore[override]
        return self.spec.reduction in ("sqeuclidean", "manhattan")

    @property
    def linear(self) -> bool:  # type: ignore[override]
        is_dot = (self.spec.reduction, self.spec.formula) == ("dot", "identity")
        return is_dot and (self.columns is None or len(set(self.columns)) == len(self.columns))

    @property
    def _converts(self) -> bool:
        return not (self.origin is None and self.scale is None and self.columns is None)

    def _own(self, values: Matrix) -> Matrix:
        """Take this kernel's columns of some rows, or of one."""
        if self.columns is None:
            return values
        return values[:, self.columns] if sparse.issparse(values) else values.take(self.columns, -1)

    def _width(self, X: Matrix) -> int:
        return X.shape[1] if self.columns is None else len(self.columns)

    def points(self, X: Matrix, dtype: np.dtype = FLOAT64) -> Matrix:
        if self.spec.reduction == "sobolev":
            _check_unit_cube(self._own(X))
        if not self._converts:
            return super().points(X, dtype)
        if sparse.issparse(X):
            P = super().points(self._own(X))
            return P if self.scale is None else P @ sparse.diags_array(self.scale, format="csr")
        P = np.empty((len(X), self._width(X)), dtype)
        origin = 0 if self.origin is None else self.origin
        for rows in spans(len(X), CHUNK_ENTRIES / 8 / X.shape[1]):
            part = np.subtract(self._own(X[rows]), origin, dtype=FLOAT64)
            P[rows] = part if self.scale is None else part * self.scale
        return P

    def on_own_columns(self, X: Matrix) -> Matrix:
        if self.columns is None:
            return X
        own = np.isin(np.arange(X.shape[1]), self.columns) * 1.0
        return X @ sparse.diags_array(own, format="csr") if sparse.issparse(X) else X * own

    def allows_float32(self, X: Matrix) -> bool:
        # With a more extreme gamma, the distances that matter leave float32's range.
        return self.stationary and not sparse.issparse(X) and 1e-25 < self.spec.gamma < 1e25

    def for_fit(self, X: Matrix, dtype: np.dtype) -> tuple[Kernel, Kernel]:
        of_points = CompiledKernel(self.spec._replace(cutoff=_CUTOFF[dtype]))
        if not self.stationary or sparse.issparse(X):
            return self, of_points
        return replace(self, origin=self._origin(X, dtype)), of_points

    def _origin(self, X: Array, dtype: np.dtype) -> Array | None:
        """Centring saves digits when points are rounded, and keeps many features on BLAS."""
        if dtype == FLOAT32:  # if this erases differences, the audit of the model finds out
            return np.median(self._own(X[:: len(X) // 64 + 1]) * 1.0, axis=0)
        if self.scale is None and self._width(X) <= 16:
            return None
        # No row is further from this point than from zero, so none loses digits.
        origin = self._own(np.clip(0.0, X.min(axis=0), X.max(axis=0)))
        return origin if origin.any() else None

    def is_bounded(self, X: Matrix, Y: Matrix) -> bool:
        if self.stationary:
            return self.spec.gamma > 1e-300  # or a distance that overflowed would give NaN
        if self.spec.reduction == "sobolev":
            return X.shape[1] < 250  # (4/3)^250 is within float32
        x, y = (max(float(P.max()), -float(P.min())) for P in (X, Y))
        gamma = self.spec.gamma if self.scale is None else float(self.scale.max()) ** 2
        base = max(1, gamma) * X.shape[1] * x * y + abs(self.spec.coef0) + 1
        return np.log10(base) * (1 if self.linear else max(1, self.spec.degree)) < 37

    def near(self, X: Matrix, Y: Matrix) -> Kernel:
        if self.scale is None or not self.stationary or sparse.issparse(X) or sparse.issparse(Y):
            return self
        # Scaling rounds each feature, and would blur the differences of rows far from the origin.
        if np.abs(self._own(Y[0]) * self.scale).max() < _FAR:
            return self
        # No row is further from this point than from zero. From an outlier, all others would be.
        return replace(self, origin=self._own(np.clip(0.0, Y.min(axis=0), Y.max(axis=0))))

    def is_ready(self, X: Matrix, dtype: np.dtype) -> bool:
        return not self._converts and super().is_ready(X, dtype)

    def cost(self, X: Matrix) -> float:
        if sparse.issparse(X):
            return sparse_rows.cost(self.spec, X)
        return self._width(X) + primitives.FORMULA_COST

    def rows_per_step(self, X: Matrix, Y: Matrix, dtype: np.dtype) -> float:
        if sparse.issparse(X) or sparse.issparse(Y):
            return super().rows_per_step(X, Y, dtype)
        step = CALL_WORK / (Y.shape[0] * self.cost(X))
        return step if self.is_ready(X, dtype) else min(step, CHUNK_ENTRIES / row_width(X))

    def fill(self, X: Matrix, Y: Matrix, out: Array) -> None:
        if sparse.issparse(X) or sparse.issparse(Y):
            sparse_rows.fill(self.spec, X, Y, out)
        else:
            primitives.gram(self.spec, X, Y, out)

    def diagonal(self, X: Matrix) -> Array:
        return np.ones(X.shape[0]) if self.stationary else super().diagonal(X)

    def products(
        self, X: Matrix, Y: Matrix, U: Array | None, V: Array | None
    ) -> tuple[Array, Array]:
        if sparse.issparse(X) or sparse.issparse(Y):
            return super().products(X, Y, U, V)
        return primitives.kernel_products(self.spec, X, Y, U, V)
