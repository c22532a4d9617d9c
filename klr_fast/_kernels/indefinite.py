"""Kernels whose values have errors, so that their matrix is not quite positive semi-definite."""

from dataclasses import dataclass

import numpy as np

from klr_fast._kernels.base import FLOAT64, Kernel
from klr_fast._kernels.external import PositionKernel
from klr_fast._typing import Array, Matrix

# Rows whose eigenvalues are computed, which takes about a tenth of a second.
_SAMPLE = 1000
# The shift exceeds the most negative eigenvalue by this factor, to leave no direction singular.
_MARGIN = 1.2
# A matrix counts as a valid kernel with errors while these stay below both of these shares: of its
# mean diagonal, and of its largest eigenvalue.
_MOST_OF_DIAGONAL, _MOST_OF_NORM = 0.5, 0.01


@dataclass(frozen=True)
class ShiftedKernel(PositionKernel):
    """The symmetric part of a kernel's matrix on some points, plus `shift` on its diagonal."""

    kernel: Kernel
    all_points: Matrix
    shift: float

    def cost(self, X: Matrix) -> float:
        return 2 * self.kernel.cost(self.all_points)

    def fill(self, X: Matrix, Y: Matrix, out: Array) -> None:
        P, Q = self.all_points[X[:, 0]], self.all_points[Y[:, 0]]
        self.kernel.fill(P, Q, out)
        out += self.kernel.block(Q, P).T
        out /= 2
        out[X == Y.T] += self.shift

    def diagonal(self, X: Matrix) -> Array:
        return self.kernel.diagonal(self.all_points[X[:, 0]]) + self.shift


def find_shift(kernel: Kernel, X: Matrix, tried: float, noise: float, seed: int) -> float:
    """Return a shift of the diagonal that should make the matrix valid, or refuse the matrix.

    A fit with the shift `tried` has met errors of `noise` times the diagonal.
    """
    n = X.shape[0]
    sample = X[np.sort(np.random.default_rng(seed).permutation(n)[:_SAMPLE])]
    K = kernel.block(sample, kernel.points(sample), FLOAT64)
    eigenvalues, size = np.linalg.eigvalsh((K + K.T) / 2), K.diagonal().mean()
    # Independent errors give eigenvalues that grow as the root of the rows; the kernel's own grow
    # as the rows.
    growth = n / len(K)
    shift = -eigenvalues[0] * np.sqrt(growth)
    if not shift > len(K) * np.finfo(float).eps * size:
        # The sample has missed the errors. Pivots magnify them, so a far smaller shift comes first.
        shift = 1e-3 * min(noise, 1) * size
    shift = max(shift, 3 * tried / _MARGIN)
    asymmetry = np.linalg.norm(K - K.T) / np.sqrt(len(K)) * np.sqrt(growth)
    error = max(shift, asymmetry)
    if not 0 < error <= min(_MOST_OF_DIAGONAL * size, _MOST_OF_NORM * eigenvalues[-1] * growth):
        raise ValueError(
            "The kernel is far from symmetric and positive semi-definite on these rows, so the "
            f"problem has no minimum: its errors reach about {error:.2g} beside a mean diagonal of "
            f"{size:.2g}. Use a valid kernel, or average the matrix with its transpose and set its "
            "negative eigenvalues to zero. For a mere similarity, use its columns as features."
        )
    return float(f"{_MARGIN * shift:.2g}")  # so that a message can state it exactly
