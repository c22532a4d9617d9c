"""From the names, functions and parameters that users give to a kernel."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics import pairwise

from klr_fast._checks import check_real, order_by_name
from klr_fast._kernels.base import Kernel
from klr_fast._kernels.compiled import CompiledKernel
from klr_fast._kernels.external import FunctionKernel, UserKernel
from klr_fast._primitives import Spec
from klr_fast._slicing import each_row
from klr_fast._typing import Array

_COMPILED = {
    "rbf": Spec("sqeuclidean", "exponential"),
    "laplacian": Spec("manhattan", "exponential"),
    "matern": Spec("sqeuclidean", "matern_3"),
    "linear": Spec("dot", "identity"),
    "poly": Spec("dot", "polynomial"),
    "polynomial": Spec("dot", "polynomial"),
    "sobolev": Spec("sobolev", "identity"),
}
_MATERN: dict[float, Any] = {0.5: "matern_1", 1.5: "matern_3", 2.5: "matern_5"}

#: Each kernel's parameters.
PARAMETERS = {
    "rbf": ("gamma",),
    "laplacian": ("gamma",),
    "matern": ("gamma", "nu"),
    "linear": (),
    "poly": ("gamma", "degree", "coef0"),
    "polynomial": ("gamma", "degree", "coef0"),
    "sobolev": (),
    "cosine": (),
    "chi2": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
    "additive_chi2": (),
}

#: Kernel functions that stand for a name.
FUNCTIONS: dict[Callable[..., Any], str] = {
    function: name for name, function in pairwise.kernel_metrics().items()
}


def name_of(kernel: object) -> str | None:
    """Return the name of a kernel or of a known kernel function, and None for other functions."""
    if isinstance(kernel, str):
        if kernel not in PARAMETERS and kernel != "precomputed":
            raise ValueError(
                f"Unknown kernel {kernel!r}. Choose from {[*PARAMETERS, 'precomputed']}."
            )
        return kernel
    if not callable(kernel):
        raise TypeError(f"kernel must be a name or a function; got {kernel!r}.")
    return next((name for function, name in FUNCTIONS.items() if function is kernel), None)


def check_gamma(gamma: Any, name: str, n_features: int, columns: list[Any] | None) -> float | Array:
    """Return gamma as a number, or as one for each feature, in the order of the `columns` if both
    have names. None is the kernel's own default."""
    if gamma is None:
        return 1.0 if name == "chi2" else 1 / n_features
    if isinstance(gamma, numbers.Real | str):
        return check_real(gamma, "gamma", 0, 1e300)
    if np.asarray(gamma).dtype.kind not in "fiub":
        raise TypeError(f"gamma must be a number, or one for each feature; got {gamma!r}.")
    values = np.array(gamma, dtype=np.float64)
    if values.ndim == 0:
        return check_real(float(values), "gamma", 0, 1e300)
    if name not in ("rbf", "laplacian", "matern"):
        raise ValueError(f"The {name} kernel takes one gamma, not one for each feature.")
    if values.shape != (n_features,) or not np.all((values >= 0) & np.isfinite(values)):
        raise ValueError(
            f"gamma must be one number or {n_features}, one for each feature, all finite and "
            f"not negative; got {gamma!r}."
        )
    return values[order_by_name(gamma, columns, "gamma")]


def why_indefinite(name: str, params: dict[str, Any]) -> str | None:
    """Say why no model can be fitted with this kernel, if that is so."""
    if name in ("sigmoid", "additive_chi2"):
        return f"The {name} kernel"
    if "degree" in params and (params["coef0"] < 0 or params["degree"] % 1):
        return "A polynomial kernel with a negative coef0 or a fractional degree"
    return None


def check_shape(params: dict[str, Any]) -> None:
    """Check a named kernel's parameters other than gamma."""
    check_real(params.get("degree", 3), "degree", 0, 1000)
    check_real(params.get("coef0", 1), "coef0")
    nu = params.get("nu", 1.5)
    if not isinstance(nu, numbers.Real) or nu not in _MATERN:
        raise ValueError(f"The Matern kernel's nu must be 0.5, 1.5 or 2.5; got {nu!r}.")


def named_kernel(
    name: str, gamma: float | Array = 1.0, degree: float = 3, coef0: float = 1.0, nu: float = 1.5
) -> Kernel:
    """Build a kernel from parameters that have passed `check_gamma` and `check_shape`."""
    degree, coef0 = float(degree), float(coef0)
    if name not in _COMPILED or degree % 1:
        given = {"gamma": gamma, "degree": degree, "coef0": coef0}
        params = {key: given[key] for key in PARAMETERS[name]}
        return FunctionKernel(partial(pairwise.kernel_metrics()[name], **params))
    reduction, formula = _COMPILED[name][:2]
    formula = _MATERN[float(nu)] if name == "matern" else formula
    if isinstance(gamma, np.ndarray):
        scale = gamma if name == "laplacian" else np.sqrt(gamma)
        return CompiledKernel(Spec(reduction, formula), scale=scale)
    return CompiledKernel(Spec(reduction, formula, gamma, coef0, int(degree)))


def _pair_by_pair(function: Callable[[Any, Any], Any], A: Any, B: Any) -> Array:
    """Make a Gram block with a function of two rows."""
    others = each_row(B)
    values = [[function(a, b) for b in others] for a in each_row(A)]
    if values and others and sparse.issparse(values[0][0]):
        values = [[value.toarray() for value in row] for row in values]
    block = np.array(values, dtype=np.float64)
    if block.size != len(values) * len(others):
        raise ValueError("This kernel function must map two rows to one number.")
    return block.reshape(len(values), len(others))


def function_kernel(
    function: Callable[..., Any], params: dict[str, Any], rowwise: bool
) -> FunctionKernel:
    """Wrap a user's function of two blocks of rows, or of two rows."""
    if rowwise:
        return UserKernel(partial(_pair_by_pair, partial(function, **params)), 1e6)
    return UserKernel(partial(function, **params))
