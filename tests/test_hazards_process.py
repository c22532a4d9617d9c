"""Living in a process with others: forks, threads, signals, pickles and very many rows."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import joblib
import numpy as np
import pytest
import reference
from scipy import sparse
from sklearn.datasets import make_moons
from subjects import (
    ESTIMATORS,
    FUNCTIONS,
    MARGIN_LOSSES,
    allowed_error,
    answers,
    build,
    every_estimator,
    hinge_objective,
    noisy_classes,
    tolerances,
)
from threadpoolctl import threadpool_info, threadpool_limits

import klr_fast

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


def run(script, *args, **environment):
    """Run a script that can import the tests' modules, and return what it prints."""
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(klr_fast.__file__).parents[1])])
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, args)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def job(name):
    """Use an estimator or a function on enough rows to start a team of threads.

    The numbers come in units in which each estimator's promise allows an error of 1e-3.
    """
    X, y = noisy_classes(450, 8)
    if name in FUNCTIONS:
        return FUNCTIONS[name](X, X)
    models = [build(name, **tol).fit(X, y) for tol in tolerances(name)]
    numbers = answers(models[-1], X) * (1e-3 / allowed_error(models[-1], y))
    if name not in MARGIN_LOSSES:
        return numbers
    K = reference.large_kernel("rbf", X, X, models[0].gamma_)
    default, tight = (hinge_objective(model, K, y) for model in models)
    assert default <= 1.001 * tight
    return np.append(numbers, np.log(default))


JOBS = [*ESTIMATORS, *FUNCTIONS]


def assert_all_agree(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def expected():
    with threadpool_limits(1):
        return [job(name) for name in JOBS]


@posix_only
@pytest.mark.slow
def test_work_after_a_fork():
    script = """
import multiprocessing
from test_hazards_process import *
X, y = noisy_classes(450, 8)
model = build("KernelSVC").fit(X, y)
before = [job(name) for name in JOBS]
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert_all_agree(pool.map_async(job, JOBS).get(400), before)
    assert (pool.apply_async(model.predict, [X]).get(100) == model.predict(X)).all()
print("finished")
"""
    assert run(script, OMP_NUM_THREADS="2") == "finished"


def test_overlapping_threads_leave_the_limits_as_they_were(expected):
    with threadpool_limits(2):
        before = threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            assert_all_agree(pool.map(job, JOBS), expected)
        with pytest.raises(ValueError, match="one class"):
            klr_fast.KLR().fit([[0], [1]], [0, 0])
        assert threadpool_info() == before


@every_estimator
def test_threads_share_one_model(name):
    X, y = noisy_classes(200)
    model = build(name).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda rows: answers(model, rows), np.split(X, 20)))
    np.testing.assert_allclose(np.concatenate(parts), answers(model, X), atol=1e-10)


@pytest.mark.slow
def test_joblib_workers(expected):
    with joblib.parallel_config("loky", inner_max_num_threads=1), joblib.Parallel(2) as parallel:
        assert_all_agree(parallel(joblib.delayed(job)(name) for name in JOBS), expected)
        assert parallel([joblib.delayed(klr_fast.build_info)()])[0]["threads"] == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.slow
def test_one_cpu_gets_one_thread_and_subnormals_survive():
    """A library linked with -ffast-math makes the whole process flush subnormals to zero."""
    script = """
import os, struct
os.environ.pop("OMP_NUM_THREADS", None)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
tiny = 5e-324
def check():
    assert struct.pack("<d", tiny * 3) == struct.pack("<q", 3)
from test_hazards_process import *
check()
for name in JOBS:
    job(name)
    check()
print(klr_fast.build_info()["threads"])
"""
    assert run(script) == "1"


@pytest.mark.parametrize("name", JOBS)
def test_the_same_seed_gives_the_same_bits(name, expected):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    with threadpool_limits(2, "openmp"):
        first, second = job(name), job(name)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, expected[JOBS.index(name)], atol=1e-3)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


@pytest.mark.slow
def test_instruction_sets_agree(expected, tmp_path):
    script = """
from test_hazards_process import *
joblib.dump([job(name) for name in JOBS], sys.argv[1])
"""
    run(script, tmp_path / "results", KLR_FAST_BACKEND="baseline")
    assert_all_agree(joblib.load(tmp_path / "results"), expected)


def interrupt(call, *args):
    """Press Ctrl-C during a call that would run for far longer."""
    timer = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    # A shell starts background jobs with the signal ignored.
    previous, limits = signal.signal(signal.SIGINT, signal.default_int_handler), threadpool_info()
    start = time.process_time()
    try:
        with threadpool_limits(1, "openmp"), pytest.raises(KeyboardInterrupt):
            timer.start()
            call(*args)
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert time.process_time() - start < 10, "The call ran on to its end."
    assert threadpool_info() == limits


@posix_only
@every_estimator
@pytest.mark.slow
def test_ctrl_c(name):
    X, y = noisy_classes(1500, 100)
    model = build(name, kernel="laplacian", max_memory="300MB").fit(X, y)
    before = answers(model, X[:50])
    interrupt(model.fit, *noisy_classes(40_000, 100))
    interrupt(model.predict, np.broadcast_to(np.uint8(1), (2_000_000, 100)))
    np.testing.assert_array_equal(answers(model, X[:50]), before)
    assert model.fit(X[:50], y[:50]).X_fit_.shape == (50, 100)


@posix_only
@pytest.mark.slow
def test_ctrl_c_in_the_functions():
    X = noisy_classes(300_000, 10)[0]
    interrupt(klr_fast.kernel_matmul, X, X, X[:, 0])
    wide = np.broadcast_to(np.uint8(1), (5000, 4000))
    interrupt(klr_fast.pairwise_kernels, wide, None, "laplacian")


def test_a_kernel_matrix_of_over_two_billion_entries():
    n = 46_400
    X, v = np.random.default_rng(0).normal(size=(2, n, 1)).astype(np.float32)
    some = [0, 23_170, 46_340, n - 1]
    expected = reference.kernel("rbf", X[some], X) @ v
    np.testing.assert_allclose(klr_fast.kernel_matmul(X, X, v)[some], expected, atol=2e-3)
    for function in FUNCTIONS.values():
        np.testing.assert_allclose(
            function(X, X[some]), reference.kernel("rbf", X, X[some]), atol=1e-6
        )


@every_estimator
@pytest.mark.slow
def test_fits_of_over_46_341_rows(name):
    """Copies of 200 rows, too far apart to be merged, act as those rows with weights."""
    X, y = make_moons(200, noise=0.3, random_state=0)
    copies = np.random.default_rng(0).normal(np.tile(X, (232, 1)), 1e-9)
    for tol in tolerances(name):
        many = build(name, 0.1, **tol).fit(copies, np.tile(y, 232))
        few = build(name, 0.1, **tol).fit(X, y, np.full(200, 232))
        allowed = allowed_error(many, y)
        if name in MARGIN_LOSSES and not tol:
            assert many.objective_ == pytest.approx(few.objective_, rel=1e-3)
            allowed += allowed_error(few, y)
        assert abs(answers(many, X) - answers(few, X)).max() <= allowed


def inner_products(A, B):
    return A @ B.T


class Inventory(pickle.Unpickler):
    """Loads a pickle only if all that it names is public, or belongs to arrays."""

    def find_class(self, module, name):
        ours = module.startswith("klr_fast") and "._" not in module and name in klr_fast.__all__
        arrays = module.startswith(("numpy", "scipy.sparse"))
        assert ours or arrays or module == "builtins" or name == "inner_products", (module, name)
        return super().find_class(module, name)


@every_estimator
@pytest.mark.parametrize(
    "kind", ["rbf", "linear", "cosine", "precomputed", "function", "sparse", "landmarks"]
)
def test_what_a_pickle_holds(name, kind):
    n = 40 if kind == "function" else 300
    X, y = noisy_classes(n)
    X = {"sparse": sparse.csr_matrix(X), "precomputed": reference.kernel("rbf", X, X)}.get(kind, X)
    params = {
        "function": {"kernel": inner_products},
        "sparse": {},
        "landmarks": {"n_components": 9},
    }
    folds = {"cv": 2} if name.endswith("CV") else {}
    model = build(name, **params.get(kind, {"kernel": kind}), **folds).fit(X, y)
    before, stored = answers(model, X), pickle.dumps(model)
    assert len(stored) < 15_000 + 200 * n
    np.testing.assert_array_equal(answers(Inventory(BytesIO(stored)).load(), X), before)


@pytest.mark.slow
def test_models_load_mapped_in_a_new_process(tmp_path):
    X, y = noisy_classes()
    models = [
        build(name, kernel=kernel, gamma=np.full(3, 0.5), **tol).fit(rows, y)
        for name in ESTIMATORS
        for tol in tolerances(name)
        for kernel in ("rbf", "linear")
        for rows in (X, sparse.csr_array(X))
    ]
    joblib.dump([(model, answers(model, X)) for model in models], tmp_path / "models")
    script = """
from test_hazards_process import *
X, y = noisy_classes()
stored = joblib.load(sys.argv[1], mmap_mode="r")
for model, before in stored:
    assert not model.dual_coef_.flags.writeable
    np.testing.assert_allclose(answers(model, X), before, atol=1e-12)
    if "warm_start" in model.get_params():
        model.set_params(warm_start=True)
    diagonal = 1.0 if model.kernel == "rbf" else np.square(X).sum(axis=1).max()
    allowed, objective = allowed_error(model, y, diagonal), model.objective_
    model.fit(X, y)
    if type(model).__name__ in MARGIN_LOSSES and model.tol == 1e-3:
        assert model.objective_ == pytest.approx(objective, rel=1e-3)
        allowed += allowed_error(model, y, diagonal)
    assert abs(answers(model, X) - before).max() <= allowed
print(len(stored))
"""
    assert run(script, tmp_path / "models") == str(len(models))
