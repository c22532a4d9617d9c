"""Who may be fitting beside this thread: the other workers of a pool of threads or processes.

No pool tells its workers how many they are, and those that start first cannot wait to see the
others' fits. So workers are counted by their looks, which differ only in a serial number.
"""

import multiprocessing
import os
import re
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psutil

_SERIAL = re.compile(r"\d+(?=\D*$)")
# A pool with more threads than this and than the cores is mostly waiting, as in a web server.
_MOST_THREADS = 8


def _kind_of_thread(thread: threading.Thread) -> tuple[type, str]:
    return type(thread), _SERIAL.sub("", thread.name)


def n_pool_threads() -> int:
    """Count the threads of this thread's pool, itself included."""
    me = threading.current_thread()
    if me is threading.main_thread():
        return 1
    if worker := _worker_of_task():  # it starts its threads only as tasks arrive
        return worker.state.nthreads
    kind = _kind_of_thread(me)
    count = sum(_kind_of_thread(thread) == kind for thread in threading.enumerate())
    count = max(1, min(count, max(_MOST_THREADS, os.cpu_count() or 1)))
    # Each task of a Dask worker may have started such a pool.
    return max(count, worker.state.nthreads) if (worker := dask_worker()) else count


def is_in_library(ident: int) -> bool:
    """Whether that thread is running a call of this library, or a callback from one."""
    frame = sys._current_frames().get(ident)
    frames = traceback.walk_stack(frame) if frame else ()
    return any(str(f.f_globals.get("__name__")).startswith("klr_fast.") for f, _ in frames)


def _kind_of_process(process: psutil.Process) -> str | None:
    with suppress(psutil.Error):  # it has ended, or is hidden
        return re.sub(r"\d+", "", " ".join(process.cmdline()))
    return None


@lru_cache(maxsize=1)
def _n_siblings(pid: int, moment: int) -> int:
    """This reads the whole table of processes, so fits in quick succession share an answer."""
    with suppress(psutil.Error):
        kind = _kind_of_process(psutil.Process(pid))
        siblings = psutil.Process(os.getppid()).children()
        return max(1, sum(_kind_of_process(sibling) == kind for sibling in siblings))
    return 1


def n_pool_processes() -> int:
    """Count the processes that joblib, multiprocessing or Dask started with this one."""
    if multiprocessing.parent_process() is None:
        return 1
    return _n_siblings(os.getpid(), int(time.monotonic()))


def _worker_of_task() -> Any:
    # Only a process that has imported all of `distributed` can be a worker.
    if get_worker := getattr(sys.modules.get("distributed"), "get_worker", None):
        with suppress(ValueError):
            return get_worker()
    return None


def dask_worker() -> Any:
    """Return the Dask worker that this code runs in, or None."""
    if (worker := _worker_of_task()) or multiprocessing.parent_process() is None:
        return worker
    # Dask does not know the threads that a task starts, but its limit covers the whole process.
    kind = getattr(sys.modules.get("distributed"), "Worker", None)
    workers = list(getattr(kind, "_instances", ()))
    return next((worker for worker in workers if worker.status.name in ("running", "paused")), None)
