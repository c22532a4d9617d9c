"""Kernel values with errors: from float64's own rounding up to sampling noise."""

import re
import warnings

import numpy as np
import pytest
import reference
from scipy.linalg import lu_factor, lu_solve
from sklearn.datasets import load_iris, make_moons
from subjects import MARGIN_LOSSES, answers, build, every_estimator

from klr_fast import KLR, KernelRidge

DATA = {"moons": make_moons(600, noise=0.25, random_state=0), "iris": load_iris(return_X_y=True)}


def spoiled(data, form):
    X, y = DATA[data]
    K, noise = (
        reference.kernel("rbf", X, X, 0.5),
        np.random.default_rng(0).normal(size=[len(y)] * 2),
    )
    if form == "float32":
        return np.float32(K), y
    if form == "linear":  # some rows' diagonal rounds to zero, unlike their other entries
        return reference.kernel("linear", *[X * np.logspace(-3, 0, len(y))[:, None]] * 2).round(
            3
        ), y
    return K + 2e-4 * (noise + noise.T) if form == "noise" else K.round(form), y


def direct(K, y, alpha, weight=1.0):
    K = np.float64(K)
    return K @ np.linalg.solve(K + alpha * np.diag(np.ones(len(y)) / weight), y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["KernelRidge", "KernelRidgeCV"])
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(
    ("form", "alpha"), [("float32", 1e-2), ("float32", 1e-5), (6, 1e-4), (4, 1), (4, 1e-2)]
)
def test_ridge_solves_for_the_matrix_given(name, data, form, alpha):
    (K, y), weight = spoiled(data, form), 1 + np.arange(len(DATA[data][1])) % 2
    model = build(name, 1 / alpha, kernel="precomputed").fit(K, y, weight)
    assert abs(model.predict(np.float64(K)) - direct(K, y, alpha, weight)).max() < 1e-4 * y.std()
    assert model.dual_gap_ < 0.999 * model.tol * model.objective_


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(("form", "C"), [("float32", 1e4), (6, 1e3), (4, 10)])
@pytest.mark.slow
def test_logistic_regression_solves_for_the_matrix_given(data, form, C):
    K, y = spoiled(data, form)
    model, K = KLR("precomputed", C=C).fit(K, y), np.float64(K)
    assert abs(model.predict_proba(K) - reference.newton(K, y, C).proba(K)).max() < 1e-3


@every_estimator
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("form", [3, "noise", "linear"])
@pytest.mark.slow
def test_a_slightly_indefinite_matrix_gets_the_shift_that_the_warning_states(name, data, form):
    K, y = spoiled(data, form)
    with pytest.warns(UserWarning, match="diagonal was shifted") as caught:
        model = build(name, 1.0, kernel="precomputed", tol=1e-10).fit(K, y)
    shift, least = model.fit_info_["diagonal_shift"], np.linalg.eigvalsh(K)[0]
    assert float(re.search(r"by (\S+);", str(caught[0].message))[1]) == shift
    assert -least < shift < -1.5 * least
    if "Ridge" in name:
        assert abs(model.predict(K) - direct(K, y, 1.0)).max() < 1e-4 * y.std()
    else:
        loss = MARGIN_LOSSES.get(name, "log")
        best = reference.newton(K + shift * np.eye(len(y)), y, 1.0, loss=loss)
        expected = best.scores(K).squeeze() if name in MARGIN_LOSSES else best.proba(K)
        assert abs(answers(model, K) - expected).max() < 1e-3


def test_ridge_keeps_the_shift_when_alpha_is_too_small_to_give_it():
    K, y = spoiled("iris", 3)
    with pytest.warns(UserWarning, match="optimum for that matrix"):
        model = KernelRidge(1e-4, kernel="precomputed").fit(K, y)
    expected = direct(K, y, 1e-4 + model.fit_info_["diagonal_shift"])
    assert abs(model.predict(K) - expected).max() < 1e-4 * y.std()


@pytest.mark.parametrize("n_components", [None, 60])
@pytest.mark.slow
def test_a_rounded_function_on_more_rows_than_the_shift_is_measured_on(n_components):
    def rounded(A, B):
        return np.exp(-0.5 * ((A[:, None] - B) ** 2).sum(axis=2)).round(3)

    X, y = make_moons(1300, noise=0.25, random_state=0)
    with pytest.warns(UserWarning, match="diagonal"):
        model = KLR(rounded, C=1, n_components=n_components).fit(X, y)
    np.testing.assert_array_equal(X[model.support_], model.X_fit_)
    K, shift = rounded(X, X), model.fit_info_["diagonal_shift"]
    if n_components:
        held = model.support_
        K = K[:, held] @ np.linalg.solve(K[np.ix_(held, held)] + shift * np.eye(len(held)), K[held])
    best = reference.newton(K + (not n_components) * shift * np.eye(len(y)), y, 1.0)
    assert abs(model.predict_proba(X) - best.proba(K)).max() < 1e-3


@pytest.mark.parametrize("n_components", [None, 20])
def test_a_matrix_far_from_valid_is_refused_with_a_remedy(n_components):
    K, y = spoiled("iris", 4)
    with pytest.raises(ValueError, match="negative eigenvalues to zero"):
        KLR("precomputed", n_components=n_components).fit(K - 0.5 * np.eye(len(y)), y)


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
@pytest.mark.parametrize("seed", range(24))
def test_ridge_near_the_limit_of_float64(seed):
    """A polynomial kernel's large values leave alpha few digits. Its gap was once clipped there."""
    rng = np.random.default_rng(seed)
    n, d, degree = rng.choice([60, 200, 400]), rng.integers(1, 4), rng.integers(3, 6)
    X = rng.normal(size=(n + 100, d))
    y = np.sin(2 * X[:n, 0]) + 0.3 * rng.normal(size=n)
    K = (X.astype(np.longdouble) @ X[:n].T + 1) ** degree
    alpha = float(K.diagonal().max()) * 10 ** rng.uniform(-10, -7)
    A, coef = K[:n] + alpha * np.eye(n), np.zeros(n, np.longdouble)
    factors = lu_factor(np.float64(A))
    for _ in range(5):
        coef += lu_solve(factors, np.float64(y - A @ coef))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = KernelRidge(alpha, kernel="poly", gamma=1, degree=degree).fit(X[:n], y)
    assert abs(model.predict(X) - K @ coef).max() < 1e-4 * y.std()
    assert not caught or alpha < 1e-9 * K.diagonal().max()
    assert model.dual_gap_ != pytest.approx(model.tol * model.objective_ / 2, rel=1e-6)


def test_rounding_does_not_cost_landmarks():
    K, y = spoiled("moons", 4)
    with pytest.warns(UserWarning, match="diagonal"):
        assert len(KLR("precomputed", n_components=100).fit(K, y).support_) == 100
    with warnings.catch_warnings(action="error"):
        model = KLR("precomputed", n_components=100).fit(*spoiled("moons", "float32"))
    assert len(model.support_) == 100
