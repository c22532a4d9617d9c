"""A Dask cluster's workers: how much each can hold, and which rows it should get."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import psutil
from dask.base import get_scheduler

from klr_fast._resources.budget import free_memory, process_share
from klr_fast._resources.peers import n_pool_processes

# The shares of its limit at which a worker starts to spill its results, and stops taking tasks.
SPILLING, _PAUSING = 0.7, 0.8
# What a worker takes for Python and the libraries.
_IDLE_BYTES = 220e6
# A worker that has less to give is worth no rows, if there is a larger one.
_LEAST_PORTION = 40e6
# Fewer rows do not repay a task of their own.
_LEAST_ROWS = 2000


@dataclass(frozen=True)
class Worker:
    address: str
    n_threads: int
    #: Its memory limit, or without one its share of its machine.
    limit: float
    #: What it can still take, once it has spilled the results that it holds.
    room: float

    @property
    def portion(self) -> float:
        """What a fit may take by default. It ignores the present load, so that the same cluster
        always cuts the same rows in the same way."""
        return max(1e6, min(self.limit / 3, 0.75 * (_PAUSING * self.limit - _IDLE_BYTES)))


def _describe(dask_worker: Any) -> Worker:
    limit, room = dask_worker.memory_manager.memory_limit, min(process_share(), free_memory())
    if limit:
        spilled = getattr(dask_worker.data, "spilled_total", (0,))[0]
        resident = psutil.Process().memory_info().rss
        # Results that share an array are each counted in full, so this can overstate them.
        unmanaged = max(resident - dask_worker.state.nbytes + spilled, min(resident, _IDLE_BYTES))
        room = max(0, min(room + resident - unmanaged, _PAUSING * limit - unmanaged))
    else:
        limit = psutil.virtual_memory().total / n_pool_processes()
    return Worker(dask_worker.address, dask_worker.state.nthreads, limit, room)


def find_client(X: Any) -> Any:
    """Return the client that would compute X, however it was chosen, or None."""
    client = getattr(get_scheduler(collections=[X]), "__self__", None)
    return client if hasattr(client, "who_has") else None


def find_workers(client: Any) -> list[Worker]:
    """List the workers that are large enough to take part."""
    if client is None:
        return []
    workers = list(client.run(_describe, on_error="ignore").values())  # one may just have died
    return [worker for worker in workers if worker.portion >= _LEAST_PORTION] or workers


def able_to_hold(n_bytes: float, workers: Sequence[Worker]) -> list[Worker]:
    """List the workers that can make a chunk of this size, or else the largest ones."""
    able = [worker for worker in workers if worker.room >= 2 * n_bytes]
    return able or [worker for worker in workers if worker.limit == max(w.limit for w in workers)]


def persist(client: Any, tasks: Sequence[Any], workers: Sequence[Worker] = ()) -> Sequence[Any]:
    """Start the tasks, and all that they depend on, on `workers` if any are named."""
    if client is None:
        return dask.persist(*tasks)
    where = {"workers": [w.address for w in workers], "allow_other_workers": True}
    # dask.persist would gather the results here, if this is not the default client.
    return client.persist(list(tasks), **(where if workers else {}))


def on(*workers: Worker | str | None) -> AbstractContextManager[Any]:
    """Send the tasks that are made inside to these workers, or to others once these are dead."""
    addresses = [w if isinstance(w, str) else w.address for w in workers if w]
    return (
        dask.annotate(workers=addresses, allow_other_workers=True) if addresses else nullcontext()
    )


def cut(sizes: Sequence[int], workers: Sequence[Worker]) -> list[list[slice]]:
    """Cut chunks of these many rows where one thread's fair number of rows would end."""
    shares = np.sort([w.portion / w.n_threads for w in workers for _ in range(w.n_threads)])
    fair = shares * (sum(sizes) / shares.sum())
    ends, least = np.cumsum(fair).astype(int), max(_LEAST_ROWS, fair[0] / 10)
    cuts, start = [], 0
    for size in sizes:
        edges = [0]
        for end in (ends[(start < ends) & (ends < start + size)] - start).tolist():
            if edges[-1] + least <= end <= size - least:
                edges.append(end)
        cuts.append(list(map(slice, edges, [*edges[1:], size])))
        start += size
    return cuts


def assign(
    sizes: Sequence[int], holders: Sequence[Worker | None], workers: Sequence[Worker]
) -> list[Worker]:
    """Give workers rows in proportion to their memory, moving few from where they are held."""
    rows_per_byte = sum(sizes) / sum(worker.portion for worker in workers)
    lacking = {worker: rows_per_byte * worker.portion for worker in workers}
    homes: dict[int, Worker] = {}
    largest_first = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    for i in largest_first:
        holder = holders[i]
        if holder is None or holder not in lacking:
            continue
        if sizes[i] <= lacking[holder] + 0.1 * rows_per_byte * holder.portion:
            homes[i] = holder
            lacking[holder] -= sizes[i]
    for i in largest_first:
        if i not in homes:
            homes[i] = max(workers, key=lambda worker: (lacking[worker], worker == holders[i]))
            lacking[homes[i]] -= sizes[i]
    return [homes[i] for i in range(len(sizes))]
