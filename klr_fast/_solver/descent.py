"""Minimising the objective within a basis: rounds of L-BFGS-B, and the intercept's last steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import norm
from scipy.optimize import OptimizeResult, minimize

from klr_fast._losses import Loss
from klr_fast._solver import block as blocks
from klr_fast._solver.basis import Basis
from klr_fast._solver.precondition import Preconditioner
from klr_fast._typing import Array


class Point(NamedTuple):
    """A model in a basis. Column 0 of `coef` is the intercept."""

    coef: Array
    #: The weighted loss and hits, and minus that loss's gradient, all without C.
    loss: float
    hits: float
    pull: Array
    C: float

    @property
    def objective(self) -> float:
        W = self.coef[:, 1:]
        return self.C * self.loss + float(np.einsum("cj,cj->", W, W)) / 2

    @property
    def gradient(self) -> Array:
        gradient = self.pull * -self.C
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
    value, hits, pull = basis.rows.sum(blocks.intercept_gradient)
    Z = basis.from_panels(basis.rows.sum(blocks.projected_residual))
    return Point(coef, value, hits, np.column_stack([pull, Z]), C)


def decrement(point: Point, scaling: Preconditioner) -> float:
    """Estimate how far the objective is above its minimum in the basis."""
    gradient = scaling.gradient(point.gradient)
    return float(np.vdot(gradient, gradient)) / 2


def run_round(
    basis: Basis,
    loss: Loss,
    scaling: Preconditioner,
    start: Point,
    n_steps: int,
    should_stop: Callable[[Point, float], bool],
) -> Array | None:
    """Take up to `n_steps` of L-BFGS-B, showing `should_stop` each point and its decrement.

    Returns the coefficients of the last trial that went too far, if any did.
    """
    start_gradient, start_objective = scaling.gradient(start.gradient), start.objective
    # L-BFGS-B first tries a step of length one; in these units that is the Newton step.
    unit = float(np.linalg.norm(start_gradient))
    if not unit**2 > 1e-300:
        return None
    first = start_gradient.ravel() / unit
    noise = 4 * float(np.finfo(basis.dtype).eps) * start_objective / unit**2
    if basis.dtype.itemsize == 8:
        noise *= 1e3
    latest, slope, reached, overshoot = start, first, np.zeros(first.size), None

    def change(x: Array) -> tuple[float, Array]:
        nonlocal latest, slope, overshoot
        if not x.any():
            return 0.0, first
        coef = start.coef + unit * scaling.step(x.reshape(start.coef.shape))
        latest = evaluate(basis, loss, start.C, coef)
        slope = scaling.gradient(latest.gradient).ravel() / unit
        if slope @ (x - reached) > 0:
            overshoot = coef
        difference = (latest.objective - start_objective) / unit**2
        # Near the optimum rounding swamps the difference, but the slopes still give it: the
        # trapezoid rule is exact for a quadratic.
        trapezoid = float((first + slope) @ x) / 2
        return trapezoid if abs(difference - trapezoid) < noise else difference, slope

    def on_step(intermediate_result: OptimizeResult) -> None:
        reached[:] = intermediate_result.x
        length = unit * norm(slope, check_finite=False)  # unlike NumPy's, it cannot overflow
        if should_stop(latest, length * length / 2):
            raise StopIteration

    options = {"maxiter": n_steps, "maxcor": min(n_steps, 20), "ftol": 0, "gtol": 0, "maxls": 40}
    minimize(
        change, np.zeros(first.size), jac=True, method="L-BFGS-B", callback=on_step, options=options
    )
    return overshoot


def finish_intercept(basis: Basis, loss: Loss, coef: Array) -> Array:
    """Take Newton steps on the intercept alone, as the dual point needs residuals that sum to zero.

    The basis's scores must be those of `coef`, and are kept up to date.
    """
    coef, inverse, damping = coef.copy(), None, 1.0
    value, _, pull = basis.rows.sum(blocks.intercept_gradient)
    for _ in range(100):
        if inverse is None:
            hessian = basis.rows.sum(blocks.intercept_hessian, loss)
            ridge = 1e-12 * hessian.trace() + 1e-200
            inverse = np.linalg.inv(hessian + ridge * np.eye(len(coef)))
        step = inverse @ pull
        step -= step.mean() if loss.coupled else 0
        size = np.abs(step).max()
        if size * damping < 1e-12:
            break
        # Where the curvature varies, it says little about more than a unit step.
        intercept = coef[:, 0] + step * (damping if loss.quadratic else damping / max(1, size))
        rows = basis.rows.map(blocks.with_intercept, loss, intercept)
        new_value, _, new_pull = rows.sum(blocks.intercept_gradient)
        if np.abs(new_pull).sum() < np.abs(pull).sum() or new_value < value * (1 - 1e-14):
            basis.rows, coef[:, 0], value, pull, damping = rows, intercept, new_value, new_pull, 1.0
            inverse = None if size > 1e-2 else inverse
        elif size < 1e-8:
            break  # rounding error
        else:
            damping /= 4
    return coef
