"""The public kernel functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import pairwise
from sklearn.utils import check_array
from sklearn.utils.parallel import Parallel, delayed

from klr_fast import _primitives as primitives
from klr_fast._checks import (
    check_function_rows,
    check_objects,
    holds_objects,
    refuse_masked,
    refuse_nat,
    result_dtype,
)
from klr_fast._kernels import named
from klr_fast._kernels.base import FLOAT64, Kernel, check_finite
from klr_fast._kernels.external import ObjectKernel, row_positions
from klr_fast._kernels.matrices import check_pair, evaluator, matrix
from klr_fast._resources.budget import most_threads
from klr_fast._slicing import count_rows, spans
from klr_fast._typing import Array, Matrix
from klr_fast._user_code import UserErrors
from klr_fast.kernels import BaseKernel


def _object(name: str, given: Any, params: dict[str, Any], drop_unknown: bool) -> BaseKernel:
    """Return the kernel object for a name or an object. `params` then supplies an open gamma."""
    kernel = named.as_object(given)
    if kernel is None:
        taken = named.PARAMETERS[name]
    else:
        taken = ("gamma",) * any(map(named.gamma_is_open, kernel._parts()))
    if (unknown := sorted(set(params) - set(taken))) and not drop_unknown:
        subject = f"The {name} kernel" if kernel is None else f"The kernel object {given!r}"
        raise TypeError(f"{subject} takes no parameter {unknown}.")
    if "gamma" in taken and isinstance(params.get("gamma"), str):
        raise TypeError(
            f"gamma must be a number, or one for each feature; got {params['gamma']!r}."
        )
    own = {key: params[key] for key in taken if key in params and key != "gamma"}
    return named.CLASSES[name](**own) if kernel is None else kernel


def _function(
    function: Callable[..., Any], params: dict[str, Any], rowwise: bool, X: Any, Y: Any
) -> tuple[Kernel, Matrix, Matrix, np.dtype]:
    """As `evaluator`, for a user's function of two rows, or of two blocks of them."""
    kernel, Y = named.function_kernel(function, params, rowwise), X if Y is None else Y
    if not (holds_objects(X) or holds_objects(Y)):
        return kernel, *check_pair(X, Y, check_function_rows), FLOAT64
    X, Y = check_objects(X), check_objects(Y, "Y")
    rows = row_positions(count_rows(X))
    others = rows if Y is X else row_positions(count_rows(Y))
    return ObjectKernel(kernel, X, Y), rows, others, FLOAT64


def _pair_by_pair(
    function: Callable[..., Any], params: dict[str, Any], X: Any, Y: Any, n_jobs: int | None
) -> Array:
    """Compute the matrix of a user's function of two rows, which is taken to be symmetric."""
    kernel, X, Y, _ = _function(function, params, True, X, Y)
    n, Q = X.shape[0], kernel.points(Y)
    K = np.empty((n, Y.shape[0]), result_dtype(X, Y))
    cuts = [(rows, slice(0, rows.stop if X is Y else Y.shape[0])) for rows in spans(n, 16)]
    with UserErrors():
        jobs = (delayed(kernel.block)(X[rows], Q[columns]) for rows, columns in cuts)
        for cut, block in zip(cuts, Parallel(n_jobs, prefer="threads")(jobs), strict=True):
            K[cut] = block
    if X is Y:
        primitives.mirror(K)
    return K


def pairwise_kernels(
    X: Any,
    Y: Any = None,
    metric: str | Callable[..., Any] = "linear",
    *,
    filter_params: bool = False,
    n_jobs: int | None = None,
    **params: Any,
) -> Array:
    """Compute a kernel matrix, as scikit-learn's function of this name does.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n, n_features)
    Y : {array-like, sparse matrix} of shape (m, n_features), default=None
        None stands for X.
    metric : str, kernel object or callable, default="linear"
        "rbf", "laplacian", "matern", "linear", "poly", "sobolev" and the objects of
        `klr_fast.kernels` are compiled. Any other name of scikit-learn's works too, as does a
        function from two rows to a number.
    filter_params : bool, default=False
        Whether to drop the parameters that a name or a kernel object does not take.
    n_jobs : int, default=None
        Workers for a callable. The compiled kernels follow ``OMP_NUM_THREADS``.
    **params
        ``gamma``, ``degree``, ``coef0`` or ``nu``, as the kernel takes them. A kernel object
        takes only ``gamma``, for those of its parts that have none.

    Returns
    -------
    ndarray of shape (n, m)
        float32 if X and Y are, else float64.

    Examples
    --------
    >>> from klr_fast import pairwise_kernels
    >>> pairwise_kernels([[1, 2]], [[1, 0], [3, 1]], metric="poly", gamma=1, degree=2)
    array([[ 4., 36.]])
    """
    name = named.name_of(metric)
    if name == "precomputed":
        refuse_masked(X=X)
        return pairwise.pairwise_kernels(X, Y, metric=metric, n_jobs=n_jobs, **params)
    if name is None:
        assert callable(metric)
        return _pair_by_pair(metric, params, X, Y, n_jobs)
    given = _object(name, metric, params, filter_params)
    return matrix(given, params.get("gamma"), X, Y)


def rbf_kernel(X: Any, Y: Any = None, gamma: Any = None) -> Array:
    """Compute exp(-gamma * |x - y|^2) between the rows of X and Y.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n, n_features)
    Y : {array-like, sparse matrix} of shape (m, n_features), default=None
        None stands for X.
    gamma : float or array-like of shape (n_features,), default=None
        None stands for ``1 / n_features``.

    Returns
    -------
    ndarray of shape (n, m)
        float32 if X and Y are, else float64.

    Examples
    --------
    >>> from klr_fast import rbf_kernel
    >>> rbf_kernel([[0.0], [1.0]], gamma=0.5).round(3)
    array([[1.   , 0.607],
           [0.607, 1.   ]])
    """
    return pairwise_kernels(X, Y, "rbf", gamma=gamma)


named.FUNCTIONS[rbf_kernel] = "rbf"


def kernel_matmul(
    X: Any, Y: Any, V: Any, kernel: str | Callable[..., Any] = "rbf", **params: Any
) -> Array:
    """Compute K(X, Y) @ V without storing the kernel matrix.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n, n_features)
    Y : {array-like, sparse matrix} of shape (m, n_features)
        None stands for X.
    V : array-like of shape (m,) or (m, k)
    kernel : str, kernel object or callable, default="rbf"
        As in `pairwise_kernels`, except that a function maps two blocks of rows to their matrix.
    **params
        The kernel's parameters.

    Returns
    -------
    ndarray of shape (n,) or (n, k)
        float32 if X, Y and V are, else float64.

    Examples
    --------
    >>> from klr_fast import kernel_matmul
    >>> kernel_matmul([[0.0], [1.0]], [[0.0], [1.0]], [1.0, -1.0], gamma=0.5).round(3)
    array([ 0.393, -0.393])
    """
    name = named.name_of(kernel)
    if name == "precomputed":
        raise ValueError("kernel_matmul computes the kernel; multiply a precomputed one with @.")
    if name is None:
        assert callable(kernel)
        built, X, Y, working = _function(kernel, params, False, X, Y)
    else:
        built, X, Y, working = evaluator(
            _object(name, kernel, params, False), params.get("gamma"), X, Y
        )
    refuse_masked(V=V)
    floats = [np.float64, np.float32]
    V = refuse_nat("V", V, check_array(V, ensure_2d=False, dtype=floats, input_name="V"))
    if len(V) != Y.shape[0]:
        raise ValueError(f"V has {len(V)} rows, but Y has {Y.shape[0]}.")
    dtype = result_dtype(X, Y, V)
    with (
        UserErrors(),
        primitives.own_cores(most_threads(None, 0)),
        np.errstate(over="ignore", invalid="ignore"),
    ):
        values = built.expand(X, Y, V.reshape(len(V), -1).T, np.promote_types(working, dtype))
        result = check_finite(np.ascontiguousarray(values.T, dtype))
    return result[:, 0] if V.ndim == 1 else result
