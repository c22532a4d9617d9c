"""Load the OpenMP runtime, which reads its settings and counts the cores only at that moment."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType

from klr_fast._primitives import cores


@contextmanager
def _settings() -> Iterator[None]:
    """Set the variables for a runtime that starts inside, and leave the environment as it was."""
    # scikit-learn turns this off, and LLVM's runtime then cannot replace its workers after a fork.
    wanted = {"KMP_INIT_AT_FORK": "TRUE"}
    if not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
        # By default GNU OpenMP spins for milliseconds before a thread sleeps, and with this for
        # tens of microseconds. When another process is busy, the thread that it waits for may need
        # that very core, and a fit's many short loops would take up to 70 times as long.
        wanted["GOMP_SPINCOUNT"] = "3000"
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _load() -> ModuleType:
    # If another runtime has bound this thread, ours would take that place for the whole machine.
    earlier = cores.find_binding()
    with cores.running_on(cores.given_cores(earlier)) if earlier else nullcontext():
        module = import_module("klr_fast._primitives._baseline")
        module.max_threads()  # LLVM's runtime starts only when it is first asked something
    return module


try:
    with _settings():
        baseline = _load()
    cpu = import_module("klr_fast._primitives._cpu")
except ImportError as error:
    raise ImportError(
        "klr_fast's compiled modules are missing or do not load. In a checkout, build them with "
        "`python -m pip install -e .`, or into .venv with `python run.py build` (both need a C "
        "compiler); otherwise reinstall klr_fast."
    ) from error

# pip hides the build's own warning.
if not baseline.openmp_version() and os.environ.get("OMP_NUM_THREADS") != "1":
    warnings.warn(
        "klr_fast was built without OpenMP and runs on one thread. Install libomp and build it "
        "again, or set OMP_NUM_THREADS=1 to accept this.",
        stacklevel=1,
    )

binding = cores.find_binding()
#: Whether another library had loaded our runtime from a bound thread, so that it misses cores.
misled = bool(
    binding and baseline.openmp_version() and baseline.n_processors() < len(binding.cores)
)


def max_threads() -> int:
    """Return the calling thread's OpenMP limit."""
    # threadpoolctl and OMP_NUM_THREADS limit all runtimes alike, so another can speak for ours.
    return binding.runtime.omp_get_max_threads() if binding and misled else baseline.max_threads()
