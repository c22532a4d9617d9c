"""Randomly pivoted Cholesky, a batch at a time (Chen, Epperly, Tropp and Webber)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import Kernel
from klr_fast._losses import Loss
from klr_fast._rows.block import Block
from klr_fast._rows.sources import Landmarks
from klr_fast._slicing import stack
from klr_fast._solver.accuracy import LEAST_PIVOT_SHARE
from klr_fast._typing import Array, Matrix


class Candidates(NamedTuple):
    keys: Array
    positions: Array
    X: Matrix
    #: The basis functions at these rows.
    values: Array


class Residual(NamedTuple):
    """The residual diagonal as a share of K(x, x), over the rows with weight."""

    largest: float
    least: float
    total: float


def with_diagonal(block: Block, kernel: Kernel, dtype: np.dtype) -> Block:
    diagonal = kernel.diagonal(block.X)
    share_left = np.sign(diagonal) * (block.weight > 0)
    panels = (np.zeros((len(diagonal), 0), dtype),)
    return replace(block, panels=panels, diagonal=diagonal, residual_share=share_left, leverage=1.0)


def residual_diagonal(block: Block) -> Residual:
    share = block.residual_share
    return Residual(share.max(initial=0), share.min(initial=0), share.sum())


def propose(
    block: Block,
    count: int,
    largest: float,
    floor: float,
    loss: Loss | None,
    inverse_factor: Array | None,
) -> Candidates:
    """Draw rows without replacement, in proportion to their residual diagonal and weight."""
    rows = np.flatnonzero(block.residual_share > max(floor, LEAST_PIVOT_SHARE * largest))
    rate = block.residual_share * block.diagonal * block.weight
    if loss is not None:
        # Curvature is what slows the passes. The constant leaves every row a chance.
        rate *= loss.curvature(block.residual).sum(axis=0) + 1e-3
    with np.errstate(over="ignore", divide="ignore"):
        keys = -np.log(block.uniform[rows]) / rate[rows]
    if len(rows) > count:
        best = np.argpartition(keys, count)[:count]
        rows, keys = rows[best], keys[best]
    return _candidates(block, rows, keys, inverse_factor)


def nominate(block: Block, positions: Array, inverse_factor: Array | None) -> Candidates:
    """Offer the rows at these positions."""
    rows = _own(block, positions)
    return _candidates(block, rows, np.zeros(len(rows)), inverse_factor)


def _own(block: Block, positions: Array) -> Array:
    """Return the numbers within the block of the positions that lie in it."""
    return positions[(positions >= block.start) & (positions < block.span.stop)] - block.start


def _candidates(block: Block, rows: Array, keys: Array, inverse_factor: Array | None) -> Candidates:
    return Candidates(
        keys, block.start + rows, block.X[rows], block.leading_values(rows, inverse_factor)
    )


def best_of(parts: list[Candidates], count: int) -> Candidates:
    if len(parts) == 1:
        return parts[0]
    keys, positions, X, values = zip(*parts, strict=True)
    best = np.argsort(np.concatenate(keys))[:count]
    return Candidates(
        np.concatenate(keys)[best],
        np.concatenate(positions)[best],
        stack(X)[best],
        stack(values)[best],
    )


def choose(
    kernel: Kernel, X: Matrix, values: Array, count: int, floor: float, whole: bool
) -> tuple[Array, Array, float]:
    """Pick up to `count` of the rows X greedily, given the basis `values` there.

    If they are the `whole` of the rows, this is complete pivoting, which is stable to the end.

    Returns their numbers, the Cholesky factor of their residual kernel, and the size of the
    errors seen in an untrusted kernel's values.
    """
    K = kernel.block(X, kernel.points(X))
    scale = np.sqrt(np.maximum(K.diagonal(), np.finfo(float).tiny))
    if values.size:
        values = values.astype(np.float64, copy=False)
        K -= values @ values.T
    if not kernel.stationary:
        K /= np.outer(scale, scale)
        if not values.size:  # or rounding would pick the first pivot
            np.fill_diagonal(K, K.diagonal().round())
    noise = 0.0
    if not kernel.trusted:
        noise = max(-np.linalg.eigvalsh(K)[0], np.abs(K - K.T).max())
    largest = K.diagonal().max()
    tolerance = max(floor, 10 * noise, 0 if whole else LEAST_PIVOT_SHARE * largest)
    factor, order, rank, _ = lapack.dpstrf(K.T, tol=tolerance, lower=True, overwrite_a=True)
    rank = min(rank, count) if largest > tolerance else 0
    if 8 < rank < len(K) and not whole:
        rank -= rank % (16 if rank > 64 else 8)  # so that the panel's rows are whole vectors
    chosen = order[:rank] - 1
    return chosen, np.tril(factor[:rank, :rank]) * scale[chosen, None], noise


def _with_pivots(block: Block, positions: Array, norms: Array, **changes: object) -> Block:
    gain = np.divide(norms, block.diagonal, out=norms, where=block.diagonal > 0)
    share_left = block.residual_share - gain * (block.weight > 0)
    share_left[_own(block, positions)] = 0
    # A row's leverage is its share of each batch of functions.
    share = gain * (len(positions) * len(gain) / max(gain.sum(), np.finfo(float).tiny))
    return replace(block, residual_share=share_left, leverage=block.leverage + share, **changes)  # type: ignore[arg-type]


def with_stored_batch(
    block: Block, kernel: Kernel, points: Matrix, positions: Array, M: Array, dtype: np.dtype
) -> Block:
    """Add the functions [L, K(X, points)] @ M as a panel."""
    assert block.panels is not None
    panel = kernel.block(block.X, points, dtype)
    norms = primitives.transform(block.panels, panel, M) if len(panel) else np.zeros(0)
    return _with_pivots(block, positions, norms, panels=(*block.panels, panel))


def with_recomputed_batch(block: Block, source: Landmarks, positions: Array, M: Array) -> Block:
    """Account for the functions source(X) @ M, and keep no panel."""
    block = replace(block, source=source, panels=None)
    norms = np.empty(len(block.weight))
    for rows, panels in block.pieces():
        norms[rows] = np.square(primitives.products(panels, None, M.T)[1]).sum(axis=0)
    return _with_pivots(block, positions, norms)


def outside_sums(block: Block, loss: Loss, U: Array | None, noise: float) -> tuple[Array, Array]:
    """Return sum_i |G_ci| sqrt(d_i) / C and sum_i h_ci d_i, for the residual diagonal d.

    U, which covers all rows, stands in for G / C if it is given. Rounding may hide a share `noise`
    of the diagonal.
    """
    d = (np.abs(block.residual_share) + noise * (block.residual_share != 0)) * block.diagonal
    if U is None:
        sums = np.abs(block.residual) @ (block.weight * np.sqrt(d))
    else:
        sums = np.abs(U[:, block.span]) @ np.sqrt(d)
    return sums, loss.curvature(block.residual) @ (block.weight * d)
