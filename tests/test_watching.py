"""Warm starts, the history, held-out scores, the callback and the progress bar."""

import contextlib
import os
import re
import subprocess
import sys
import time

import joblib
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.metrics import accuracy_score, log_loss

from klr_fast import (
    KernelLogisticRegression,
    KernelLogisticRegressionCV,
    KernelRidge,
    KernelRidgeCV,
    KernelSVC,
)

ESTIMATORS = {
    "logistic": KernelLogisticRegression(gamma=0.3),
    "svc": KernelSVC(gamma=0.3, tol=1e-6),
    "ridge": KernelRidge(kernel="rbf", gamma=0.3, fit_intercept=True),
}
# Each route through the solver: its rows and its parameters. From 2,000 rows it tries float32.
PATHS = {
    "exact": (400, {}),
    "float32": (2100, {}),
    "linear": (400, {"kernel": "linear"}),
    "precomputed": (400, {"kernel": "precomputed"}),
    "landmarks": (400, {"n_components": 40}),
}
CASES = [(name, path) for name in ESTIMATORS for path in PATHS]


class Case:
    """An unfitted estimator on one path, with data for it."""

    def __init__(self, name, path):
        self.n_rows, params = PATHS[path]
        self.model = clone(ESTIMATORS[name]).set_params(**params)
        self.name, self.path = name, path

    def data(self, seed=0, n_classes=3, n_features=4, extra_rows=0, gamma=0.3):
        """Return X, y, and 100 new rows with their targets."""
        rng, n = np.random.default_rng(seed), self.n_rows + extra_rows
        X = rng.normal(size=(n + 100, n_features))
        y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=len(X))
        if is_classifier(self.model):
            y = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
        elif n_classes != 3:
            y = np.column_stack([y + X[:, j] for j in range(n_classes)])
        if self.path == "precomputed":
            X = reference.kernel("rbf", X, X[:n], gamma)
        return X[:n], y[:n], X[n:], y[n:]

    def loss(self, model, X, y):
        """The mean loss, from the model's predictions."""
        if self.name == "logistic":
            return log_loss(y, model.predict_proba(X))
        if self.name == "svc":
            return reference.losses("squared_hinge", model.decision_function(X), y)[0].mean()
        return np.mean((model.predict(X) - y) ** 2) / 2


@pytest.fixture(params=CASES, ids="-".join)
def case(request):
    return Case(*request.param)


def outputs(model, X):
    methods = ("predict_proba", "decision_function", "predict")
    return next(getattr(model, name)(X) for name in methods if hasattr(model, name))


def assert_same_optimum(warm, X, y, X_new, weight=None):
    cold = clone(warm).set_params(warm_start=False).fit(X, y, weight)
    warm.fit(X, y, weight)
    # Both gaps bound an excess over the same minimum.
    slack = max(warm.dual_gap_, cold.dual_gap_) + 1e-12 * cold.objective_
    assert abs(warm.objective_ - cold.objective_) <= slack
    if isinstance(warm, KernelSVC):
        # It promises only its gap, which puts a function within sqrt(2 gap) of the optimum's.
        atol = 2 * np.sqrt(2 * warm.tol * cold.objective_)
    else:
        atol = 1e-3 if is_classifier(warm) else 1e-4 * y.std()
    assert_allclose(outputs(warm, X_new), outputs(cold, X_new), rtol=0, atol=atol)


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"extra_rows": 50}, {"extra_rows": -50}, {"n_classes": 2}, {"n_features": 3}],
    ids=str,
)
def test_warm_start_after_the_data_changed(case, change):
    warm = case.model.set_params(warm_start=True).fit(*case.data()[:2])
    assert_same_optimum(warm, *case.data(**change)[:3])


def test_warm_start_after_the_targets_or_weights_changed(case):
    X, y, X_new, _ = case.data()
    warm = case.model.set_params(warm_start=True).fit(X, y)
    assert_same_optimum(warm, X, 12 - y, X_new)
    assert_same_optimum(warm, X, y, X_new, np.arange(len(y)) % 3)
    # A class without weight leaves the fit, then returns.
    assert_same_optimum(warm, X, y, X_new, 1.0 * (y > 0))
    assert_same_optimum(warm, X, y, X_new)


def test_warm_start_after_parameters_changed(case):
    X, y, X_new, _ = case.data()
    warm = case.model.set_params(warm_start=True).fit(X, y)
    penalty = "C" if is_classifier(warm) else "alpha"
    for params in ({penalty: 30}, {penalty: 0.3}, {"fit_intercept": False}):
        assert_same_optimum(warm.set_params(**params), X, y, X_new)
    X, y, X_new, _ = case.data(gamma=1.0)
    assert_same_optimum(warm.set_params(gamma=1.0), X, y, X_new)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.slow
def test_warm_start_after_the_kernel_or_the_path_changed(name):
    case = Case(name, "exact")
    X, y, X_new, _ = case.data()
    warm = case.model.set_params(warm_start=True).fit(X, y)
    for kernel in ("rbf", "laplacian", "linear", "poly"):
        for n_components in (20, None, X[:10], None):
            warm.set_params(kernel=kernel, n_components=n_components)
            assert_same_optimum(warm, X, y, X_new)
    for n_components in (None, 20, None):
        warm.set_params(kernel="precomputed", n_components=n_components)
        assert_same_optimum(warm, *Case(name, "precomputed").data()[:3])


def test_warm_start_on_the_same_data_saves_iterations(case):
    X, y, *_ = case.data()
    cold = case.model.fit(X, y).n_iter_
    assert case.model.fit(X, y).n_iter_ == cold
    assert case.model.set_params(warm_start=True).fit(X, y).n_iter_ < cold


def test_history_ends_at_the_fitted_model(case):
    X, y, *_ = case.data()
    model = case.model.fit(X, y)
    history = model.history_
    accuracy = ["train_accuracy"] * is_classifier(model)
    assert list(history) == ["objective", "gap", "time", "train_loss", *accuracy]
    assert {column.shape for column in history.values()} == {(model.n_iter_,)}
    assert all(np.isfinite(history[name]).all() for name in history.keys() - {"gap"})
    assert np.all(np.diff(history["time"], prepend=0) > 0)
    assert history["objective"][-1] == pytest.approx(model.objective_)
    assert history["gap"][-1] == pytest.approx(model.dual_gap_)
    assert history["train_loss"][-1] == pytest.approx(case.loss(model, X, y), rel=1e-3)
    if accuracy:
        assert history["train_accuracy"][-1] == pytest.approx(model.score(X, y), abs=1.5 / len(y))
    # Every gap on the way is a true bound.
    known = ~np.isnan(history["gap"])
    assert np.all((history["objective"] - history["gap"])[known] <= model.objective_ * (1 + 1e-6))


def test_history_follows_the_models_that_the_callback_sees(case):
    X, y, X_val, y_val = case.data()
    seen = []
    plain = clone(case.model).fit(X, y)
    model = case.model.fit(X, y, X_val=X_val, y_val=y_val, callback=seen.append)
    history = model.history_
    assert_array_equal(outputs(model, X_val), outputs(plain, X_val))
    assert {column.shape for column in history.values()} == {(model.n_iter_,)}
    assert [so_far.n_iter_ for so_far in seen] == list(range(1, model.n_iter_ + 1))
    for i in (0, len(seen) // 2, len(seen) - 1):
        so_far = seen[i]
        assert {len(column) for column in so_far.history_.values()} == {i + 1}
        assert history["val_loss"][i] == pytest.approx(case.loss(so_far, X_val, y_val))
        assert history["train_loss"][i] == pytest.approx(case.loss(so_far, X, y), rel=1e-3)
        if is_classifier(model):
            assert history["val_accuracy"][i] == accuracy_score(y_val, so_far.predict(X_val))


@pytest.mark.parametrize("name", ["logistic", "svc"])
def test_training_scores_are_weighted(name):
    case = Case(name, "exact")
    X, y, *_ = case.data()
    counts = np.arange(len(y)) % 4
    model = case.model.fit(X, y, counts)
    X, y = X.repeat(counts, axis=0), y.repeat(counts)
    assert model.history_["train_loss"][-1] == pytest.approx(case.loss(model, X, y), rel=1e-3)
    assert model.history_["train_accuracy"][-1] == pytest.approx(model.score(X, y))


def test_callback_stops_the_fit_at_the_model_that_it_saw(case):
    X, y, X_new, _ = case.data()
    seen = []
    model = case.model.fit(X, y, callback=lambda so_far: seen.append(so_far) or True)
    assert model.n_iter_ == len(seen) == 1
    # The intercept is still finished, so only the function stays as it was.
    assert_allclose(model.X_fit_, seen[0].X_fit_)
    assert model.objective_ <= seen[0].objective_ * (1 + 1e-6)
    best = clone(model).fit(X, y).objective_
    assert model.objective_ - model.dual_gap_ <= best * (1 + 1e-9)
    assert_same_optimum(model.set_params(warm_start=True), X, y, X_new)


def test_a_failing_callback_leaves_the_earlier_fit():
    case = Case("logistic", "exact")
    X, y, X_new, _ = case.data()
    before = case.model.fit(X, y).predict_proba(X_new)
    with pytest.raises(ZeroDivisionError):
        case.model.fit(X, y > 0, callback=lambda so_far: 1 / 0)
    assert_array_equal(case.model.predict_proba(X_new), before)


def test_the_callback_is_off_the_clock(monkeypatch):
    case, skipped, clock = Case("logistic", "exact"), [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    case.model.fit(*case.data()[:2], callback=lambda so_far: skipped.append(1e6))
    assert case.model.history_["time"][-1] < 1e6


def test_bad_ways_to_watch_are_refused():
    case = Case("logistic", "exact")
    X, y, X_val, y_val = case.data()
    for error, message, arguments in [
        (ValueError, "together", {"X_val": X_val}),
        (ValueError, "y_val", {"X_val": X_val, "y_val": y_val[1:]}),
        (ValueError, "y_val", {"X_val": X_val, "y_val": y_val + 1}),
        (ValueError, "features", {"X_val": X_val[:, 1:], "y_val": y_val}),
        (TypeError, "callback", {"callback": True}),
    ]:
        with pytest.raises(error, match=message):
            case.model.fit(X, y, **arguments)


def test_verbose_shows_a_bar_and_changes_nothing(case, capsys):
    X, y, X_new, _ = case.data()
    quiet = clone(case.model).fit(X, y)
    assert capsys.readouterr() == ("", "")
    model = case.model.set_params(verbose=1).fit(X, y)
    out, err = capsys.readouterr()
    assert not out
    assert err.count("\n") == 1
    assert re.match(rf"fit: 100%.* {model.n_iter_} iterations\s*$", err.split("\r")[-1])
    assert_array_equal(outputs(model, X_new), outputs(quiet, X_new))


def test_the_bar_of_a_failed_fit_is_closed_unfinished(capsys):
    case = Case("logistic", "exact")
    with pytest.raises(ZeroDivisionError):
        case.model.set_params(verbose=1).fit(*case.data()[:2], callback=lambda so_far: 1 / 0)
    err = capsys.readouterr().err
    assert err.endswith("\n")
    assert "fit: 100%" not in err


def test_verbose_keeps_the_error_of_a_fit_that_makes_no_progress():
    # The estimate of the time left once divided by the share done.
    with pytest.raises(ValueError, match="zero at every landmark"):
        KernelRidge(n_components=2, verbose=1).fit(np.zeros((5, 2)), np.arange(5))


@pytest.mark.parametrize("n_jobs", [None, 2])
@pytest.mark.parametrize(
    "search",
    [KernelLogisticRegressionCV(Cs=[1, 10]), KernelRidgeCV(alphas=[1, 10])],
    ids=["logistic", "ridge"],
)
def test_a_search_counts_its_fits(search, n_jobs, capsys):
    X, y, *_ = Case("logistic", "exact").data(extra_rows=-300)
    with joblib.parallel_config("threading"):
        clone(search).set_params(gammas=[0.1, 1], cv=3, n_jobs=n_jobs, verbose=1).fit(X, y)
    cells, refit, _ = (line.split("\r")[-1] for line in capsys.readouterr().err.split("\n"))
    assert re.match(r"search: 100%.* 12/12 ", cells)
    assert refit.startswith("fit: 100%")


FIT = """
import numpy as np
from klr_fast import KernelLogisticRegression
X = np.random.default_rng(0).normal(size=(2500, 10))
for n_components in (None, 300):
    KernelLogisticRegression(n_components=n_components, verbose=1).fit(X, X[:, 0] * X[:, 1] > 0)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.slow
def test_a_terminal_shows_progress_and_an_estimate_on_one_line():
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    # Without its usual pause between drawings, the bar shows every state however quick the fit.
    env = {**os.environ, "TQDM_MININTERVAL": "0", "PYTHONIOENCODING": "utf-8"}
    shown = b""
    with subprocess.Popen([sys.executable, "-c", FIT], stderr=theirs, env=env) as child:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux's way to say that the child has gone
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert child.returncode == 0, shown
    exact, landmarks, _ = shown.decode().split("\n")
    for line, steps in [(exact, ["pivots", "pass"]), (landmarks, ["landmarks"])]:
        frames = [frame for frame in line.split("\r") if frame]
        assert max(map(len, frames)) <= 80
        done = [int(re.match(r"fit: +(\d+)%", frame)[1]) for frame in frames]
        assert done == sorted(done)
        assert (done[0], done[-1]) == (0, 100)
        assert re.search(r"iteration 2, objective \d", line)
        for step in steps:
            assert re.search(rf"{step} \d+%, \d+ s left", line)
    assert re.search(r"fit: +[1-9]\d?%\|.*\| [\d:]+<[\d:]+", exact)


@pytest.mark.slow
def test_a_notebook_shows_the_bar():
    manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    kernel, client = manager.start_new_kernel()
    messages = []
    try:
        reply = client.execute_interactive(FIT, output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    shown = "".join(str(m["content"]) for m in messages if m["msg_type"] != "execute_input")
    assert re.search(r"fit: 100%", shown)
    assert re.search(r"\d+ iterations", shown)
