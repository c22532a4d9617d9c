"""Who may use the cores: one OpenMP team per call, and BLAS held to one thread inside it."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import joblib
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

# Multiply-adds that repay waking one more thread: some 20 microseconds' worth.
_WORK_PER_THREAD = 2_500_000


class Team(NamedTuple):
    """Work is cut into `n_parts`, which fixes the order of every sum, and run on `n_threads`."""

    n_parts: int
    n_threads: int


class _Process:
    """The threads that are inside `own_cores`, and the BLAS limit that they share."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        #: Each with the most threads that its calls may use.
        self.users: dict[int, float] = {}
        self.blas_limit = ExitStack()
        self.forked = False

    def after_fork(self) -> None:
        # GNU OpenMP's workers do not survive a fork: a team of two would wait for them for ever.
        self.forked = True
        self.lock = threading.Lock()
        self.users.clear()
        self.blas_limit.close()


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


@contextmanager
def brief_spinning() -> Iterator[None]:
    """Have GNU OpenMP, if it loads inside, spin for tens of microseconds before a thread sleeps.

    By default it spins for milliseconds. When another process is busy, the thread that it waits
    for may need that very core, and a fit's many short loops then take up to 70 times as long.
    """
    unset = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    if unset:
        os.environ["GOMP_SPINCOUNT"] = "3000"
    try:
        yield
    finally:
        if unset:
            del os.environ["GOMP_SPINCOUNT"]


@cache
def _blas() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _limit(library: LibController, n_threads: int) -> None:
    # threadpoolctl ignores all threads but the one that controls OpenBLAS, and any may call this.
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(n_threads)
    OpenBLASController.clear_controlling_thread()


@cache
def _cores() -> int:
    return joblib.cpu_count()


def usable_threads(openmp_limit: int) -> int:
    """Cap OpenMP's limit by the container's quota, unless the user has set it."""
    return openmp_limit if "OMP_NUM_THREADS" in os.environ else min(openmp_limit, _cores())


def form_team(openmp_limit: int, work: float) -> Team:
    """Size a team for `work` multiply-adds. Overlapping callers share the threads, not the bits."""
    if work < 2 * _WORK_PER_THREAD:
        return Team(1, 1)
    limit = usable_threads(openmp_limit)
    most = _process.users.get(threading.get_ident(), limit)
    n_parts = int(min(limit, most, work // _WORK_PER_THREAD))
    available = 1 if _process.forked else limit // max(1, len(_process.users))
    return Team(n_parts, max(1, min(n_parts, available)))


@contextmanager
def own_cores(most_threads: float = math.inf) -> Iterator[None]:
    """Hold BLAS to one thread, since its pools and OpenMP's would spin against each other.

    The limit is process-wide, so the first of overlapping callers sets it and the last restores it.
    """
    me = threading.get_ident()
    if outer := _process.users.get(me):
        _process.users[me] = min(outer, most_threads)
        try:
            yield
        finally:
            _process.users[me] = outer
        return
    try:
        with _process.lock:
            if not _process.users:
                # threadpoolctl's own `limit` would add a fifth to the prediction of one row.
                for library in _blas():
                    _process.blas_limit.callback(_limit, library, library.num_threads)
                    _limit(library, 1)
            _process.users[me] = most_threads
        yield
    finally:
        with _process.lock:
            _process.users.pop(me, None)
            if not _process.users:
                _process.blas_limit.close()
