"""The primitives in NumPy: the benchmarks' baseline, chosen only by KLR_FAST_BACKEND=numpy.

It works as the compiled version does: cache-sized tiles, one-thread BLAS, a thread for each part.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

from klr_fast._primitives.blas import hold_this_thread
from klr_fast._primitives.spec import Operation, Spec
from klr_fast._typing import Array

# Entries in a tile: it stays in the L2 cache, and the interpreter's share of the time is small.
_TILE = 2**17
# Sweeps read each entry from memory anyway, so they take larger steps for fewer calls.
_SWEEP = 2**20
_MATERN = {"matern_1": (2, 0, 0), "matern_3": (6, 1, 0), "matern_5": (10, 1, 1 / 3)}


@cache
def _pool(n_threads: int, pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, initializer=hold_this_thread)


def _run(work: Callable[[int, int], Any], n: int, n_parts: int, n_threads: int) -> list[Any]:
    """Call work(first, last) on even parts of range(n)."""
    edges = [n * part // n_parts for part in range(n_parts + 1)]
    mapper = map if n_threads == 1 else _pool(n_threads, os.getpid()).map
    return list(mapper(work, edges[:-1], edges[1:]))


def _steps(first: int, last: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(i, min(i + step, last)) for i in range(first, last, step)]


def _sqeuclidean(spec: Spec, X: Array, Y: Array) -> Array:
    x_norms, y_norms = np.einsum("ij,ij->i", X, X), np.einsum("ij,ij->i", Y, Y)
    D = (-2 * X) @ Y.T if len(X) < len(Y) else X @ (-2 * Y).T
    D += x_norms[:, None]
    D += y_norms
    limit = 16 if X.dtype == np.float32 else 1024
    if spec.formula == "exponential" and spec.gamma * min(x_norms.max(), y_norms.max()) < limit:
        return np.maximum(D, 0, out=D)
    # Far from the origin the expansion cancels, so close pairs are redone by differences.
    i, j = np.nonzero(~(x_norms[:, None] + y_norms < D * limit))
    for some in _steps(0, len(i), _TILE // X.shape[1]):
        difference = X[i[some]] - Y[j[some]]
        D[i[some], j[some]] = np.einsum("ij,ij->i", difference, difference)
    return D


def _reduce(spec: Spec, X: Array, Y: Array) -> Array:
    if spec.reduction == "dot":
        return X @ Y.T
    if spec.reduction == "sqeuclidean":
        return _sqeuclidean(spec, X, Y)
    if spec.reduction == "manhattan":
        return cdist(X, Y, "cityblock").astype(X.dtype, copy=False)
    K = np.ones((len(X), len(Y)), X.dtype)
    for x, y in zip(X.T, Y.T, strict=True):
        K *= np.add.outer(4 / 3 + x * x / 2, y * y / 2) - np.maximum.outer(x, y)
    return K


def _formula(spec: Spec, T: Array) -> Array:
    """Apply the formula, in place."""
    if spec.formula == "exponential":
        T *= -spec.gamma
        np.exp(T, out=T)
    elif spec.formula == "polynomial":
        T *= spec.gamma
        T += spec.coef0
        T **= spec.degree
    elif spec.formula != "identity":
        scale, linear, square = _MATERN[spec.formula]
        t = np.minimum(np.sqrt(T * (scale * spec.gamma)), 1e3)
        np.minimum((1 + t * (linear + t * square)) * np.exp(-t), 1, out=T)
    return T


def _tiles(
    spec: Spec, X: Array, Y: Array, first: int, last: int
) -> Iterator[tuple[slice, slice, Array]]:
    for columns in _steps(0, len(Y), max(512, _TILE // len(X))):
        for rows in _steps(first, last, _TILE // (columns.stop - columns.start)):
            with np.errstate(over="ignore", invalid="ignore"):
                K = _formula(spec, _reduce(spec, X[rows], Y[columns]))
            yield rows, columns, K


def gram(spec: Spec, X: Array, Y: Array, out: Array, *team: int) -> None:
    def work(first: int, last: int) -> None:
        for rows, columns, K in _tiles(spec, X, Y, first, last):
            out[rows, columns] = K

    _run(work, len(X), *team)


def finish(spec: Spec, reduced: Array, out: Array, *team: int) -> None:
    def work(first: int, last: int) -> None:
        for rows in _steps(first, last, _TILE // out.shape[1]):
            out[rows] = reduced[rows]
            with np.errstate(over="ignore"):
                _formula(spec, out[rows])

    _run(work, len(out), *team)


def combine(operation: Operation, weight: float, values: Array, out: Array, *team: int) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        if operation == "add":
            out += weight * values
        elif operation == "multiply":
            out *= weight * values
        else:
            out[:] = weight * values


def mirror(K: Array, *team: int) -> None:
    for rows in _steps(0, len(K), 128):
        K[: rows.start, rows] = K[rows, : rows.start].T
        K[rows, rows] = np.tril(K[rows, rows]) + np.tril(K[rows, rows], -1).T


def _multiply(
    tiles: Callable[[int, int], Iterator[tuple[slice, slice, Array]]],
    shape: tuple[int, int],
    U: Array | None,
    V: Array | None,
    *team: int,
) -> tuple[Array, Array]:
    k = max(len(M) for M in (U, V) if M is not None)
    right = np.zeros((k, shape[0] * (V is not None)))

    def work(first: int, last: int) -> Array:
        left = np.zeros((k, shape[1] * (U is not None)))
        for rows, columns, K in tiles(first, last):
            if U is not None:
                left[:, columns] += U[:, rows] @ K
            if V is not None:
                right[:, rows] += V[:, columns] @ K.T
        return left

    return np.sum(_run(work, shape[0], *team), axis=0), right


def kernel_products(
    spec: Spec, X: Array, Y: Array, U: Array | None, V: Array | None, *team: int
) -> tuple[Array, Array]:
    return _multiply(lambda *span: _tiles(spec, X, Y, *span), (len(X), len(Y)), U, V, *team)


def _columns(panels: Sequence[Array]) -> list[tuple[slice, Array]]:
    ends = np.cumsum([panel.shape[1] for panel in panels])
    return [(slice(end - L.shape[1], end), L) for end, L in zip(ends, panels, strict=True)]


def products(
    first: Array, panels: Sequence[Array], U: Array | None, V: Array | None, *team: int
) -> tuple[Array, Array]:
    width = sum(panel.shape[1] for panel in panels)

    def tiles(start: int, last: int) -> Iterator[tuple[slice, slice, Array]]:
        for rows in _steps(start, last, _SWEEP // max(width, 256)):
            for columns, L in _columns(panels):
                yield rows, columns, L[rows]

    return _multiply(tiles, (len(first), width), U, V, *team)


def _evaluate(loss: str, z: Array, y: Array, weight: Array) -> tuple[float, float, Array]:
    own = np.einsum("ci,ci->i", y, z)
    rival = np.where(y == 0, z, -np.inf)
    best_rival = rival.max(axis=0)
    correct = (z[0] > 0) == y[0] if len(z) == 1 else own > best_rival
    if loss == "logistic":
        sign = 2 * y - 1
        margin = sign * z
        odds = np.exp(-np.abs(margin))
        losses = (np.log1p(odds) - np.minimum(margin, 0))[0]
        residual = sign * np.where(margin < 0, 1, odds) / (1 + odds)
    elif loss == "softmax":
        top = np.maximum(own, best_rival)
        rival -= top
        np.exp(rival, out=rival)
        others, mine = rival.sum(axis=0), np.exp(own - top)
        losses = np.log1p(others + (mine - 1)) + (top - own)
        residual = (y * others - rival) / (mine + others)
    elif loss == "squared_hinge":
        sign = 2 * y - 1
        slack = np.maximum(1 - sign * z, 0)
        losses, residual = np.einsum("ci,ci->i", slack, slack), 2 * sign * slack
    elif loss == "squared_error":
        residual = y - z
        losses = np.einsum("ci,ci->i", residual, residual) / 2
    else:
        raise KeyError(loss)
    return float(losses @ weight), float(correct @ weight), residual


def loss_gradient(
    loss: str,
    first: Array,
    panels: Sequence[Array],
    W: Array,
    intercept: Array,
    targets: Array,
    weight: Array,
    *team: int,
) -> tuple[float, float, Array]:
    columns = _columns(panels)

    def work(start: int, last: int) -> tuple[float, float, Array]:
        value, correct, negative = 0.0, 0.0, np.zeros((len(W), 1 + W.shape[1]))
        for rows in _steps(start, last, _SWEEP // max(W.shape[1], 256)):
            z = sum(W[:, span] @ L[rows].T for span, L in columns) + intercept[:, None]
            more_value, more_correct, G = _evaluate(loss, z, targets[:, rows], weight[rows])
            value, correct = value + more_value, correct + more_correct
            G *= weight[rows]
            negative[:, 0] += G.sum(axis=1)
            G = G.astype(W.dtype, copy=False)
            for span, L in columns:
                negative[:, 1:][:, span] += G @ L[rows]
        return value, correct, negative

    values, correct, negatives = zip(*_run(work, len(first), *team), strict=True)
    return sum(values), sum(correct), np.sum(negatives, axis=0)


def residuals(
    loss: str, scores: Array, intercept: Array, targets: Array, weight: Array, *team: int
) -> tuple[float, float, Array]:
    def work(first: int, last: int) -> tuple[float, float, Array]:
        rows = slice(first, last)
        return _evaluate(loss, scores[:, rows] + intercept[:, None], targets[:, rows], weight[rows])

    values, correct, parts = zip(*_run(work, len(weight), *team), strict=True)
    return sum(values), sum(correct), np.hstack(parts)


def transform(new: Array, panels: Sequence[Array], M: Array, *team: int) -> Array:
    columns = _columns([*panels, new])

    def work(first: int, last: int) -> None:
        for rows in _steps(first, last, _TILE // new.shape[1]):
            new[rows] = sum(L[rows] @ M[span] for span, L in columns)

    _run(work, len(new), *team)
    return np.einsum("ij,ij->i", new, new).astype(np.float64)


def curvature(
    panel: Array,
    panels: Sequence[Array],
    rows: Array,
    weight: Array,
    starts: Array,
    first: int,
    size: int,
    *team: int,
) -> tuple[Array, Array]:
    k, width = len(starts) - 1, sum(L.shape[1] for L in panels)

    def work(start: int, last: int) -> tuple[Array, Array]:
        blocks = np.zeros((k, size - first, size), panel.dtype)
        diagonals = np.zeros((k, 1 + width), panel.dtype)
        for c in range(k):
            for some in _steps(max(start, starts[c]), min(last, starts[c + 1]), 2048):
                ones = np.ones((some.stop - some.start, 1), panel.dtype)
                A = np.hstack([ones, *(L[rows[some]] for L in panels)])
                A *= np.sqrt(weight[some, None]).astype(A.dtype)
                blocks[c] += A[:, first:size].T @ A[:, :size]
                diagonals[c] += np.einsum("ij,ij->j", A, A)
        return blocks, diagonals

    blocks, diagonals = zip(*_run(work, len(rows), *team), strict=True)
    return sum(blocks[1:], blocks[0]), sum(diagonals[1:], diagonals[0])


def factorize(factors: Array, border: Array, *team: int) -> bool:
    size = border.shape[2]
    first = size - border.shape[1]

    def work(start: int, last: int) -> None:
        for F, B in zip(factors[start:last], border[start:last], strict=True):
            corner = B[:, first:]
            if first:
                left = solve_triangular(
                    F[:first, :first], B[:, :first].T, lower=True, check_finite=False
                ).T
                F[first:size, :first], corner = left, corner - left @ left.T
            F[first:size, first:size] = np.linalg.cholesky(corner)

    try:
        _run(work, len(border), *team)
    except np.linalg.LinAlgError:
        return False
    return True


def substitute(factors: Array, x: Array, transposed: bool, *team: int) -> None:
    for c, row in enumerate(x):
        factor = factors[c % len(factors), : len(row), : len(row)]
        row[:] = solve_triangular(factor, row, int(transposed), lower=True, check_finite=False)
