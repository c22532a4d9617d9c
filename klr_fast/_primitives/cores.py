"""Which cores this process was given: its affinity before OpenMP bound it, and its quota."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import joblib
from threadpoolctl import ThreadpoolController

from klr_fast import _cgroups

_HAS_AFFINITY = hasattr(os, "sched_getaffinity")
_BINDING_VARIABLES = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
# The value of omp_get_proc_bind that puts a whole team in its leader's place.
_BIND_TO_LEADER = 2


class Binding(NamedTuple):
    """How an OpenMP runtime binds threads to places, which are sets of cores."""

    runtime: ctypes.CDLL
    #: The cores of all its places.
    cores: set[int]
    #: Where it puts the thread that loads it, and every thread that leads a team.
    first_place: set[int]
    #: Whether it gives the threads of a team different places.
    spreads: bool


def _read_binding(runtime: ctypes.CDLL) -> Binding | None:
    places = []
    for place in range(runtime.omp_get_num_places()):
        numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, numbers)
        places.append(list(numbers))
    if not places:
        return None
    named = list(dict.fromkeys(core for place in places for core in place))
    # GOMP_CPU_AFFINITY may name more cores than the process was given.
    cores = set(named[: runtime.omp_get_num_procs()])
    return Binding(runtime, cores, set(places[0]), runtime.omp_get_proc_bind() != _BIND_TO_LEADER)


def find_binding() -> Binding | None:
    """Return the binding of the loaded runtime that knows of the most cores, if any binds.

    GNU OpenMP binds the thread that loads it, and new threads inherit that. From then on, only
    that runtime remembers which cores the process was given.
    """
    if not _HAS_AFFINITY or not _BINDING_VARIABLES & os.environ.keys():
        return None
    runtimes = ThreadpoolController().select(user_api="openmp").lib_controllers
    with running_on(os.sched_getaffinity(0)):  # LLVM's runtime binds the thread that asks
        bindings = [
            _read_binding(runtime.dynlib)
            for runtime in runtimes
            if hasattr(runtime.dynlib, "omp_get_num_places")
        ]
    return max(filter(None, bindings), key=lambda binding: len(binding.cores), default=None)


def given_cores(binding: Binding | None) -> set[int]:
    """Return the calling thread's affinity, or all of OpenMP's places if it is bound by that."""
    cores = os.sched_getaffinity(0)
    return binding.cores if binding and cores == binding.first_place else cores


def set_affinity(cores: set[int]) -> None:
    # A sandbox may forbid this, or the cores may have been taken away. The results are the same.
    with suppress(OSError):
        os.sched_setaffinity(0, cores)


@contextmanager
def running_on(cores: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    try:
        set_affinity(cores)
        yield
    finally:
        set_affinity(before)


def quota(root: Path = Path("/")) -> float:
    """Return how many cores the tightest quota on this process's control groups can keep busy."""
    cores = math.inf
    for folder in _cgroups.folders("cpu", root):
        words = _cgroups.read(folder / "cpu.max").split() or [
            _cgroups.read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        # No quota is written as "max" in version 2, and as -1 in version 1.
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


@cache
def _ceiling() -> float:
    if not _HAS_AFFINITY:
        return joblib.cpu_count()
    # joblib's own count would take a thread that OpenMP has bound for a machine with one core.
    return min(quota(), max(1, float(os.environ.get("LOKY_MAX_CPU_COUNT") or math.inf)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ceiling.cache_clear)


def count(binding: Binding | None) -> int:
    """Return how many cores the calling thread can keep busy."""
    return int(min(_ceiling(), len(given_cores(binding))) if _HAS_AFFINITY else _ceiling())
