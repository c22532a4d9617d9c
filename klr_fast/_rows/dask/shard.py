"""The blocks that one Dask task works on, and the values of the basis that its worker stores.

The scheduler may move a task, and gives a dead worker's to the others. So only the worker that
runs one can tell what it has room to store.
"""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import psutil

from klr_fast._resources.peers import dask_worker
from klr_fast._rows.block import Block
from klr_fast._rows.dask.cluster import SPILLING
from klr_fast._rows.rows import add_up
from klr_fast._rows.sources import Centred, Landmarks
from klr_fast._slicing import spans, take

# For each worker of this process, the size of each panel that it holds or is computing.
_held: dict[str, dict[object, int]] = defaultdict(dict)
_lock = threading.Lock()


@dataclass(frozen=True)
class Quota:
    """The bytes of panels that each worker may hold, and what its tasks need besides."""

    by_address: dict[str, float]
    task_bytes: float

    def of(self, address: str) -> float:
        """A worker that joined or restarted during the fit may be as small as any."""
        return self.by_address.get(address) or min(self.by_address.values())


def _stored(block: Block, quota: Quota, worker: Any) -> Block:
    """Return the block with its panel, if it lacks one and this worker has room."""
    if block.panels is not None or block.source is None:
        return block
    size, held = 8 * len(block.weight) * block.source.width, _held[worker.address]
    limit = worker.memory_manager.memory_limit or math.inf
    most_resident = SPILLING * limit - worker.state.nthreads * quota.task_bytes
    with _lock:
        if sum(held.copy().values()) + size > quota.of(worker.address):
            return block
        if psutil.Process().memory_info().rss + size > most_resident:
            return block
        held[ticket := object()] = size
    try:
        panel = block.source(block.X)
    except BaseException:
        del held[ticket]
        raise
    weakref.finalize(panel, held.pop, ticket)
    return replace(block, panels=(panel,))


@dataclass(frozen=True)
class Shard:
    """Consecutive blocks, which one task goes through in turn."""

    blocks: list[Block]

    def __sizeof__(self) -> int:
        """A step holds a shard and its successor, which share their large arrays. If both counted
        in full, the worker would spill though it had room."""
        return sum(block.__sizeof__() for block in self.blocks) // 2

    def __reduce__(self) -> tuple[Any, ...]:
        """Panels that can be recomputed stay behind, since the receiver may have no room."""
        return Shard, ([replace(b, panels=None) if b.source else b for b in self.blocks],)


def mapped(shard: Shard, quota: Quota | None, function: Callable[..., Block], *args: Any) -> Shard:
    """Apply `function` to each block, having stored what panels now fit."""
    blocks = shard.blocks
    if quota and (worker := dask_worker()):
        blocks = [_stored(block, quota, worker) for block in blocks]
    return Shard([function(block, *args) for block in blocks])


def listed(shard: Shard, function: Callable[..., Any], *args: Any) -> list[Any]:
    return [function(block, *args) for block in shard.blocks]


def summed(shard: Shard, function: Callable[..., Any], *args: Any) -> Any:
    return add_up(function(block, *args) for block in shard.blocks)


def _pieces(block: Block, source: Landmarks | Centred, n_rows: float) -> Iterator[Block]:
    for rows in spans(len(block.weight), n_rows) or [slice(0, 0)]:
        data = take(block.X, rows), block.targets[:, rows].copy(), block.weight[rows]
        yield Block(block.start + rows.start, *data, block.uniform[rows], None, source)


def with_source(shard: Shard, source: Landmarks | Centred, n_rows: float, quota: Quota) -> Shard:
    """Take the basis from `source`, in blocks of `n_rows`, which are stored whole or not at all."""
    worker = dask_worker()
    pieces = (piece for block in shard.blocks for piece in _pieces(block, source, n_rows))
    return Shard([_stored(piece, quota, worker) for piece in pieces])
