"""The memory budget: what the user allows, or the machine has."""

import math
import numbers
import re
import time
from functools import cache, lru_cache
from pathlib import Path

import psutil
from scipy import sparse

from klr_fast._slicing import CHUNK_ENTRIES, row_width
from klr_fast._typing import Matrix

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# For cgroup versions 2 and 1: the controller, its file with the limit, and the key in memory.stat
# for what is in use and cannot be reclaimed.
_CGROUPS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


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


@cache
def _limit_files(root: Path) -> list[tuple[Path, str]]:
    """Find the limits on this process: a container's, and those of a batch job or its parents."""
    membership = root / "proc/self/cgroup"
    found = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUPS:
            (name, key), path = _CGROUPS[controller], Path(group.lstrip("/"))
            files = (root / "sys/fs/cgroup" / controller / p / name for p in (path, *path.parents))
            found += [(file, key) for file in files if file.exists()]
    return found


def free_memory(root: Path = Path("/")) -> float:
    """Bytes that the machine, or the container, can still give."""
    free = psutil.virtual_memory().available
    for file, key in _limit_files(root):
        limit, stat = file.read_text().strip(), file.with_name("memory.stat")
        if limit.isdigit():
            lines = stat.read_text().splitlines() if stat.exists() else ()
            free = min(free, int(limit) - int(dict(map(str.split, lines)).get(key, 0)))
    return free


@lru_cache(maxsize=1)
def _lately_free(moment: int) -> float:
    """Asking takes a tenth of a tiny fit's time, so fits in quick succession share an answer."""
    return free_memory()


def budget(max_memory: object) -> float:
    """The limit in bytes. By default half of what is free, which leaves room for other work."""
    return parse_size(max_memory) or _lately_free(int(time.monotonic() * 20)) / 2


def require(needed: float, limit: float, advice: str = "") -> None:
    if needed > limit:
        raise MemoryError(
            f"This needs at least {math.ceil(needed / 1e6)} MB, but max_memory allows "
            f"{limit / 1e6:.4g} MB (by default, half of the free memory). Raise it{advice}."
        )


def scratch_bytes(n_entries: float) -> float:
    """Room for the temporary blocks of a job that has `n_entries` in all."""
    return 2e6 + 5 * 8 * min(CHUNK_ENTRIES, n_entries)


def most_threads(max_memory: object, width: float) -> float:
    """How many threads to allow on rows of this width.

    `scratch_bytes` covers the tiles of two, and those of the others stay within 3% of the limit,
    which the estimates have to spare. A thread has a megabyte, and packs up to 1,024 features.
    """
    return 2 + 0.03 * (parse_size(max_memory) or math.inf) / (1e6 + 5e3 * min(width, 1024))


def prediction_bytes(X: Matrix, n_centres: int) -> float:
    """Room to predict the rows X. Sparse blocks are copied as they are cut and transposed."""
    n, width = X.shape[0] + n_centres, row_width(X)
    copies = 4 * 12 * min(CHUNK_ENTRIES, n * width) * sparse.issparse(X)
    return scratch_bytes(n * max(width, 256)) + copies
