"""Dask arrays, and searches through joblib, on a real cluster of two processes on loopback."""

import os
from collections import deque

import joblib
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelSVC

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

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
def test_a_cluster_gives_the_single_machine_answer(client, model, y):
    fitted = clone(model).fit(lazy(X), lazy(y, 170), lazy(WEIGHT, 600))
    assert_same_model(fitted, clone(model).fit(X, y, WEIGHT))


def n_results(dask_worker):
    return len(dask_worker.data)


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


def test_a_cluster_predicts(client):
    model = KLR().fit(X, TEXT)
    assert_allclose(model.predict_proba(lazy(X)).compute(), model.predict_proba(X), atol=1e-12)


@pytest.mark.parametrize("verbose", [0, 1])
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
