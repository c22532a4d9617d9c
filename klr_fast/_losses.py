"""What the solver needs to know of a loss beyond its compiled value and residuals.

A residual is minus the derivative of one row's loss by its score. For these losses it determines
the second derivative too, so nothing here reads the scores.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from klr_fast._typing import Array


@dataclass(frozen=True)
class Loss:
    #: Its name in the primitives.
    name: str
    #: Second derivatives by each score, from the residuals.
    curvature: Callable[[Array], Array]
    #: A bound on the eigenvalues of one row's Hessian.
    max_curvature: float
    #: Whether the scores share one distribution, so that adding a constant to all changes nothing.
    coupled: bool = False
    #: Whether predictions are logistic or softmax probabilities, which move as the residuals do.
    #: Otherwise they are the scores themselves.
    probabilistic: bool = False
    #: Whether the curvature is the same everywhere, and for every score.
    quadratic: bool = False
    #: Whether the curvature jumps.
    kinked: bool = False

    @property
    def slope(self) -> float:
        """How far a prediction can move with its score."""
        return 0.25 if self.probabilistic else 1.0


def _variance(residual: Array) -> Array:
    size = np.abs(residual)
    size *= 1 - size
    return size


def _twice_active(residual: Array) -> Array:
    return 2.0 * (residual != 0)


LOGISTIC = Loss("logistic", _variance, 0.25, probabilistic=True)
SOFTMAX = Loss("softmax", _variance, 0.5, coupled=True, probabilistic=True)
SQUARED_HINGE = Loss("squared_hinge", _twice_active, 2.0, kinked=True)
SQUARED_ERROR = Loss("squared_error", np.ones_like, 1.0, quadratic=True)
