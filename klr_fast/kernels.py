"""Kernel objects, which take some of the columns and combine with ``+`` and ``*``.

An object only describes a kernel. `_resolve` checks it and turns its parameters into numbers for
some data, and `_compile` then builds the kernel that computes.
"""

import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator

from klr_fast._checks import check_real
from klr_fast._kernels import composite
from klr_fast._kernels.base import Kernel
from klr_fast._kernels.compiled import CompiledKernel
from klr_fast._kernels.external import scikit_learn_kernel
from klr_fast._kernels.features import Features
from klr_fast._kernels.matrices import matrix
from klr_fast._primitives.spec import Formula, Operation, Reduction, Spec
from klr_fast._typing import Array

__all__ = [
    "RBF",
    "BaseKernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Multiple",
    "Polynomial",
    "Product",
    "Sobolev",
    "Sum",
]


def _comparable(value: Any) -> Any:
    """Convert a parameter so that == compares it whole, and tells a mask from positions."""
    if isinstance(value, BaseKernel):
        return value
    array = np.asarray(value)
    return array.tolist(), array.dtype == bool, list(value.index) if hasattr(value, "iloc") else []


@dataclass(eq=False, repr=False)
class BaseKernel(BaseEstimator, ABC):
    """The type of all kernel objects. For a kernel of your own, write a function instead.

    Examples
    --------
    >>> from klr_fast.kernels import RBF, BaseKernel
    >>> isinstance(2 * RBF(), BaseKernel)
    True
    """

    #: What stands for the class in a stored model, and for a single kernel in ``kernel=`` too.
    _name: ClassVar[str]
    #: How tightly the repr binds, which decides where it needs parentheses.
    _precedence = 3
    # NumPy's numbers then leave `number * kernel` to this class.
    __array_ufunc__ = None

    def __call__(self, X: Any, Y: Any = None) -> Array:
        """Compute the kernel matrix.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n, n_features)
        Y : {array-like, sparse matrix} of shape (m, n_features), default=None
            None stands for X. ``gamma="scale"`` is measured on Y.

        Returns
        -------
        ndarray of shape (n, m)
        """
        return matrix(self, None, X, Y)

    def __add__(self, other: "BaseKernel") -> "Sum":
        return Sum(self, other) if isinstance(other, BaseKernel) else NotImplemented

    def __radd__(self, other: int) -> Self:
        """Accept the zero from which `sum` starts."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, other: "BaseKernel | float") -> "BaseKernel":
        return Product(self, other) if isinstance(other, BaseKernel) else self.__rmul__(other)

    def __rmul__(self, factor: float) -> "Multiple":
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        _check_factor(factor)
        return Multiple(self, factor)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            _comparable(value) == _comparable(getattr(other, name))
            for name, value in self._params().items()
        )

    def __hash__(self) -> int:
        """Parameters can change, so only the type counts."""
        return hash(type(self))

    def _params(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @abstractmethod
    def _parts(self) -> list["_Single"]:
        """Return the single kernels of which this one is made, from left to right."""

    @abstractmethod
    def _resolve(self, features: Features) -> Self:
        """Return a checked copy with numbers for gammas and positions for columns."""

    @abstractmethod
    def _compile(self) -> Kernel:
        """Build the kernel that computes. This object must come from `_resolve`."""


@dataclass(eq=False, repr=False)
class _Single(BaseKernel):
    """A formula of one number, to which a pair of rows is reduced."""

    columns: Any = field(default=None, kw_only=True)

    _reduction: ClassVar[Reduction]
    _formula: ClassVar[Formula] = "identity"

    def _parts(self) -> list["_Single"]:
        return [self]

    def _check(self) -> None:
        """Check the parameters other than gamma and columns."""

    def _why_indefinite(self) -> str | None:
        """Name what is not positive semi-definite, if this kernel is not."""
        return None

    def _spec(self) -> Spec:
        return Spec(self._reduction, self._formula)

    def _resolve(self, features: Features) -> Self:
        self._check()
        return replace(self, columns=features.positions(self.columns))

    def _compile(self) -> Kernel:
        return CompiledKernel(self._spec(), columns=self.columns)


@dataclass(eq=False, repr=False)
class _WithGamma(_Single):
    """A kernel whose formula multiplies the reduced number by gamma."""

    gamma: Any = None

    def _resolve(self, features: Features) -> Self:
        resolved = super()._resolve(features)
        resolved.gamma = features.resolve_gamma(self.gamma, resolved.columns)
        return resolved

    def _compile(self) -> Kernel:
        if not isinstance(self.gamma, np.ndarray):
            return CompiledKernel(self._spec()._replace(gamma=self.gamma), columns=self.columns)
        # A gamma for each feature is applied by scaling the features.
        scale = self.gamma if self._reduction == "manhattan" else np.sqrt(self.gamma)
        return CompiledKernel(self._spec(), scale=scale, columns=self.columns)


class RBF(_WithGamma):
    """The Gaussian kernel, ``exp(-sum(gamma * (x - z)**2))``.

    Parameters
    ----------
    gamma : float, array-like of shape (n_columns,), "scale", "auto" or None, default=None
        One value, or one for each of the kernel's columns. "scale" is ``1 / (n_columns * var)``
        with the variance of those columns' entries, and "auto" is ``1 / n_columns``. None takes
        the estimator's gamma, which a search tunes; outside an estimator it is "auto".
    columns : int, str, slice, array-like or None, default=None
        The columns that the kernel reads: positions, a slice, a boolean mask, or names if X is a
        frame. None is all of them.

    Examples
    --------
    >>> from klr_fast.kernels import RBF
    >>> RBF(gamma=0.5, columns=[0])([[0, 7], [1, -7]]).round(3)
    array([[1.   , 0.607],
           [0.607, 1.   ]])
    """

    _name, _reduction, _formula = "rbf", "sqeuclidean", "exponential"


class Laplacian(_WithGamma):
    """The Laplacian kernel, ``exp(-sum(gamma * abs(x - z)))``.

    Parameters
    ----------
    gamma : float, array-like of shape (n_columns,), "scale", "auto" or None, default=None
        As in `RBF`.
    columns : int, str, slice, array-like or None, default=None
        As in `RBF`.

    Examples
    --------
    >>> from klr_fast.kernels import Laplacian
    >>> Laplacian(gamma=[1, 0.5])([[0, 0]], [[1, 2]]).round(3)
    array([[0.135]])
    """

    _name, _reduction, _formula = "laplacian", "manhattan", "exponential"


@dataclass(eq=False, repr=False)
class Matern(_WithGamma):
    """The Matern kernel, whose length scale is ``1 / sqrt(2 * gamma)``.

    Parameters
    ----------
    gamma : float, array-like of shape (n_columns,), "scale", "auto" or None, default=None
        As in `RBF`.
    nu : {0.5, 1.5, 2.5}, default=1.5
        The smoothness.
    columns : int, str, slice, array-like or None, default=None
        As in `RBF`.

    Examples
    --------
    >>> from klr_fast.kernels import Matern
    >>> Matern(gamma=0.5, nu=0.5)([[0]], [[1]]).round(3)
    array([[0.368]])
    """

    nu: float = 1.5

    _name, _reduction = "matern", "sqeuclidean"
    _formulas: ClassVar[dict[Any, Formula]] = {0.5: "matern_1", 1.5: "matern_3", 2.5: "matern_5"}

    def _check(self) -> None:
        if not isinstance(self.nu, numbers.Real) or self.nu not in self._formulas:
            raise ValueError(f"The Matern kernel's nu must be 0.5, 1.5 or 2.5; got {self.nu!r}.")

    def _spec(self) -> Spec:
        return Spec(self._reduction, self._formulas[self.nu])


@dataclass(eq=False, repr=False)
class Polynomial(_WithGamma):
    """The polynomial kernel, ``(sum(gamma * x * z) + coef0)**degree``.

    Parameters
    ----------
    gamma : float, array-like of shape (n_columns,), "scale", "auto" or None, default=None
        As in `RBF`.
    degree : int, default=3
        The highest order of the interactions.
    coef0 : float, default=1.0
        The weight of the lower orders. It must not be negative in a model.
    columns : int, str, slice, array-like or None, default=None
        As in `RBF`.

    Examples
    --------
    >>> from klr_fast.kernels import Polynomial
    >>> Polynomial(gamma=1, degree=2)([[1, 2]], [[3, 1]])
    array([[36.]])
    """

    degree: float = 3
    coef0: float = 1.0

    _name, _reduction, _formula = "poly", "dot", "polynomial"

    def _check(self) -> None:
        check_real(self.degree, "degree", 0, 1000)
        check_real(self.coef0, "coef0")

    def _why_indefinite(self) -> str | None:
        if self.coef0 < 0 or self.degree % 1:
            return "A polynomial kernel with a negative coef0 or a fractional degree"
        return None

    def _spec(self) -> Spec:
        return super()._spec()._replace(coef0=float(self.coef0), degree=int(self.degree))

    def _compile(self) -> Kernel:
        if self.degree % 1:  # the compiled formula multiplies a whole number of times
            return scikit_learn_kernel(self._name, **self._params())
        return super()._compile()


class Linear(_Single):
    """The inner product, ``sum(x * z)``. Alone, it gives a model ``coef_``.

    Parameters
    ----------
    columns : int, str, slice, array-like or None, default=None
        As in `RBF`.

    Examples
    --------
    >>> from klr_fast.kernels import Linear
    >>> Linear(columns=slice(1, None))([[9, 1, 2]], [[9, 3, 1]])
    array([[5.]])
    """

    _name, _reduction = "linear", "dot"


class Sobolev(_Single):
    """A spline kernel for a few features in [0, 1], with nothing to tune.

    Parameters
    ----------
    columns : int, str, slice, array-like or None, default=None
        As in `RBF`. Only these columns need to lie in [0, 1].

    Examples
    --------
    >>> from klr_fast.kernels import Sobolev
    >>> Sobolev()([[0.0]], [[1.0]]).round(3)
    array([[0.833]])
    """

    _name, _reduction = "sobolev", "sobolev"


def _checked(operand: Any) -> BaseKernel:
    if not isinstance(operand, BaseKernel):
        raise TypeError(f"Only objects of klr_fast.kernels can be combined; got {operand!r}.")
    return operand


def _check_factor(factor: Any) -> float:
    return check_real(factor, "A kernel's factor", least=0, strict=True)


def _bracketed(operand: Any, precedence: int) -> str:
    """Return the repr, in parentheses unless it binds at least this tightly."""
    loose = isinstance(operand, BaseKernel) and operand._precedence < precedence
    return f"({operand!r})" if loose else repr(operand)


@dataclass(eq=False, repr=False)
class _Pair(BaseKernel):
    """Two kernels and an operator."""

    k1: BaseKernel
    k2: BaseKernel

    _symbol: ClassVar[str]
    _operation: ClassVar[Operation]

    def __repr__(self) -> str:
        left = _bracketed(self.k1, self._precedence)
        return f"{left} {self._symbol} {_bracketed(self.k2, self._precedence + 1)}"

    def _parts(self) -> list[_Single]:
        return _checked(self.k1)._parts() + _checked(self.k2)._parts()

    def _resolve(self, features: Features) -> Self:
        return type(self)(*(_checked(k)._resolve(features) for k in (self.k1, self.k2)))

    def _compile(self) -> Kernel:
        return composite.join(self._operation, self.k1._compile(), self.k2._compile())


class Sum(_Pair):
    """The kernel ``k1 + k2``, whose functions are sums of one from each.

    Parameters
    ----------
    k1 : BaseKernel
    k2 : BaseKernel

    Examples
    --------
    >>> from klr_fast.kernels import RBF, Linear
    >>> (RBF() + Linear()).set_params(k1__gamma=2)
    RBF(gamma=2) + Linear()
    """

    _name, _symbol, _operation, _precedence = "sum", "+", "add", 1


class Product(_Pair):
    """The kernel ``k1 * k2``, which models interactions between the two.

    Parameters
    ----------
    k1 : BaseKernel
    k2 : BaseKernel

    Examples
    --------
    >>> from klr_fast.kernels import RBF, Linear
    >>> (RBF(columns=0) * Linear(columns=1))([[0, 2]], [[0, 3]])
    array([[6.]])
    """

    _name, _symbol, _operation, _precedence = "product", "*", "multiply", 2


@dataclass(eq=False, repr=False)
class Multiple(BaseKernel):
    """The kernel ``factor * kernel``. In a sum, a larger factor penalises that part less.

    Parameters
    ----------
    kernel : BaseKernel
    factor : float
        A positive number.

    Examples
    --------
    >>> from klr_fast.kernels import RBF
    >>> (2 * RBF()).set_params(factor=3, kernel__gamma=0.1)
    3 * RBF(gamma=0.1)
    """

    kernel: BaseKernel
    factor: float

    _name, _precedence = "multiple", 2

    def __repr__(self) -> str:
        return f"{self.factor} * {_bracketed(self.kernel, self._precedence + 1)}"

    def _parts(self) -> list[_Single]:
        return _checked(self.kernel)._parts()

    def _resolve(self, features: Features) -> Self:
        return type(self)(_checked(self.kernel)._resolve(features), _check_factor(self.factor))

    def _compile(self) -> Kernel:
        return composite.multiple(self.factor, self.kernel._compile())
