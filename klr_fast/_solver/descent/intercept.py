"""Newton steps on the intercept alone. A dual point needs residuals that sum to zero."""

import numpy as np

from klr_fast._losses import Loss
from klr_fast._rows import sweeps
from klr_fast._solver.basis.basis import Basis
from klr_fast._typing import Array

# Steps below the first size change nothing, and a failed step below the second is rounding error.
_LEAST_STEP, _ROUNDING_STEP = 1e-12, 1e-8
# After a step below this size, the Hessian is still good for the next.
_SHORT_STEP = 1e-2


def optimise_intercept(basis: Basis, loss: Loss, coef: Array) -> Array:
    """Return `coef` with the best intercept. The basis's scores must be those of `coef`, and are
    kept up to date."""
    coef, inverse, damping = coef.copy(), None, 1.0
    value, _, negative = basis.rows.sum(sweeps.intercept_gradient)
    for _ in range(100):
        if inverse is None:
            hessian = basis.rows.sum(sweeps.intercept_hessian, loss)
            ridge = 1e-12 * hessian.trace() + 1e-200  # softmax leaves the Hessian singular
            inverse = np.linalg.inv(hessian + ridge * np.eye(len(coef)))
        step = inverse @ negative
        step -= step.mean() if loss.coupled else 0
        size = np.abs(step).max()
        if size * damping < _LEAST_STEP:
            break
        # Where the curvature varies, it says little about more than a unit step.
        intercept = coef[:, 0] + step * (damping if loss.quadratic else damping / max(1, size))
        rows = basis.rows.map(sweeps.with_intercept, loss, intercept)
        new_value, _, new_negative = rows.sum(sweeps.intercept_gradient)
        if np.abs(new_negative).sum() < np.abs(negative).sum() or new_value < value * (1 - 1e-14):
            basis.rows, coef[:, 0], damping = rows, intercept, 1.0
            value, negative = new_value, new_negative
            inverse = None if size > _SHORT_STEP else inverse
        elif size < _ROUNDING_STEP:
            break
        else:
            damping /= 4
    return coef
