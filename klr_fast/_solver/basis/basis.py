"""A basis whose functions are fixed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import FLOAT32, FLOAT64
from klr_fast._losses import Loss
from klr_fast._rows import sweeps
from klr_fast._rows.block import Block
from klr_fast._rows.rows import Rows
from klr_fast._solver.problem import Expansion
from klr_fast._typing import Array


class Basis:
    """Functions with values L on the rows. Scores are coef @ [1, L].T, and the penalty is
    |coef[:, 1:]|^2 / 2."""

    def __init__(
        self, rows: Rows, n_rows: int, size: int, inverse_factor: Array | None = None
    ) -> None:
        self.rows, self.n_rows, self.size = rows, n_rows, size
        #: If the leading panels are kernel columns, this transposed inverse of their Cholesky
        #: factor makes orthonormal functions of them.
        self.inverse_factor = inverse_factor
        self.dtype = FLOAT64
        #: Multiply-adds to fetch one entry of L in a sweep, which is bound by memory if stored.
        self.entry_cost: float = primitives.READ_COST
        #: The largest K(x, x), which scales the bound that a gap puts on the scores.
        self.scale = 1.0
        #: Whether every change of the model shows in the training rows' scores.
        self.scores_determine_model = True

    @property
    def is_float32(self) -> bool:
        return self.dtype == FLOAT32

    def expected_growth(self, k: int) -> int:
        """How many more functions to keep room for."""
        return 0

    def update(self, function: Callable[..., Block], *args: Any) -> None:
        """Replace each block of rows by function(block, *args)."""
        self.rows = self.rows.map(function, *args)

    def to_panels(self, W: Array) -> Array:
        """Convert coefficients of the basis functions to coefficients of the panels."""
        if (M := self.inverse_factor) is None:
            return W
        return np.hstack([W[:, : len(M)] @ M.T, W[:, len(M) :]])

    def from_panels(self, Z: Array) -> Array:
        """Convert inner products with the panels to inner products with the basis functions."""
        if (M := self.inverse_factor) is None:
            return Z
        return np.hstack([Z[:, : len(M)] @ M, Z[:, len(M) :]])

    def _with_intercept(self, coef: Array) -> Array:
        if self.inverse_factor is None:
            return coef
        return np.hstack([coef[:, :1], self.to_panels(coef[:, 1:])])

    def loss_gradient(self, loss: Loss, coef: Array) -> tuple[float, float, Array]:
        """Return the loss, the correct rows' weight and the negative gradient, all without C."""
        value, correct, negative = self.rows.sum(
            sweeps.loss_gradient, loss, self._with_intercept(coef)
        )
        if self.inverse_factor is not None:
            negative[:, 1:] = self.from_panels(negative[:, 1:])
        return value, correct, negative

    def update_scores(self, loss: Loss, coef: Array) -> None:
        self.update(sweeps.with_scores, loss, self._with_intercept(coef))

    def values(self, W: Array) -> Array:
        """Return the values on the rows of the functions with coefficients W."""
        return self.rows.joined(sweeps.values, self.to_panels(W))

    def project(self, U: Array) -> Array:
        """Return the coefficients of the functions U @ K in this basis."""
        return self.from_panels(self.rows.sum(sweeps.project, U))


@dataclass(frozen=True)
class FixedBasis:
    """A basis, with the way from its coefficients to a model and back to the nearest ones."""

    basis: Basis
    export: Callable[[Array], Expansion]
    project: Callable[[Expansion], Array]
    #: What was added to the diagonal of the landmarks' kernel matrix to make it valid.
    shift: float = 0.0
