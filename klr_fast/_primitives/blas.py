"""The thread limits of the BLAS libraries: some hold for the process, and some for one thread."""

import ctypes
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from klr_fast._typing import Array

Limits = list[tuple[LibController, int]]


class Libraries(NamedTuple):
    process_wide: list[LibController]
    per_thread: list[LibController]
    #: The addresses of the C functions that set the limits of `per_thread`.
    setters: Array
    #: Those that take their threads from GNU OpenMP.
    on_gnu_openmp: list[LibController]


def _on_openmp(library: LibController) -> bool:
    """Whether its limit is that of an OpenMP runtime. BLIS keeps its own, however it is built."""
    return getattr(library, "threading_layer", "") == "openmp" and library.internal_api != "blis"


def classify(found: list[LibController]) -> Libraries:
    per_thread = [lib for lib in found if _on_openmp(lib) or lib.internal_api == "mkl"]
    names = {True: "omp_set_num_threads", False: "MKL_Set_Num_Threads_Local"}
    setters = [getattr(lib.dynlib, names[_on_openmp(lib)], None) for lib in per_thread]
    return Libraries(
        [lib for lib in found if lib not in per_thread],
        per_thread,
        np.array([ctypes.cast(f, ctypes.c_void_p).value for f in setters if f], np.uintp),
        # LLVM's and Intel's runtimes also offer GNU's functions, but only they have this one.
        [lib for lib in found if _on_openmp(lib) and not hasattr(lib.dynlib, "__kmpc_fork_call")],
    )


@cache
def libraries() -> Libraries:
    return classify(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_limit(library: LibController, n_threads: int) -> None:
    # threadpoolctl ignores all threads but the one that controls OpenBLAS, and any may call this.
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(n_threads)
    OpenBLASController.clear_controlling_thread()


def read(some: list[LibController]) -> Limits:
    # threadpoolctl's own `limit` would add a fifth to the time of a small prediction.
    return [(library, library.num_threads) for library in some]


def hold(limits: Limits) -> None:
    """Hold the libraries whose limits have been read to one thread."""
    for library, n_threads in limits:
        if n_threads != 1:
            _set_limit(library, 1)


def restore(limits: Limits) -> None:
    """Put the limits back and empty the list. If this is interrupted, it can be repeated."""
    for library, n_threads in limits:
        _set_limit(library, n_threads)
    limits.clear()


def hold_this_thread() -> None:
    """Limit a thread of our own for good."""
    hold(read(libraries().per_thread))
