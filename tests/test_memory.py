"""max_memory bounds what fit and predict allocate beyond their input and their result."""

import re
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV

from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelRidgeCV, KernelSVC
from klr_fast._primitives import threads
from klr_fast._resources import budget
from klr_fast._solver.plan import memory
from klr_fast._solver.routes.exact.kernel_matrix import KernelMatrix


@pytest.fixture(autouse=True)
def forget_the_free_memory():
    """A faked answer would otherwise serve the next test too."""
    yield
    budget._lately_free.cache_clear()


def dense(n, d, dtype="f8"):
    X = np.random.default_rng(0).standard_normal((n, d), "f4")
    return (30 * X + 128).clip(0, 255).astype(dtype) if dtype == "u1" else X.astype(dtype)


def scattered(n, d, density):
    return sparse.random(n, d, density, "csr", random_state=np.random.default_rng(0))


def with_repeats(n, d):
    X = dense(n, d)
    X[1::10] = X[::10]
    return X


def gram(n):
    X = dense(n, 30)
    return (X @ X.T / 30 + 1) ** 2


def targets(X, n_classes):
    """A noisy function of the first columns: numbers, or that many classes."""
    first = np.ravel(X[:, :2].sum(axis=1, dtype=float))
    noise = np.random.default_rng(1).normal(0, 0.3, len(first))
    y = np.sin((first - first.mean()) / first.std()) + noise
    return np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes)) if n_classes else y


def traced(function, *args):
    """Return the result, and the peak of the memory that was allocated and not kept."""
    tracemalloc.start()
    try:
        result = function(*args)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return result, peak - kept


def stated_minimum(function, *args):
    with pytest.raises(MemoryError, match="max_memory") as error:
        function(*args)
    return int(re.search(r"at least (\d+) MB", str(error.value))[1]) * 10**6


def limited(model, limit):
    return clone(model).set_params(max_memory=limit)


def predictor(model):
    names = ("predict_proba", "decision_function", "predict")
    return next(getattr(model, name) for name in names if hasattr(model, name))


def search(gammas, **params):
    return KernelLogisticRegressionCV(Cs=[0.1, 1], gammas=gammas, cv=2, **params)


CASES = {
    "tiny": (KLR(), lambda: dense(100, 4), 2),
    "exact": (KLR(C=1), lambda: dense(2500, 40), 2),
    "exact, five classes": (KLR(C=1), lambda: dense(2000, 8), 5),
    "exact, smooth": (KLR(C=1), lambda: dense(12_000, 2), 2),
    "exact, repeats": (KLR(C=0.01, gamma=1e-3), lambda: with_repeats(6000, 30), 2),
    "landmarks, repeats": (KLR(n_components=5), lambda: with_repeats(200_000, 32), 2),
    "exact, wide uint8": (KLR(C=1), lambda: dense(800, 1500, "u1"), 2),
    "exact, polynomial": (KLR("poly", C=0.1), lambda: dense(1500, 40, "f4"), 2),
    "exact, sparse": (KLR(C=1), lambda: scattered(1000, 3000, 0.01), 2),
    "precomputed": (KLR("precomputed", C=0.1), lambda: gram(2000), 2),
    "svc": (KernelSVC(tol=1e-7), lambda: dense(1200, 60, "f4"), 3),
    "ridge": (KernelRidge(kernel="rbf"), lambda: dense(2500, 5), 0),
    "landmarks": (KLR(n_components=100, C=1), lambda: dense(70_000, 5, "f4"), 2),
    "landmarks, wide": (KLR(n_components=20, C=1), lambda: dense(20_000, 500), 2),
    "landmarks, many": (KernelRidge(kernel="rbf", n_components=600), lambda: dense(4000, 10), 0),
    "landmarks, given": (
        KernelSVC(n_components=dense(200, 6), tol=1e-7),
        lambda: dense(5000, 6),
        3,
    ),
    "landmarks, sparse": (KLR(n_components=50, C=1), lambda: scattered(5000, 300, 0.1), 2),
    "linear": (KLR("linear"), lambda: dense(70_000, 30), 3),
    "linear, sparse": (KLR("linear", C=1), lambda: scattered(10_000, 3000, 0.01), 3),
    "linear, sparse and wide": (KLR("linear", C=1), lambda: scattered(500, 60_000, 1e-3), 3),
    "linear ridge": (KernelRidge(), lambda: dense(10_000, 200, "f4"), 0),
    "search": (search([0.01, 0.03]), lambda: dense(1400, 40), 2),
    "search, uint8": (search([1e-6, "scale", 2e-6]), lambda: dense(300, 2000, "u1"), 2),
    "search, landmarks": (search(["scale"], n_components=30), lambda: dense(20_000, 100), 2),
    "search, precomputed": (search(None, kernel="precomputed"), lambda: gram(1200), 2),
    "ridge search": (KernelRidgeCV([1, 10], gammas=[0.1, 0.3], cv=3), lambda: dense(1200, 4), 0),
}


@pytest.mark.parametrize(("model", "rows", "n_classes"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_the_stated_minimum_suffices_and_every_budget_holds(model, rows, n_classes):
    X = rows()
    y = targets(X, n_classes)
    least, refusing = traced(stated_minimum, limited(model, 1000).fit, X, y)
    assert refusing < 5e6, "The refusal came after work had begun."
    expected = predictor(limited(model, "1GB").fit(X, y))(X[:500])
    for limit in (least, 2 * least):
        fitted, peak = traced(limited(model, limit).fit, X, y)
        assert peak <= limit
        if limit == least:
            # The minimum is a worst case, in which temporary blocks alone take 23 MB.
            assert least <= 2 * (peak + 8 * fitted.X_fit_.size) + 23e6
        predicted, peak = traced(predictor(fitted), X)
        assert peak <= limit
        assert_allclose(predicted[:500], expected, atol=1e-3 if is_classifier(model) else 1e-4)


@pytest.mark.slow
def test_the_minimum_covers_dropping_rows_without_weight():
    X = dense(1500, 800)
    y, weight = targets(X, 2), np.arange(1500) % 10
    least = stated_minimum(KLR(max_memory=1000).fit, X, y, weight)
    assert traced(KLR(max_memory=least).fit, X, y, weight)[1] <= least


def test_a_tight_limit_caps_the_threads(monkeypatch):
    sizes = []

    def on_many_cores(work):
        sizes.append(threads.form_team(64, work).n_parts)
        return threads.Team(1, 1)

    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    monkeypatch.setattr("klr_fast._primitives._team", on_many_cores)
    X = dense(800, 1000)
    for limit, most in (("60MB", 2), (None, 64)):
        sizes.clear()
        KLR(C=1, max_memory=limit).fit(X, targets(X, 2)).predict(X)
        assert max(sizes) == most


@pytest.mark.slow
def test_a_ridge_search_of_all_cells_at_once_keeps_its_budget():
    X = dense(2000, 6)
    search = KernelRidgeCV([0.01, 0.1, 1], gammas=[0.5], cv=3, max_memory=200e6)
    assert traced(search.fit, X, targets(X, 0))[1] <= 200e6


@pytest.mark.slow
def test_a_stored_a_partly_stored_and_a_recomputed_kernel_agree(monkeypatch):
    shares, times = [], KernelMatrix.times

    def watched(matrix, *args):
        shares.append(matrix.n_stored / len(matrix.pieces))
        return times(matrix, *args)

    monkeypatch.setattr(KernelMatrix, "times", watched)
    X = dense(5000, 40)
    y, model, stored, results = targets(X, 2), KLR(C=1, tol=1e-7), [], []
    least = stated_minimum(limited(model, 1000).fit, X, y)
    for limit in (least, least + 130e6, 400e6):
        fitted, peak = traced(limited(model, limit).fit, X, y)
        assert peak <= limit
        stored.append(shares[-1])
        results.append(fitted.predict_proba(X[:300] + 0.1))
    assert 0 == stored[0] < stored[1] < stored[2] == 1
    assert np.ptp(results, axis=0).max() < 1e-3


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize("model", [KLR(n_components=20, C=0.1), KLR("linear", C=1e-4)])
@pytest.mark.slow
def test_a_memory_map_is_never_copied_whole(tmp_path, model, dtype):
    block = dense(4000, 400, dtype)
    shape = (160_000 // block.itemsize, 400)
    np.lib.format.open_memmap(tmp_path / "X.npy", "w+", dtype, shape).reshape(-1, 4000, 400)[:] = (
        block
    )
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    y = targets(X, 2)
    limit = stated_minimum(limited(model, 1000).fit, X, y)
    fitted, peak = traced(limited(model, limit).fit, X, y)
    assert peak <= limit
    assert peak < 0.8 * X.nbytes
    assert traced(fitted.predict, X)[1] < X.nbytes / 4


PREDICTIONS = {
    "dense": (KLR(), lambda: dense(300_000, 20, "f4"), 3),
    "wide": (KLR("laplacian"), lambda: dense(5000, 2000, "u1"), 2),
    "many classes": (KLR(), lambda: dense(60_000, 2), 40),
    "function": (KLR("cosine"), lambda: dense(30_000, 50), 2),
    "sparse": (KLR(), lambda: scattered(8000, 2000, 0.04), 2),
    "sparse, wide": (KLR(), lambda: scattered(700, 20_000, 0.04), 2),
    "sparse, long": (KLR(n_components=5), lambda: sparse.csr_array(dense(140_000, 20)), 2),
    "ridge": (KernelRidge(kernel="poly"), lambda: dense(200_000, 5), 0),
}


@pytest.mark.parametrize(("model", "rows", "n_classes"), PREDICTIONS.values(), ids=PREDICTIONS)
def test_prediction_keeps_to_its_own_minimum(model, rows, n_classes):
    X = rows()
    model = clone(model).fit(X[:200], targets(X[:200], n_classes))
    method = getattr(model, "predict_log_proba", model.predict)
    model.set_params(max_memory=1000)
    model.set_params(max_memory=stated_minimum(method, X))
    assert traced(method, X)[1] <= model.max_memory <= 50e6


RESIDENT = """
import re, numpy as np
from klr_fast import KLR

def resident(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

X = np.random.default_rng(0).normal(size=(8000, 40))
y = X[:, 0] * X[:, 1] + X[:, 2] > 0
KLR(C=1).fit(X[:400], y[:400])  # loads the libraries' code and buffers
before = resident("VmRSS")
KLR(C=1, max_memory="100MB").fit(X, y).predict_proba(X)
print(resident("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
@pytest.mark.slow
def test_the_resident_size_keeps_to_the_budget():
    """This sees the compiled code's memory too. The kernel matrix would take 512 MB."""
    output = subprocess.run([sys.executable, "-c", RESIDENT], capture_output=True, check=True)
    assert 10e6 < int(output.stdout) <= 100e6


@pytest.mark.slow
def test_parallel_workers_share_the_budget():
    X = dense(1200, 40)
    y, model = targets(X, 2), search([0.01, 0.03], n_jobs=2)
    least = stated_minimum(limited(model, 1000).fit, X, y)
    with joblib.parallel_config(backend="threading"):
        for limit in (least, 2 * least):
            assert traced(limited(model, limit).fit, X, y)[1] <= limit


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2e9), ("1.5 mb", 1.5e6), ("512MiB", 2**29), ("3k", 3000), ("100", 100), (1e9, 1e9)],
)
def test_sizes(text, size):
    assert budget.parse_size(text) == size


@pytest.mark.parametrize("size", ["lots", "2XB", "", "-1GB", 0, -5, True, np.nan, np.inf, [1]])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="max_memory"):
        KLR(max_memory=size).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/", {}, 8e9),
        ("0::/", {"memory.max": "max", "memory.stat": "anon 5"}, 8e9),
        ("0::/", {"memory.max": "1000", "memory.stat": "file 600\nanon 300"}, 700),
        ("0::/hidden", {"memory.max": "1000"}, 1000),
        ("0::/job/step", {"job/memory.max": "500", "job/step/memory.max": "max"}, 500),
        (
            "5:cpu:/a\n4:memory:/a",
            {"memory/memory.limit_in_bytes": "900", "memory/memory.stat": "total_rss 100"},
            800,
        ),
        ("0::/", {"memory.max": "max", "memory.high": "600", "memory.stat": "anon 100"}, 500),
        ("0::/a/b", {"a/memory.high": "700", "a/b/memory.max": "900"}, 700),
        ("0::/", {"memory.high": "600", "memory.stat": "anon 650"}, 0),
        ("0::/", {"memory.max": "1000", "memory.stat": "anon 100\nfile 700\nshmem 400"}, 500),
        ("0::/", {"memory.max": "1000", "memory.stat": "kernel 300\nslab_reclaimable 200"}, 900),
        ("0::/", {"memory.max": "1000", "memory.stat": "pagetables 30\nsock 20"}, 950),
        ("0::/", {"memory.max": "1000", "memory.current": "250"}, 750),
        (
            "0::/",
            {
                "memory.max": "1000",
                "memory.current": "450",
                "memory.stat": "anon 400\nunevictable 400",
            },
            550,
        ),
        (
            "4:cpuset,memory:/",
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.stat": "rss 1\ntotal_rss 100\ntotal_shmem 300\ntotal_unevictable 50",
            },
            450,
        ),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/memory.stat": "hierarchical_memory_limit 700\ntotal_rss 100",
            },
            600,
        ),
    ],
)
def test_the_limit_of_a_container_or_a_job_counts(tmp_path, monkeypatch, groups, files, free):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=8e9))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert budget.free_memory(tmp_path) == free


def test_the_default_is_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=20e6))
    X = dense(5000, 3)
    with pytest.raises(MemoryError, match="allows 10 MB"):
        KLR().fit(X, targets(X, 2))


ULIMIT = """
import resource, sys, numpy as np, psutil
from klr_fast import KLR, KernelRidge, KernelRidgeCV, KernelSVC, rbf_kernel

X = np.random.default_rng(0).normal(size=(100_000, 60))
y = X[:, 0] * X[:, 1] + X[:, 2] > 0
KLR().fit(X[:50], y[:50])  # what this learns about the free memory must not hide the limit
used = getattr(psutil.Process().memory_info(), sys.argv[2])
resource.setrlimit(getattr(resource, sys.argv[1]), (used + 220_000_000, resource.RLIM_INFINITY))
# Each would take more than the limit leaves, if it stored all that it can use.
for model, n in [
    (KLR(C=0.03), 11_000),
    (KernelSVC(C=0.01, max_memory="8GB"), 11_000),
    (KernelRidge(1e3, kernel="rbf", n_components=300), 100_000),
    (KernelRidgeCV([1e3], gammas=[0.01], cv=2), 8000),
][int(sys.argv[3]) :: 2]:
    print(len(model.fit(X[:n], y[:n]).predict(X[:1000])))
try:
    rbf_kernel(X[:6000])
except MemoryError as error:
    print("kernel_matmul" in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize("arguments", ["RLIMIT_AS vms 0", "RLIMIT_DATA data 1"])
@pytest.mark.slow
def test_fits_keep_within_ulimit(monkeypatch, arguments):
    monkeypatch.setenv("OMP_NUM_THREADS", "32")  # their stacks alone would pass the limit
    command = [sys.executable, "-c", ULIMIT, *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["1000", "1000", "True"], result.stderr


@pytest.mark.parametrize("backend", ["loky", "multiprocessing", "threading"])
@pytest.mark.slow
def test_the_workers_of_a_grid_search_divide_the_default(backend):
    X = dense(60, 2)
    grid = GridSearchCV(KLR(), {"C": [1, 2]}, scoring=share_of_free, cv=2, n_jobs=2, refit=False)
    with joblib.parallel_config(backend=backend):
        shares = grid.fit(X, targets(X, 2)).cv_results_["mean_test_score"]
    assert_allclose(shares, 1 / 4, rtol=0.1)


def share_of_free(model, X, y):
    return budget.budget(None) / budget.free_memory()


@pytest.fixture
def limits(monkeypatch):
    """The limits that exact fits plan with, on a machine that has 1,200 MB free."""
    seen, plan_exact = [], memory.plan_exact

    def watched(limit, *args):
        seen.append(limit)
        return plan_exact(limit, *args)

    monkeypatch.setattr("klr_fast._resources.budget.machine_room", lambda: 1200e6)
    monkeypatch.setattr(memory, "plan_exact", watched)
    budget._lately_free.cache_clear()
    return seen


def test_a_pool_of_threads_divides_the_default(limits):
    X, start = dense(60, 2), threading.Barrier(3)

    def fit(_):
        start.wait(60)
        KLR().fit(X, targets(X, 2))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fit, range(3)))
    assert limits == [200e6] * 3


def test_a_fit_that_starts_during_another_takes_what_that_left(limits):
    X = dense(60, 2)
    y = targets(X, 2)

    def overlap(model):
        if model.n_iter_ == 1:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(KLR().fit, X, y).result()

    KLR().fit(X, y, callback=overlap)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(KLR().fit, X, y).result()
    assert limits == pytest.approx([600e6, 200e6, 600e6])


def test_a_search_divides_its_budget_only_once(limits):
    X = dense(60, 2)
    with joblib.parallel_config(backend="threading"):
        search([0.1, 0.3], n_jobs=2).fit(X, targets(X, 2))
    assert limits == pytest.approx([300e6, 300e6, 600e6], rel=1e-3)


@pytest.mark.parametrize(
    "name", ["tiny", "exact", "exact, five classes", "landmarks, many", "linear"]
)
def test_the_planned_bytes_cover_the_fit_and_follow_its_size(monkeypatch, name):
    model, rows, n_classes = CASES[name]
    X = rows()
    model = limited(model, "10GB")
    peak = traced(model.fit, X, targets(X, n_classes))[1]
    assert peak <= model.fit_info_["planned_memory"] < (10e6 if name == "tiny" else 1e9)


def test_the_planned_bytes_never_pass_the_limit():
    assert 0.9e9 < memory.plan_exact(1e9, 100_000, 1, 400, 0, 2e10, 1).planned_bytes <= 1e9
    assert 0.8e9 < memory.plan_fixed(1e9, 10**6, 1, 1000).planned_bytes <= 1e9
