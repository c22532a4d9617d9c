"""What a user is told of a finished fit: `fit_info_`, and the warnings that follow from it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from klr_fast._solver.problem import Result

# From best to worst. A fit of several problems has the status of its worst.
_STATUSES = ("converged", "stopped", "stalled", "max_iter")
# Ridge's solution does not feel a shift that it has compensated, so only one above this is worth a
# word: it shows a matrix of fewer than four good digits.
_NOTABLE_SHIFT = 3e-3
# Among landmarks, a shift below this covers float32's rounding, and is lost in their approximation.
_JITTER = 1e-5
# The frames between `warnings.warn` and the caller of `fit`.
_STACK_LEVEL = 5


def _worst(results: Sequence[Result]) -> Result:
    return max(results, key=lambda result: _STATUSES.index(result.status))


def fit_info(results: Sequence[Result]) -> dict[str, Any]:
    """Describe a fit that solved these problems one after another."""
    return {
        "status": _worst(results).status,
        "route": _worst(results).route,
        "precision": min(result.precision for result in results),
        "kernel_products": sum(result.progress.n_products for result in results),
        "planned_memory": math.ceil(max(result.planned_bytes for result in results)),
        "diagonal_shift": max(result.shift for result in results),
    }


def warn_of(results: Sequence[Result], tol: float, max_iter: int, advice: str) -> None:
    """Warn of all that fell short. `advice` says how to strengthen the penalty."""
    if not all(math.isfinite(result.objective + result.gap) for result in results):
        raise ValueError(f"The fit overflowed. Scale the features, or {advice}.")
    _warn_of_shift(results)
    _warn_of_status(_worst(results), tol, max_iter, advice)


def _warn_of_shift(results: Sequence[Result]) -> None:
    shift = max(result.shift for result in results)
    compensated = all(result.compensated for result in results if result.shift)
    least = _JITTER if results[0].route == "landmarks" else _NOTABLE_SHIFT * compensated
    if shift > least:
        effect = (
            "alpha was lowered by as much, so the solution is that of the matrix as given"
            if compensated
            else "the model is the optimum for that matrix"
        )
        warnings.warn(
            "The kernel matrix is not quite symmetric and positive semi-definite, as after "
            f"rounding or sampling. It was averaged with its transpose, and its diagonal was "
            f"shifted by {shift:g}; {effect}.",
            stacklevel=_STACK_LEVEL,
        )


def _warn_of_status(result: Result, tol: float, max_iter: int, advice: str) -> None:
    if result.status in ("converged", "stopped"):
        return
    share = result.gap / result.objective if result.objective else 0.0
    if result.status == "max_iter":
        cure = f"It reached max_iter={max_iter}: raise that,"
    elif share > max(tol, 1e-3):
        cure = "Rounding errors prevent a smaller one, and the model may be poor:"
    elif share > tol:
        cure = "Rounding errors prevent a smaller one: raise tol,"
    else:
        cure = "Rounding errors kept its predictions from settling: raise tol,"
    warnings.warn(
        f"The fit stopped with a duality gap of {share:.2g} times the objective, for "
        f"tol={tol:g}. {cure} scale the features or {advice}.",
        ConvergenceWarning,
        stacklevel=_STACK_LEVEL,
    )
