"""The rows of an exact fit and their kernel matrix, in the precision that it needs."""

import numpy as np
from scipy import sparse

from klr_fast._kernels.base import Kernel
from klr_fast._kernels.compiled import CompiledKernel
from klr_fast._kernels.external import row_positions
from klr_fast._kernels.indefinite import ShiftedKernel, find_shift
from klr_fast._slicing import row_width
from klr_fast._solver import duration
from klr_fast._solver.allowance import plan_exact
from klr_fast._solver.kernel_matrix import KernelMatrix, stored_bytes
from klr_fast._solver.problem import Expansion
from klr_fast._typing import Array, Matrix

# Smaller problems are too quick for float32 to matter.
_FLOAT32_ROWS = 2000


class Workspace:
    """Serves `n_tasks` fits with k scores each. If `varied`, other gammas will follow."""

    points: Matrix
    matrix: KernelMatrix

    def __init__(
        self,
        kernel: Kernel,
        X: Matrix,
        k: int,
        memory: float,
        n_tasks: int = 1,
        varied: bool = False,
    ) -> None:
        self.kernel, self.X, self.n = kernel, X, X.shape[0]
        self.k, self.memory, self.n_tasks, self.varied = k, memory, n_tasks, varied
        #: What is added to the kernel's diagonal to make it positive semi-definite.
        self.shift = 0.0
        self._duration_checked = False
        self._ready: tuple[Kernel, np.dtype, float] | None = None
        self._distances: KernelMatrix | None = None

    @property
    def can_round(self) -> bool:
        """Whether float32 is worth a try."""
        return self.n >= _FLOAT32_ROWS and self.kernel.may_round(self.X)

    def use(self, dtype: np.dtype) -> None:
        """Set up for the current kernel, or raise MemoryError if a fit cannot start."""
        if self._ready and self._ready[0] is self.kernel and self._ready[1:] == (dtype, self.shift):
            return
        if self._ready:
            del self.matrix, self.points
            self._ready = None
        X = self.X
        kernel, plain = self.kernel.for_fit(X, dtype)
        row_bytes = row_width(X) * (12 if sparse.issparse(X) else dtype.itemsize)
        copy_bytes = 0 if kernel.is_ready(X, dtype) else self.n * row_bytes
        one = stored_bytes(plain, X, dtype)
        self.allowance = plan_exact(
            self.memory,
            self.n,
            self.k,
            row_bytes,
            copy_bytes,
            one * (1 + self.varied),
            self.n_tasks,
        )
        n_bytes = self.allowance.matrix_bytes
        share = self.varied and 0 < 2 * one <= n_bytes
        if not (share and isinstance(kernel, CompiledKernel) and kernel.scale is None):
            share, self._distances = False, None
        elif self._distances is not None and self._distances.dtype != dtype:
            self._distances = None
        with np.errstate(over="ignore"):
            self.plain, self.points, self.dtype = plain, kernel.points(X, dtype), dtype
        if self.shift:
            self.plain = ShiftedKernel(plain, self.points, self.shift)
            self.points = row_positions(self.n)
        if share and self._distances is None:
            assert isinstance(plain, CompiledKernel)
            bare = CompiledKernel(plain.spec._replace(formula="identity"))
            self._distances = KernelMatrix(bare, self.points, dtype, one)
        self.matrix = KernelMatrix(self.plain, self.points, dtype, n_bytes, self._distances)
        self._ready = self.kernel, dtype, self.shift

    def raise_diagonal(self, noise: float, seed: int) -> None:
        """Shift the diagonal further, since a fit has met this relative error in the kernel."""
        self.shift = find_shift(self.kernel, self.X, self.shift, noise, seed)

    def foresee_passes(self, seed: int) -> None:
        """Check the duration before any work, if a sample shows that the fit will need passes."""
        long = self._seconds() > duration.WARNING_SECONDS and not self._duration_checked
        if long and not duration.is_smooth(self.kernel, self.X, seed):
            self.expect_passes()

    def expect_passes(self) -> None:
        """Warn once if the passes will take long, and refuse them if they would take too long."""
        if not self._duration_checked:
            self._duration_checked = True
            duration.check(self._seconds(), self.n)

    def _seconds(self) -> float:
        return duration.estimate(self.kernel, self.X, self.k * self.n_tasks, self.memory)

    def values(self, model: Expansion, rows: Array) -> Array:
        """Return a model's scores at some training rows, less the intercept, in float64."""
        X = self.X[rows]
        return self.kernel.near(X, model.centres).expand(X, model.centres, model.coef)
