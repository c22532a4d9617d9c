"""An estimator's kernel with every parameter resolved, in plain values that can be pickled."""

from typing import Any

import numpy as np

from klr_fast._estimators.table import Table
from klr_fast._kernels import named
from klr_fast._kernels.base import Kernel
from klr_fast._typing import Array

#: A kernel's name, or the user's function; its parameters; whether that function takes single rows.
Recipe = tuple[Any, dict[str, Any], bool]


def resolve_gamma(gamma: Any, name: str, table: Table) -> float | Array:
    """Turn "scale", "auto" and None into numbers, and check the others."""
    if not isinstance(gamma, str):
        return named.check_gamma(gamma, name, table.n_features)
    if gamma == "auto":
        return 1 / table.n_features
    variance = float(table.weight_and_variance(of_targets=False)[2])
    return named.check_gamma(1 / (table.n_features * variance) if variance else 1.0, name, 1)


def make_recipe(estimator: Any, gamma: Any, table: Table, rowwise: bool) -> Recipe:
    """Read the kernel's parameters from an estimator."""
    name, extra = named.name_of(estimator.kernel), estimator.kernel_params or {}
    if not isinstance(extra, dict):
        raise TypeError(f"kernel_params must be a dict or None; got {extra!r}.")
    if isinstance(gamma, str) and gamma not in ("scale", "auto"):
        raise ValueError(f"gamma must be 'scale', 'auto' or a number; got {gamma!r}.")
    if name is None:
        return estimator.kernel, dict(extra), rowwise
    if name == "precomputed":
        return name, {}, False
    taken = named.PARAMETERS[name]
    given = {"gamma": gamma, "degree": estimator.degree, "coef0": estimator.coef0}
    params = {key: value for key, value in given.items() if key in taken}
    # As in scikit-learn, kernel_params go to functions, and its own kernels' names ignore them.
    if callable(estimator.kernel) or name == "matern":
        if unknown := set(extra) - set(taken):
            raise ValueError(f"kernel_params has {sorted(unknown)}, unknown to the {name} kernel.")
        params |= extra
    if "gamma" in params:
        params["gamma"] = resolve_gamma(params["gamma"], name, table)
    named.check_shape(params)
    if culprit := named.why_indefinite(name, params):
        raise ValueError(
            f"{culprit} is not positive semi-definite, so the problem has no minimum. "
            "Choose another kernel, such as 'rbf'."
        )
    return name, params, False


def build_kernel(recipe: Recipe) -> Kernel:
    kernel, params, rowwise = recipe
    if callable(kernel):
        return named.function_kernel(kernel, params, rowwise)
    return named.named_kernel(kernel, **params)


def gamma_of(recipe: Recipe) -> float | Array | None:
    gamma = recipe[1].get("gamma")
    return gamma if isinstance(gamma, float | np.ndarray) else None
