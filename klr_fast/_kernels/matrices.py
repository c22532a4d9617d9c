"""The whole matrix of a kernel object between two tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast import _primitives as primitives
from klr_fast._checks import (
    check_rows,
    names_of,
    order_by_name,
    result_dtype,
)
from klr_fast._kernels.base import FLOAT64, Kernel, check_finite
from klr_fast._kernels.compiled import CompiledKernel
from klr_fast._kernels.features import Features
from klr_fast._moments import feature_spread
from klr_fast._resources.budget import free_memory, most_threads
from klr_fast._slicing import spans, take
from klr_fast._typing import Array, Matrix

# From this many features, computing half of a symmetric matrix repays copying the other half.
_MIRROR_FEATURES = 100


def check_pair(X: Any, Y: Any, check: Callable[..., Matrix]) -> tuple[Matrix, Matrix]:
    """Check two tables. Frames with the same names in another order are matched by name."""
    rows = check(X)
    if Y is None or Y is X:
        return rows, rows
    others, names = check(Y, "Y"), names_of(X)
    if rows.shape[1] != others.shape[1]:
        raise ValueError(f"X has {rows.shape[1]} features, but Y has {others.shape[1]}.")
    if names and set(names) == set(names_of(Y) or ()):
        others = others[:, order_by_name(Y, names, "Y")]
    return rows, others


def _spread(Y: Matrix, columns: Array | None) -> float:
    ones = np.ones(Y.shape[0])
    return feature_spread(lambda function, *args: [function(Y, ones, ones, *args)], columns)


def evaluator(given: Any, gamma: Any, X: Any, Y: Any) -> tuple[Kernel, Matrix, Matrix, np.dtype]:
    """Return a kernel object's evaluator, its checked rows, and the precision to work in."""
    names, (X, Y) = names_of(X), check_pair(X, Y, check_rows)
    features = Features(X.shape[1], names, partial(_spread, Y), gamma)
    kernel = given._resolve(features)._compile().near(X, Y)
    # With a more extreme gamma, the distances that matter leave float32's range.
    fits = (
        isinstance(kernel, CompiledKernel)
        and kernel.scale is None
        and 1e-25 < kernel.spec.gamma < 1e25
    )
    dense = not (sparse.issparse(X) or sparse.issparse(Y))
    return kernel, X, Y, result_dtype(X, Y) if fits and dense else FLOAT64


def _gram(kernel: Kernel, X: Matrix, Y: Matrix, working: np.dtype) -> Array:
    n, m, dtype = X.shape[0], Y.shape[0], result_dtype(X, Y)
    n_bytes = n * m * dtype.itemsize
    if n_bytes > 1e8 and n_bytes > free_memory():
        raise MemoryError(
            f"This kernel matrix needs {n_bytes / 1e6:.0f} MB, more than is free. "
            "kernel_matmul multiplies by it without storing it."
        )
    K, Q = primitives.aligned_empty((n, m), dtype), kernel.points(Y, working)
    bounded = kernel.is_bounded(X, Y)
    half = X is Y and X.shape[1] >= _MIRROR_FEATURES
    step = kernel.rows_per_step(X, Q, working)
    # A strip of 512 rows gives each of two threads a whole tile.
    for rows in spans(n, 512 if half and kernel.is_ready(X, working) else step):
        columns = take(Q, slice(0, rows.stop if half else m))
        out = K[rows, : columns.shape[0]]
        if working == dtype:
            kernel.fill(kernel.points(X[rows], working), columns, out)
        else:
            out[:] = kernel.block(X[rows], columns)
        if not bounded:
            check_finite(out)
    if half:
        primitives.mirror(K)
    if X is Y and kernel.stationary:
        np.fill_diagonal(K, 1)
    return K


def matrix(given: Any, gamma: Any, X: Any, Y: Any) -> Array:
    """Return the matrix of a kernel object, with `gamma` for the parts that leave theirs open."""
    kernel, X, Y, working = evaluator(given, gamma, X, Y)
    with primitives.own_cores(most_threads(None, 0)), np.errstate(over="ignore"):
        return _gram(kernel, X, Y, working)
