"""A model in a basis, with its objective and its gradient."""

from typing import NamedTuple

import numpy as np

from klr_fast._losses import Loss
from klr_fast._rows import sweeps
from klr_fast._solver.basis.basis import Basis
from klr_fast._typing import Array


class Point(NamedTuple):
    """Column 0 of `coef` is the intercept."""

    coef: Array
    #: The weighted loss, the weight of the correctly classified rows, and the negative gradient of
    #: that loss. None of them includes C.
    loss: float
    correct: float
    negative_gradient: Array
    C: float

    @property
    def objective(self) -> float:
        W = self.coef[:, 1:]
        return self.C * self.loss + float(np.einsum("cj,cj->", W, W)) / 2

    @property
    def gradient(self) -> Array:
        gradient = self.negative_gradient * -self.C
        gradient[:, 1:] += self.coef[:, 1:]
        return gradient

    @property
    def inside_gap(self) -> float:
        """The duality gap within the basis, if the intercept is optimal."""
        gradient = self.gradient[:, 1:]
        return float(np.einsum("cj,cj->", gradient, gradient)) / 2


def evaluate(basis: Basis, loss: Loss, C: float, coef: Array) -> Point:
    return Point(coef, *basis.loss_gradient(loss, coef), C)


def from_scores(basis: Basis, C: float, coef: Array) -> Point:
    """As `evaluate`, at half the cost, when the basis's scores are those of `coef`."""
    value, correct, by_intercept = basis.rows.sum(sweeps.intercept_gradient)
    Z = basis.from_panels(basis.rows.sum(sweeps.projected_residual))
    return Point(coef, value, correct, np.column_stack([by_intercept, Z]), C)
