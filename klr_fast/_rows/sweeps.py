"""Sweeps over one block: products with its basis values, and the loss at a model's scores.

Coefficients here belong to the panels as they are held, and the basis converts them. Weights leave
out C, which the caller applies to the sums, so that one block serves a whole path of values.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from klr_fast import _primitives as primitives
from klr_fast._losses import Loss
from klr_fast._rows.block import Block
from klr_fast._slicing import side_by_side
from klr_fast._typing import Array


def loss_gradient(block: Block, loss: Loss, coef: Array) -> tuple[float, float, Array]:
    """Return the loss, the correct rows' weight and the loss's negative gradient."""
    if block.offset is not None:  # the fused primitive takes none
        block = with_scores(block, loss, coef)
        value, correct, negative = intercept_gradient(block)
        return value, correct, np.column_stack([negative, projected_residual(block)])
    value, correct, negative = 0.0, 0.0, np.zeros(())
    for rows, panels in block.pieces():
        targets = np.ascontiguousarray(block.targets[:, rows])
        sums = block.primitives.loss_gradient(loss.name, panels, coef, targets, block.weight[rows])
        value, correct, negative = value + sums[0], correct + sums[1], negative + sums[2]
    return value, correct, negative


def values(block: Block, W: Array) -> Array:
    """Return W @ L.T."""
    parts = [block.primitives.products(panels, None, W)[1] for _, panels in block.pieces()]
    return side_by_side(parts)


def largest_values(block: Block) -> Array:
    """Return the largest magnitude in each column of a block with one panel."""
    parts = [abs(L).max(axis=0) for _, (L,) in block.pieces()]
    return np.max([part.toarray().ravel() if sparse.issparse(part) else part for part in parts], 0)


def project_own(block: Block, U: Array) -> Array:
    """Return U @ L."""
    parts = (block.primitives.products(L, U[:, rows], None)[0] for rows, L in block.pieces())
    return sum(parts, np.zeros(()))


def project(block: Block, U: Array) -> Array:
    """Return this block's share of U @ L, where U covers all rows."""
    return project_own(block, U[:, block.span])


def with_scores(block: Block, loss: Loss, coef: Array) -> Block:
    """Bring the scores and all that follows from them up to date."""
    scores = values(block, coef[:, 1:])
    if block.offset is not None:
        scores += block.offset
    return with_intercept(replace(block, scores=scores), loss, coef[:, 0])


def with_offset(block: Block, offset: Array | None) -> Block:
    return replace(block, offset=None if offset is None else offset[:, block.span])


def with_weight(block: Block, weight: Array) -> Block:
    return replace(block, weight=weight[block.span])


def weighted_square(block: Block, change: Array) -> float:
    """Return this block's share of the weighted sum of squares of `change`."""
    return float(np.square(change[:, block.span]).sum(axis=0) @ block.weight)


def with_intercept(block: Block, loss: Loss, intercept: Array) -> Block:
    """Bring the residuals up to date after a change of the intercept alone."""
    value, correct, residual = primitives.residuals(
        loss.name, block.scores, intercept, block.targets, block.weight
    )
    return replace(block, value=value, correct=correct, residual=residual)


def _largest_change(now: Array, before: Array) -> float:
    change = now - before
    return float(max(change.max(), -change.min()))


def with_checkpoint(block: Block, loss: Loss, intercept: Array, score_share: float) -> Block:
    """Measure how far the predictions have moved since the last checkpoint, and set a new one.

    For probabilities, `score_share` of the scores' own change counts as a move too.
    """
    scores = block.scores + intercept[:, None]
    moved = np.inf
    if block.checkpoint is not None:
        moved = _largest_change(scores, block.checkpoint[0])
        if loss.probabilistic:
            moved = max(moved * score_share, _largest_change(block.residual, block.checkpoint[1]))
    return replace(block, checkpoint=(scores, block.residual), moved=moved)


def moved(block: Block) -> float:
    return block.moved


def dual_point(block: Block) -> Array:
    """Return G / C: the weighted residuals."""
    return block.residual * block.weight


def intercept_gradient(block: Block) -> tuple[float, float, Array]:
    """Return as `loss_gradient` does, for the intercept alone, from the current scores."""
    return block.value, block.correct, block.residual @ block.weight


def intercept_hessian(block: Block, loss: Loss) -> Array:
    H = np.diag(loss.curvature(block.residual) @ block.weight)
    if loss.coupled:
        P = block.targets - block.residual
        P *= np.sqrt(block.weight)
        shared = P @ P.T
        np.fill_diagonal(shared, 0)
        H -= shared
    return H


def projected_residual(block: Block) -> Array:
    return project_own(block, dual_point(block))


def scores(block: Block) -> Array:
    return block.scores
