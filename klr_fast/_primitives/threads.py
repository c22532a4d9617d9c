"""Who may use the cores: one OpenMP team per call, and BLAS held to one thread inside it."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from klr_fast._primitives import blas, cores, forks, runtime
from klr_fast._typing import Array

T = TypeVar("T")
# Multiply-adds that repay waking one more thread: some 20 microseconds' worth.
_WORK_PER_THREAD = 2_500_000
# Multiply-adds that repay handing a call to another thread and waiting for its answer.
_WORK_PER_HANDOVER = 20_000_000
_NOTHING = np.empty(0, np.uintp)


class Team(NamedTuple):
    """Work is cut into `n_parts`, which fixes the order of every sum, and run on `n_threads`."""

    n_parts: int
    n_threads: int


class _Caller:
    """A thread inside `own_cores`, and the settings that it came with."""

    def __init__(self, most_threads: float) -> None:
        self.most_threads = most_threads
        self.openmp_limit = 1
        self.blas_limits: blas.Limits = []
        self.affinity: set[int] = set()


_callers: dict[int, _Caller] = {}
#: The first of overlapping callers saves the process-wide limits, and the last restores them.
_process_limits: blas.Limits = []
_lock = threading.RLock()


def _after_fork() -> None:
    for other in _callers.keys() - {threading.get_ident()}:
        del _callers[other]
    _lock.release()
    if not _callers:
        blas.restore(_process_limits)


if hasattr(os, "register_at_fork"):
    # With the lock taken, no other thread is halfway through changing a limit.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork
    )


@lru_cache(maxsize=8)
def _mask(allowed: frozenset[int]) -> Array:
    """Write a set of cores as the system's bit mask."""
    bits = 8 * _NOTHING.itemsize
    words = [0] * (max(allowed) // bits + 1)
    for core in allowed:
        words[core // bits] |= 1 << core % bits
    return np.array(words, np.uintp)


def _enter(caller: _Caller) -> None:
    libraries = blas.libraries()
    # All limits are read before any is set, because one library's may be another's, or OpenMP's.
    caller.openmp_limit = runtime.max_threads()
    caller.blas_limits = caller.blas_limits or blas.read(libraries.per_thread)
    with _lock:
        _callers[threading.get_ident()] = caller
        if not _process_limits:
            _process_limits.extend(blas.read(libraries.process_wide))
            blas.hold(_process_limits)
    blas.hold(caller.blas_limits)
    if runtime.binding:
        # OpenMP binds all callers to the same place, each when it first leads a team. A team of
        # one gets that over with, and then frees the caller.
        caller.affinity = caller.affinity or os.sched_getaffinity(0)
        given = frozenset(cores.given_cores(runtime.binding))
        runtime.baseline.prepare_team(_NOTHING, _mask(given), 0, 1)


def _leave(caller: _Caller) -> None:
    with _lock:
        _callers.pop(threading.get_ident(), None)
        if not _callers:
            blas.restore(_process_limits)
    blas.restore(caller.blas_limits)
    if caller.affinity:
        cores.set_affinity(caller.affinity)
        caller.affinity = set()


@contextmanager
def own_cores(most_threads: float = math.inf) -> Iterator[None]:
    """Hold BLAS to one thread, since its pools and OpenMP's would spin against each other."""
    if caller := _callers.get(threading.get_ident()):
        outer = caller.most_threads
        try:
            caller.most_threads = min(outer, most_threads)
            yield
        finally:
            caller.most_threads = outer
        return
    caller = _Caller(most_threads)
    try:
        _enter(caller)
        yield
    finally:
        _leave(caller)


@contextmanager
def callers_limits() -> Iterator[None]:
    """Step out of `own_cores`, if inside, to run the user's code with the user's limits.

    A process-wide limit stays at one for as long as another thread is inside, whose team needs it.
    """
    caller = _callers.get(threading.get_ident())
    if caller is None:
        yield
        return
    unusable: blas.Limits = []
    try:
        _leave(caller)
        # These would wait for ever for the workers that a fork has lost.
        if forks.pool_is_lost:
            unusable = blas.read(blas.libraries().per_thread)
        elif forks.survived_fork():
            unusable = blas.read(blas.libraries().on_gnu_openmp)
        blas.hold(unusable)
        yield
    finally:
        blas.restore(unusable)
        _enter(caller)


def openmp_limit() -> int:
    """Return the caller's own limit, which holding a BLAS that runs on OpenMP overwrites."""
    caller = _callers.get(threading.get_ident())
    return caller.openmp_limit if caller else runtime.max_threads()


def usable_threads(openmp_limit: int) -> int:
    """Cap OpenMP's limit by the cores that the process was given, unless the user has set it."""
    if forks.pool_is_lost:
        return 1
    if os.environ.get("OMP_NUM_THREADS"):
        return openmp_limit
    return min(openmp_limit, cores.count(runtime.binding))


def form_team(openmp_limit: int, work: float) -> Team:
    """Size a team for `work` multiply-adds. Overlapping callers share the threads, not the bits."""
    if work < 2 * _WORK_PER_THREAD:
        return Team(1, 1)
    limit = usable_threads(openmp_limit)
    caller = _callers.get(threading.get_ident())
    n_parts = int(min(limit, caller.most_threads if caller else limit, work // _WORK_PER_THREAD))
    if work < _WORK_PER_HANDOVER and forks.survived_fork():
        return Team(n_parts, 1)
    return Team(n_parts, max(1, min(n_parts, limit // max(1, len(_callers)))))


def _team_affinity() -> Array:
    """Return a mask for a team that OpenMP's binding would crowd together, or else an empty one."""
    binding = runtime.binding
    if not binding:
        return _NOTHING
    given = cores.given_cores(binding)
    # Every team gets the same places, whether another thread leads it or another forked process.
    alone = len(_callers) <= 1 and not forks.survived_fork()
    if alone and binding.spreads and not runtime.misled and given == binding.cores:
        return _NOTHING
    return _mask(frozenset(given))


def _lead(
    function: Callable[..., T], team: Team, arguments: tuple[Any, ...], mask: Array, first: int
) -> T:
    # A BLAS with a limit for each thread would start a team of its own in each of our workers.
    # OpenMP replaces workers as it likes, so they are prepared each time.
    setters = blas.libraries().setters
    if len(setters) or len(mask):
        runtime.baseline.prepare_team(setters, mask, first, team.n_threads)
    return function(*arguments, *team)


def run(function: Callable[..., T], team: Team, *arguments: Any) -> T:
    """Call a backend's function with these arguments and the team's two sizes."""
    if team.n_threads == 1:
        return function(*arguments, *team)
    if not forks.survived_fork():
        # The caller, which is number 0, is left to `own_cores`, since that restores its settings.
        return _lead(function, team, arguments, _team_affinity(), 1)
    if jobs := forks.leader():
        return forks.hand_over(jobs, partial(_lead, function, team, arguments, _team_affinity(), 0))
    return function(*arguments, team.n_parts, 1)
