"""scikit-learn's Gaussian-process kernels as kernel objects."""

import sys
from typing import Any

import numpy as np

from klr_fast.kernels import RBF, BaseKernel, Matern


def _module() -> Any:
    """Whoever has such a kernel has imported the module, so others need not wait for that."""
    return sys.modules.get("sklearn.gaussian_process.kernels")


def is_kernel(kernel: object) -> bool:
    return _module() is not None and isinstance(kernel, _module().Kernel)


def _gamma(length_scale: Any) -> Any:
    with np.errstate(divide="ignore", over="ignore"):
        return 0.5 / np.squeeze(np.asarray(length_scale, np.float64)) ** 2


def _convert(kernel: Any) -> Any:
    """Return a kernel object, a number for a constant, or None if there is neither."""
    # A subclass may compute something else, so only the exact types count.
    theirs, kind = _module(), type(kernel)
    if kind is theirs.ConstantKernel:
        if isinstance(kernel.constant_value, BaseKernel):  # their operators take it for a number
            raise TypeError("A Gaussian-process kernel cannot be combined with one of klr_fast's.")
        return float(kernel.constant_value) if kernel.constant_value > 0 else None
    if kind is theirs.RBF or (kind is theirs.Matern and kernel.nu == np.inf):
        return RBF(_gamma(kernel.length_scale))
    if kind is theirs.Matern and kernel.nu in Matern._formulas:
        return Matern(_gamma(kernel.length_scale), kernel.nu)
    if kind in (theirs.Sum, theirs.Product):
        k1, k2 = _convert(kernel.k1), _convert(kernel.k2)
        if kind is theirs.Product and k1 is not None and k2 is not None:
            return k1 * k2
        if isinstance(k1, BaseKernel) and isinstance(k2, BaseKernel):
            return k1 + k2
    return None


def convert(kernel: object) -> BaseKernel | None:
    """Return the kernel object that equals this Gaussian-process kernel, if there is one."""
    converted = _convert(kernel) if is_kernel(kernel) else None
    return converted if isinstance(converted, BaseKernel) else None
