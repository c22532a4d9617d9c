"""One round of SciPy's L-BFGS-B, in preconditioned variables."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import norm
from scipy.optimize import OptimizeResult, minimize

from klr_fast._losses import Loss
from klr_fast._solver.basis.basis import Basis
from klr_fast._solver.descent.point import Point, evaluate
from klr_fast._solver.descent.preconditioner import Preconditioner
from klr_fast._typing import Array


def newton_decrement(point: Point, preconditioner: Preconditioner) -> float:
    """Estimate how far the objective is above its minimum in the basis."""
    gradient = preconditioner.gradient(point.gradient)
    return float(np.vdot(gradient, gradient)) / 2


def run_round(
    basis: Basis,
    loss: Loss,
    preconditioner: Preconditioner,
    start: Point,
    n_steps: int,
    should_stop: Callable[[Point, float], bool],
) -> Array | None:
    """Take up to `n_steps`, showing `should_stop` each point and its Newton decrement.

    Returns the coefficients at which a line search last overshot, if any did.
    """
    start_gradient, start_objective = preconditioner.gradient(start.gradient), start.objective
    # L-BFGS-B first tries a step of length one. In these units that is the Newton step.
    unit = float(np.linalg.norm(start_gradient))
    if not unit**2 > 1e-300:
        return None
    first = start_gradient.ravel() / unit
    # float32 sums are gathered in float64, whereas float64 ones gather their errors.
    units = 4 if basis.is_float32 else 4000
    noise = units * float(np.finfo(basis.dtype).eps) * start_objective / unit**2
    latest, slope, reached, overshoot = start, first, np.zeros(first.size), None

    def change(x: Array) -> tuple[float, Array]:
        nonlocal latest, slope, overshoot
        if not x.any():
            return 0.0, first
        coef = start.coef + unit * preconditioner.step(x.reshape(start.coef.shape))
        latest = evaluate(basis, loss, start.C, coef)
        slope = preconditioner.gradient(latest.gradient).ravel() / unit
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
