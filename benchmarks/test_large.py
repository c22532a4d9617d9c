"""Each path for large data, at n and 10 n rows."""

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

from benchmarks import baselines, data
from benchmarks.baselines import LIMITED, OURS
from klr_fast import KLR, kernel_matmul

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "n_rows", "C", "who"),
    [
        *(
            ("mnist", n, 100, who)
            for n in (6_000, 60_000)
            for who in (OURS, LIMITED, "intelex SVC")
        ),
        *(("covtype_subset", n, 10, who) for n in (7_437, 74_369) for who in (OURS, "intelex SVC")),
        ("moons", 100_000, 10, OURS),
        ("moons", 1_000_000, 10, OURS),
        ("moons", 1_000_000, 10, "SVC, on 50,000 rows"),
    ],
)
def test_exact(measure, name, n_rows, C, who):
    task, used = data.load(name, n_rows), 50_000 if who.startswith("SVC") else n_rows
    if who.startswith(OURS):
        model = KLR(C=C, max_memory="2GB" if who == LIMITED else None)
    else:
        model = baselines.svm(who.partition(",")[0])
    X, y = task.X[:used], task.y[:used]
    measure(f"exact: {name}, {n_rows:,} rows", who, lambda: model.fit(X, y), task, once=True)


@pytest.mark.parametrize("who", [OURS, "lbfgs", "newton-cg", "newton-cholesky"])
@pytest.mark.parametrize("name", ["covtype_subset", "skin"])
def test_landmarks(measure, name, who):
    if (name, who) == ("covtype_subset", "newton-cholesky"):
        pytest.skip("a Hessian of 7,000 x 7,000 takes minutes for each step")
    task, model = data.load(name), KLR(n_components=1000)
    if who != OURS:
        model, who = baselines.nystroem(task.gamma, 10, who), f"Nystroem, {who}"
    case = f"landmarks: {name}, {len(task.y):,} rows"
    measure(case, who, lambda: model.fit(task.X, task.y), task, once=True)


@pytest.mark.parametrize(("name", "n_rows"), [("covtype_subset", 7_437), ("skin", 19_605)])
def test_landmarks_on_a_tenth(measure, name, n_rows):
    task, model = data.load(name, n_rows), KLR(n_components=1000)
    measure(
        f"landmarks: {name}, {n_rows:,} rows", OURS, lambda: model.fit(task.X, task.y), task, True
    )


def test_landmarks_with_many_classes(measure):
    X = np.random.default_rng(0).standard_normal((10_000, 10))
    y = (X @ np.random.default_rng(1).standard_normal((10, 200))).argmax(axis=1)
    model = KLR(n_components=1000)
    measure(
        "landmarks: generated, 10,000 rows, 200 classes", OURS, lambda: model.fit(X, y), once=True
    )


def generated(n_rows, X=None):
    """28 normal features, and two classes with a curved, noisy boundary."""
    rng = np.random.default_rng(n_rows)
    X = np.empty((n_rows, 28), np.float32) if X is None else X
    rng.standard_normal(dtype=np.float32, out=X)
    signal = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3:8].sum(axis=1) / 2
    return X, (signal + rng.standard_normal(n_rows) > 0).astype(np.int8)


@pytest.mark.parametrize("who", [OURS, "one kernel_matmul"])
@pytest.mark.parametrize("n_rows", [500_000, 5_000_000])
def test_memmap(measure, tmp_path, n_rows, who):
    path, case = tmp_path / "X.npy", f"memmap: {n_rows:,} x 28 float32, max_memory=2GB"
    X, y = generated(n_rows, np.lib.format.open_memmap(path, "w+", np.float32, (n_rows, 28)))
    X.flush()
    X = np.load(path, mmap_mode="r")
    if who == OURS:
        model, task = KLR(n_components=1000, max_memory="2GB"), data.Task(X, y, *generated(10_000))
        measure(case, who, lambda: model.fit(X, y), task, once=True)
    else:
        measure(case, who, lambda: kernel_matmul(X, X[:1000], X[:1000, 0])[0])
    path.unlink()


@pytest.mark.parametrize("n_rows", [20_000, 200_000])
def test_dask(measure, n_rows):
    task, model = data.Task(*generated(n_rows), *generated(10_000)), KLR(n_components=1000)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        X, y = (da.from_array(A, chunks=n_rows // 4).persist() for A in (task.X, task.y))
        KLR(n_components=10).fit(X, y)  # the workers import what they need
        case = f"dask: {n_rows:,} x 28 on two Dask workers"
        _, record = measure(case, OURS, lambda: model.fit(X, y), task, once=True)
        record["peak_mb"] = sum(client.run(largest_size).values())


def largest_size(dask_worker):
    """A worker's largest resident size in MB, interpreter included, as its monitor saw it."""
    return max(dask_worker.monitor.quantities["memory"]) / 1e6
