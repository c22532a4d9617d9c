"""An estimator's kernel with every parameter resolved, in plain values that can be pickled."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from klr_fast._kernels import named
from klr_fast._kernels.base import Kernel
from klr_fast._kernels.external import MatrixKernel, ObjectKernel
from klr_fast._rows.table import Table
from klr_fast._typing import Array

# Below this standard deviation, squared distances underflow and their gamma overflows.
LEAST_SPREAD = 1e-150


@dataclass(frozen=True)
class KernelChoice:
    """What a model stores of its kernel."""

    #: A kernel's name, or the user's function.
    source: Any
    params: dict[str, Any]
    #: Whether the function takes single rows, and whether those are objects, such as strings.
    rowwise: bool = False
    objects: bool = False

    @cached_property
    def kernel(self) -> Kernel:
        if callable(self.source):
            function = named.function_kernel(self.source, self.params, self.rowwise)
            return ObjectKernel(function) if self.objects else function
        if self.source == "precomputed":
            return MatrixKernel()
        return named.named_kernel(self.source, **self.params)

    @property
    def has_gamma(self) -> bool:
        """Whether the kernel takes the estimator's gamma. A user's function never does."""
        return "gamma" in self.params and not callable(self.source)

    @property
    def gamma(self) -> float | Array | None:
        gamma = self.params.get("gamma")
        return gamma if isinstance(gamma, float | np.ndarray) else None


def checked_spread(table: Table, least: float = LEAST_SPREAD) -> float:
    """Return the standard deviation of X's entries, unless it is too small to compute with."""
    spread = float(table.weight_and_spread(of_targets=False)[2])
    if 0 < spread < least:
        raise ValueError(
            f"The standard deviation of X is {spread:.2g}, outside the range from {least:g} to "
            "1e+150 in which the kernel's scale can be found. Scale the features."
        )
    return spread


def resolve_gamma(gamma: Any, name: str, table: Table) -> float | Array:
    """Turn "scale", "auto" and None into numbers, and check the others."""
    if not isinstance(gamma, str):
        return named.check_gamma(gamma, name, table.n_features, table.names)
    if gamma == "auto":
        return 1 / table.n_features
    spread = checked_spread(table)
    return 1 / (table.n_features * spread**2) if spread else 1.0


def choose_kernel(estimator: Any, gamma: Any, table: Table, rowwise: bool) -> KernelChoice:
    """Read the kernel's parameters from an estimator."""
    name, extra = named.name_of(estimator.kernel), estimator.kernel_params or {}
    if not isinstance(extra, dict):
        raise TypeError(f"kernel_params must be a dict or None; got {extra!r}.")
    for value in (gamma, extra.get("gamma") if name else None):
        if isinstance(value, str) and value not in ("scale", "auto"):
            raise ValueError(f"gamma must be 'scale', 'auto' or a number; got {value!r}.")
    if name is None:
        return KernelChoice(estimator.kernel, dict(extra), rowwise, table.objects is not None)
    taken = named.PARAMETERS.get(name, ())
    if unknown := [key for key in extra if key not in taken]:
        raise ValueError(f"kernel_params has {unknown}, unknown to the {name} kernel.")
    given = {"gamma": gamma, "degree": estimator.degree, "coef0": estimator.coef0}
    params = {key: value for key, value in given.items() if key in taken} | extra
    if "gamma" in params:
        params["gamma"] = resolve_gamma(params["gamma"], name, table)
    named.check_shape(params)
    if culprit := named.why_indefinite(name, params):
        raise ValueError(
            f"{culprit} is not positive semi-definite, so the problem has no minimum. "
            "Choose another kernel, such as 'rbf'."
        )
    return KernelChoice(name, params)
