"""From the names, functions and objects that users give to a kernel object."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.metrics import pairwise

from klr_fast import kernels
from klr_fast._checks import check_real
from klr_fast._kernels import gaussian_process
from klr_fast._kernels.base import Kernel
from klr_fast._kernels.external import FunctionKernel, UserKernel, scikit_learn_kernel
from klr_fast._kernels.features import Features
from klr_fast._slicing import each_row
from klr_fast._typing import Array, Matrix
from klr_fast.kernels import BaseKernel, _Single, _WithGamma


class _Uncompiled(_Single):
    """A kernel that has a name but no public class, and that scikit-learn evaluates."""

    def _compile(self) -> Kernel:
        return scikit_learn_kernel(self._name, **self._params())


class _Indefinite(_Uncompiled):
    def _why_indefinite(self) -> str:
        return f"The {self._name} kernel"


def _near_unit(X: Matrix) -> Matrix:
    """Scale each row exactly, by a power of two, so that its largest entry is about 1."""
    if not sparse.issparse(X):
        return np.ldexp(X, -np.frexp(abs(X).max(axis=1, keepdims=True))[1])
    exponents = np.frexp(abs(X).max(axis=1).toarray().ravel())[1]
    data = np.ldexp(X.data, -np.repeat(exponents, np.diff(X.indptr)))
    return sparse.csr_array((data, X.indices, X.indptr), X.shape)


def _cosine(X: Matrix, Y: Matrix) -> Array:
    # scikit-learn takes a row of tiny norm for zero, and a huge one's norm overflows.
    return pairwise.cosine_similarity(_near_unit(X), _near_unit(Y))


class _Cosine(_Single):
    _name = "cosine"

    def _compile(self) -> Kernel:
        return FunctionKernel(_cosine)


class _AdditiveChi2(_Indefinite):
    _name = "additive_chi2"


@dataclass(eq=False, repr=False)
class _Chi2(_Uncompiled, _WithGamma):
    # Its distance has the units of the features, as Manhattan distance has.
    _name, _reduction = "chi2", "manhattan"

    def _resolve(self, features: Features) -> Self:
        return super()._resolve(replace(features, gamma=1) if features.gamma is None else features)


@dataclass(eq=False, repr=False)
class _Sigmoid(_Indefinite, _WithGamma):
    coef0: float = 1.0

    _name = "sigmoid"

    def _check(self) -> None:
        check_real(self.coef0, "coef0")


_PUBLIC = [getattr(kernels, name) for name in kernels.__all__ if name != "BaseKernel"]

#: The class of each name in a stored model.
CLASSES: dict[str, type[BaseKernel]] = {
    cls._name: cls for cls in [*_PUBLIC, _Cosine, _Chi2, _Sigmoid, _AdditiveChi2]
} | {"polynomial": kernels.Polynomial}

#: The parameters of each name that users can give.
PARAMETERS = {
    name: tuple(field.name for field in fields(cls) if field.name != "columns")
    for name, cls in CLASSES.items()
    if issubclass(cls, _Single)
}

#: Kernel functions that stand for a name.
FUNCTIONS: dict[Callable[..., Any], str] = {
    function: name for name, function in pairwise.kernel_metrics().items()
}


def as_object(kernel: object) -> BaseKernel | None:
    """Return a kernel object, or the equal of a Gaussian-process kernel; None for anything else."""
    if isinstance(kernel, BaseKernel):
        # A subclass with its own formula is a user's function.
        return kernel if type(kernel).__call__ is BaseKernel.__call__ else None
    return gaussian_process.convert(kernel)


def name_of(kernel: object) -> str | None:
    """Return the name that a kernel stands for, or None for a user's function.

    It is "object" for a kernel object that no name can express.
    """
    if isinstance(kernel, str):
        if kernel not in PARAMETERS and kernel != "precomputed":
            raise ValueError(
                f"Unknown kernel {kernel!r}. Choose from {[*PARAMETERS, 'precomputed']}."
            )
        return kernel
    if (found := as_object(kernel)) is not None:
        return found._name if isinstance(found, _Single) and found.columns is None else "object"
    if isinstance(kernel, type) and issubclass(kernel, BaseKernel):
        raise TypeError(f"kernel must be an object, not its class: write {kernel.__name__}().")
    if not callable(kernel):
        raise TypeError(f"kernel must be a name, a kernel object or a function; got {kernel!r}.")
    return next((name for function, name in FUNCTIONS.items() if function is kernel), None)


def gamma_is_open(part: _Single) -> bool:
    """Whether this kernel leaves its gamma to the estimator or the function that it is given to."""
    return isinstance(part, _WithGamma) and part.gamma is None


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
    if rowwise and not gaussian_process.is_kernel(function):  # which always takes blocks
        return UserKernel(partial(_pair_by_pair, partial(function, **params)), 1e6)
    return UserKernel(partial(function, **params))
