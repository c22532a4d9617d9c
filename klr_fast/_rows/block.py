"""A block of training rows with the basis's values on them, and ways to select from one."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import Kernel
from klr_fast._rows.repeats import merged_weights
from klr_fast._rows.sources import Centred, Landmarks, SparsePrimitives
from klr_fast._slicing import CALL_WORK, CHUNK_ENTRIES, spans, take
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
    uniform: Array
    #: Values of the leading basis functions as arrays side by side, or None if `source` recomputes
    #: them.
    panels: tuple[Matrix, ...] | None = ()
    source: Landmarks | Centred | None = None
    #: Values of the directions that passes have added, and their dual coefficients.
    directions: tuple[Array, ...] = ()
    direction_coef: tuple[Array, ...] = ()
    #: The values of a fixed function outside the basis, which are part of every score.
    offset: Array | None = None
    #: K(x, x), and the residual diagonal as a share of it: what the pivots leave of it.
    diagonal: Array = field(default_factory=_nothing)
    residual_share: Array = field(default_factory=_nothing)
    #: How much of the basis rests on each row, relative to the others.
    leverage: Array | float = 1.0
    #: At the current model: the scores less the intercept, the residuals, the loss, and the weight
    #: of the rows that are classified correctly.
    scores: Array = field(default_factory=_nothing)
    residual: Array = field(default_factory=_nothing)
    value: float = 0.0
    correct: float = 0.0
    #: The rows drawn for the preconditioner, their weights in it, and where each class's start.
    sample: tuple[Array, Array, Array] | None = None
    #: Scores and residuals when progress was last measured, and how far any had moved by then.
    checkpoint: tuple[Array, Array] | None = None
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
            panels = [*self.panels, *self.directions]
            work = len(self.targets) * sum(L.size for L in panels)
            if work <= 2 * CALL_WORK:
                yield slice(0, n), panels
                return
            for rows in spans(n, 2 * CALL_WORK / work * n):
                yield rows, [L[rows] for L in panels]
            return
        assert self.source is not None
        for rows in spans(n, max(256, CHUNK_ENTRIES / self.source.width)) or [slice(0, 0)]:
            yield rows, [self.source(take(self.X, rows)), *(L[rows] for L in self.directions)]

    def leading_values(self, rows: Array, inverse_factor: Array | None) -> Array:
        """Return the leading basis functions themselves at some rows."""
        if self.panels is not None:
            parts = [L[rows] for L in self.panels]
            values = parts[0].toarray() if sparse.issparse(parts[0]) else np.hstack(parts)
        else:
            assert self.source is not None
            values = self.source(self.X[rows])
        if inverse_factor is not None and len(rows):
            primitives.transform([], values, inverse_factor)
        return values


def new_block(start: int, X: Matrix, targets: Array, weight: Array, seed: int) -> Block:
    """Make a block whose random numbers do not depend on how the rows were cut."""
    generator = np.random.Generator(np.random.PCG64(seed).advance(start))
    return Block(start, X, np.ascontiguousarray(targets), weight, generator.random(len(weight)))


def sampled_rows(block: Block, share: float) -> Array:
    """Draw about `share` of the rows that have weight."""
    return np.flatnonzero((block.uniform < share) & (block.weight > 0))


def subsample(block: Block, share: float) -> Block:
    """Keep the `sampled_rows`."""
    kept = sampled_rows(block, share)
    X, uniform = block.X[kept], block.uniform[kept] / share
    return Block(block.start, X, block.targets[:, kept], block.weight[kept], uniform)


def without_repeats(block: Block) -> Block:
    """Merge repeated rows. The others lose their positions, which a fixed basis never needs."""
    weight = merged_weights(block.X, block.targets, block.weight)
    if weight is block.weight:
        return block
    kept = np.flatnonzero(weight)
    targets = np.ascontiguousarray(block.targets[:, kept])
    return Block(block.start, block.X[kept], targets, weight[kept], block.uniform[kept])


def extent(block: Block) -> tuple[int, int]:
    return block.start, len(block.weight)


def strided(block: Block, step: int) -> Block:
    """Keep every `step`-th of all rows, as a view if they are dense, and recompute their panels."""
    rows = slice(-block.start % step, None, step)
    leverage = block.leverage[rows] if isinstance(block.leverage, np.ndarray) else block.leverage
    data = block.X[rows], block.targets[:, rows].copy(), block.weight[rows].copy()
    return Block(block.start, *data, block.uniform[rows], None, block.source, leverage=leverage)


def n_weighted(block: Block) -> int:
    return int(np.count_nonzero(block.weight))


def with_source(block: Block, source: Landmarks | Centred, stored: set[int]) -> Block:
    """Take the leading functions from `source`, and store them if the block starts at `stored`."""
    panels = (source(block.X),) if block.start in stored else None
    return replace(block, source=source, panels=panels)


def with_sparse_features(block: Block, kernel: Kernel) -> Block:
    """Use the sparse input itself as the basis."""
    return replace(block, panels=(kernel.on_own_columns(block.X.astype(np.float64, copy=False)),))
