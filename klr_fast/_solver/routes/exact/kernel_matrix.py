"""Products with the whole kernel matrix: the passes."""

from collections.abc import Callable, Iterator

import numpy as np

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import Kernel
from klr_fast._kernels.compiled import CompiledKernel
from klr_fast._primitives import READ_COST
from klr_fast._slicing import CALL_WORK, spans, take
from klr_fast._solver.plan.memory import matrix_bytes
from klr_fast._typing import Array, Matrix

# Over five tiles, the work that a call spends on each row, such as compressing it, is a tenth of
# the whole. Along the diagonal, bands of one tile waste less.
_WIDE, _BAND = 1280, 256


def _pieces(n: int, most: float) -> Iterator[tuple[slice, slice]]:
    """Cover the upper half with rows and columns that hold about `most` entries at most."""
    for wide in spans(n, _WIDE):
        for rows in spans(wide.start, max(_BAND, most / _WIDE)):
            yield rows, wide
        for start in range(wide.start, wide.stop, _BAND):
            band = slice(start, min(n, start + _BAND))
            yield slice(wide.start, band.stop), band


class KernelMatrix:
    """K(X, X) as rectangular pieces of its upper half, stored while `n_bytes` last.

    `distances` is the same matrix before the kernel's formula, if several gammas share one.
    """

    def __init__(
        self,
        kernel: Kernel,
        X: Matrix,
        dtype: np.dtype,
        n_bytes: float,
        distances: "KernelMatrix | None" = None,
    ) -> None:
        self.kernel, self.X, self.dtype, self.distances = kernel, X, dtype, distances
        self.pieces = list(_pieces(X.shape[0], CALL_WORK / kernel.cost(X)))
        sizes = [(rows.stop - rows.start) * (band.stop - band.start) for rows, band in self.pieces]
        self.ends = np.cumsum(sizes)
        limit = min(n_bytes, matrix_bytes(X.shape[0], kernel.cost(X), dtype)) / dtype.itemsize
        self.n_stored = int(np.searchsorted(self.ends, limit, side="right"))
        self.stored: list[Array] = []
        self.memory: Array | None = None

    def cost(self, k: int) -> float:
        """Multiply-adds in a pass with k vectors, once what fits is stored."""
        n_stored = self.ends[self.n_stored - 1] if self.n_stored else 0
        fresh = self.ends[-1] - n_stored
        return float(
            n_stored * READ_COST + fresh * self.kernel.cost(self.X) + self.ends[-1] * 2 * k
        )

    def piece(self, number: int) -> Array:
        """Return a stored piece, computing it on first use. They must be asked for in order."""
        if number < len(self.stored):
            return self.stored[number]
        if self.memory is None:
            # One allocation gets huge pages, whose first touch is several times cheaper.
            self.memory = primitives.aligned_empty((int(self.ends[self.n_stored - 1]),), self.dtype)
        rows, band = self.pieces[number]
        K = self.memory[self.ends[number - 1] if number else 0 : self.ends[number]]
        K = K.reshape(rows.stop - rows.start, -1)
        if self.distances is not None:
            assert isinstance(self.kernel, CompiledKernel)
            primitives.finish(self.kernel.spec, self.distances.piece(number), K)
        else:
            X, Y = self.X[rows], self.X[band]
            for some in spans(len(K), self.kernel.rows_per_step(X, Y, self.dtype)):
                self.kernel.fill(take(X, some), Y, K[some])
        self.stored.append(K)
        return K

    def times(self, U: Array, progress: Callable[[float], None]) -> Array:
        """Return U @ K, telling `progress` the share done."""
        out = np.full(U.shape, 0.0)  # adding to np.zeros would fault twice on each page
        for number, (rows, band) in enumerate(self.pieces):
            if number < self.n_stored:
                left, right = primitives.products([self.piece(number)], U[:, rows], U[:, band])
            else:
                left, right = self.kernel.products(
                    self.X[rows], self.X[band], U[:, rows], U[:, band]
                )
            out[:, band] += left
            # The square on the diagonal has no mirror image.
            n_above = max(0, min(rows.stop, band.start) - rows.start)
            out[:, rows.start : rows.start + n_above] += right[:, :n_above]
            progress(self.ends[number] / self.ends[-1])
        return out
