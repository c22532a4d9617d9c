"""What a search's scorer gets, against scikit-learn's metrics and searches."""

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn import metrics
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneOut, TimeSeriesSplit
from subjects import noisy_classes

from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelRidgeCV

FOLDS = KFold(3, shuffle=True, random_state=0)


def search(**params):
    return KernelLogisticRegressionCV(**{"Cs": [3], "gammas": [0.3], "cv": FOLDS} | params)


def brier(y, proba, classes):
    squares = ((proba - (y[:, None] == classes)) ** 2).sum(axis=1).mean()
    return -squares / 2 if len(classes) == 2 else -squares


def d2_log_loss(y, proba, classes):
    shares = (y[:, None] == classes).mean(axis=0)
    own = np.searchsorted(classes, y)
    return 1 - np.log(proba[np.arange(len(y)), own]).sum() / np.log(shares[own]).sum()


def top_two(y, proba, classes):
    return (classes[np.argsort(proba)[:, -2:]] == y[:, None]).any(axis=1).mean()


@pytest.mark.parametrize("gamma", [0.3, "scale"])
@pytest.mark.parametrize(
    ("scoring", "formula", "labels"),
    [
        ("neg_brier_score", brier, [0, 1, 2]),
        ("neg_brier_score", brier, [1, 2]),
        ("neg_brier_score", brier, ["ham", "spam"]),
        ("d2_log_loss_score", d2_log_loss, [*"abcd"]),
        ("top_k_accuracy", top_two, [0, 1, 2, 3]),
        (
            metrics.make_scorer(metrics.top_k_accuracy_score, response_method="predict_proba"),
            top_two,
            [*"abcd"],
        ),
    ],
)
def test_a_test_fold_may_lack_a_class(scoring, formula, labels, gamma):
    if formula is not top_two and "d2_log_loss_score" not in metrics.get_scorer_names():
        pytest.skip("this scikit-learn lacks these scorers for several classes")
    X, codes = noisy_classes(80, n_classes=len(labels))
    y, test = np.array(labels)[codes], np.flatnonzero(codes < len(labels) - 1)[:20]
    train = np.setdiff1d(np.arange(80), test)
    found = search(scoring=scoring, gammas=[gamma], cv=[(train, test)]).fit(X, y)
    alone = KLR(C=3, gamma=gamma).fit(X[train], y[train])
    expected = formula(y[test], alone.predict_proba(X[test]), alone.classes_)
    assert found.best_score_ == pytest.approx(expected, abs=1e-3)
    expected = formula(y[test], found.predict_proba(X[test]), alone.classes_)
    assert found.score(X[test], y[test]) == pytest.approx(expected)


@pytest.mark.parametrize("labels", [["ham", "spam"], [5, 9]])
@pytest.mark.parametrize(
    "scoring",
    ["f1", "precision", "jaccard", "average_precision", metrics.make_scorer(metrics.recall_score)],
)
def test_the_second_class_is_the_positive_one(scoring, labels):
    X, codes = noisy_classes(n_classes=2)
    named, coded = (search(scoring=scoring).fit(X, y) for y in (np.array(labels)[codes], codes))
    assert named.best_score_ == coded.best_score_
    assert named.score(X, np.array(labels)[codes]) == metrics.get_scorer(scoring)(coded, X, codes)


def test_a_positive_label_of_the_users_is_kept():
    X, codes = noisy_classes(n_classes=2)
    y, scoring = np.array(["ham", "spam"])[codes], metrics.make_scorer
    ham = search(scoring=scoring(metrics.f1_score, pos_label="ham")).fit(X, y)
    assert ham.best_score_ == search(scoring="f1").fit(X, 1 - codes).best_score_
    with pytest.raises(ValueError, match="pos_label"):
        search(scoring=scoring(metrics.f1_score, pos_label="eggs")).fit(X, y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_training_fold_of_one_class_predicts_that_class(n_classes):
    X, y = noisy_classes(n_classes=n_classes)
    y[:20] = 1
    found = search(scoring="accuracy", cv=TimeSeriesSplit(2)).fit(X, y)
    assert found.cv_results_["split0_test_score"] == np.mean(y[20:40] == 1)
    later = KLR(C=3, gamma=0.3).fit(X[:40], y[:40])
    assert found.cv_results_["split1_test_score"] == later.score(X[40:], y[40:])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("gamma", [0.3, "scale"])
@pytest.mark.parametrize("n_jobs", [None, 2])
def test_a_scorer_gets_the_rows_of_the_frame(library, gamma, n_jobs):
    def scoring(model, X, y):
        assert isinstance(y, library.Series)
        errors = (model.predict(X) - y.to_numpy()) * X["a"].to_numpy()
        return -np.mean(errors**2) + np.mean(model.predict(X[:3]))

    rows, y = noisy_classes()
    X, y = library.DataFrame(dict(zip("abc", rows.T, strict=True))), library.Series(y * 1.0)
    ours = KernelRidgeCV([0.1, 1], gammas=[gamma], cv=FOLDS, scoring=scoring, n_jobs=n_jobs)
    plain = KernelRidge(kernel="rbf", gamma=gamma, fit_intercept=True)
    theirs = GridSearchCV(plain, {"alpha": [0.1, 1]}, cv=FOLDS, scoring=scoring)
    with joblib.parallel_config("threading"):
        scores = [s.fit(X, y).cv_results_["mean_test_score"] for s in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=1e-5)


@pytest.mark.parametrize("request_", [True, False])
def test_a_scorers_request_for_weights_is_followed(request_):
    X, y = noisy_classes()
    weight = np.random.default_rng(0).lognormal(size=60)
    with sklearn.config_context(enable_metadata_routing=True):
        scoring = metrics.get_scorer("neg_log_loss").set_score_request(sample_weight=request_)
        plain = KLR(gamma=0.3).set_fit_request(sample_weight=True)
        theirs = GridSearchCV(plain, {"C": [3]}, cv=FOLDS, scoring=scoring)
        ours = search(scoring=scoring).fit(X, y, weight)
        assert ours.best_score_ == pytest.approx(
            theirs.fit(X, y, sample_weight=weight).best_score_, abs=1e-3
        )
        expected = theirs.score(X, y, sample_weight=weight) if request_ else theirs.score(X, y)
        assert ours.score(X, y, weight) == pytest.approx(expected, abs=1e-3)
        with pytest.raises(ValueError, match="'other'"):
            search(scoring=scoring.set_score_request(sample_weight="other")).fit(X, y, weight)


def test_score_is_the_scoring_if_one_was_given():
    X, y = noisy_classes()
    weight = np.arange(60.0)
    model = search(scoring="neg_log_loss").fit(X, y)
    expected = -metrics.log_loss(y, model.predict_proba(X), sample_weight=weight)
    assert model.score(X, y, weight) == pytest.approx(expected)
    assert model.set_params(scoring=None).score(X, y) == np.mean(model.predict(X) == y)
    ridge = KernelRidgeCV([1], gammas=[1], scoring="neg_mean_absolute_error").fit(X, y)
    assert ridge.score(X, y) == pytest.approx(-abs(ridge.predict(X) - y).mean())
    r2 = metrics.r2_score(y, ridge.predict(X))
    assert ridge.set_params(scoring=None).score(X, y) == pytest.approx(r2)


def test_a_count_of_one_is_the_first_value_of_any_count():
    X, y = noisy_classes()
    assert search(Cs=1).fit(X, y).C_ == KernelRidgeCV(1, gammas=[1]).fit(X, y).alpha_ == 1e-4
    with pytest.raises(ValueError, match="count"):
        search(Cs=0).fit(X, y)


def test_the_ridge_search_returns_to_the_mean_far_from_the_data():
    X, y = noisy_classes()
    far = KernelRidgeCV().fit(X, y + 1000).predict(X[:1] + 1e6)
    assert abs(far - 1001) < 5


def test_metrics_of_labels_see_only_the_rows_and_classes_that_are_there():
    X, y = noisy_classes(30)
    X += 9 * np.eye(3)[y]
    own = metrics.make_scorer(lambda true, predicted, **_: np.mean(true == predicted))
    assert search(scoring=own, cv=LeaveOneOut()).fit(X, y).best_score_ == 1
    assert search(scoring="f1_macro").fit(X, y).score(X[y == 0], y[y == 0]) == 1
    split = [(np.arange(10, 30), np.flatnonzero(y[:10] > 0))]
    assert search(scoring="roc_auc_ovo", cv=split).fit(X, y).best_score_ == 1
