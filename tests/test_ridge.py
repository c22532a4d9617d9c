"""Kernel ridge regression, against scikit-learn's."""

import numpy as np
import pytest
import reference
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.linear_model import Ridge

from klr_fast import KernelRidge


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
def test_units_of_the_targets(kernel, scale, offset):
    X, Y, X_new = problem(600)
    check_against_scikit_learn(X, Y * scale + offset, X_new, kernel=kernel, alpha=0.1)


@pytest.mark.parametrize(
    ("n", "d", "kernel"), [(2200, 12, "rbf"), (40, 1500, "linear"), (1, 3, "rbf")]
)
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
