"""The memory budget: what the user allows, or the machine has."""

import math
import numbers
import re
from pathlib import Path

import psutil

from klr_fast._slicing import CHUNK_ENTRIES

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_CGROUP_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]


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


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Bytes that the machine, or the container, can still give."""
    free = psutil.virtual_memory().available
    for limit_file, stat_file, key in _CGROUP_FILES:
        if (cgroup / limit_file).exists():
            limit = (cgroup / limit_file).read_text().strip()
            stat = dict(line.split() for line in (cgroup / stat_file).read_text().splitlines())
            if limit.isdigit():
                free = min(free, int(limit) - int(stat.get(key, 0)))
    return free


def budget(max_memory: object) -> float:
    """The limit in bytes. By default half of what is free, which leaves room for other work."""
    return parse_size(max_memory) or free_memory() / 2


def require(needed: float, limit: float, advice: str = "") -> None:
    if needed > limit:
        raise MemoryError(
            f"This needs at least {math.ceil(needed / 1e6)} MB, but max_memory allows "
            f"{limit / 1e6:.4g} MB (by default, half of the free memory). Raise it{advice}."
        )


def scratch_bytes(n_entries: float) -> float:
    """Room for the temporary blocks of a job that has `n_entries` in all."""
    return 2e6 + 4 * 8 * min(CHUNK_ENTRIES, n_entries)
