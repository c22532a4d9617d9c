"""The solver's rows, held by Dask's scheduler, which remakes those of a worker that dies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import dask

from klr_fast._primitives import own_cores
from klr_fast._resources.budget import most_threads, require
from klr_fast._rows.block import Block
from klr_fast._rows.dask import shard as dask_shard
from klr_fast._rows.dask.cluster import Worker, assign, on, persist
from klr_fast._rows.rows import Rows, add_up
from klr_fast._rows.sources import Centred, Landmarks

# Results that one task adds up, so that no process receives those of all blocks.
FAN_IN = 8
# A worker's portion holds this many panels, so little of it goes unused when the next is too large.
_PANELS_PER_PORTION = 8


def _call(function: Callable[[Any], Any], item: Any) -> Any:
    with own_cores(most_threads(None, 0)):
        return function(item)


def _with_args(function: Callable[..., Any], args: tuple[Any, ...], item: Any) -> Any:
    return function(item, *args)


def tasks(
    items: Sequence[Any], homes: Sequence[Worker | None], function: Callable[..., Any], *args: Any
) -> list[Any]:
    """Make the tasks function(item, *args), each for its item's home."""
    # As one node of the graph, the arguments are sent once, and outlive the worker that has them.
    with on(*dict.fromkeys(homes)):
        shared = dask.delayed(partial(_with_args, function, args), traverse=False)
    made = []
    for item, home in zip(items, homes, strict=True):
        with on(home):
            made.append(dask.delayed(_call)(shared, item))
    return made


@dataclass(frozen=True)
class DaskRows(Rows):
    """Shards of `sizes` rows at the start. Without a cluster they have no homes."""

    client: Any
    workers: Sequence[Worker]
    shards: Sequence[Any]
    sizes: Sequence[int]
    homes: Sequence[Worker | None]
    task_bytes: float = 0.0
    quota: dask_shard.Quota | None = None

    def _tasks(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return tasks(self.shards, self.homes, function, *args)

    def map(self, function: Callable[..., Block], *args: Any) -> Rows:
        shards = self._tasks(dask_shard.mapped, self.quota, function, *args)
        return replace(self, shards=persist(self.client, shards))

    def each(self, function: Callable[..., Any], *args: Any) -> Iterator[Any]:
        return chain.from_iterable(dask.compute(*self._tasks(dask_shard.listed, function, *args)))

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        sums = self._tasks(dask_shard.summed, function, *args)
        while len(sums) > FAN_IN:
            groups = [sums[i : i + FAN_IN] for i in range(0, len(sums), FAN_IN)]
            with on(*self.workers):
                sums = [dask.delayed(add_up)(group) for group in groups]
        return add_up(dask.compute(*sums))

    def with_room(self, task_bytes: float) -> Rows:
        if not self.workers:
            return self
        largest = max(worker.room for worker in self.workers)
        require(task_bytes, largest, ", use larger workers, or lower n_components")
        workers = [worker for worker in self.workers if worker.room >= task_bytes]
        homes = self.homes if workers == self.workers else assign(self.sizes, self.homes, workers)
        return replace(self, workers=workers, homes=homes, task_bytes=task_bytes)

    def with_source(self, source: Landmarks | Centred, n_stored: int) -> Rows:
        if not self.workers:
            return super().with_source(source, n_stored)
        row_bytes, portions = 8 * source.width, [worker.portion for worker in self.workers]
        # The plan has counted the temporary blocks of one task only.
        n_tasks = min(len(self.shards), sum(worker.n_threads for worker in self.workers))
        n_bytes = max(1, n_stored * row_bytes - (n_tasks - 1) * self.task_bytes)
        quota = dask_shard.Quota(
            {w.address: n_bytes * w.portion / sum(portions) for w in self.workers}, self.task_bytes
        )
        n_rows = max(1024, min(portions) / _PANELS_PER_PORTION / row_bytes)
        shards = self._tasks(dask_shard.with_source, source, n_rows, quota)
        return replace(self, shards=persist(self.client, shards), quota=quota)
