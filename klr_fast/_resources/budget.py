"""The memory budget: what the user allows, or the machine has."""

import math
import numbers
import re
import threading
import time
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from scipy import sparse

from klr_fast._primitives import n_threads
from klr_fast._resources.headroom import BLAS_BUFFER, machine_room, map_blas_buffers, mapping_rooms
from klr_fast._resources.peers import dask_worker, is_in_library, n_pool_processes, n_pool_threads
from klr_fast._slicing import CHUNK_ENTRIES, row_width
from klr_fast._typing import Matrix

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# Dask's nanny ends a worker that passes this share of its limit.
_FATAL_SHARE = 0.95
# The rest of a hard limit is left for the result, and for gaps between allocations.
_MOST_OF_ROOM = 0.75


class _Claim(NamedTuple):
    """A default budget, and the most that it and those of later, overlapping fits add up to."""

    n_bytes: float
    most: float


#: The latest default budget of each thread.
_claims: dict[int, _Claim] = {}


def parse_size(size: object) -> float | None:
    """Read `max_memory`: None, bytes, or text such as "2GB" or "512 MiB"."""
    if size is None:
        return None
    n_bytes = math.nan
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        n_bytes = float(number) * (1024 if binary else 1000) ** " kmgt".index(
            (prefix or " ").lower()
        )
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        n_bytes = float(size)
    if not 0 < n_bytes < math.inf:
        raise ValueError(
            f"max_memory must be None, a positive number of bytes or text like '2GB'; got {size!r}."
        )
    return n_bytes


def _most_mapped_threads(rooms: list[tuple[float, float]]) -> float:
    """Further threads may map a third of what `ulimit` leaves to each caller."""
    if not rooms:
        return math.inf
    return 1 + min(room / 3 / n_pool_threads() // each for room, each in rooms)


def _mappable() -> float:
    """What `ulimit` leaves for arrays, once threads and BLAS have mapped theirs."""
    if not map_blas_buffers.cache_info().currsize:
        if any(room < 2 * BLAS_BUFFER for room, _ in mapping_rooms()):
            return 0
        map_blas_buffers()
    if not (rooms := mapping_rooms()):
        return math.inf
    n_callers, n_further = n_pool_threads(), min(n_threads(), _most_mapped_threads(rooms)) - 1
    left = min(room - n_callers * n_further * each for room, each in rooms)
    return max(0, left - (n_callers - 1) * BLAS_BUFFER)


def _worker_room(worker: Any) -> float:
    """What a Dask worker can add before it is ended."""
    if not (worker and (limit := worker.memory_manager.memory_limit)):
        return math.inf
    return max(0, _FATAL_SHARE * limit - psutil.Process().memory_info().rss)


def _process_room() -> float:
    """What this process can add before a limit of its own stops it."""
    return min(_mappable(), _worker_room(dask_worker()))


def free_memory(root: Path = Path("/")) -> float:
    """Bytes that this process can still get."""
    return min(machine_room(root), _process_room())


@lru_cache(maxsize=1)
def _lately_free(moment: int) -> float:
    """Asking takes a tenth of a tiny fit's time, so fits in quick succession share an answer."""
    return machine_room()


def process_share() -> float:
    """The free memory that falls to this process, if those of its pool all take as much."""
    return _lately_free(int(time.monotonic() * 20)) / n_pool_processes()


def _other_claims() -> list[_Claim]:
    """List the budgets of the fits that other threads are running."""
    claims = []
    for ident in _claims.copy().keys() - {threading.get_ident()}:
        if not is_in_library(ident):
            _claims.pop(ident, None)
        elif claim := _claims.get(ident):
            claims.append(claim)
    return claims


def _usual_budget() -> float:
    """What all fits of this process may take: half of what is free leaves room for other work.

    No other process draws on what `ulimit` leaves, so more of that can be used.
    """
    return min(process_share() / 2, _worker_room(dask_worker()) / 2, _MOST_OF_ROOM * _mappable())


def budget(max_memory: object) -> float:
    """The limit in bytes for a fit that is about to start. Parallel fits divide the default."""
    if limit := parse_size(max_memory):
        # More than the process can get would only end in a crash.
        most = _MOST_OF_ROOM * _process_room()
        return limit if limit <= most else most / n_pool_threads()
    whole, others = _usual_budget(), _other_claims()
    share = whole / max(n_pool_threads(), 1 + len(others))
    if others:
        # Earlier fits took more, and may not have allocated it yet. Most never will, so a late
        # one still gets a quarter of its share.
        unclaimed = max(claim.most for claim in others) - sum(claim.n_bytes for claim in others)
        share = max(share / 4, min(share, unclaimed))
    _claims[threading.get_ident()] = _Claim(share, whole / _MOST_OF_ROOM)
    return share


def worker_budget(max_memory: object, least: float) -> float:
    """The limit for work that needs `least`, and was planned before its worker was known.

    A Dask worker has a limit of its own, and under `ulimit` a pool's threads have used up room.
    """
    if not (dask_worker() or (mapping_rooms() and n_pool_threads() > 1)):
        return math.inf
    require(least, _process_room())
    return max(least, budget(max_memory) if max_memory else _usual_budget() / n_pool_threads())


def require(needed: float, limit: float, advice: str = "") -> None:
    if needed > limit:
        raise MemoryError(
            f"This needs at least {math.ceil(needed / 1e6)} MB, but max_memory allows "
            f"{limit / 1e6:.4g} MB (by default, half of the free memory, divided among parallel "
            f"fits; never more than ulimit or a Dask worker leaves). Raise it{advice}."
        )


def scratch_bytes(n_entries: float) -> float:
    """Room for the temporary blocks of a job that has `n_entries` in all."""
    return 2e6 + 5 * 8 * min(CHUNK_ENTRIES, n_entries)


def most_threads(max_memory: object, width: float) -> float:
    """How many threads to allow on rows of this width.

    `scratch_bytes` covers the tiles of two, and those of the others stay within 3% of the limit,
    which the estimates have to spare. A thread has a megabyte, and packs up to 1,024 features.
    """
    most = 2 + 0.03 * (parse_size(max_memory) or math.inf) / (1e6 + 5e3 * min(width, 1024))
    return min(most, _most_mapped_threads(mapping_rooms()))


def prediction_bytes(X: Matrix, n_centres: int) -> float:
    """Room to predict the rows X. Sparse blocks are copied as they are cut and transposed."""
    n, width = X.shape[0] + n_centres, row_width(X)
    copies = 4 * 12 * min(CHUNK_ENTRIES, n * width) * sparse.issparse(X)
    return scratch_bytes(n * max(width, 256)) + copies
