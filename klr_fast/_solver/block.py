"""A block of training rows, and the sweeps over one.

Coefficients here belong to the panels as they are held: the basis converts them. Weights leave out
C, which the caller applies to the sums, so that one block serves a whole path of values.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast import _primitives as primitives
from klr_fast._losses import Loss
from klr_fast._slicing import CALL_WORK, CHUNK_ENTRIES, side_by_side, spans, take
from klr_fast._solver.features import Centred, Landmarks, SparsePrimitives
from klr_fast._solver.repeats import merged_weights
from klr_fast._typing import Array, Matrix


def _nothing() -> Array:
    return np.zeros(0)


@dataclass(frozen=True)
class Block:
    #: Position of the first row among all rows.
    start: int
    X: Matrix
    targets: Array
    weight: Array
    #: A uniform random number for each row, which decides every draw.
    lottery: Array
    #: Values of the leading basis functions, or None if `source` recomputes them.
    panels: tuple[Matrix, ...] | None = ()
    source: Landmarks | Centred | None = None
    #: Values of the functions that passes have added, and the row coefficients that make them.
    added: tuple[Array, ...] = ()
    atoms: tuple[Array, ...] = ()
    #: The values of a fixed function outside the basis, which are part of every score.
    offset: Array | None = None
    #: K(x, x), and the share of it that the pivots leave unexplained.
    diagonal: Array = field(default_factory=_nothing)
    unexplained: Array = field(default_factory=_nothing)
    #: How much of the basis rests on each row, relative to the others.
    leverage: Array | float = 1.0
    #: At the current model: the scores less the intercept, the residuals, the loss and the hits.
    scores: Array = field(default_factory=_nothing)
    residual: Array = field(default_factory=_nothing)
    value: float = 0.0
    hits: float = 0.0
    #: The rows drawn for the preconditioner, their weights in it, and where each class's start.
    sample: tuple[Array, Array, Array] | None = None
    #: Scores and residuals when progress was last measured, and how far any had moved by then.
    marked: tuple[Array, Array] | None = None
    moved: float = np.inf

    def __sizeof__(self) -> int:
        """Tell a cluster's scheduler that blocks are too large to move about."""
        arrays = (self.X, self.targets, self.scores, self.residual, *(self.panels or ()))
        return sum(8 * array.size for array in arrays)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.weight))

    @property
    def primitives(self) -> Any:
        return SparsePrimitives if self.panels and sparse.issparse(self.panels[0]) else primitives

    def pieces(self) -> Iterator[tuple[slice, list[Matrix]]]:
        """Yield runs of rows with their panels, short enough to hear Ctrl-C between them. Those
        that are recomputed fit in the cache."""
        n = len(self.weight)
        if self.panels is not None:
            panels = [*self.panels, *self.added]
            work = len(self.targets) * sum(L.size for L in panels)
            if work <= 2 * CALL_WORK:
                yield slice(0, n), panels
                return
            for rows in spans(n, 2 * CALL_WORK / work * n):
                yield rows, [L[rows] for L in panels]
            return
        assert self.source is not None
        for rows in spans(n, max(256, CHUNK_ENTRIES / self.source.width)) or [slice(0, 0)]:
            yield rows, [self.source(take(self.X, rows)), *(L[rows] for L in self.added)]

    def leading_values(self, rows: Array, mixing: Array | None) -> Array:
        """Return the leading basis functions themselves at some rows."""
        if self.panels is not None:
            parts = [L[rows] for L in self.panels]
            values = parts[0].toarray() if sparse.issparse(parts[0]) else np.hstack(parts)
        else:
            assert self.source is not None
            values = self.source(self.X[rows])
        if mixing is not None and len(rows):
            primitives.transform([], values, mixing)
        return values


def new_block(start: int, X: Matrix, targets: Array, weight: Array, seed: int) -> Block:
    """Make a block whose random numbers do not depend on how the rows were cut."""
    generator = np.random.Generator(np.random.PCG64(seed).advance(start))
    return Block(start, X, np.ascontiguousarray(targets), weight, generator.random(len(weight)))


def sampled_rows(block: Block, share: float) -> Array:
    """Draw about `share` of the rows that have weight."""
    return np.flatnonzero((block.lottery < share) & (block.weight > 0))


def subsample(block: Block, share: float) -> Block:
    """Keep the `sampled_rows`."""
    kept = sampled_rows(block, share)
    X, lottery = block.X[kept], block.lottery[kept] / share
    return Block(block.start, X, block.targets[:, kept], block.weight[kept], lottery)


def without_repeats(block: Block) -> Block:
    """Merge repeated rows. The others lose their positions, which a fixed basis never needs."""
    weight = merged_weights(block.X, block.targets, block.weight)
    if weight is block.weight:
        return block
    kept = np.flatnonzero(weight)
    targets = np.ascontiguousarray(block.targets[:, kept])
    return Block(block.start, block.X[kept], targets, weight[kept], block.lottery[kept])


def extent(block: Block) -> tuple[int, int]:
    return block.start, len(block.weight)


def strided(block: Block, step: int) -> Block:
    """Keep every `step`-th of all rows, as a view if they are dense, and recompute their panels."""
    rows = slice(-block.start % step, None, step)
    leverage = block.leverage[rows] if isinstance(block.leverage, np.ndarray) else block.leverage
    data = block.X[rows], block.targets[:, rows].copy(), block.weight[rows].copy()
    return Block(block.start, *data, block.lottery[rows], None, block.source, leverage=leverage)


def n_weighted(block: Block) -> int:
    return int(np.count_nonzero(block.weight))


def with_source(block: Block, source: Landmarks | Centred, stored: set[int]) -> Block:
    """Take the leading functions from `source`, and store them if the block starts at `stored`."""
    panels = (source(block.X),) if block.start in stored else None
    return replace(block, source=source, panels=panels)


def with_own_columns(block: Block) -> Block:
    """Use the sparse input itself as the basis."""
    return replace(block, panels=(block.X.astype(np.float64, copy=False),))


def loss_gradient(block: Block, loss: Loss, coef: Array) -> tuple[float, float, Array]:
    """Return the loss, the hits and minus the loss's gradient."""
    if block.offset is not None:  # the fused primitive takes none
        block = with_scores(block, loss, coef)
        value, hits, pull = intercept_gradient(block)
        return value, hits, np.column_stack([pull, projected_residual(block)])
    value, hits, pull = 0.0, 0.0, np.zeros(())
    for rows, panels in block.pieces():
        targets = np.ascontiguousarray(block.targets[:, rows])
        sums = block.primitives.loss_gradient(loss.name, panels, coef, targets, block.weight[rows])
        value, hits, pull = value + sums[0], hits + sums[1], pull + sums[2]
    return value, hits, pull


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
    value, hits, residual = primitives.residuals(
        loss.name, block.scores, intercept, block.targets, block.weight
    )
    return replace(block, value=value, hits=hits, residual=residual)


def _largest_change(now: Array, before: Array) -> float:
    change = now - before
    return float(max(change.max(), -change.min()))


def with_mark(block: Block, loss: Loss, intercept: Array) -> Block:
    """Measure how far the predictions have moved since the last mark, and set a new one."""
    scores = block.scores + intercept[:, None]
    moved = np.inf
    if block.marked is not None:
        moved = _largest_change(scores, block.marked[0])
        if loss.probabilistic:
            # A probability near 0 or 1 hides a change of score that new rows nearby would show.
            # Those move by at most a quarter of it, and seldom by a third of that.
            moved = max(moved / 12, _largest_change(block.residual, block.marked[1]))
    return replace(block, marked=(scores, block.residual), moved=moved)


def moved(block: Block) -> float:
    return block.moved


def dual_point(block: Block) -> Array:
    """Return G / C: the weighted residuals."""
    return block.residual * block.weight


def intercept_gradient(block: Block) -> tuple[float, float, Array]:
    """Return the loss, the hits and minus the loss's gradient by the intercept."""
    return block.value, block.hits, block.residual @ block.weight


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
