"""Dask arrays, and searches through joblib, on a real cluster of two processes on loopback."""

import os
import pickle
import re
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelSVC
from klr_fast._estimators.kernel_choice import KernelChoice
from klr_fast._estimators.reading import read_table
from klr_fast._resources import budget
from klr_fast._rows.block import new_block
from klr_fast._rows.sources import Centred

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

from klr_fast._rows.dask import cluster as dask_cluster  # noqa: E402
from klr_fast._rows.dask import shard as dask_shard  # noqa: E402
from klr_fast._rows.dask import table as dask_data  # noqa: E402

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(600, 3)), RNG.normal(size=(40, 3))
SIGNAL = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * RNG.normal(size=600)
BINARY = (SIGNAL > 0).astype(int)
TEXT = np.array(["low", "middle", "high"])[np.digitize(SIGNAL, [-0.6, 0.6])]
WEIGHT = RNG.integers(0, 4, 600).astype(float)
UNEVEN = (0, 250, 1, 0, 349)


@pytest.fixture(scope="module")
def cluster():
    # A worker waits this long for a dead one before it asks the scheduler for the lost results.
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "10s"}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit="1GB",
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def lazy(values, rows=UNEVEN):
    return da.from_array(values, (rows, *values.shape[1:]))


def outputs(model):
    names = ("predict_proba", "decision_function", "predict")
    return next(getattr(model, name) for name in names if hasattr(model, name))(NEW)


def assert_same_model(model, local):
    assert_allclose(model.X_fit_, local.X_fit_)
    assert_allclose(outputs(model), outputs(local), atol=1e-4)
    assert model.objective_ == pytest.approx(local.objective_, rel=1e-6)
    assert model.dual_gap_ <= model.tol * model.objective_


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (KLR(n_components=20, C=1, class_weight="balanced"), TEXT),
        (KernelSVC(n_components=X[:15], tol=1e-8), BINARY),
        (KernelRidge(kernel="rbf", n_components=20, fit_intercept=True), np.c_[SIGNAL, X[:, 2]]),
    ],
    ids=["logistic", "svc", "ridge"],
)
@pytest.mark.slow
def test_a_cluster_gives_the_single_machine_answer(client, model, y):
    fitted = clone(model).fit(lazy(X), lazy(y, 170), lazy(WEIGHT, 600))
    assert_same_model(fitted, clone(model).fit(X, y, WEIGHT))


def n_results(dask_worker):
    return len(dask_worker.data)


@pytest.mark.slow
def test_a_fit_survives_the_death_of_a_worker(client):
    before = client.run(os.getpid)

    def kill(model):
        if model.n_iter_ == 2:
            holdings = client.run(n_results)
            psutil.Process(before[max(holdings, key=holdings.get)]).kill()

    model = KLR(n_components=20, C=1).fit(lazy(X, 300), lazy(BINARY, 300), callback=kill)
    assert model.n_iter_ > 2
    assert_same_model(model, KLR(n_components=20, C=1).fit(X, BINARY))
    assert len(set(before.values()) - set(client.run(os.getpid).values())) == 1


def bytes_sent(dask_worker):
    """What this worker has sent to other workers, and to the client."""
    log = dask_worker.transfer_outgoing_log
    return [sum(sent["total"] for sent in log if bool(sent["who"]) == peer) for peer in (1, 0)]


def forget_transfers(dask_worker):
    dask_worker.transfer_outgoing_log = deque()


@pytest.mark.slow
def test_rows_stay_on_the_workers(client):
    rows = da.random.default_rng(0).normal(size=(120_000, 40), chunks=(30_000, 40))
    rows, labels = dask.persist(rows, rows[:, 0] > 0)
    distributed.wait([rows, labels])
    client.run(forget_transfers)
    model = KLR(n_components=10, C=1e-3).fit(rows, labels)
    to_workers, to_client = np.sum(list(client.run(bytes_sent).values()), axis=0)
    assert 0 < to_client < rows.nbytes / 50
    # The scheduler may move a chunk to balance the load, but rows do not travel with each step.
    assert to_workers < rows.nbytes
    assert model.X_fit_.shape == (10, 40)


@pytest.mark.slow
def test_a_cluster_predicts(client):
    model = KLR().fit(X, TEXT)
    assert_allclose(model.predict_proba(lazy(X)).compute(), model.predict_proba(X), atol=1e-12)


@pytest.mark.parametrize("verbose", [0, 1])
@pytest.mark.slow
def test_a_search_runs_on_a_cluster_through_joblib(client, verbose):
    search = KernelLogisticRegressionCV(Cs=[0.1, 10], gammas=[0.1, 1], cv=3, verbose=verbose)
    with joblib.parallel_config(backend="dask"), distributed.get_task_stream(client) as stream:
        remote = clone(search).set_params(n_jobs=-1).fit(X, TEXT)
    assert stream.data
    expected = search.fit(X, TEXT).cv_results_["mean_test_score"]
    assert_allclose(remote.cv_results_["mean_test_score"], expected, atol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        KLR(n_components=20, C=1),
        KLR("linear", n_components=3),
        KernelRidge(kernel="poly", degree=2, n_components=8),
    ],
)
@pytest.mark.slow
def test_no_client_is_needed_and_targets_may_be_in_memory(model):
    fitted = clone(model).fit(da.from_array(X, (60, 2)), BINARY.tolist(), WEIGHT)
    assert_same_model(fitted, clone(model).fit(X, BINARY, WEIGHT))


def test_chunks_may_have_unknown_sizes_one_class_or_no_weight():
    order = np.argsort(TEXT)
    rows, y, weight = X[order], TEXT[order].astype(object), 1.0 * (np.arange(600) >= 100)
    kept = lazy(rows, 100)[:, 0] > -1
    model = KLR(n_components=20, C=1)
    fitted = clone(model).fit(*(lazy(values, 100)[kept] for values in (rows, y, weight)))
    local = model.fit(*(values[rows[:, 0] > -1] for values in (rows, y, weight)))
    assert_array_equal(fitted.classes_, local.classes_)
    assert_same_model(fitted, local)


def test_chunks_may_be_sparse():
    rows = lazy(X, 200).map_blocks(sparse.csr_matrix)
    model = KLR(n_components=20, C=1).fit(rows, BINARY)
    expected = KLR(n_components=20, C=1).fit(X, BINARY).predict_proba(X)
    assert_allclose(model.predict_proba(rows).compute(), expected, atol=1e-4)


def refuse(*args, **kwargs):
    raise AssertionError("Something was computed.")


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (KLR(), TEXT),
        (KLR("linear"), BINARY),
        (KLR("precomputed"), BINARY),
        (KernelSVC(n_components=10), TEXT),
        (KernelRidge(kernel="rbf"), SIGNAL),
        (KernelRidge(), np.c_[SIGNAL, SIGNAL]),
        (KernelLogisticRegressionCV(Cs=[1], gammas=[1], cv=2), BINARY),
    ],
)
def test_prediction_is_lazy_for_any_model(model, y):
    rows = (X @ X.T if model.kernel == "precomputed" else X).astype(np.float32)
    model.fit(rows, y)
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        if hasattr(model, name):
            method = getattr(model, name)
            with dask.config.set(scheduler=refuse):
                result = method(da.from_array(rows, (UNEVEN, rows.shape[1] // 2 + 1)))
            expected = method(rows)
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                assert_allclose(result.compute(), expected, rtol=1e-5, atol=1e-6)
            else:
                assert_array_equal(result.compute(), expected)


def test_a_lazy_prediction_belongs_to_the_fit_that_made_it():
    model = KLR().fit(X, BINARY)
    expected, first = model.predict(X), model.predict(lazy(X))
    second = model.fit(X, 1 - BINARY).predict(lazy(X))
    assert_array_equal(dask.compute(first, second), [expected, 1 - expected])


@pytest.mark.parametrize("model", [KLR(), KernelSVC(), KernelRidge()])
def test_an_exact_fit_refuses_to_gather(model):
    with dask.config.set(scheduler=refuse), pytest.raises(ValueError, match="n_components"):
        model.fit(lazy(X), lazy(BINARY))


def test_bad_input_is_named():
    model = KLR(n_components=5)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(lazy(np.where(X > 3, np.nan, X)), BINARY)
    with pytest.raises(ValueError, match="y has 599 rows"):
        model.fit(lazy(X), BINARY[1:])
    with pytest.raises(ValueError, match="y should be a 1d array"):
        model.fit(lazy(X), 1)
    with pytest.raises(ValueError, match="two dimensions"):
        model.fit(lazy(SIGNAL), BINARY)
    with pytest.raises(ValueError, match="Negative"):
        model.fit(lazy(X), BINARY, -WEIGHT)
    with pytest.raises(ValueError, match="features"):
        model.fit(X, BINARY).predict(lazy(X[:, :2]))
    with pytest.raises(TypeError, match="in memory"):
        KernelLogisticRegressionCV(n_components=5).fit(lazy(X), BINARY)


@pytest.mark.parametrize("name", ["y", "weight"])
def test_a_mask_in_memory_reaches_the_check_of_its_chunk(name):
    given = {"y": SIGNAL, "weight": WEIGHT}
    given[name] = np.ma.masked_array(given[name], np.arange(600) == 300)
    table = dask_data.DaskTable(lazy(X), **given, check=lambda *part: part)
    counts = table.each(lambda X, y, weight: np.ma.count_masked(y) + np.ma.count_masked(weight))
    assert counts == [0, 0, 1]


@pytest.mark.parametrize("how", ["default", "name", "client"])
def test_the_budget_is_the_clusters_however_it_is_chosen(cluster, how):
    with distributed.Client(cluster, set_as_default=how != "client") as client:
        client.wait_for_workers(2)
        chosen = {"name": {"scheduler": "distributed"}, "client": {"scheduler": client}}
        with dask.config.set(chosen.get(how, {})):
            table = read_table(KLR(n_components=5), lazy(X), BINARY, None, {})
        assert len(client.futures_of(table.parts)) == 3
    assert table.memory(None) == pytest.approx(2e9 / 3)
    assert table.memory("100MB") == 100e6
    assert 2e9 / 3 < table.memory("50GB") < 1.6e9


def test_a_fit_inside_a_worker_has_that_workers_share(client):
    def budgets():
        worker, seen = distributed.get_worker(), [budget.budget(None), budget.budget("50GB")]
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(budget.budget, None).result())
        worker.state.nthreads = 4
        try:
            return [*seen, budget.budget(None), budget.worker_budget(None, 1e6)]
        finally:
            worker.state.nthreads = 1

    alone, asked, nested, one_of_four, sent = client.submit(budgets).result()
    assert 250e6 < alone < 500e6
    assert alone < asked < 800e6
    assert [nested, 4 * one_of_four, 4 * sent] == pytest.approx([alone] * 3, rel=0.05)


@pytest.mark.parametrize("sizes", [[85_000], [100_000, 1, 19_999], [5000] * 30])
@pytest.mark.parametrize("limits", [[800] * 4, [500, 800, 4000]])
def test_rows_are_placed_in_proportion_to_memory(sizes, limits):
    workers = [dask_cluster.Worker(str(i), 1, 1e6 * size, 0) for i, size in enumerate(limits)]
    pieces = [s.stop - s.start for cuts in dask_cluster.cut(sizes, workers) for s in cuts]
    homes = dask_cluster.assign(pieces, [workers[0]] * len(pieces), workers)
    assert sum(pieces) == sum(sizes)
    for worker in workers:
        n_rows = sum(n for n, home in zip(pieces, homes, strict=True) if home == worker)
        fair = sum(sizes) * worker.portion / sum(other.portion for other in workers)
        assert 0.5 * fair < n_rows < 1.25 * fair


def test_a_shard_travels_without_the_panels_that_can_be_recomputed():
    block = new_block(0, X, SIGNAL[None], WEIGHT, 0)
    stored = replace(
        block, source=Centred(KernelChoice("linear", {}).kernel, np.zeros(3)), panels=(X,)
    )
    shard = dask_shard.Shard([stored, replace(block, panels=(X,))])
    first, second = pickle.loads(pickle.dumps(shard)).blocks
    assert first.panels is None
    assert_array_equal(second.panels[0], X)


def test_a_huge_chunk_is_predicted_in_pieces(monkeypatch):
    monkeypatch.setattr(dask_data, "_CHUNK_BYTES", 2400)
    model = KLR().fit(X, TEXT)
    for rows in (lazy(X), da.from_array(X, (600, 1)), lazy(X, 600).map_blocks(sparse.coo_matrix)):
        probabilities = model.predict_proba(rows)
        assert max(probabilities.chunks[0]) == 100
        assert_allclose(probabilities.compute(), model.predict_proba(X), atol=1e-12)
        assert_array_equal(model.predict(rows).compute(), model.predict(X))


@pytest.fixture(scope="module")
def uneven_cluster():
    common = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    workers = {
        limit: {
            "cls": distributed.Nanny,
            "options": {"nthreads": 1, "memory_limit": limit, **common},
        }
        for limit in ("450MB", "650MB")
    }
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "10s"}),
        distributed.SpecCluster(workers, {"cls": distributed.Scheduler, "options": common}) as made,
    ):
        yield made


@pytest.mark.skipif(sys.platform != "linux", reason="the limits assume the size of an idle worker")
@pytest.mark.slow
def test_one_chunk_is_fitted_within_each_workers_limit(uneven_cluster):
    """The basis would take 480 MB, for which neither worker has room. Nor have both together."""

    def use(dask_worker):
        peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        held = sum(dask_shard._held[dask_worker.address].values())
        return 1024 * int(peak) / dask_worker.memory_manager.memory_limit, held

    def watch(model):
        if model.n_iter_ == 1:
            during.update(client.run(use))

    rows, during = np.random.default_rng(0).normal(size=(150_000, 6)), {}
    y = np.sin(rows[:, 0]) + rows[:, 1]
    model = KernelRidge(10, kernel="rbf", n_components=400, max_memory="20GB")
    with distributed.Client(uneven_cluster) as client:
        client.wait_for_workers(2)
        before = set(client.nthreads())
        fitted = clone(model).fit(lazy(rows, -1), y, callback=watch)
        after = client.run(use)
        with pytest.raises(MemoryError, match="Dask worker"):
            clone(model).set_params(n_components=6000).fit(lazy(rows, -1), y)
    assert set(after) == before
    assert all(share < 0.8 for share, _ in after.values())
    assert min(held for _, held in during.values()) > 20e6
    model.set_params(max_memory="200MB").fit(rows, y)
    assert_allclose(fitted.X_fit_, model.X_fit_)
    assert_allclose(fitted.predict(rows[:100]), model.predict(rows[:100]), atol=1e-4)


@pytest.mark.slow
def test_a_cluster_cuts_sparse_chunks_and_names_bad_input(client):
    rows, y = np.tile(X, (8, 1)) + RNG.normal(size=(4800, 3)), np.tile(BINARY, 8)
    model, chunk = KLR(n_components=10, C=0.1), lazy(rows, -1).map_blocks(sparse.coo_matrix)
    table = read_table(model, chunk, y, 2.0, {})
    assert table.each(lambda X, y, weight: (X.shape[0], weight.sum())) == [(2400, 4800)] * 2
    with pytest.raises(ValueError, match="NaN"):
        model.fit(lazy(np.where(rows > 3, np.nan, rows), -1), y)
    with pytest.raises(ZeroDivisionError):
        model.fit(lazy(rows, -1).map_blocks(lambda _: 1 / 0, meta=rows[:0]), y)
