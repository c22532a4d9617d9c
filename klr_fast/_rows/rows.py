"""The solver's only way to the training rows: map a function over blocks, and add the results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from klr_fast._rows.block import Block, extent, new_block, with_source
from klr_fast._rows.sources import Centred, Landmarks
from klr_fast._slicing import side_by_side, spans, take
from klr_fast._typing import Array, Matrix


def add_up(results: Iterable[Any]) -> Any:
    """Add numbers or arrays, or tuples of them item by item."""
    iterator = iter(results)
    total = next(iterator)
    for result in iterator:
        if isinstance(total, tuple):
            total = tuple(a + b for a, b in zip(total, result, strict=True))
        else:
            total = total + result
    return total


class Rows(ABC):
    """Blocks of rows. They never change, so that a lost one can be made again."""

    @abstractmethod
    def map(self, function: Callable[..., Block], *args: Any) -> "Rows":
        """Return the blocks function(block, *args), which stay where the rows live."""

    @abstractmethod
    def each(self, function: Callable[..., Any], *args: Any) -> Iterator[Any]:
        """Yield function(block, *args) for the blocks in order."""

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        """Add function(block, *args) over the blocks."""
        return add_up(self.each(function, *args))

    def joined(self, function: Callable[..., Array], *args: Any) -> Array:
        """Return function(block, *args), which has a column for each row, for all rows."""
        return side_by_side(list(self.each(function, *args)))

    def with_room(self, task_bytes: float) -> "Rows":
        """Return the same blocks, held only by processes that have `task_bytes` to work in."""
        return self

    def with_source(self, source: Landmarks | Centred, n_stored: int) -> "Rows":
        """Take the basis from `source`, and store it for up to `n_stored` rows."""
        starts, lengths = np.random.default_rng(0).permutation(list(self.each(extent))).T
        stored = set(starts[np.cumsum(lengths) <= n_stored].tolist())
        return self.map(with_source, source, stored)


#: Rows in a local block, which bounds the duration of a call and the size of its temporaries.
BLOCK_ROWS = 2**16


class LocalRows(Rows):
    """Blocks in this process. They take turns, since each primitive uses every core."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks

    @classmethod
    def of(cls, X: Matrix, targets: Array, weight: Array, seed: int) -> "LocalRows":
        cuts = spans(len(weight), BLOCK_ROWS)
        return cls([new_block(s.start, take(X, s), targets[:, s], weight[s], seed) for s in cuts])

    def map(self, function: Callable[..., Block], *args: Any) -> Rows:
        return LocalRows([function(block, *args) for block in self.blocks])

    def each(self, function: Callable[..., Any], *args: Any) -> Iterator[Any]:
        return (function(block, *args) for block in self.blocks)
