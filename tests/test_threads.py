"""Which threads do the work, on which cores, and what becomes of the libraries' limits."""

import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from subjects import ESTIMATORS, FUNCTIONS, answers, build, noisy_classes
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

import klr_fast
from klr_fast import _cgroups
from klr_fast import _primitives as primitives
from klr_fast._primitives import blas, callers_limits, cores, forks, own_cores, runtime, threads

JOBS = [*ESTIMATORS, *FUNCTIONS]
CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
GNU = not hasattr(ctypes.CDLL(runtime.baseline.__file__), "__kmpc_fork_call")
Setter = ctypes.CFUNCTYPE(None, ctypes.c_int)

with_teams = pytest.mark.skipif(
    not CORES or not primitives.openmp_version() or primitives.backend_name() == "numpy",
    reason="needs OpenMP on Linux",
)
with_two_cores = pytest.mark.skipif(
    len(CORES) < 2 or cores.quota() < 2, reason="needs two cores on Linux"
)


def job(name):
    """Use an estimator or a function on enough rows to start a team of threads."""
    X, y = noisy_classes(700, 40)
    return FUNCTIONS[name](X, X) if name in FUNCTIONS else answers(build(name).fit(X, y), X)


@contextmanager
def watching_teams():
    """Note, for the team of each primitive, the affinity of each of its threads."""
    teams = []

    def watched(function, *arguments):
        members = {}
        note = Setter(lambda _: members.update({threading.get_ident(): os.sched_getaffinity(0)}))
        address = np.array([ctypes.cast(note, ctypes.c_void_p).value], np.uintp)
        runtime.baseline.prepare_team(address, address[:0], 0, arguments[-1])
        teams.append(list(members.values()))
        return function(*arguments)

    def run_watched(function, team, *arguments):
        return threads.run(watched, team, function, *arguments)

    with mock.patch.object(primitives, "run", run_watched):
        yield teams


def observe(name="rbf_kernel"):
    """Return the threads that are promised, those of the largest team, and that team's cores."""
    # LLVM's runtime may bind the thread that asks for its limit, so that is asked for first.
    before = threadpool_info(), os.sched_getaffinity(0)
    with watching_teams() as teams:
        job(name)
    assert (threadpool_info(), os.sched_getaffinity(0)) == before
    team = max(teams, key=len)
    return [klr_fast.build_info()["threads"], len(team), sorted(set().union(*team))]


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


PRELUDE = """
import ctypes, glob, importlib.util, json, os, sys, traceback
os.sched_setaffinity(0, {given})

def load_our_runtime():
    folder = os.path.dirname(importlib.util.find_spec("klr_fast").origin)
    return ctypes.CDLL(glob.glob(folder + "/_primitives/_baseline.*.so")[0])

def in_child(function):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, json.dumps(function()).encode())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    return json.loads(os.read(reader, 2**16))
"""


def run(script, given=CORES[:2], **variables):
    """Run a script on the given cores, free of inherited limits, and return its `result`."""
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(klr_fast.__file__).parents[1])])
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("OMP_", "GOMP_", "KMP_", "LOKY_"))
    }
    with subprocess.Popen(
        [sys.executable, "-c", f"{PRELUDE.format(given=given)}{script}\nprint(json.dumps(result))"],
        env=inherited | {"PYTHONPATH": path} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a child that hangs would stay for ever
    assert process.returncode == 0, errors
    return json.loads(output)


BOTH = [2, 2, CORES[:2]]


class OpenMPBlas:
    """Stands in for an OpenBLAS built with OpenMP, whose limit is that of our own runtime."""

    internal_api, threading_layer = "openblas", "openmp"

    def __init__(self):
        self.dynlib = ctypes.CDLL(runtime.baseline.__file__)
        self.set_num_threads = self.dynlib.omp_set_num_threads

    num_threads = property(lambda self: self.dynlib.omp_get_max_threads())


class PerThreadBlas:
    """Stands in for a BLAS that has threads of its own and a limit for each calling thread."""

    def __init__(self, internal_api, threading_layer, setter):
        self.internal_api, self.threading_layer, self.limits = internal_api, threading_layer, {}
        self.dynlib = SimpleNamespace(**{setter: Setter(self.set_num_threads)})

    def set_num_threads(self, n_threads):
        self.limits[threading.get_ident()] = n_threads

    num_threads = property(lambda self: self.limits.get(threading.get_ident(), 8))


@pytest.fixture
def add_blas(monkeypatch):
    def add(library):
        found = ThreadpoolController().select(user_api="blas").lib_controllers
        libraries = blas.classify([*found, library])
        monkeypatch.setattr(blas, "libraries", lambda: libraries)
        return library

    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # so that a team of two forms on any machine
    with threadpool_limits(2):
        yield add


@with_teams
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_a_blas_on_our_openmp_runtime_leaves_us_all_threads(name, add_blas):
    library = add_blas(OpenMPBlas())
    assert observe(name)[:2] == [2, 2]
    with own_cores():
        assert (library.num_threads, klr_fast.build_info()["threads"]) == (1, 2)
    with threadpool_limits(1, "openmp"):
        assert observe(name)[:2] == [1, 1]


@with_teams
def test_overlapping_callers_each_get_their_own_limit_back(add_blas):
    library = add_blas(OpenMPBlas())
    entered, outlived = threading.Event(), threading.Event()

    def other():
        library.set_num_threads(3)
        with own_cores():
            entered.set()
            outlived.wait(30)
            inside = library.num_threads
        return inside, library.num_threads

    with ThreadPoolExecutor(1) as pool:
        with own_cores():
            future = pool.submit(other)
            entered.wait(30)
        mine = library.num_threads
        outlived.set()
    assert (mine, future.result()) == (2, (1, 3))


@with_teams
@pytest.mark.parametrize(
    "kind",
    [("openblas", "openmp", "omp_set_num_threads"), ("mkl", "intel", "MKL_Set_Num_Threads_Local")],
)
def test_a_limit_for_each_thread_is_set_in_the_workers_too(kind, add_blas):
    library = add_blas(PerThreadBlas(*kind))
    job("rbf_kernel")
    assert library.limits.pop(threading.get_ident()) == 8
    assert list(library.limits.values()) == [1]


def blas_limits():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def two():
    """Allow BLAS two threads, and give the limits as they then read."""
    with threadpool_limits(2, "blas"):
        if max(blas_limits(), default=1) == 1:
            pytest.skip("needs a threaded BLAS that threadpoolctl can limit")
        yield blas_limits()


def test_blas_is_limited_and_restored_whichever_thread_fits(two, monkeypatch):
    X, y = noisy_classes()
    seen, futures, entered, outlived = [], [], threading.Event(), threading.Event()
    first, team = threading.get_ident(), primitives._team

    def watch(work):
        if threading.get_ident() != first:
            entered.set()
            outlived.wait(30)
        elif not futures:
            futures.append(pool.submit(klr_fast.KLR().fit, X, y))
            entered.wait(30)
        seen.append({library.num_threads for library in libraries})
        return team(work)

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    monkeypatch.setattr(primitives, "_team", watch)
    with ThreadPoolExecutor(1) as pool:
        klr_fast.KLR().fit(X, y)  # the other fit starts later and ends later
        outlived.set()
        futures[0].result()
        assert blas_limits() == two
        pool.submit(klr_fast.KLR().fit, X, y).result()
        assert blas_limits() == two
    assert set().union(*seen) == {1}


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_the_users_code_gets_the_users_limits(limit, two):
    with threadpool_limits(limit):
        before = threadpool_info()
        with callers_limits():
            assert threadpool_info() == before
        with own_cores(), own_cores(1):
            with callers_limits():
                assert threadpool_info() == before
                with callers_limits():
                    assert threadpool_info() == before
                assert threadpool_info() == before
            assert blas_limits() == {1}
            assert threads.form_team(64, 1e12) == (1, 1)
        assert threadpool_info() == before


@pytest.mark.parametrize("error", [ValueError, StopIteration, KeyboardInterrupt])
def test_limits_survive_an_error_in_the_users_code(error, two):
    with own_cores():
        with pytest.raises(error), callers_limits():
            raise error
        assert blas_limits() == {1}
    assert blas_limits() == two


def test_the_users_code_may_call_us(two):
    expected = job("KernelRidge")
    with own_cores():
        with callers_limits():
            np.testing.assert_array_equal(job("KernelRidge"), expected)
            assert blas_limits() == two
            with own_cores():
                assert blas_limits() == {1}
                with callers_limits():
                    assert blas_limits() == two
        assert blas_limits() == {1}
    assert blas_limits() == two


def test_the_users_code_does_not_lift_the_limit_of_another_threads_team(two):
    inside, asked = threading.Event(), threading.Event()

    def other():
        with own_cores():
            inside.set()
            asked.wait(30)
            return blas_limits()

    with ThreadPoolExecutor(1) as pool, own_cores():
        future = pool.submit(other)
        inside.wait(30)
        with callers_limits():
            asked.set()
            assert future.result() == {1}
            assert blas_limits() == two
        assert blas_limits() == {1}
    assert blas_limits() == two


def test_many_threads_stepping_in_and_out_leave_the_limits_as_they_were(two):
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers

    def step(number):
        with own_cores():
            with callers_limits(), own_cores() if number % 2 else nullcontext():
                pass
            return max(library.num_threads for library in libraries)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(step, range(2000))) == {1}
    assert blas_limits() == two


LOAD_ORDERS = {
    "ours second": "",
    "ours first": "load_our_runtime()",
    "ours second, by another library": "import sklearn; load_our_runtime()",
}
BINDINGS = {
    "OMP_PROC_BIND=true": {"OMP_PROC_BIND": "true"},
    "OMP_PROC_BIND=master": {"OMP_PROC_BIND": "master"},
    "OMP_PLACES": {"OMP_PLACES": "threads"},
    "GOMP_CPU_AFFINITY": {"GOMP_CPU_AFFINITY": " ".join(map(str, CORES[:2]))},
}


@with_teams
@with_two_cores
@pytest.mark.parametrize(
    ("binding", "order"),
    [("OMP_PROC_BIND=true", order) for order in LOAD_ORDERS]
    + [(binding, "ours second") for binding in list(BINDINGS)[1:]],
)
@pytest.mark.slow
def test_binding_threads_leaves_us_all_cores(binding, order):
    script = f"""
{LOAD_ORDERS[order]}
from test_threads import in_thread, observe, threadpool_limits
result = [observe(), observe("KernelSVC"), in_thread(observe), in_child(observe)]
with threadpool_limits(1):
    result.append(observe())
"""
    # A team of one may be anywhere, or the threads of Dask's scheduler would all share a core.
    result = run(script, KMP_INIT_AT_FORK="TRUE", **BINDINGS[binding])
    assert result == [BOTH] * 4 + [[1, 1, CORES[:2]]]


@with_teams
@with_two_cores
@pytest.mark.slow
def test_a_lone_teams_workers_stay_bound_and_a_later_pinning_is_kept():
    script = f"""
from test_threads import job, observe, watching_teams
with watching_teams() as teams:
    job("rbf_kernel")
def pinned():
    os.sched_setaffinity(0, {CORES[1:2]})
    return observe()
result = [min(map(sorted, max(teams, key=len)), key=len), in_child(pinned), pinned()]
"""
    pinned = [1, 1, CORES[1:2]]
    assert run(script, OMP_PROC_BIND="true") == [CORES[1:2], pinned, pinned]


@with_teams
@with_two_cores
@pytest.mark.parametrize("binding", ["OMP_PROC_BIND=true", "GOMP_CPU_AFFINITY"])
@pytest.mark.slow
def test_a_process_that_was_given_one_core_stays_on_it(binding):
    script = "from test_threads import observe; result = [observe(), in_child(observe)]"
    assert run(script, CORES[:1], **BINDINGS[binding]) == [[1, 1, CORES[:1]]] * 2


@with_teams
@with_two_cores
@pytest.mark.slow
def test_forked_processes_use_all_cores_and_give_the_same_bits():
    script = """
from test_threads import JOBS, in_thread, job, np, observe
before = [job(name) for name in JOBS]
def child():
    for name, expected in zip(JOBS, before):
        np.testing.assert_array_equal(job(name), expected)
    return [observe(), in_thread(observe), in_child(observe)]
def pinned():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return observe()
result = [*in_child(child), in_thread(in_child, observe), observe(), in_child(pinned)]
"""
    assert run(script) == [BOTH] * 5 + [[1, 1, CORES[:1]]]


@with_teams
@with_two_cores
@pytest.mark.slow
def test_a_child_imports_us_after_its_parent_led_a_team_on_our_runtime():
    script = """
nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
load_our_runtime().GOMP_parallel(nothing, None, 2, 0)
def child():
    assert "klr_fast" not in sys.modules
    from test_threads import observe
    return [observe(), observe("KernelLogisticRegression")]
result = in_child(child)
"""
    assert run(script) == [BOTH] * 2


@with_teams
@with_two_cores
@pytest.mark.slow
def test_a_child_finishes_though_the_runtime_was_told_not_to_restart_after_a_fork():
    script = """
import numpy
load_our_runtime().omp_get_max_threads()
from test_threads import in_thread, observe
result = [observe(), in_thread(observe), in_child(observe), os.environ["KMP_INIT_AT_FORK"]]
"""
    in_the_child = BOTH if GNU else [1, 1, CORES[:2]]
    assert run(script, KMP_INIT_AT_FORK="FALSE") == [BOTH, BOTH, in_the_child, "FALSE"]


@with_teams
@pytest.mark.parametrize(("known", "n_threads"), [(0, 2), (2, 1)])
@pytest.mark.slow
def test_no_team_draws_on_a_pool_that_a_fork_left_dead(known, n_threads):
    script = f"""
from test_threads import forks, in_thread, observe
forks._known_threads = lambda _: {known}
result = in_child(lambda: observe()[:2] + in_thread(observe)[:2])
"""
    assert run(script, OMP_NUM_THREADS="2") == [n_threads] * 4


@with_teams
@pytest.mark.slow
def test_a_fork_while_another_thread_fits_gets_the_limits_back():
    script = """
from test_threads import blas_limits, in_thread, own_cores
before = max(blas_limits())
with own_cores():
    result = [before, in_thread(in_child, lambda: max(blas_limits()))]
"""
    before, in_the_child = run(script)
    assert in_the_child == before


@pytest.fixture
def as_if_forked(monkeypatch):
    monkeypatch.setattr(forks, "_survivor", threading.get_ident())


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_waits_for_the_leaders_team(as_if_forked):
    pressed, finished = threading.Event(), []

    def handle(*_):
        pressed.set()
        raise KeyboardInterrupt

    def work(*_):
        while not pressed.wait(0.1):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        finished.append(True)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.run(work, threads.Team(2, 2))
        assert finished
    finally:
        signal.signal(signal.SIGINT, previous)


def test_the_leader_passes_on_results_errors_and_numpys_error_state(as_if_forked):
    team = threads.Team(3, 2)
    with np.errstate(over="ignore"):
        got = threads.run(lambda *given: (given, np.geterr(), threading.get_ident()), team, "x")
        assert got[:2] == (("x", 3, 2), np.geterr())
    assert got[2] != threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        threads.run(lambda *_: 1 / 0, team)


def test_without_a_leader_a_forked_process_works_alone(as_if_forked, monkeypatch):
    monkeypatch.setattr(forks, "leader", forks.leader.__wrapped__)
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
        assert threads.run(lambda *team: team, threads.Team(3, 2)) == (3, 1)


@with_teams
def test_the_users_code_does_not_wake_a_blas_whose_workers_a_fork_lost(as_if_forked, add_blas):
    library = add_blas(PerThreadBlas("openblas", "openmp", "omp_set_num_threads"))
    with own_cores(), callers_limits():
        assert library.num_threads == 1
    assert library.num_threads == 8


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


def write_system(root, groups, files, mounts=""):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


DOCKER = "37 36 0:33 /docker/a /sys/fs/cgroup/my\\040cpu rw shared:1 - cgroup none rw,cpu,cpuacct"


@pytest.mark.parametrize(
    ("expected", "system"),
    [
        (3, ("0::/a/b", {"a/b/cpu.max": "250000 100000", "a/cpu.max": "max 100000"})),
        (1, ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "5000 10000"})),
        (2, ("0::/../../a", {"cpu.max": "200000 100000"})),
        (math.inf, ("0::/a", {"a/cpu.max": "max 100000", "b/cpu.max": "100000 100000"})),
        (math.inf, ("0::/a", {"a/cpu.max": "", "cpu.max": "100000 0"})),
        (2, ("1:cpu:/a/b\n0::/", version_1("cpu/a/b", -1) | version_1("cpu/a", 200_000))),
        (4, ("2:cpu,cpuacct:/a", version_1("cpu,cpuacct/a", 400_000))),
        (math.inf, ("3:cpuset:/a\n1:cpu:/", version_1("cpu/a", 100_000))),
        (1, ("2:cpu,cpuacct:/docker/a/job", version_1("my cpu/job", 100_000), DOCKER)),
    ],
)
def test_the_tightest_quota_of_the_group_and_its_parents_counts(expected, system, tmp_path):
    write_system(tmp_path, *system)
    assert cores.quota(tmp_path) == expected


@with_teams
def test_a_nested_quota_sizes_the_team(tmp_path, monkeypatch):
    write_system(tmp_path, "0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "100000 100000"})
    folders = _cgroups.folders
    monkeypatch.setattr(_cgroups, "folders", lambda controller, _: folders(controller, tmp_path))
    monkeypatch.setattr(cores, "_ceiling", cores._ceiling.__wrapped__)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert observe()[:2] == [1, 1]


def test_kernel_functions_scorers_and_callbacks_run_with_the_users_limits():
    def watch(*_):
        seen.update(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        return 0

    def kernel(A, B):
        return watch() + A @ B.T

    X, y = noisy_classes(12)
    for call in (
        lambda: klr_fast.KLR(kernel).fit(X, y).predict(X),
        lambda: klr_fast.KernelRidge(kernel=kernel).fit(X[:3], y[:3]),
        lambda: klr_fast.kernel_matmul(X, X, y, kernel),
        lambda: klr_fast.KLR().fit(X, y, callback=watch),
        lambda: klr_fast.KernelRidgeCV([1], gammas=[1], scoring=watch).fit(X, y),
    ):
        seen = set()
        with threadpool_limits(2, "blas"):
            watch()
            own, seen = seen, set()
            call()
        assert seen == own
