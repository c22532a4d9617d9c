"""Whole workflows, with the figures that they must reach on real data and on stand-ins."""

import os
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import reference
from mlxtend.plotting import plot_decision_regions as mlxtend_regions
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn import kernel_ridge
from sklearn.datasets import load_iris, make_blobs, make_circles, make_moons
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, confusion_matrix, log_loss, root_mean_squared_error
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import (
    GridSearchCV,
    StratifiedKFold,
    cross_val_score,
    train_test_split,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler

from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelRidgeCV, KernelSVC
from klr_fast.plot import (
    animate_fit,
    plot_decision_regions,
    plot_history,
    plot_probability,
    plot_regression,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LOAD = runpy.run_path(str(Path(__file__).parents[1] / "examples/example_data.py"))


@pytest.fixture(params=[True, False], ids=["real", "stand-in"])
def real(request, monkeypatch):
    """Whether the examples' loaders give the real data."""
    if not request.param:
        monkeypatch.delenv("KLR_FAST_DATA", raising=False)
    elif not os.environ.get("KLR_FAST_DATA"):
        pytest.skip("KLR_FAST_DATA is not set")
    return request.param


@pytest.fixture
def axes():
    plt.switch_backend("agg")
    yield plt.subplots(1, 3)[1]
    plt.close("all")


def converged_logistic(C=1):
    return LogisticRegression(C=C, solver="newton-cg", tol=1e-10, max_iter=1000)


@pytest.mark.parametrize(
    ("make", "noise", "least_train", "least_fresh"),
    [(make_moons, 0.1, 0.985, 0.935), (make_circles, 0.05, 0.95, 0.95)],
)
def test_scikit_learns_kernel_function_on_moons_and_circles(make, noise, least_train, least_fresh):
    X, y = make(200, noise=noise, random_state=0)
    X_fresh, y_fresh = make(200, noise=noise, random_state=1)
    model = KLR(rbf_kernel, gamma=1.8).fit(X, y)
    assert model.score(X, y) >= least_train
    assert model.score(X_fresh, y_fresh) >= least_fresh
    # The same bits: scikit-learn's own code would round differently.
    named = KLR("rbf", gamma=1.8).fit(X, y)
    assert_array_equal(model.predict_proba(X_fresh), named.predict_proba(X_fresh))


def test_scikit_learns_kernel_function_on_blobs():
    X, y = make_blobs(200, centers=2, cluster_std=3, random_state=42)
    assert KLR(rbf_kernel, gamma=2.45).fit(X, y).score(X, y) >= 0.995


@pytest.mark.parametrize("gamma", [100, 0.05])
@pytest.mark.parametrize("ten_points", [True, False])
def test_extreme_gammas_overflow_nowhere(gamma, ten_points, axes):
    X, y = make_circles(200, noise=0.8, random_state=0)
    if ten_points:
        X, y = np.random.default_rng(0).uniform(0, 30, (10, 2)), np.arange(10) % 2
    model = KLR(rbf_kernel, gamma=gamma).fit(X, y)
    plot_probability(model, X, y, resolution=30, ax=axes[0])
    K = reference.kernel("rbf", X, X, gamma)
    assert_allclose(model.predict_proba(X), reference.newton(K, y, 10).proba(K), atol=1e-3)
    if ten_points and gamma == 100:
        assert model.score(X, y) == 1


@pytest.mark.parametrize("plain", [KLR, KernelSVC])
def test_regions_of_two_features_in_four(plain, axes):
    X, y = load_iris(return_X_y=True)
    model, held = plain().fit(X, y), {0: 6.0, 1: 3.0}
    plot_decision_regions(model, X, y, features=(2, 3), held=held, resolution=40, ax=axes[0])
    assert set(axes[0].collections[0].get_array().flat) == {0, 1, 2}
    mlxtend_regions(
        X,
        y,
        model,
        feature_index=[2, 3],
        filler_feature_values=held,
        filler_feature_ranges={0: 3, 1: 3},
        ax=axes[1],
    )
    assert [text.get_text() for text in axes[1].get_legend().get_texts()] == ["0", "1", "2"]


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_scikit_learns_boundary_display(method, axes):
    X, y = make_moons(100, noise=0.2, random_state=0)
    model = KLR().fit(X, y)
    shown = DecisionBoundaryDisplay.from_estimator(
        model, X, response_method=method, grid_resolution=20, ax=axes[0]
    )
    expected = getattr(model, method)(np.column_stack([shown.xx0.ravel(), shown.xx1.ravel()]))
    assert_allclose(shown.response.ravel(), expected.reshape(400, -1)[:, -1])


def test_linear_logistic_regression(real):
    X, y = LOAD["fruit"]()
    model, theirs = KLR("linear", C=1).fit(X, y), converged_logistic().fit(X, y)
    assert model.classes_.tolist() == ["apple", "orange"]
    assert_allclose(model.coef_, theirs.coef_, rtol=1e-5)
    assert_allclose(model.intercept_, theirs.intercept_, rtol=1e-5)
    if real:
        assert model.coef_.round(4).tolist() == [[-1.4283, -1.3128]]
        assert model.intercept_.round(2).tolist() == [106.60]


def test_linear_softmax_regression():
    X, y = load_iris(return_X_y=True)
    model, theirs = KLR("linear", C=1).fit(X, y), converged_logistic().fit(X, y)
    assert_allclose(model.coef_, theirs.coef_, atol=1e-5)
    assert_allclose(model.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


@pytest.mark.slow
def test_polynomial_overfitting_and_its_cure(real):
    X, y = LOAD["microchips"]()
    folds = StratifiedKFold(shuffle=True, random_state=0)
    models = [KLR("poly", degree=d, gamma=1, C=C) for d, C in [(2, 1e8), (6, 1e8), (6, 1)]]
    simple, overfitted, cured = (model.fit(X, y).score(X, y) for model in models)
    assert overfitted > max(simple, cured) and min(simple, cured) > 0.8
    simple, overfitted, cured = (cross_val_score(model, X, y, cv=folds).mean() for model in models)
    assert overfitted < min(simple, cured)


def test_explicit_polynomial_features(real):
    X, y = LOAD["microchips"]()
    predicted = make_pipeline(PolynomialFeatures(2), KLR("linear", C=1)).fit(X, y).predict(X)
    theirs = make_pipeline(PolynomialFeatures(2), converged_logistic()).fit(X, y)
    assert_array_equal(predicted, theirs.predict(X))
    if real:
        assert confusion_matrix(y, predicted).tolist() == [[47, 13], [9, 49]]


def test_frame_with_a_bool_and_an_unscaled_salary(real):
    X, X_test, y, y_test = LOAD["adverts"]()
    assert [dtype.kind for dtype in X.dtypes] == ["b", "i", "i"]
    linear = KLR("linear", C=1).fit(X, y)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, y)
    assert_allclose(linear.predict_proba(X_test), theirs.predict_proba(X_test), atol=1e-3)
    scaled = make_pipeline(StandardScaler(), KLR()).fit(X, y)
    assert scaled.score(X_test, y_test) > linear.score(X_test, y_test)
    if real:
        assert (linear.score(X_test, y_test), scaled.score(X_test, y_test)) == (0.88, 0.94)


@pytest.mark.slow
def test_watching_a_fit(real, axes, tmp_path, capsys):
    X, X_test, y, y_test = LOAD["penguins"]()
    if real:
        assert (len(X), len(X_test)) == (333 - 78, 78)
    model = KLR(gamma=0.1, warm_start=True, verbose=1).fit(X, y, X_val=X_test, y_val=y_test)
    assert "100%" in capsys.readouterr().err
    assert model.score(X_test, y_test) >= 0.897

    for ax, metric, score, predict in [
        (axes[0], "loss", log_loss, model.predict_proba),
        (axes[1], "accuracy", accuracy_score, model.predict),
    ]:
        ends = [line.get_ydata()[-1] for line in plot_history(model, metric, ax=ax).lines]
        assert_allclose(ends, [score(y, predict(X)), score(y_test, predict(X_test))], atol=1e-4)
    assert plot_probability(model, X, y, resolution=30, ax=axes[2]).get_xlabel() == "bill_depth_mm"
    animate_fit(model, X, y, tmp_path / "fit.gif", max_frames=3, resolution=30)
    with Image.open(tmp_path / "fit.gif") as gif:
        assert gif.n_frames == 3

    cold = KLR(gamma=0.1, C=12).fit(X, y)
    model.set_params(C=12).fit(X, y)
    assert model.history_["objective"][0] < cold.history_["objective"][0]
    assert_allclose(model.predict_proba(X_test), cold.predict_proba(X_test), atol=1e-3)


@pytest.mark.parametrize(("kernel", "real_rmse"), [("rbf", 22.97), ("sobolev", 24.37)])
@pytest.mark.slow
def test_tuned_ridge(kernel, real_rmse, real, axes):
    data = LOAD["motorcycle"]()
    X, X_test, y, y_test = train_test_split(*data, test_size=0.2, random_state=42)
    alphas = np.logspace(-4, 1, 11)
    gammas = np.logspace(0, 3, 13)
    model = KernelRidgeCV(alphas, kernel=kernel, gammas=gammas, fit_intercept=False).fit(X, y)

    def gram(rows):
        return reference.kernel(kernel, rows, X, model.best_params_.get("gamma"))

    theirs = GridSearchCV(kernel_ridge.KernelRidge(kernel="precomputed"), {"alpha": alphas})
    assert model.alpha_ == theirs.fit(gram(X), y).best_params_["alpha"]
    along, curve = plot_regression(model, X, y, ax=axes[0]).lines[0].get_data()
    assert_allclose(curve, theirs.predict(gram(along[:, None])), atol=1e-4 * y.std())
    rmse = root_mean_squared_error(y_test, model.predict(X_test))
    assert round(rmse, 2) == real_rmse if real else rmse < 0.6 * y.std()


def test_ridge_on_cosines_approaches_the_sobolev_kernel(real):
    X, y = (part.to_numpy() for part in LOAD["motorcycle"]())
    predicted, errors = KernelRidge(0.1, kernel="sobolev").fit(X, y).predict(X), []
    for count in (100, 1000, 10_000):
        frequency = np.pi * np.arange(1, count + 1)
        cosines = np.hstack([np.ones_like(X), np.sqrt(2) * np.cos(frequency * X) / frequency])
        theirs = Ridge(0.1, fit_intercept=False).fit(cosines, y).predict(cosines)
        errors.append(abs(predicted - theirs).max() / y.std())
    # The tail of the series falls as 1 / count.
    assert errors[0] > 5 * errors[1] > 25 * errors[2] and errors[2] < 5e-4


def test_sobolev_kernel_says_how_to_bring_features_into_range():
    X, y = np.linspace(0, 60, 20)[:, None], np.arange(20.0)
    model = KernelRidge(kernel="sobolev")
    with pytest.raises(ValueError, match=r"MinMaxScaler\(clip=True\)"):
        model.fit(X, y)
    with pytest.raises(ValueError, match=r"MinMaxScaler\(clip=True\)"):
        model.fit(X / 60, y).predict([[1.01]])
    inside, beyond = make_pipeline(MinMaxScaler(clip=True), model).fit(X, y).predict([[60], [70]])
    assert inside == pytest.approx(beyond)


def test_svm_against_neighbours_and_a_line():
    train, test = (
        make_moons(n, noise=0.2, random_state=seed) for seed, n in enumerate([200, 1000])
    )
    models = [KernelSVC(gamma=2), KNeighborsClassifier(), KLR("linear")]
    svm, neighbours, line = (model.fit(*train).score(*test) for model in models)
    assert svm >= 0.95 and svm >= neighbours - 0.01 and svm >= line + 0.05


@pytest.mark.slow
def test_digits(real):
    X, X_test, y, y_test = LOAD["digits"]()
    assert X.shape == ((10_000, 784) if real else (599, 64)) and X.max() == 1
    search = KernelLogisticRegressionCV(
        Cs=[0.1, 0.5, 1, 5, 10, 50], gammas=[0.001, 0.005, 0.01, 0.05, 0.1, 0.5], cv=5
    ).fit(X, y)
    assert (len(search.cv_results_["params"]), search.n_splits_) == (36, 5)
    matrix = confusion_matrix(y_test, search.predict(X_test))
    assert matrix.shape == (10, 10) and matrix.trace() / matrix.sum() >= 0.96
