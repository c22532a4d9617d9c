"""Leading OpenMP teams in a process that was made by a fork.

GNU OpenMP keeps a pool of workers for each thread that has led a team, for whichever library. A
fork copies one thread and its record of the pool, but not the workers, so its next team would wait
for them for ever. A thread that starts after the fork has no such record, and leads in its place.

LLVM's and Intel's runtimes keep one pool for the process, and normally start afresh after a fork.
Where that has been turned off and workers are lost, no thread can lead a team.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from klr_fast._primitives import runtime

T = TypeVar("T")
Job = tuple[Callable[[], Any], Mapping[str, Any], Future]
# Linux's PF_FORKNOEXEC: the process was forked, and has not started another program since.
_FORKED_WITHOUT_EXEC = 0x40


def _forked_before_import() -> bool:
    try:
        status = Path("/proc/self/stat").read_bytes()
        # The flags are the seventh field after the program's name, which may hold any character.
        return bool(int(status.rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


# Only the runtimes with one pool have this function, which counts the threads that they know of.
_known_threads = getattr(ctypes.CDLL(runtime.baseline.__file__), "__kmpc_global_num_threads", None)


def _has_shared_pool() -> bool:
    return _known_threads is not None and _known_threads(None) > 1


#: The thread that a fork has copied into this process, if any.
_survivor = threading.main_thread().ident if _forked_before_import() else None
#: Whether a fork may have left dead workers in a pool that all threads draw on.
pool_is_lost = _survivor is not None and _has_shared_pool()


def survived_fork() -> bool:
    """Whether the calling thread may have lost a pool of workers, and so must not lead a team."""
    return _survivor == threading.get_ident()


def _do(function: Callable[[], Any], error_state: Mapping[str, Any], outcome: Future) -> None:
    try:
        with np.errstate(**error_state):
            outcome.set_result(function())
    except BaseException as error:
        outcome.set_exception(error)


def _serve(jobs: SimpleQueue[Job]) -> None:
    while True:
        _do(*jobs.get())  # a variable here would keep the last job's arrays alive


@cache
def leader() -> SimpleQueue[Job] | None:
    """Start the thread that leads, and return its queue, or None if no thread can start."""
    jobs: SimpleQueue[Job] = SimpleQueue()
    try:
        # An executor would refuse work once the main program has ended, as in an exit handler.
        threading.Thread(target=_serve, args=[jobs], name="klr_fast", daemon=True).start()
    except RuntimeError:
        return None
    return jobs


def hand_over(jobs: SimpleQueue[Job], function: Callable[[], T]) -> T:
    """Have the leader call a function, and return its result."""
    outcome: Future[T] = Future()
    jobs.put((function, np.geterr(), outcome))
    try:
        return outcome.result()
    finally:
        # Even after Ctrl-C, the caller may not go on while the team writes to its arrays.
        outcome.exception()


def _after_fork() -> None:
    global _survivor, pool_is_lost
    _survivor, pool_is_lost = threading.get_ident(), _has_shared_pool()
    leader.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
