"""The searches, against GridSearchCV over the plain estimators."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import reference
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_wine, make_circles, make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import get_scorer, log_loss, make_scorer
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_validate,
    train_test_split,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelRidgeCV
from klr_fast._search.local_search import LocalSearch

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 3))
SIGNAL = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * RNG.normal(size=150)
BINARY = (SIGNAL > 0.5).astype(int)
TEXT = np.array(["low", "middle", "high"])[np.digitize(SIGNAL, [-0.6, 0.9])]
WEIGHT, GROUPS = RNG.integers(0, 4, 150).astype(float), RNG.integers(0, 9, 150)
GRAM = reference.kernel("rbf", X, X, 0.3)


def logistic(**params):
    return KernelLogisticRegressionCV(**{"Cs": [30, 0.3], "gammas": [0.1, 1], "cv": 3, **params})


def ridge(**params):
    return KernelRidgeCV(**{"alphas": [0.03, 3], "gammas": [0.1, 1], "cv": 3, **params})


def grid_search(search):
    """The GridSearchCV that a search with an explicit grid stands for."""
    params = search.get_params()
    plain, name = (KLR(), "C") if is_classifier(search) else (KernelRidge(), "alpha")
    plain.set_params(**{key: params[key] for key in plain.get_params().keys() & params.keys()})
    grid = {name: params[f"{name}s"]}
    if search.kernel in ("rbf", "poly", "laplacian", "matern"):
        grid["gamma"] = search.gammas
    scoring = search.scoring or ("neg_log_loss" if is_classifier(search) else "r2")
    return GridSearchCV(plain, grid, cv=search.cv, scoring=scoring, error_score="raise")


def split_scores(search):
    return np.array([search.cv_results_[f"split{s}_test_score"] for s in range(search.n_splits_)])


def assert_agrees(search, rows, y, **fit_params):
    expected = grid_search(search).fit(rows, y, **fit_params)
    search.fit(rows, y, **fit_params)
    assert search.cv_results_["params"] == expected.cv_results_["params"]
    assert_allclose(split_scores(search), split_scores(expected), atol=1e-3, rtol=0)
    assert search.best_params_ == expected.best_params_
    assert_array_equal(search.predict(rows), expected.predict(rows))
    return expected


@pytest.mark.parametrize(("search", "y"), [(logistic(), TEXT), (ridge(), SIGNAL)])
def test_results_have_the_keys_and_values_of_grid_search(search, y):
    frame = pd.DataFrame(X, columns=list("abc"))
    expected = assert_agrees(search, frame, y)
    results, name = search.cv_results_, "C" if is_classifier(search) else "alpha"
    assert list(results) == list(expected.cv_results_)
    for key in (f"param_{name}", "param_gamma", "rank_test_score", "std_test_score"):
        assert_allclose(results[key], expected.cv_results_[key], atol=1e-3)
    assert search.best_index_ == expected.best_index_
    assert search.best_score_ == pytest.approx(expected.best_score_, abs=1e-3)
    assert {name: getattr(search, f"{name}_"), "gamma": search.gamma_} == search.best_params_
    assert list(search.feature_names_in_) == list("abc")
    assert_array_equal(pickle.loads(pickle.dumps(search)).predict(frame), search.predict(frame))


def block_kernel(A, B):
    return reference.kernel("laplacian", A, B, 0.5)


def row_kernel(a, b):
    return (1 + a @ b) ** 2


OPTIONS = {
    "scale": {"gammas": ["scale", "auto", 2.0]},
    "poly": {"kernel": "poly", "degree": 2},
    "matern": {"kernel": "matern", "kernel_params": {"nu": 0.5}},
    "linear": {"kernel": "linear"},
    "cosine": {"kernel": "cosine"},
    "precomputed": {"kernel": "precomputed"},
    "precomputed landmarks": {"kernel": "precomputed", "n_components": 15},
    "landmarks": {"n_components": 15},
    "own landmarks": {"n_components": X[:10] + 0.1, "gammas": ["scale"]},
    "intercept": {"fit_intercept": True},
    "no intercept": {"fit_intercept": False},
    "max_memory": {"max_memory": "12MB"},
    "shuffled": {"cv": ShuffleSplit(3, train_size=0.5, test_size=0.2, random_state=0)},
    "time series": {"cv": TimeSeriesSplit(3)},
    "bootstrap": {"cv": [(RNG.integers(0, 100, 100), np.arange(100, 150))]},
    "many folds": {"cv": KFold(12), "gammas": [0.3], "scoring": None},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(("make", "y"), [(logistic, BINARY), (ridge, SIGNAL)])
@pytest.mark.slow
def test_every_cell_agrees_with_grid_search(make, y, options):
    search = make(**options)
    assert_agrees(search, GRAM if search.kernel == "precomputed" else X, y)


def test_kernel_functions_sparse_rows_and_several_targets():
    assert_agrees(logistic(kernel=block_kernel), X, TEXT)
    assert_agrees(ridge(kernel=row_kernel), X[:30], SIGNAL[:30])
    assert_agrees(logistic(gammas=["scale", 1]), sparse.csr_array(X * (X > 0)), TEXT)
    assert_agrees(ridge(fit_intercept=True), X, np.c_[SIGNAL, 100 + 10 * X[:, 2]])


def test_a_gamma_for_each_feature():
    gammas = [np.array([1, 0.1, 0.0]), np.array([0.0, 0.1, 1])]
    search = logistic(gammas=gammas).fit(X, BINARY)
    assert_allclose(split_scores(search), split_scores(grid_search(search).fit(X, BINARY)), 0, 1e-3)
    assert_array_equal(search.gamma_, gammas[0])


def test_float32_passes_and_shared_distances_agree_too():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(2100, 40))
    y = rows[:, 0] * rows[:, 1] + rows[:, 2] > 0
    assert_agrees(logistic(Cs=[1, 10], gammas=[0.005, 0.02], cv=2), rows, y)


@pytest.mark.parametrize("gammas", [[0.1, 1], ["scale"]])
@pytest.mark.parametrize(
    ("search", "y"), [(logistic(class_weight="balanced"), TEXT), (ridge(), SIGNAL)]
)
def test_weights_count_in_fitting_and_scoring(search, y, gammas):
    search = clone(search).set_params(gammas=gammas).fit(X, y, WEIGHT)
    with sklearn.config_context(enable_metadata_routing=True):
        expected = grid_search(search)
        expected.estimator.set_fit_request(sample_weight=True)
        expected.scoring = get_scorer(expected.scoring).set_score_request(sample_weight=True)
        expected.fit(X, y, sample_weight=WEIGHT)
    assert_allclose(split_scores(search), split_scores(expected), atol=1e-3)


def mean_score_on_other_rows(model, rows, y):
    return model.decision_function(2 * rows).mean() + model.score(rows, y) + np.log(model.C)


@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc", "f1_macro", mean_score_on_other_rows])
def test_scorers(scoring):
    assert_agrees(logistic(scoring=scoring), X, BINARY)


def test_a_scorer_that_takes_no_weights_is_reported():
    with pytest.warns(UserWarning, match="sample_weight"):
        search = logistic(scoring=mean_score_on_other_rows).fit(X, BINARY, WEIGHT)
    assert np.isfinite(search.best_score_)


@pytest.mark.parametrize("routing", [False, True])
def test_groups_reach_the_splitter(routing):
    search = logistic(cv=GroupKFold(3))
    with sklearn.config_context(enable_metadata_routing=routing):
        assert_agrees(search, X, BINARY, groups=GROUPS)
        pipeline = make_pipeline(StandardScaler(with_mean=False, with_std=False), clone(search))
        key = "groups" if routing else "kernellogisticregressioncv__groups"
        pipeline.fit(X, BINARY, **{key: GROUPS})
    assert_array_equal(split_scores(pipeline[-1]), split_scores(search))


def test_routing_brings_weights_and_groups_into_a_nested_search():
    with sklearn.config_context(enable_metadata_routing=True):
        search = ridge(cv=GroupKFold(2)).set_fit_request(sample_weight=True)
        search.set_score_request(sample_weight=False)
        params = {"groups": GROUPS, "sample_weight": WEIGHT}
        nested = cross_validate(
            search, X, SIGNAL, cv=KFold(2), params=params, return_estimator=True
        )
    expected = ridge(cv=GroupKFold(2)).fit(X[75:], SIGNAL[75:], WEIGHT[75:], groups=GROUPS[75:])
    assert_array_equal(split_scores(nested["estimator"][0]), split_scores(expected))


@pytest.mark.parametrize("gamma", [0.5, "scale"])
@pytest.mark.parametrize("class_weight", [None, {"high": 2, "low": 1, "middle": 3}])
def test_a_fold_may_lack_a_class(gamma, class_weight):
    """Without "high" in training its rows get no probability; the test fold lacks "low"."""
    train = np.flatnonzero(TEXT != "high")[:70]
    test = np.setdiff1d(np.flatnonzero(TEXT != "low"), train)
    search = logistic(Cs=[2], gammas=[gamma], cv=[(train, test)], class_weight=class_weight)
    weight = np.bincount(train, minlength=150)
    plain = KLR(C=2, gamma=gamma, class_weight=class_weight).fit(X, TEXT, weight)
    expected = log_loss(TEXT[test], plain.predict_proba(X[test]), labels=plain.classes_)
    assert search.fit(X, TEXT).best_score_ == pytest.approx(-expected, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"gammas": ["scale"]}, {"n_components": 15}])
@pytest.mark.parametrize(
    ("search", "y"),
    [(logistic(class_weight="balanced"), TEXT), (ridge(fit_intercept=True), SIGNAL)],
)
def test_no_held_out_label_influences_its_fold(search, y, options):
    def outputs(model, rows, y):
        return getattr(model, "predict_proba", model.predict)(rows).std()

    search = clone(search).set_params(cv=KFold(3), scoring=outputs, **options)
    changed = np.concatenate([np.full(50, y[0]), y[50:]])
    first, second = (split_scores(search.fit(X, labels)) for labels in (y, changed))
    assert_allclose(first[0], second[0], rtol=1e-12)
    assert np.abs(first[1] - second[1]).min() > 1e-4


def moons():
    return make_moons(500, noise=0.3, random_state=0)


def stripes():
    rows = np.random.default_rng(0).uniform(size=(500, 1))
    return rows, np.sin(60 * rows[:, 0]) + np.random.default_rng(1).normal(0, 0.3, 500) > 0


def unscaled():
    rows, y = make_circles(500, noise=0.15, factor=0.6, random_state=0)
    return 1e4 * rows + [0, 1e6], y


def nearly_linear():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 8))
    return rows, rows.sum(axis=1) + rng.logistic(size=500) > 0


@pytest.mark.parametrize("data", [moons, stripes, unscaled, nearly_linear])
@pytest.mark.slow
def test_the_automatic_search_rivals_a_wide_grid(data):
    rows, y = data()
    search = KernelLogisticRegressionCV(cv=3).fit(rows[:240], y[:240])
    gammas = np.logspace(-2, 3, 11) / rows.var(axis=0).sum()
    wide = logistic(Cs=np.logspace(-1, 4, 11), gammas=gammas).fit(rows[:240], y[:240])
    assert -search.best_score_ <= -1.02 * wide.best_score_
    assert len(search.cv_results_["params"]) < len(wide.cv_results_["params"]) / 2


@pytest.mark.parametrize("data", [moons, stripes, unscaled])
@pytest.mark.slow
def test_the_automatic_search_crosses_plateaus_of_accuracy(data):
    rows, y = data()
    search = KernelLogisticRegressionCV(cv=3, scoring="accuracy").fit(rows[:300], y[:300])
    assert search.score(rows[300:], y[300:]) > 0.8


@pytest.mark.slow
def test_the_automatic_search_on_features_of_very_different_scales():
    rows, new, y, y_new = train_test_split(*load_wine(return_X_y=True), random_state=0)
    assert KernelLogisticRegressionCV(cv=3).fit(rows, y).score(new, y_new) > 0.9


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear"])
@pytest.mark.slow
def test_the_automatic_ridge_search_does_not_depend_on_units(kernel, unit):
    wide = ridge(kernel=kernel, alphas=np.logspace(-3, 2, 6), gammas=np.logspace(-2, 1, 7))
    search = KernelRidgeCV(kernel=kernel, cv=3).fit(X * unit, SIGNAL * 1e3)
    assert 1 - search.best_score_ <= 1.02 * (1 - wide.fit(X, SIGNAL).best_score_)


@pytest.mark.slow
def test_the_automatic_search_passes_over_cells_that_rounding_keeps_from_converging():
    """On this noise the walk drifts to alpha near 1e-7, where the refit used to warn."""
    rng = np.random.RandomState(0)
    rows, y = rng.normal(loc=100, size=(100, 2)), rng.normal(size=100)
    train, _ = next(ShuffleSplit(test_size=0.2, random_state=rng).split(rows))
    search = KernelRidgeCV().fit(rows[train], y[train])
    assert search.dual_gap_ <= search.tol * search.objective_


def test_the_automatic_search_starts_alike_for_weights_and_repeated_rows():
    repeated = np.repeat(np.arange(150), WEIGHT.astype(int))
    first = ridge(gammas=None).fit(X, SIGNAL, WEIGHT).cv_results_["param_gamma"]
    second = ridge(gammas=None).fit(X[repeated], SIGNAL[repeated]).cv_results_["param_gamma"]
    start = 1 / X[repeated].var(axis=0).sum()
    assert np.isclose(first, start, rtol=1e-12).any()
    assert np.isclose(second, start, rtol=1e-12).any()


@pytest.mark.parametrize(("sharpness", "found"), [(0.2, 1.5), (0.001, 1)])
def test_the_walk_halves_its_step_in_gamma_only_on_a_sharp_peak(sharpness, found):
    scores = {}

    def evaluate(wanted):
        for j, steps in wanted.items():
            for i in steps:
                loss = 1 + sharpness * (j - 1.4) ** 2 + 1e-4 * (i - 4) ** 2
                scores.setdefault(j, {})[i] = -loss
        return scores

    walk = LocalSearch(evaluate, None, False)
    walk.gammas(4)
    walk.refine()
    walk.halve_gamma_step()
    assert max(scores, key=lambda j: max(scores[j].values())) == found


@pytest.mark.parametrize(("floor", "pursued"), [(0.3, False), (0.1, True)])
def test_the_walk_pursues_slow_gains_only_if_they_could_win(floor, pursued):
    scores = {0: {4: -0.2}, 2: {}}

    def evaluate(wanted):
        scores[2] |= {i: -floor - 0.5 * 0.8**i for i in wanted[2]}
        return scores

    LocalSearch(evaluate, None, False).columns({2: 4})
    assert (max(scores[2]) > 6) == pursued


def test_one_list_may_be_given_and_the_other_searched():
    by_gamma = logistic(Cs=[10], gammas=None).fit(*stripes())
    assert set(by_gamma.cv_results_["param_C"]) == {10}
    assert by_gamma.gamma_ > 300
    by_C = logistic(Cs=None, gammas=[1e-3]).fit(*nearly_linear())
    assert set(by_C.cv_results_["param_gamma"]) == {1e-3}
    assert by_C.cv_results_["param_C"].max() > by_C.C_ > 100


@pytest.mark.parametrize("backend", ["loky", "threading"])
@pytest.mark.slow
def test_parallel_workers_give_the_same_cells(backend):
    for search in (logistic(gammas=[0.5]), logistic(Cs=None, gammas=None)):
        with joblib.parallel_config(backend=backend):
            parallel = clone(search).set_params(n_jobs=2).fit(X, BINARY)
        assert_allclose(split_scores(parallel), split_scores(search.fit(X, BINARY)), atol=1e-4)


@pytest.mark.parametrize("backend", ["sequential", "threading", "multiprocessing"])
def test_verbose_counts_the_fits(capsys, backend):
    logistic().fit(X, BINARY)
    assert capsys.readouterr() == ("", "")
    with joblib.parallel_config(backend=backend):
        logistic(verbose=1, n_jobs=2).fit(X, BINARY)
    assert "12/12" in capsys.readouterr().err


def test_fits_that_fall_short_are_counted():
    with pytest.warns(ConvergenceWarning) as caught:
        logistic(max_iter=1).fit(X, BINARY)
    assert any("12 of the search's fits" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"Cs": []}, "Cs is empty"),
        ({"Cs": [1, -1]}, "C == -1"),
        ({"gammas": [1, -1]}, "gamma == -1"),
        ({"gammas": ["wide"]}, "gamma must be"),
        ({"cv": []}, "no splits"),
        ({"cv": [(np.arange(100), [])]}, "no rows"),
        ({"scoring": ["accuracy"]}, "one name"),
        ({"scoring": make_scorer(lambda y, predicted: np.nan)}, "NaN"),
        ({"kernel": "precomputed", "n_components": 5}, "square"),
    ],
)
def test_bad_parameters_are_named_and_the_earlier_fit_stays(params, message):
    search = logistic(Cs=[1], gammas=[1]).fit(X, BINARY)
    expected = search.predict_proba(X)
    with pytest.raises((ValueError, TypeError), match=message):
        search.set_params(**params).fit(X, BINARY)
    assert_array_equal(search.predict_proba(X), expected)
