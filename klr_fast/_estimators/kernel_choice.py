"""An estimator's kernel with every parameter resolved, in plain values that can be pickled."""

import copy
import inspect
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from klr_fast._kernels import gaussian_process, named
from klr_fast._kernels.base import Kernel
from klr_fast._kernels.external import MatrixKernel, ObjectKernel
from klr_fast._kernels.features import Features, check_gamma_text
from klr_fast._moments import feature_spread
from klr_fast._rows.table import Table
from klr_fast.kernels import BaseKernel, _Single


@dataclass(frozen=True)
class KernelChoice:
    """What a model stores of its kernel."""

    #: The name of a kernel's class and its resolved arguments, or a user's function and its own.
    source: Any
    params: dict[str, Any]
    #: Whether the function takes single rows, and whether those are objects, such as strings.
    rowwise: bool = False
    objects: bool = False
    #: For a search, and not stored: the parts that took the estimator's gamma, and whether any
    #: gamma is "scale", and so depends on the rows.
    open_parts: tuple[_Single, ...] = ()
    depends_on_rows: bool = False

    @cached_property
    def resolved(self) -> BaseKernel | None:
        """The kernel object, unless the kernel is a user's function or precomputed."""
        if callable(self.source) or self.source == "precomputed":
            return None
        return named.CLASSES[self.source](**self.params)

    @cached_property
    def kernel(self) -> Kernel:
        if self.resolved is not None:
            return self.resolved._compile()
        if self.source == "precomputed":
            return MatrixKernel()
        function = named.function_kernel(self.source, self.params, self.rowwise)
        return ObjectKernel(function) if self.objects else function

    @property
    def form(self) -> Any:
        """What must stay the same for a model's centres to remain valid rows for another kernel."""
        if self.resolved is None:
            return self.source, self.objects
        return [(type(part), np.array(part.columns).tolist()) for part in self.resolved._parts()]

    @property
    def has_gamma(self) -> bool:
        """Whether the kernel takes the estimator's gamma. A user's function never does."""
        return bool(self.open_parts)

    @property
    def gamma(self) -> Any:
        """The gamma used. For a composite kernel it is a dict, with the keys of `set_params`."""
        if self.resolved is None or isinstance(self.resolved, _Single):
            gamma = self.params.get("gamma")
            return gamma if isinstance(gamma, float | np.ndarray) else None
        params = self.resolved.get_params()
        return {key: params[key] for key in params if key.endswith("__gamma")} or None


def refuse_unused(estimator: Any, names: list[str]) -> None:
    """Refuse values that were given for these parameters beside a kernel object."""
    if named.as_object(estimator.kernel) is None:
        return
    defaults = inspect.signature(type(estimator)).parameters
    for name in (name for name in names if name in defaults):
        value = getattr(estimator, name)
        is_default = np.isscalar(value) and value == defaults[name].default
        if not (is_default or value is None or (isinstance(value, dict) and not value)):
            hint = "gamma" in name and ", or use one of klr_fast.kernels with gamma=None"
            raise ValueError(
                f"{name}={value!r} would have no effect on the kernel {estimator.kernel!r}. Drop "
                f"it, and set the kernel object's own parameters{hint or ''}."
            )


def _of_name(name: str, estimator: Any, extra: dict[str, Any]) -> BaseKernel:
    """Return the object for a name. Its gamma is left open."""
    given = {"degree": estimator.degree, "coef0": estimator.coef0} | extra | {"gamma": None}
    return named.CLASSES[name](
        **{key: given[key] for key in named.PARAMETERS[name] if key in given}
    )


def _resolve(kernel: BaseKernel, gamma: Any, table: Table) -> KernelChoice:
    spread = partial(feature_spread, table.each)
    resolved = kernel._resolve(Features(table.n_features, table.names, spread, gamma))
    open_parts, gammas = [], []
    for given, part in zip(kernel._parts(), resolved._parts(), strict=True):
        if culprit := part._why_indefinite():
            raise ValueError(
                f"{culprit} is not positive semi-definite, so the problem has no minimum. "
                "Choose another kernel, such as 'rbf'."
            )
        is_open = named.gamma_is_open(given)
        open_parts += [part] * is_open
        gammas.append(gamma if is_open else getattr(given, "gamma", None))
    return KernelChoice(
        resolved._name,
        resolved._params(),
        open_parts=tuple(open_parts),
        depends_on_rows=any(isinstance(value, str) and value == "scale" for value in gammas),
    )


def choose_kernel(estimator: Any, gamma: Any, table: Table, rowwise: bool) -> KernelChoice:
    """Read the kernel's parameters from an estimator."""
    given, extra = estimator.kernel, estimator.kernel_params or {}
    name = named.name_of(given)
    if not isinstance(extra, dict):
        raise TypeError(f"kernel_params must be a dict or None; got {extra!r}.")
    check_gamma_text(gamma)
    if name is None:
        # Users change such a kernel in place, which must not change the model.
        function = copy.deepcopy(given) if gaussian_process.is_kernel(given) else given
        return KernelChoice(function, dict(extra), rowwise, table.objects is not None)
    if (kernel := named.as_object(given)) is not None:
        has_gamma = any(map(named.gamma_is_open, kernel._parts()))
        refuse_unused(estimator, ["degree", "coef0", "kernel_params", *["gamma"] * (not has_gamma)])
        return _resolve(kernel, gamma, table)
    if unknown := [key for key in extra if key not in named.PARAMETERS.get(name, ())]:
        raise ValueError(f"kernel_params has {unknown}, unknown to the {name} kernel.")
    if name == "precomputed":
        return KernelChoice(name, {})
    return _resolve(_of_name(name, estimator, extra), extra.get("gamma", gamma), table)
