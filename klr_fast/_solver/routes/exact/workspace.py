"""The rows of exact fits as points, and their kernel matrix, in one precision."""

from dataclasses import dataclass

import numpy as np

from klr_fast._kernels.base import Kernel
from klr_fast._kernels.compiled import CompiledKernel
from klr_fast._kernels.external import row_positions
from klr_fast._kernels.indefinite import ShiftedKernel
from klr_fast._solver.plan.memory import MemoryPlan, matrix_bytes
from klr_fast._solver.problem import Expansion
from klr_fast._solver.routes.exact.kernel_matrix import KernelMatrix
from klr_fast._typing import Array, Matrix


@dataclass
class Distances:
    """The kernel matrix before its formula, which a search keeps from one gamma to the next."""

    matrix: KernelMatrix | None = None

    def keep_for(self, kernel: Kernel, X: Matrix, dtype: np.dtype, n_bytes: float) -> bool:
        """Drop what cannot serve this kernel, and return whether `n_bytes` hold both matrices."""
        one = matrix_bytes(X.shape[0], kernel.cost(X), dtype)
        usable = (
            0 < 2 * one <= n_bytes and isinstance(kernel, CompiledKernel) and kernel.scale is None
        )
        if not (usable and self.matrix and self.matrix.dtype == dtype):
            self.matrix = None
        return usable


class Workspace:
    """Serves `n_fits` fits on the rows X, with `shift` added to the kernel's diagonal."""

    def __init__(
        self,
        kernel: Kernel,
        X: Matrix,
        dtype: np.dtype,
        memory: MemoryPlan,
        n_fits: int,
        shift: float,
        distances: Distances | None,
    ) -> None:
        self.row_kernel, self.X, self.n = kernel, X, X.shape[0]
        self.dtype, self.memory, self.n_fits, self.shift = dtype, memory, n_fits, shift
        if distances and not distances.keep_for(kernel, X, dtype, memory.matrix_bytes):
            distances = None
        #: The kernel between `points`, as `row_kernel` is between rows.
        converter, self.kernel = kernel.for_fit(X, dtype)
        with np.errstate(over="ignore"):
            self.points = converter.points(X, dtype)
        if shift:
            self.kernel = ShiftedKernel(self.kernel, self.points, shift)
            self.points = row_positions(self.n)
        if distances and distances.matrix is None:
            assert isinstance(self.kernel, CompiledKernel)
            bare = CompiledKernel(self.kernel.spec._replace(formula="identity"))
            distances.matrix = KernelMatrix(bare, self.points, dtype, np.inf)
        shared = distances.matrix if distances else None
        self.matrix = KernelMatrix(self.kernel, self.points, dtype, memory.matrix_bytes, shared)

    def values(self, model: Expansion, rows: Array) -> Array:
        """Return a model's scores at some training rows, less the intercept, in float64."""
        X = self.X[rows]
        return self.row_kernel.near(X, model.centres).expand(X, model.centres, model.coef)
