"""Every kernel, by every way in: the functions and the estimators, dense and sparse."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import reference
from scipy import sparse
from sklearn.metrics import pairwise
from sklearn.model_selection import cross_val_predict

from klr_fast import (
    KLR,
    KernelLogisticRegressionCV,
    KernelRidge,
    KernelRidgeCV,
    KernelSVC,
    kernel_matmul,
    pairwise_kernels,
    rbf_kernel,
)

EACH = np.array([3.0, 0.2, 0.0, 1.0])
COMPILED = [
    ("rbf", {"gamma": 0.7}),
    ("rbf", {"gamma": EACH}),
    ("laplacian", {"gamma": 0.7}),
    ("laplacian", {"gamma": EACH}),
    ("matern", {"gamma": 0.7, "nu": 0.5}),
    ("matern", {"gamma": EACH, "nu": 1.5}),
    ("matern", {"gamma": 0.7, "nu": 2.5}),
    ("linear", {}),
    ("poly", {"gamma": 0.7, "degree": 4, "coef0": 0.5}),
    ("sobolev", {}),
]
every_kernel = pytest.mark.parametrize(("name", "params"), COMPILED)


def rows(n, d=4, seed=0):
    X = np.random.default_rng(seed).uniform(size=(n, d))
    return X * (X > 0.25)


def labelled(n=90):
    X = rows(n)
    signal = X[:, 0] + X[:, 1] ** 2 + np.random.default_rng(2).normal(0, 0.2, n)
    return X, np.digitize(signal, [0.6, 1.1]), rows(30, seed=1)


@every_kernel
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize("left", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("right", [np.asarray, sparse.coo_array])
def test_functions_follow_the_formula(name, params, dtype, rtol, left, right):
    X, Y, V = (A.astype(dtype) for A in (rows(67), rows(131, seed=1), rows(131, 3, seed=2)))
    K = reference.kernel(name, X, Y, **params)
    for got, expected in [
        (pairwise_kernels(left(X), right(Y), name, **params), K),
        (pairwise_kernels(left(X), metric=name, **params), reference.kernel(name, X, X, **params)),
        (kernel_matmul(left(X), right(Y), V, name, **params), K @ V),
        (kernel_matmul(left(X[:1]), right(Y), V[:, 0], name, **params), K[:1] @ V[:, 0]),
    ]:
        assert (got.dtype, got.shape) == (dtype, expected.shape)
        np.testing.assert_allclose(got, expected, rtol=rtol)


@pytest.mark.parametrize("name", sorted(pairwise.kernel_metrics()))
@pytest.mark.parametrize(("n", "d"), [(40, 3), (600, 120)])
def test_names_and_defaults_are_scikit_learns(name, n, d):
    X, Y = rows(n, d), rows(9, d, seed=1)
    for other in (None, Y):
        K = pairwise.pairwise_kernels(X, other, name)
        np.testing.assert_allclose(pairwise_kernels(X, other, name), K, rtol=1e-10, atol=1e-13)
    np.testing.assert_allclose(kernel_matmul(X, Y, Y[:, :2], name), K @ Y[:, :2], rtol=1e-10)


def test_rbf_kernel_is_a_drop_in():
    X, Y = rows(20), rows(7, seed=1)
    for args in [(X,), (X, Y), (X, Y, 0.3), (X, None, 2), (X, Y, 0)]:
        np.testing.assert_allclose(rbf_kernel(*args), pairwise.rbf_kernel(*args), rtol=1e-12)


def test_a_negative_zero_is_a_gamma_of_zero():
    np.testing.assert_array_equal(rbf_kernel(np.eye(5), gamma=-0.0), np.ones((5, 5)))


def test_parameters_of_the_functions():
    X = rows(10)
    with pytest.raises(TypeError, match="degree"):
        pairwise_kernels(X, metric="rbf", degree=2)
    filtered = pairwise_kernels(X, metric="rbf", degree=2, gamma=2, filter_params=True)
    np.testing.assert_array_equal(filtered, rbf_kernel(X, gamma=2))
    fractional = pairwise_kernels(X, metric="poly", degree=1.5)
    np.testing.assert_allclose(fractional, pairwise.polynomial_kernel(X, degree=1.5))
    by_rows = pairwise_kernels(X, metric=lambda x, z, c: c * x @ z, c=2)
    np.testing.assert_allclose(by_rows, 2 * X @ X.T)
    by_blocks = kernel_matmul(X, None, X, lambda A, B, c: c * A @ B.T, c=2)
    np.testing.assert_allclose(by_blocks, 2 * X @ X.T @ X)


@every_kernel
@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix])
@pytest.mark.slow
def test_estimators_reach_the_optimum(name, params, form):
    X, y, X_new = labelled()
    K, K_new = reference.kernel(name, X, X, **params), reference.kernel(name, X_new, X, **params)
    given = {key: value for key, value in params.items() if key != "nu"}
    given |= {"kernel": name, "kernel_params": {"nu": params["nu"]} if "nu" in params else None}
    hinge = reference.newton(K, y, 1.0, loss="squared_hinge").scores(K_new)
    ridge = K_new @ np.linalg.solve(K + np.eye(len(y)), y)
    for model, method, expected, allowed in [
        (KLR(**given), "predict_proba", reference.newton(K, y, 10.0).proba(K_new), 1e-3),
        (KernelSVC(tol=1e-10, **given), "decision_function", hinge, 1e-4),
        (KernelRidge(**given), "predict", ridge, 1e-4 * y.std()),
    ]:
        predict = getattr(model.fit(form(X), y), method)
        assert abs(predict(X_new) - expected).max() < allowed
        assert abs(predict(sparse.csr_array(X_new)) - expected).max() < allowed
        assert hasattr(model, "coef_") == (name == "linear")


@pytest.mark.parametrize("name", ["rbf", "laplacian", "poly", "linear", "cosine", "chi2"])
def test_scikit_learns_functions_stand_for_their_names(name):
    X, y, X_new = labelled()
    function, params = pairwise.kernel_metrics()[name], {"gamma": 1.8, "degree": 2}
    got = KLR(function, **params).fit(X, y).predict_proba(X_new)
    np.testing.assert_array_equal(got, KLR(name, **params).fit(X, y).predict_proba(X_new))
    K = pairwise.pairwise_kernels(np.vstack([X, X_new]), X, name, filter_params=True, **params)
    assert abs(got - reference.newton(K[: len(X)], y, 10.0).proba(K[len(X) :])).max() < 1e-3


def test_our_own_rbf_kernel_receives_gamma():
    X, y, _ = labelled()
    assert KLR(rbf_kernel, gamma=1.8).fit(X, y).gamma_ == 1.8


@pytest.mark.parametrize("n", [90, 600])
def test_a_function_of_two_blocks(n):
    X, y, X_new = labelled(n)
    model = KLR(partial(reference.kernel, "laplacian"), kernel_params={"gamma": 2}).fit(X, y)
    named = KLR("laplacian", gamma=2, tol=1e-10).fit(X, y)
    assert abs(model.predict_proba(X_new) - named.predict_proba(X_new)).max() < 1e-3


@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize(
    ("model", "method"),
    [(KLR, "predict_proba"), (KernelSVC, "decision_function"), (KernelRidge, "predict")],
)
def test_precomputed_inside_cross_validation(model, method, form):
    X, y, _ = labelled()
    K = form(reference.kernel("rbf", X, X, 2))
    got = cross_val_predict(model(kernel="precomputed"), K, y, cv=3, method=method)
    expected = cross_val_predict(model(kernel="rbf", gamma=2), X, y, cv=3, method=method)
    assert abs(got - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("search", "name"), [(KernelLogisticRegressionCV, "Cs"), (KernelRidgeCV, "alphas")]
)
def test_precomputed_in_the_searches(search, name):
    X, y, _ = labelled()
    got = search(kernel="precomputed", **{name: [1, 10]}).fit(reference.kernel("rbf", X, X, 2), y)
    assert got.best_score_ == pytest.approx(
        search(gammas=[2], **{name: [1, 10]}).fit(X, y).best_score_, abs=1e-3
    )


@pytest.mark.parametrize(
    "model", [KLR, KernelSVC, KernelRidge, KernelLogisticRegressionCV, KernelRidgeCV]
)
@pytest.mark.parametrize("kernel", ["sigmoid", "additive_chi2", pairwise.sigmoid_kernel])
def test_estimators_refuse_indefinite_kernels(model, kernel):
    with pytest.raises(ValueError, match="not positive semi-definite"):
        model(kernel=kernel).fit(*labelled()[:2])


def test_sobolev_kernel_needs_the_unit_cube():
    X, y, _ = labelled()
    for call in (KLR("sobolev").fit(X, y).predict, partial(KernelRidge(kernel="sobolev").fit, y=y)):
        with pytest.raises(ValueError, match=r"MinMaxScaler\(clip=True\)"):
            call(X + 0.5)


@pytest.mark.parametrize("name", ["rbf", "laplacian", "matern", "poly", "linear", "cosine"])
@pytest.mark.slow
def test_very_wide_sparse_rows_are_never_made_dense(name):
    """Dense, these rows would take 640 MB. Their few used columns give the same kernel."""
    narrow = rows(400, 40)
    narrow *= narrow > 0.8
    y, part = (
        (narrow[:, :20].sum(axis=1) > narrow[:, 20:].sum(axis=1)) * 1,
        sparse.csr_array(narrow),
    )
    wide = sparse.csr_array((part.data, part.indices * 5000, part.indptr), (400, 200_000))
    params = {} if name in ("linear", "cosine") else {"gamma": 0.1}

    def results(X):
        yield pairwise_kernels(X, X[:9], name, **params)
        yield kernel_matmul(X, X, y, name, **params)
        yield KLR(name, **params).fit(X, y).predict_proba(X)
        yield KernelSVC(name, tol=1e-8, **params).fit(X, y).decision_function(X)
        yield KernelRidge(kernel=name, **params).fit(X, y).predict(X)

    tracemalloc.start()
    try:
        from_wide, peak = list(results(wide)), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200e6
    for got, expected in zip(from_wide, results(narrow), strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-3)
