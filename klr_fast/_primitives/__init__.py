"""The numerical primitives, and the choice among their implementations.

Everything above this package calls these functions, inside `own_cores`, and does not know which
implementation runs. A tall matrix L is passed as `panels`: C-contiguous arrays of one dtype, side
by side. Coefficients are (k, r) and values on rows are (k, n), a row for each score.
"""

import math
import os
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import numpy as np

from klr_fast._primitives import runtime
from klr_fast._primitives.spec import Operation, Spec
from klr_fast._primitives.threads import (
    Team,
    callers_limits,
    form_team,
    openmp_limit,
    own_cores,
    run,
    usable_threads,
)
from klr_fast._typing import Array

__all__ = ["Spec", "callers_limits", "own_cores"]

# The cost of a kernel's formula, and of one score's loss, in multiply-adds of a matrix product.
FORMULA_COST, LOSS_COST = 20, 200
# The cost of reading one stored value from memory.
READ_COST = 20
HUGE_PAGE = 2**21


def available_backends() -> list[str]:
    """Name the implementations that can run here, fastest first."""
    return [*runtime.cpu.instruction_sets(), "numpy"]


def load_backend(name: str) -> ModuleType:
    """Import one implementation, refusing those that would crash this processor."""
    if name not in available_backends():
        raise ImportError(
            f"KLR_FAST_BACKEND={name!r} cannot run here; choose one of {available_backends()}."
        )
    return import_module(f"klr_fast._primitives._{name}")


backend = load_backend(os.environ.get("KLR_FAST_BACKEND") or available_backends()[0])


def backend_name() -> str:
    return backend.__name__.rpartition("._")[2]


def openmp_version() -> int:
    return runtime.baseline.openmp_version()


def n_threads() -> int:
    return usable_threads(openmp_limit())


def _team(work: float) -> Team:
    return form_team(openmp_limit(), work)


def _aligned(*arrays: Array) -> list[Array]:
    """Copy those whose items straddle their natural boundaries, which C leaves undefined.

    Such arrays are views of a file or of a message, as when Dask moves a block between workers.
    """
    return [array if array.flags.aligned else array.copy() for array in arrays]


def _like(values: Array | None, other: Array) -> Array | None:
    return None if values is None else _aligned(np.ascontiguousarray(values, other.dtype))[0]


def _size(panels: Sequence[Array]) -> int:
    return sum(panel.size for panel in panels)


def allocated_bytes(size: int) -> int:
    """What `aligned_empty` takes for `size` bytes."""
    boundary = HUGE_PAGE if size > HUGE_PAGE / 2 else 64
    return size + -size % boundary + boundary


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Allocate on a cache line, or in whole huge pages if large.

    A vector load that straddles two lines costs double, and small pages are slow to fault in.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < 2**16:
        return np.empty(shape, dtype)
    memory = np.empty(allocated_bytes(size), np.uint8)
    start = -memory.ctypes.data % (HUGE_PAGE if len(memory) > HUGE_PAGE else 64)
    return memory[start : start + size].view(dtype).reshape(shape)


def gram(spec: Spec, X: Array, Y: Array, out: Array) -> None:
    """Write K(X, Y) into `out`, whose rows must be contiguous."""
    run(backend.gram, _team(out.size * (X.shape[1] + FORMULA_COST)), spec, *_aligned(X, Y), out)


def finish(spec: Spec, reduced: Array, out: Array) -> None:
    """Write the kernel's formula of `reduced` into `out`, which must be another array."""
    run(backend.finish, _team(out.size * (FORMULA_COST + READ_COST)), spec, *_aligned(reduced), out)


def combine(operation: Operation, weight: float, values: Array, out: Array) -> None:
    """Assign, add or multiply `weight * values` into `out`, whose rows must be contiguous."""
    run(backend.combine, _team(out.size * READ_COST), operation, weight, *_aligned(values), out)


def mirror(K: Array) -> None:
    """Copy the lower triangle of K onto the upper one."""
    run(backend.mirror, _team(K.size * READ_COST), K)


def kernel_products(
    spec: Spec, X: Array, Y: Array, U: Array | None, V: Array | None
) -> tuple[Array, Array]:
    """Return U @ K and V @ K.T in float64 without storing K = K(X, Y). None gives an empty one."""
    team = _team(max(len(X), READ_COST) * len(Y) * (X.shape[1] + FORMULA_COST))
    return run(backend.kernel_products, team, spec, *_aligned(X, Y), _like(U, X), _like(V, X))


def products(panels: Sequence[Array], U: Array | None, V: Array | None) -> tuple[Array, Array]:
    """Return U @ L and V @ L.T in float64. None gives an empty one."""
    panels = _aligned(*panels)
    first = panels[0]
    team = _team(_size(panels) * READ_COST)
    return run(backend.products, team, first, panels, _like(U, first), _like(V, first))


def loss_gradient(
    loss: str, panels: Sequence[Array], coef: Array, targets: Array, weight: Array
) -> tuple[float, float, Array]:
    """Return the loss of the scores coef @ [1, L].T, the correct rows' weight, and the loss's
    negative gradient."""
    panels = _aligned(*panels)
    first = panels[0]
    team = _team(
        _size(panels) * READ_COST + len(coef) * (2 * _size(panels) + len(first) * LOSS_COST)
    )
    W, intercept = _like(coef[:, 1:], first), coef[:, 0].copy()
    return run(
        backend.loss_gradient, team, loss, first, panels, W, intercept, *_aligned(targets, weight)
    )


def residuals(
    loss: str, scores: Array, intercept: Array, targets: Array, weight: Array
) -> tuple[float, float, Array]:
    """Return the loss, the correct rows' weight, and minus each row's unweighted derivatives."""
    team = _team(scores.size * LOSS_COST)
    arrays = _aligned(scores, np.ascontiguousarray(intercept), targets, weight)
    return run(backend.residuals, team, loss, *arrays)


def transform(panels: Sequence[Array], new: Array, M: Array) -> Array:
    """Overwrite `new` with [L, new] @ M, and return the squared norms of its rows."""
    return run(backend.transform, _team(len(new) * M.size), new, _aligned(*panels), _like(M, new))


def curvature(
    panels: Sequence[Array], rows: Array, weight: Array, starts: Array, first: int, size: int
) -> tuple[Array, Array]:
    """Return H[first:size, :size], set up to its diagonal, and H's diagonal, for each class c.

    H is sum_i weight_i [1, L_i].T [1, L_i] over entries starts[c] to starts[c + 1] of `rows`.
    """
    team = _team(len(rows) * size * (size - first + 2 * READ_COST) / 2)
    panels = _aligned(*panels)
    return run(
        backend.curvature, team, panels[0], panels, *_aligned(rows, weight, starts), first, size
    )


def factorize(factors: Array, border: Array) -> bool:
    """Extend the Cholesky factors in the corners of `factors` by their matrices' next rows.

    Returns whether all are positive definite.
    """
    team = _team((len(border) - 1) * border[0].size * border.shape[2])
    return run(backend.factorize, team, factors, *_aligned(border))


def substitute(factors: Array, x: Array, transposed: bool) -> None:
    """Solve in place for each row of x with the corner of its factor, or of the only one."""
    team = _team((len(x) - 1) * x.shape[1] ** 2 * READ_COST)
    run(backend.substitute, team, *_aligned(factors), x, transposed)
