"""Kernel ridge regression, against scikit-learn's."""

import numpy as np
import pytest
import reference
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

from klr_fast import KernelRidge, KernelRidgeCV


def problem(n=400, d=4):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n + 100, d))
    Y = np.column_stack([np.sin(5 * X[:n, 0]), X[:n, -1] ** 2, X[:n].sum(axis=1)])
    return X[:n], Y + 0.2 * rng.normal(size=Y.shape), X[n:]


def check_against_scikit_learn(X, y, X_new, weight=None, **params):
    ours = KernelRidge(**params).fit(X, y, weight)
    theirs = kernel_ridge.KernelRidge(**params).fit(X, y, weight)
    got, expected = ours.predict(X_new), theirs.predict(X_new)
    assert (ours.dual_coef_.shape, got.shape) == (theirs.dual_coef_.shape, expected.shape)
    assert np.all(abs(got - expected) <= 1e-4 * np.std(y, axis=0))
    return ours, theirs


def test_defaults_are_scikit_learns():
    assert kernel_ridge.KernelRidge().get_params().items() <= KernelRidge().get_params().items()


@pytest.mark.parametrize("alpha", [1e-6, 1e-2, 1, 1e3])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "laplacian", "poly", "cosine", "chi2"])
def test_predictions(kernel, alpha):
    X, Y, X_new = problem()
    check_against_scikit_learn(X, Y[:, 0], X_new, kernel=kernel, alpha=alpha, gamma=0.7)


@pytest.mark.parametrize("alpha", [0.1, np.array([1e-3, 10, 1e-3])])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "laplacian"])
def test_several_targets_with_weights(kernel, alpha):
    X, Y, X_new = problem()
    weight = np.random.default_rng(1).integers(0, 4, len(X))
    ours, theirs = check_against_scikit_learn(X, Y, X_new, weight, kernel=kernel, alpha=alpha)
    np.testing.assert_array_equal(ours.X_fit_, theirs.X_fit_)
    assert abs(ours.dual_coef_ - theirs.dual_coef_).max() < 1e-3 * abs(theirs.dual_coef_).max()


@pytest.mark.parametrize("kernel", ["linear", "rbf", "laplacian"])
@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e4), (np.array([1e-3, 1, 1e4]), 0)]
)
@pytest.mark.slow
def test_units_of_the_targets(kernel, scale, offset):
    X, Y, X_new = problem(600)
    check_against_scikit_learn(X, Y * scale + offset, X_new, kernel=kernel, alpha=0.1)


@pytest.mark.parametrize(
    ("n", "d", "kernel"), [(2200, 12, "rbf"), (40, 1500, "linear"), (1, 3, "rbf")]
)
@pytest.mark.slow
def test_shapes_of_data(n, d, kernel):
    X, Y, X_new = problem(n, d)
    ours = KernelRidge(0.1, kernel=kernel).fit(X, Y[:, :1]).predict(X_new)
    theirs = kernel_ridge.KernelRidge(0.1, kernel=kernel).fit(X, Y[:, :1]).predict(X_new)
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * Y[:, 0].std() + 1e-12, rtol=0)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_sparse_rows(kernel):
    X, Y, X_new = problem(100, 30)
    X, X_new = (sparse.csr_matrix(A * (A > 0.7)) for A in (X, X_new))
    check_against_scikit_learn(X, Y, X_new, kernel=kernel)


def test_a_function_takes_two_rows_and_kernel_params():
    def kernel(x, z, width):
        assert x.shape == z.shape == (4,)
        return np.exp(-np.sum((x - z) ** 2) / width)

    X, Y, X_new = problem(30)
    check_against_scikit_learn(X, Y, X_new, kernel=kernel, kernel_params={"width": 2})


def test_precomputed():
    X, Y, X_new = problem()
    K, K_new = reference.kernel("rbf", X, X), reference.kernel("rbf", X_new, X)
    ours, _ = check_against_scikit_learn(K, Y, K_new, kernel="precomputed")
    np.testing.assert_allclose(K_new @ ours.dual_coef_, ours.predict(K_new), atol=1e-10)


def test_the_intercept_is_not_penalised():
    X, Y, X_new = problem()
    y, K = Y[:, 0] + 50, reference.kernel("rbf", X, X, 3)
    a, ones = np.linalg.solve(K + np.eye(len(y)), np.column_stack([y, np.ones(len(y))])).T
    b = a.sum() / ones.sum()
    model = KernelRidge(kernel="rbf", gamma=3, fit_intercept=True).fit(X, y)
    expected = reference.kernel("rbf", X_new, X, 3) @ (a - b * ones) + b
    assert abs(model.predict(X_new) - expected).max() < 1e-4 * y.std()
    coef = a - b * ones
    assert model.objective_ == pytest.approx((coef @ coef + coef @ K @ coef) / 2, rel=1e-9)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_linear_kernel_is_ridge(fit_intercept):
    X, Y, _ = problem()
    X = X * [1, 1e4, 1e-2, 1] + [0, 5e4, 0, 2000]
    ours = KernelRidge(fit_intercept=fit_intercept).fit(X, Y)
    theirs = Ridge(fit_intercept=fit_intercept, solver="svd").fit(X, Y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, rtol=1e-4)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-5)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("value", [0.0, 0.1])
def test_constant_targets(value, fit_intercept):
    X, _, X_new = problem(50)
    y = np.full(50, value)
    got = KernelRidge(kernel="rbf", fit_intercept=fit_intercept).fit(X, y).predict(X_new)
    shrunk = kernel_ridge.KernelRidge(kernel="rbf").fit(X, y).predict(X_new)
    np.testing.assert_allclose(got, value if fit_intercept else shrunk, atol=1e-8)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("n", "d"), [(400, 4), (30, 200), (30, 1200)])
def test_no_penalty_is_least_squares_of_least_norm(n, d, form, fit_intercept):
    X, Y, X_new = problem(n, d)
    X, X_new = (np.column_stack([A * (A > 0.3), 2 * A[:, 0] * (A[:, 0] > 0.3)]) for A in (X, X_new))
    weight = 1.0 + np.arange(n) % 3
    ours = KernelRidge(0, fit_intercept=fit_intercept).fit(form(X), Y, weight)
    x, y = (np.average(A, 0, weight) * fit_intercept for A in (X, Y))
    root = np.sqrt(weight)[:, None]
    W = np.linalg.lstsq((X - x) * root, (Y - y) * root, rcond=1e-12)[0]
    np.testing.assert_allclose(ours.predict(X_new), (X_new - x) @ W + y, atol=1e-7)
    np.testing.assert_allclose(X.T @ ours.dual_coef_, W, atol=1e-7)
    squares = (((X - x) @ W + y - Y) ** 2).sum(axis=1) @ weight
    assert ours.objective_ == pytest.approx(squares / 2, abs=1e-12)


@pytest.mark.parametrize(("kernel", "gamma"), [("laplacian", 1), ("rbf", 8)])
@pytest.mark.slow
def test_no_penalty_interpolates_as_scikit_learn_does(kernel, gamma):
    X, Y, X_new = problem()
    check_against_scikit_learn(X, Y, X_new, kernel=kernel, gamma=gamma, alpha=0)
    check_against_scikit_learn(X, Y, X_new, kernel=kernel, gamma=gamma, alpha=np.array([1, 0, 2]))


def test_no_penalty_on_repeated_rows_landmarks_and_in_a_search():
    X, Y, X_new = problem(50)
    y, params = Y[:, 0], {"kernel": "laplacian", "gamma": 1}
    twice = KernelRidge(0, **params).fit(np.vstack([X, X]), np.append(y, y + 2))
    np.testing.assert_allclose(twice.predict(X), y + 1, atol=1e-9)
    few = KernelRidge(0, n_components=X[:9], **params).fit(X, y)
    K, K_new = (reference.kernel("laplacian", rows, X[:9]) for rows in (X, X_new))
    np.testing.assert_allclose(
        few.predict(X_new), K_new @ np.linalg.lstsq(K, y, None)[0], atol=1e-9
    )
    search = KernelRidgeCV([0, 1], kernel="laplacian", gammas=[1], fit_intercept=False).fit(X, y)
    theirs = GridSearchCV(kernel_ridge.KernelRidge(**params), {"alpha": [0, 1]}).fit(X, y)
    scores = (found.cv_results_["mean_test_score"] for found in (search, theirs))
    np.testing.assert_allclose(*scores, atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_no_penalty_beside_a_timestamp(form):
    X, Y, _ = problem()
    units, offset = np.array([1, 3e16, 1e-6, 1]), np.array([0, 1.7e18, 0, 0])
    plain, wild = (KernelRidge(0, fit_intercept=True) for _ in range(2))
    got = wild.fit(form(X * units + offset), Y).predict(X * units + offset)
    np.testing.assert_allclose(got, plain.fit(X, Y).predict(X), atol=1e-8)
    uneven = X * [1, 1e2, 1e4, 1]
    model = KernelRidge(0).fit(form(uneven), Y)
    np.testing.assert_allclose(uneven.T @ model.dual_coef_, model.coef_.T, atol=1e-9)
