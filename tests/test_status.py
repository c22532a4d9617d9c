"""Fits that end early keep their work, and every fit says how it ended."""

import threading
import warnings

import numpy as np
import pytest
import reference
from sklearn.datasets import make_classification, make_moons
from sklearn.exceptions import ConvergenceWarning
from subjects import answers, build, every_estimator, noisy_classes

import klr_fast
from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelSVC

NOISY = make_classification(4000, 20, n_informative=10, flip_y=0.15, random_state=0)
SMOOTH = make_moons(3000, noise=0.3, random_state=0)
CLASSES = noisy_classes(2100, 8, 4)
#: Fits that start in float32 and leave it, at different moments, and some that never use it.
FITS = {
    "noisy": (KLR(C=300), NOISY),
    "noisier": (KLR(C=1000), NOISY),
    "smooth": (KLR(C=100), SMOOTH),
    "softmax": (KLR(C=2000, gamma=0.02), CLASSES),
    "hinge": (KernelSVC(C=1000), NOISY),
    "landmarks": (KernelSVC(C=1000, n_components=100), NOISY),
    "features": (KLR("linear"), CLASSES),
}
each_fit = pytest.mark.parametrize("kind", FITS)


def fresh(kind, **params):
    model, data = FITS[kind]
    return type(model)(**model.get_params() | params), *data


@each_fit
def test_max_iter_keeps_the_best_model_so_far(kind):
    model, X, y = fresh(kind, max_iter=4)
    seen = []
    with pytest.warns(ConvergenceWarning, match="max_iter=4"):
        model.fit(X, y, callback=seen.append)
    assert model.fit_info_["status"] == "max_iter"
    assert model.n_iter_ == len(seen) == len(model.history_["time"]) == 4
    last, final = (m.decision_function(X) - m.intercept_ for m in (seen[-1], model))
    np.testing.assert_allclose(final, last, atol=1e-2 * abs(last).max())
    assert model.score(X, y) > 0.7


def test_max_iter_on_the_way_to_float64():
    with pytest.warns(ConvergenceWarning):
        model = KLR(C=300, max_iter=8).fit(*NOISY)
    assert model.score(*NOISY) > 0.9
    assert 0 < model.objective_ - KLR(C=300).fit(*NOISY).objective_ <= model.dual_gap_


def test_short_warm_starts_add_up():
    model, objectives = KLR(C=300, max_iter=3, warm_start=True), []
    for _ in range(4):
        with pytest.warns(ConvergenceWarning):
            objectives.append(model.fit(*NOISY).objective_)
    assert np.all(np.diff(objectives) < 0)


@each_fit
@pytest.mark.parametrize("last", [1, 5])
def test_a_callback_stops_the_fit_there(kind, last):
    model, X, y = fresh(kind)
    model.fit(X, y, callback=lambda so_far: so_far.n_iter_ == last)
    assert (model.n_iter_, model.fit_info_["status"]) == (last, "stopped")
    assert model.score(X, y) > 0.65


@pytest.mark.parametrize("kind", ["noisier", "landmarks", "features"])
@pytest.mark.parametrize("error", [StopIteration("mine"), GeneratorExit(), KeyError("mine")])
def test_an_exception_in_a_callback_reaches_the_caller(kind, error):
    def fail(so_far):
        if so_far.n_iter_ == 2:
            raise error

    model, X, y = fresh(kind)
    with pytest.raises(type(error)) as raised:
        model.fit(X, y, callback=fail)
    assert raised.value is error
    assert not hasattr(model, "dual_coef_")


def test_stop_iteration_from_a_kernel_or_a_scorer_reaches_the_caller():
    def exhausted(*_):
        return next(iter(()))

    X, y = noisy_classes()
    for model in (KLR(exhausted), KernelLogisticRegressionCV(scoring=exhausted)):
        with pytest.raises(StopIteration):
            model.fit(X, y)


@pytest.mark.parametrize("params", [{}, {"n_components": 50}, {"kernel": "linear"}])
@pytest.mark.slow
def test_max_iter_holds_for_each_target(params):
    rng = np.random.default_rng(0)
    X, alphas = rng.normal(size=(500, 5)), np.logspace(-2, 1, 12)
    Y = np.sin(X @ rng.normal(size=(5, 12)))
    params = {"kernel": "rbf", **params}
    alone = [KernelRidge(a, **params).fit(X, y) for a, y in zip(alphas, Y.T, strict=True)]
    most = max(model.n_iter_ for model in alone)
    model = KernelRidge(alphas, max_iter=most, **params).fit(X, Y)
    expected = np.column_stack([each.predict(X) for each in alone])
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-4 * Y.std(axis=0).min())
    assert model.n_iter_ == len(model.history_["objective"]) == most
    assert model.history_["objective"][-1] == pytest.approx(model.objective_)
    assert model.objective_ == pytest.approx(sum(each.objective_ for each in alone))


@pytest.mark.parametrize("name", ["KernelLogisticRegression", "KernelSVC", "KernelRidge"])
@pytest.mark.parametrize("params", [{}, {"n_components": 30}, {"kernel": "linear"}], ids=str)
@pytest.mark.parametrize("n", [40, 700, 2100])
def test_converging_exactly_at_max_iter_is_no_cause_to_warn(name, params, n):
    X, y = noisy_classes(n, 10)
    free = build(name, **params).fit(X, y)
    limited = build(name, max_iter=free.n_iter_, **params).fit(X, y)
    assert limited.fit_info_["status"] == "converged"
    np.testing.assert_array_equal(answers(limited, X), answers(free, X))


@every_estimator
def test_max_iter_of_zero_gives_the_start(name):
    X, y = noisy_classes()
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = build(name, max_iter=0).fit(X, y)
    assert (model.n_iter_, model.fit_info_["status"]) == (0, "max_iter")
    assert np.isfinite(answers(model, X)).all()


def test_a_small_gap_is_not_enough_while_predictions_move(monkeypatch):
    monkeypatch.setattr("klr_fast._solver.problem.Settings.is_settled", lambda *_: False)
    for params in ({}, {"n_components": 30}, {"kernel": "linear"}):
        with pytest.warns(ConvergenceWarning, match="settling"):
            model = KLR(**params).fit(*noisy_classes(400, 10))
        assert model.fit_info_["status"] == "stalled"
        assert model.dual_gap_ < model.tol * model.objective_


@every_estimator
@pytest.mark.parametrize("params", [{"tol": 0}, {"C": 1e8, "gamma": 1e-12}, {}], ids=str)
def test_warnings_follow_from_the_status(name, params):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = build(name, **params).fit(*noisy_classes())
    warned = any(str(warning.message).startswith("The fit stopped") for warning in caught)
    assert warned == (model.fit_info_["status"] != "converged")
    assert warned or model.dual_gap_ <= model.tol * model.objective_


@pytest.mark.parametrize(
    ("model", "data", "route", "precision"),
    [
        (KLR(), NOISY, "exact", "float32"),
        (KLR(tol=1e-9), CLASSES, "exact", "float64"),
        (KLR(n_components=20), NOISY, "landmarks", "float64"),
        (KernelSVC("linear"), NOISY, "features", "float64"),
        (KernelRidge(0), NOISY, "direct", "float64"),
        (KernelLogisticRegressionCV(Cs=[1], gammas=[0.1], cv=2), CLASSES, "exact", "float32"),
    ],
)
def test_fit_info_tells_what_was_done(model, data, route, precision, monkeypatch):
    matrix, products = klr_fast._solver.routes.exact.kernel_matrix.KernelMatrix, []
    times = matrix.times
    monkeypatch.setattr(matrix, "times", lambda *args: products.append(1) or times(*args))
    info = model.set_params(max_memory="300MB").fit(*data).fit_info_
    assert (info["status"], info["route"], info["precision"]) == ("converged", route, precision)
    assert 1e5 < info["planned_memory"] <= 300e6 and info["diagonal_shift"] == 0
    if hasattr(model, "best_estimator_"):
        assert info == model.best_estimator_.fit_info_
    else:
        assert info["kernel_products"] == len(products)


@every_estimator
def test_a_prediction_during_a_refit_is_one_model_or_the_other(name, monkeypatch):
    """The refit, on other classes and features, happens in another thread between two blocks."""
    X, y = noisy_classes()
    model, X_new = build(name).fit(X, y), noisy_classes(3000, seed=1)[0]
    expected, expand = model.predict(X_new), klr_fast._kernels.base.Kernel.expand
    refits = [threading.Thread(target=model.fit, args=(X[:, :2], 7 + (y > 0)))]

    def expand_then_refit(*args):
        if refits:
            refit = refits.pop()
            refit.start()
            refit.join()
        return expand(*args)

    monkeypatch.setattr("klr_fast._estimators.predictor.CHUNK_ENTRIES", 4000)
    monkeypatch.setattr("klr_fast._kernels.base.Kernel.expand", expand_then_refit)
    np.testing.assert_allclose(model.predict(X_new), expected, atol=1e-12)
    assert model.n_features_in_ == 2


@every_estimator
@pytest.mark.parametrize("kind", ["exact", "repeats", "landmarks", "precomputed"])
def test_support_gives_the_positions_of_the_rows_held(name, kind):
    X, y = noisy_classes(2400 if kind == "repeats" else 300)
    if kind == "repeats":
        X, y = X[np.arange(2400) // 3], y[np.arange(2400) // 3]
    weight, params = np.arange(len(y)) % 4, {"n_components": 20} if kind == "landmarks" else {}
    if kind == "precomputed":
        model = build(name, kernel=kind).fit(reference.kernel("rbf", X, X), y, weight)
        np.testing.assert_array_equal(model.support_, model.X_fit_[:, 0])
    else:
        model = build(name, **params).fit(X, y, weight)
        np.testing.assert_array_equal(X[model.support_], model.X_fit_)
    assert weight[model.support_].all() or ("Ridge" in name and kind != "landmarks")


def test_support_of_landmarks_among_many_blocks_and_of_models_without_rows():
    X, y = noisy_classes(140_000)
    model = KLR(n_components=30).fit(X, y)
    np.testing.assert_array_equal(X[model.support_], model.X_fit_)
    assert model.support_.max() > 2**16
    for model in (KLR("linear"), KernelRidge(n_components=X[:5] + 1)):
        assert model.fit(X[:99], y[:99]).support_.shape == (0,)


@pytest.mark.parametrize("name", ["KernelLogisticRegression", "KernelSVC", "KernelRidgeCV"])
@pytest.mark.slow
def test_a_very_long_exact_fit_is_announced_or_refused_before_it_starts(name, monkeypatch):
    def never(*_):
        raise AssertionError("The fit has started.")

    monkeypatch.setattr("klr_fast._solver.basis.growing.GrowingBasis.__init__", never)
    monkeypatch.setattr("klr_fast._primitives.n_threads", lambda: 2)
    model, rng = build(name, gamma=1e-5, max_memory="100GB"), np.random.default_rng(0)
    for n, kind, text in [(10**6, UserWarning, "minutes"), (4 * 10**6, ValueError, "limit is 8")]:
        X = rng.integers(256, size=(n, 20), dtype=np.uint8)
        with warnings.catch_warnings(action="error"), pytest.raises(kind, match=text) as raised:
            model.fit(X, X[:, 0] > 99)
        assert f"{n:,} rows" in str(raised.value) and "n_components" in str(raised.value)


def test_a_smooth_problem_of_any_size_is_left_alone(monkeypatch):
    monkeypatch.setattr("klr_fast._solver.plan.duration._MOST_SECONDS", 0)
    monkeypatch.setattr("klr_fast._solver.plan.duration.WARNING_SECONDS", 0)
    with warnings.catch_warnings(action="error"):
        assert (
            KLR().fit(*make_moons(20_000, noise=0.3, random_state=0)).fit_info_["kernel_products"]
            == 0
        )
    with pytest.raises(ValueError, match="n_components"):
        KLR().fit(*NOISY)


def test_a_problem_that_only_seemed_smooth_is_announced_at_its_first_pass(monkeypatch):
    monkeypatch.setattr("klr_fast._solver.plan.duration.is_smooth", lambda *_: True)
    monkeypatch.setattr("klr_fast._solver.plan.duration.WARNING_SECONDS", 0)
    with pytest.warns(UserWarning, match="n_components") as caught:
        KLR().fit(*NOISY)
    assert len(caught) == 1
