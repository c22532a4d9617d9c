"""The estimators inside scikit-learn's meta-estimators, and on data frames."""

import warnings

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, BaggingRegressor
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_predict
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from klr_fast import (
    KernelLogisticRegression,
    KernelLogisticRegressionCV,
    KernelRidge,
    KernelRidgeCV,
    KernelSVC,
    rbf_kernel,
)

PLAIN = [KernelLogisticRegression(gamma=0.5), KernelSVC(gamma=0.5, tol=1e-8)]
PLAIN += [KernelRidge(kernel="rbf", gamma=0.5)]
SEARCHES = [
    KernelLogisticRegressionCV(Cs=[1, 10], gammas=[0.5], cv=2),
    KernelRidgeCV(alphas=[0.1, 1], gammas=[0.5], cv=2),
]
ALL = PLAIN + SEARCHES

rng = np.random.default_rng(0)
X = rng.normal(size=(90, 3))
VALUES = X[:, 0] + np.sin(2 * X[:, 1]) + 0.3 * rng.normal(size=90)
LABELS = np.array(["low", "mid", "high"])[np.digitize(VALUES, [-0.6, 0.6])]
WEIGHT = rng.uniform(0.2, 3, size=90)


def each(models):
    return pytest.mark.parametrize("model", models, ids=lambda model: type(model).__name__)


def target(model):
    return LABELS if is_classifier(model) else VALUES


def outputs(model, X):
    return model.decision_function(X) if is_classifier(model) else model.predict(X)


@pytest.fixture(params=[False, True], ids=["unrouted", "routed"])
def routed(request):
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield request.param


def asking(model, routed, *names):
    """A copy that asks for these arguments of fit, if routing is on."""
    model = clone(model)
    return model.set_fit_request(**dict.fromkeys(names, True)) if routed else model


def through_pipeline(model, routed, y, **arguments):
    scaler = StandardScaler()
    if routed:
        scaler.set_fit_request(sample_weight=False)
    pipeline = Pipeline([("scale", scaler), ("model", asking(model, routed, *arguments))])
    prefix = "" if routed else "model__"
    return pipeline.fit(X, y, **{prefix + name: value for name, value in arguments.items()})


@each(ALL)
def test_pipeline_passes_weights(model, routed):
    y, scaled = target(model), StandardScaler().fit_transform(X)
    pipeline = through_pipeline(model, routed, y, sample_weight=WEIGHT)
    direct = clone(model).fit(scaled, y, WEIGHT)
    assert_array_equal(outputs(pipeline, X), outputs(direct, scaled))
    assert pipeline.score(X, y) == direct.score(scaled, y)


@each(PLAIN)
def test_pipeline_passes_a_callback(model, routed):
    pipeline = through_pipeline(model, routed, target(model), callback=lambda so_far: True)
    assert pipeline[-1].n_iter_ == 1


@each(PLAIN)
def test_pipeline_transforms_held_out_rows(model):
    y, scaler = target(model), StandardScaler().fit(X[:60])
    with sklearn.config_context(enable_metadata_routing=True):
        steps = [("scale", StandardScaler()), ("model", asking(model, True, "X_val", "y_val"))]
        pipeline = Pipeline(steps, transform_input=["X_val"])
        pipeline.fit(X[:60], y[:60], X_val=X[60:], y_val=y[60:])
    scaled = scaler.transform(X)
    direct = clone(model).fit(scaled[:60], y[:60], X_val=scaled[60:], y_val=y[60:])
    assert_allclose(pipeline[-1].history_["val_loss"], direct.history_["val_loss"])


@each(SEARCHES)
def test_pipeline_passes_groups(model, routed):
    y, groups = target(model), np.arange(90) % 7
    pipeline = through_pipeline(clone(model).set_params(cv=GroupKFold(3)), routed, y, groups=groups)
    splits = list(GroupKFold(3).split(X, y, groups))
    direct = clone(model).set_params(cv=splits).fit(StandardScaler().fit_transform(X), y)
    assert pipeline[-1].best_score_ == direct.best_score_


@each(ALL)
def test_grid_search_fits_each_fold_with_its_weights(model, routed):
    y, splits = target(model), list(KFold(2).split(X))
    scorer = get_scorer("accuracy" if is_classifier(model) else "r2")
    search = GridSearchCV(
        asking(model, routed, "sample_weight"),
        {"kernel": ["rbf", "linear"]},
        cv=splits,
        error_score="raise",
        # A plain function is given no weights, with routing or without.
        scoring=lambda model, X, y: scorer(model, X, y),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The scoring .* does not support sample_weight")
        search.fit(X, y, sample_weight=WEIGHT)
    train, test = splits[0]
    results = search.cv_results_
    for params, score in zip(results["params"], results["split0_test_score"], strict=True):
        direct = clone(model).set_params(**params).fit(X[train], y[train], WEIGHT[train])
        assert score == pytest.approx(direct.score(X[test], y[test]))
    best = clone(model).set_params(**search.best_params_).fit(X, y, WEIGHT)
    assert_array_equal(outputs(search, X), outputs(best, X))


@each(ALL)
def test_a_precomputed_kernel_is_cut_both_ways_in_cross_validation(model, routed):
    y, method = target(model), "decision_function" if is_classifier(model) else "predict"
    given = clone(model).set_params(kernel="precomputed")
    assert_allclose(
        cross_val_predict(given, rbf_kernel(X, gamma=0.5), y, cv=3, method=method, params={}),
        cross_val_predict(model, X, y, cv=3, method=method, params={}),
        atol=1e-3,
    )


@each(ALL)
def test_bagging_members_equal_fits_to_their_draws(model, routed):
    kind = BaggingClassifier if is_classifier(model) else BaggingRegressor
    y = target(model)
    bag = kind(asking(model, routed, "sample_weight"), n_estimators=3, random_state=0).fit(X, y)
    assert bag.score(X, y) > 0.7
    codes = np.unique(y, return_inverse=True)[1] if is_classifier(model) else y
    for member, rows in zip(bag.estimators_, bag.estimators_samples_, strict=True):
        # Bagging gives a draw as weights, which must act as the repeated rows would.
        plain = getattr(member, "best_estimator_", member)
        direct = clone(plain).fit(X[rows], codes[rows])
        assert_allclose(outputs(member, X), outputs(direct, X), atol=4e-3)


@each([model for model in ALL if is_classifier(model)])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
@pytest.mark.slow
def test_calibration_passes_weights(model, method, routed):
    splits = list(KFold(3).split(X))
    calibrated = CalibratedClassifierCV(
        asking(model, routed, "sample_weight"), method=method, cv=splits
    ).fit(X, LABELS, sample_weight=WEIGHT)
    assert_allclose(calibrated.predict_proba(X).sum(axis=1), 1)
    assert calibrated.score(X, LABELS) > 0.7
    train = splits[0][0]
    direct = clone(model).fit(X[train], LABELS[train], WEIGHT[train])
    member = calibrated.calibrated_classifiers_[0].estimator
    assert_allclose(outputs(member, X), outputs(direct, X))


@pytest.fixture(params=["pandas", "polars"])
def frames(request):
    library = pytest.importorskip(request.param)
    if not hasattr(StandardScaler().fit(library.DataFrame(COLUMNS)), "feature_names_in_"):
        pytest.skip(f"this scikit-learn is too old to read names from this {request.param}")
    return library


COLUMNS = {"size": X[:, 0], "count": (2 * X[:, 1]).astype(np.int16), "flag": X[:, 2] > 0}


@each(ALL)
def test_frames_act_as_arrays_and_keep_their_names(model, frames):
    frame, array = frames.DataFrame(COLUMNS), np.column_stack(list(COLUMNS.values()))
    y = target(model)
    fitted = clone(model).fit(frame, frames.Series(y.tolist()), frames.Series(WEIGHT))
    direct = clone(model).fit(array, y, WEIGHT)
    assert fitted.feature_names_in_.tolist() == list(COLUMNS)
    assert_allclose(outputs(fitted, frame), outputs(direct, array), atol=1e-9)
    assert fitted.score(frame, frames.Series(y.tolist())) == pytest.approx(direct.score(array, y))
    with pytest.raises(ValueError, match="feature names"):
        fitted.predict(frame[["count", "size", "flag"]])
    assert not hasattr(fitted.fit(array, y), "feature_names_in_")


@each(PLAIN)
@pytest.mark.filterwarnings("error")
def test_frames_serve_as_held_out_rows_and_landmarks(model, frames):
    frame, y = frames.DataFrame(COLUMNS), frames.Series(target(model).tolist())
    array = np.column_stack(list(COLUMNS.values()))
    fitted = clone(model).set_params(n_components=frame[:10])
    fitted.fit(frame[:60], y[:60], X_val=frame[60:], y_val=y[60:])
    direct, y = clone(model).set_params(n_components=array[:10]), target(model)
    direct.fit(array[:60], y[:60], X_val=array[60:], y_val=y[60:])
    assert fitted.history_["val_loss"][-1] == pytest.approx(direct.history_["val_loss"][-1])


@each(ALL)
@pytest.mark.filterwarnings("error")
def test_a_pipeline_of_frames_inside_a_search(model, frames, routed):
    scaler = StandardScaler().set_output(transform=frames.__name__)
    pipeline = Pipeline([("scale", scaler), ("model", model)])
    search = GridSearchCV(pipeline, {"model__kernel": ["rbf", "linear"]}, cv=2, error_score="raise")
    search.fit(frames.DataFrame(COLUMNS), frames.Series(target(model).tolist()))
    assert search.best_estimator_[-1].feature_names_in_.tolist() == list(COLUMNS)
    assert search.best_score_ > 0.5
