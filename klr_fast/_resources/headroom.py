"""How many more bytes the machine, a container or a limit on the process will give."""

import math
import os
import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from scipy.linalg import lapack

from klr_fast import _cgroups

if sys.platform != "win32":
    import resource

# The limits of cgroup versions 2 and 1. Past memory.high a process survives, but all but stops.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
# What memory.stat charges to a group and the system cannot reclaim. Shared memory, which includes
# /dev/shm, is listed with the page cache, but has no file to go back to.
_HELD = ("anon", "shmem", "unevictable", "sock", "hugetlb")
_HELD_BY_KERNEL = ("kernel_stack", "pagetables", "percpu", "vmalloc", "slab_unreclaimable")
_HELD_IN_VERSION_1 = ("rss", "shmem", "unevictable")

#: OpenBLAS maps a buffer for each thread that calls it, and ends the process if it cannot.
BLAS_BUFFER = 34e6
# The C library reserves a heap for each thread that allocates.
_ARENA = 2**26
_USUAL_STACK = 2**23


@cache
def _limited_groups(root: Path) -> list[tuple[Path, list[Path]]]:
    """List the groups that can have a limit, each with the files that would state it."""
    folders = _cgroups.folders("memory", root)
    groups = ((f, [f / name for name in _LIMIT_FILES if os.path.exists(f / name)]) for f in folders)
    return [(folder, files) for folder, files in groups if files]


def _number(text: str) -> float:
    """Read a size. "max", a missing file and version 1's huge number all mean that it has none."""
    return int(text) if text.isdigit() and int(text) < 2**62 else math.inf


def _held(stat: dict[str, float]) -> float:
    """Add up the memory of a group and its descendants that cannot be reclaimed."""
    if "total_rss" in stat or "rss" in stat:
        return sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in _HELD_IN_VERSION_1)
    parts = sum(stat.get(key, 0) for key in _HELD_BY_KERNEL)
    # Only recent systems give the kernel's total.
    kernel = max(parts, stat.get("kernel", 0) - stat.get("slab_reclaimable", 0))
    return kernel + sum(stat.get(key, 0) for key in _HELD)


def _group_room(folder: Path, files: list[Path], is_top: bool) -> float:
    limit = min(_number(_cgroups.read(file)) for file in files)
    if limit == math.inf and not (is_top and files[0].name == "memory.limit_in_bytes"):
        return limit
    lines = _cgroups.read(folder / "memory.stat").splitlines()
    stat = {key: value for key, _, value in (line.partition(" ") for line in lines)}
    # Version 1 also tells the limits of parents that a container cannot see.
    limit = min(limit, _number(stat.get("hierarchical_memory_limit", "")))
    if limit == math.inf:
        return limit
    names = ("memory.current", "memory.usage_in_bytes")
    usage = min(_number(_cgroups.read(folder / name)) for name in names)
    if not stat and usage < math.inf:
        return max(0, limit - usage)
    held = _held({key: int(value) for key, value in stat.items() if value.isdigit()})
    # Locked pages are listed twice, so the sum can exceed the whole usage.
    return max(0, limit - min(held, usage))


def machine_room(root: Path = Path("/")) -> float:
    """What the machine has free, within the limits of a container or a batch job."""
    groups = _limited_groups(root)
    rooms = (_group_room(*group, is_top=group is groups[-1]) for group in groups)
    return min([psutil.virtual_memory().available, *rooms])


def _soft_limit(kind: int) -> float:
    limit = resource.getrlimit(kind)[0]
    return math.inf if limit == resource.RLIM_INFINITY or limit < 0 else limit


def _stack_bytes() -> float:
    """The stack that OpenMP gives a new thread."""
    asked = re.fullmatch(r"\s*(\d+)\s*([bkmg]?)\s*", os.getenv("OMP_STACKSIZE", "").lower())
    if asked:
        return int(asked[1]) * 1024 ** "bkmg".index(asked[2] or "k")
    limit = _soft_limit(resource.RLIMIT_STACK)
    return limit if limit < math.inf else _USUAL_STACK


@cache
def map_blas_buffers() -> None:
    """Have NumPy's and SciPy's BLAS map their first buffers now, so that those count as used."""
    np.linalg.cholesky(np.eye(2))
    lapack.dpotrf(np.eye(2))


def mapping_rooms() -> list[tuple[float, float]]:
    """For each of `ulimit -v` and `ulimit -d` that is set: what is left, and what a thread maps.

    These count pages that are mapped, even if they are never touched. Without a limit the answer
    takes a microsecond, so it is never kept, and a limit that was set a moment ago is seen.
    """
    if sys.platform != "linux":  # other systems do not enforce them on mapped memory
        return []
    space, data = _soft_limit(resource.RLIMIT_AS), _soft_limit(resource.RLIMIT_DATA)
    if space == data == math.inf:
        return []
    used, thread = psutil.Process().memory_info(), _stack_bytes() + BLAS_BUFFER
    rooms = (space - used.vms, thread + _ARENA), (data - used.data, thread)
    return [(max(0, room), each) for room, each in rooms if room < math.inf]
