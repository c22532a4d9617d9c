"""Valid data that is hard on floating point."""

import warnings

import numpy as np
import pytest
import reference
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from subjects import (
    LOGISTIC,
    MARGIN_LOSSES,
    allowed_error,
    answers,
    assert_optimal,
    build,
    every_classifier,
    every_estimator,
    every_function,
    noisy_classes,
    tolerances,
)

from klr_fast import kernel_matmul, pairwise_kernels


def far_rows(kind, n, d):
    """Rows at which |x|^2 - 2 x.z + |z|^2 cancels, and labels that follow their fine detail."""
    U = np.random.default_rng(0).uniform(size=(n, d))
    y = (U[:, 0] + np.random.default_rng(1).normal(0, 0.2, n) > 0.5) * 1
    apart = 1e6 * (np.arange(n) % 2)[:, None]
    forms = {
        "float32": np.float32(500 + U),
        "timestamps": 1.7e9 + U,
        "clusters": apart + U,
        "float32 clusters": np.float32(apart + U),
    }
    return forms[kind], y


far_kinds = pytest.mark.parametrize(
    "kind", ["float32", "timestamps", "clusters", "float32 clusters"]
)


@every_function
@far_kinds
@pytest.mark.parametrize("d", [2, 150])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("each", [False, True])
def test_kernels_far_from_the_origin(function, kind, d, form, each):
    X, gamma = far_rows(kind, 70, d)[0], (np.linspace(1, 5, d) if each else 3) / d
    given = form(X)
    allowed = 1e-4 if X.dtype == np.float32 else 1e-10
    if each and X.dtype == np.float64 and (kind == "clusters" or sparse.issparse(given)):
        # A gamma for each feature rounds every feature once, and these rows have no common origin.
        allowed = 2 * np.spacing(X.max())
    for other in (given, given.copy()):
        K = function(given, other, gamma=gamma)
        assert abs(K - reference.kernel("rbf", X, X, gamma)).max() < allowed
        assert K.max() == K.diagonal().min() == 1


@every_estimator
@far_kinds
@pytest.mark.parametrize("d", [2, 80])
def test_fits_far_from_the_origin(name, kind, d):
    X, y = far_rows(kind, 130, d)
    assert_optimal(name, X[:100], y[:100], X[100:], gamma=6 / d)


@far_kinds
@pytest.mark.slow
def test_float32_arithmetic_far_from_the_origin(kind):
    X, y = far_rows(kind, 2100, 12)
    model = build("KernelLogisticRegression", gamma=1.0).fit(X[:2000], y[:2000])
    # Rounding the rows of two distant clusters erases their detail, which the audit must notice.
    assert model.fit_info_["precision"] == ("float64" if kind == "clusters" else "float32")
    K = reference.large_kernel("rbf", X, X[:2000])
    best = reference.newton_cg(K[:2000], y[:2000], 10.0)
    assert abs(model.predict_proba(X) - best.proba(K)).max() < 1e-3


@pytest.mark.parametrize("name", ["rbf", "laplacian", "matern"])
@pytest.mark.parametrize("d", [2, 150, 3000])
@pytest.mark.parametrize(("size", "dtype"), [(1e200, np.float64), (1e30, np.float32)])
def test_distances_that_overflow(name, d, size, dtype):
    X, expected = np.zeros((20, d), dtype), np.eye(20)
    X[:, 0] = size * np.arange(20)
    for form in (np.asarray, sparse.csr_array):
        K = pairwise_kernels(form(X), form(X.copy()), name)
        np.testing.assert_allclose(K, expected, atol=1e-30)
        product = kernel_matmul(form(X), None, np.eye(20, dtype=dtype), name)
        np.testing.assert_allclose(product, expected, atol=1e-30)


@pytest.mark.parametrize("name", LOGISTIC)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("d", [20, 1300])
@pytest.mark.parametrize(("offset", "spread"), [(0, 1e3), (5e4, 2e4), (1.7e9, 1e7)])
@pytest.mark.slow
def test_linear_kernel_beside_an_unscaled_column(name, form, d, offset, spread):
    X, y = noisy_classes(100, d, n_classes=2)
    X[:, 1:] = X[:, 1:] > 2
    # From a spread of 1,000 on, the penalty on this column no longer matters.
    tame, wild = X.copy(), X.copy()
    tame[:, 0], wild[:, 0] = 1e3 * X[:, 0], offset + spread * X[:, 0]
    expected = reference.newton(tame[:70] @ tame[:70].T, y[:70], 1.0).proba(tame @ tame[:70].T)
    model = build(name, 1.0, kernel="linear").fit(form(wild[:70]), y[:70])
    assert abs(model.predict_proba(form(wild)) - expected).max() < 1e-3


def degenerate_rows(kind):
    X, y = noisy_classes(90)
    return y, {
        "duplicates": np.tile(X[:9], (10, 1)),
        "grid": np.linspace(0, 1, 90)[:, None],
        "constant column": np.column_stack([X, np.full(90, 7.1)]),
        "all constant": np.full((90, 3), 0.1),
        "all zero": np.zeros((90, 3)),
        "wide": noisy_classes(90, 1200)[0] / 40,
    }[kind]


@every_estimator
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind", ["duplicates", "grid", "constant column", "all constant", "all zero", "wide"]
)
def test_degenerate_rows(name, kind):
    y, X = degenerate_rows(kind)
    assert_optimal(name, X, y, X + 0.01)
    for kernel in ("rbf", "linear", "poly", "cosine"):
        model = build(name, kernel=kernel).fit(X, y)
        assert np.isfinite(answers(model, X)).all()
        assert model.dual_gap_ <= model.tol * model.objective_


@every_estimator
@pytest.mark.parametrize("separable", [True, False])
@pytest.mark.parametrize(
    "params",
    [
        *({"C": C, "gamma": gamma} for C in (1e-8, 1e8) for gamma in (1e-12, 1.0, 1e12)),
        {"C": 1e8, "kernel": "linear"},
        {"C": 1e8, "kernel": "poly", "degree": 6},
        {"tol": 1e-16},
        {"tol": 0},
    ],
    ids=str,
)
def test_extreme_parameters_converge_or_say_so(name, separable, params):
    X, y = noisy_classes(50, n_classes=2)
    X[:, 0] += 10 * y * separable
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        model = build(name, **params).fit(X, y)
    assert np.isfinite(answers(model, X)).all()
    assert model.n_iter_ < 10_000
    assert 0 <= model.dual_gap_ < np.inf
    if model.dual_gap_ > model.tol * model.objective_:
        message = str(caught[-1].message)
        assert f"gap of {model.dual_gap_ / model.objective_:.2g}" in message
        assert "raise tol" in message


@every_estimator
def test_max_iter_warns(name):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        build(name, max_iter=1, kernel="laplacian").fit(*noisy_classes(700, 10))


@every_estimator
@pytest.mark.parametrize(("n", "n_classes"), [(100, 3), (450, 2)])
@pytest.mark.parametrize("kind", ["twelve decades", "heavy opposites"])
@pytest.mark.slow
def test_uneven_weights(name, n, n_classes, kind):
    X, y = noisy_classes(n, n_classes=n_classes)
    weight = 10 ** np.random.default_rng(1).uniform(-6, 6, n)
    if kind == "heavy opposites":
        X[1], y[:2], weight = X[0], [0, 1], np.where(np.arange(n) < 2, 1e6, 1.0)
    assert_optimal(name, X, y, X, C=1.0, weight=weight)


@every_estimator
@pytest.mark.slow
def test_one_positive_in_a_thousand(name):
    X, y = noisy_classes(1000)[0], np.arange(1000) // 999
    # The one positive row must be in every training fold.
    folds = {"cv": [(np.arange(500, 1000), np.arange(500))]} if name.endswith("CV") else {}
    assert_optimal(name, X, y, X, **folds)


@pytest.mark.parametrize("name", LOGISTIC)
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_huge_scores(name, n_classes, dtype):
    X, y = noisy_classes(n_classes=n_classes)
    model, far = build(name, kernel="linear").fit(X, y), (X * 1000).astype(dtype)
    assert abs(model.decision_function(far)).max() > 1000
    proba, log_proba = model.predict_proba(far), model.predict_log_proba(far)
    assert np.isfinite(log_proba).all()
    np.testing.assert_allclose(np.exp(log_proba), proba, atol=1e-6)
    np.testing.assert_allclose(proba.sum(axis=1), 1, rtol=4 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(proba.argmax(axis=1), model.predict(far))


@every_estimator
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("n_components", [None, 60])
def test_whole_weights_are_repeated_rows(name, kernel, n_components):
    X, y = noisy_classes()
    counts = np.random.default_rng(1).integers(0, 4, len(y))
    X[counts == 0] *= 100
    X_new = noisy_classes(seed=1)[0]
    diagonal = 1.0 if kernel == "rbf" else np.square([*X[counts > 0], *X_new]).sum(axis=1).max()
    for tol in tolerances(name):
        params = {"kernel": kernel, "n_components": n_components} | tol
        weighted = build(name, **params).fit(X, y, counts)
        repeated = build(name, **params).fit(X.repeat(counts, axis=0), y.repeat(counts))
        assert kernel == "linear" or weighted.gamma_ == pytest.approx(repeated.gamma_, rel=1e-12)
        allowed = min(1e-4, allowed_error(repeated, y.repeat(counts)))
        if name in MARGIN_LOSSES and not tol:
            assert weighted.objective_ == pytest.approx(repeated.objective_, rel=1e-3)
            allowed = sum(allowed_error(model, y, diagonal) for model in (weighted, repeated))
        assert abs(answers(weighted, X_new) - answers(repeated, X_new)).max() <= allowed


@every_classifier
@pytest.mark.parametrize("n_classes", [3, 4])
@pytest.mark.parametrize("by_class_weight", [False, True])
def test_a_class_without_weight_keeps_its_column(name, n_classes, by_class_weight):
    X, y = noisy_classes(n_classes=n_classes)
    model = build(name, gamma=0.3, class_weight={1: 0} if by_class_weight else None)
    model.fit(X, y, None if by_class_weight else y != 1)
    dropped = build(name, gamma=0.3).fit(X[y != 1], y[y != 1])
    np.testing.assert_array_equal(model.classes_, np.arange(n_classes))
    np.testing.assert_array_equal(model.predict(X), dropped.predict(X))
    if name in LOGISTIC:
        expected = np.insert(dropped.predict_proba(X), 1, 0, axis=1)
        np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)
        assert np.isfinite(model.predict_log_proba(X)).all()


@every_estimator
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize("d", [3, 200])
def test_one_row_alone_and_in_a_batch(name, kernel, d):
    X, y = noisy_classes(100, d)
    model, X_new = build(name, kernel=kernel).fit(X, y), noisy_classes(300, d, seed=1)[0]
    X_new[0] = 1e7  # an outlier must not blur its neighbours
    alone = np.concatenate([answers(model, row[None]) for row in X_new[1::50]])
    np.testing.assert_allclose(alone, answers(model, X_new)[1::50], atol=1e-9)


@every_function
@pytest.mark.parametrize("d", [3, 200])
@pytest.mark.parametrize("each", [False, True])
def test_one_row_of_a_kernel_matrix(function, d, each):
    X, gamma = noisy_classes(100, d)[0], np.full(d, 1 / d) if each else 1 / d
    X[0] = 1e20  # a common code for a missing value
    expected = reference.kernel("rbf", X, X, gamma)
    np.testing.assert_allclose(function(X, X, gamma=gamma), expected, atol=1e-12)
    np.testing.assert_allclose(function(X[5:6], X, gamma=gamma), expected[5:6], atol=1e-12)


@every_estimator
@pytest.mark.parametrize("gamma", [0.3, np.array([0.3, 0.1, 1.0])], ids=["one", "each"])
@pytest.mark.parametrize("row", [0, 30])
def test_an_outlier_among_the_training_rows(name, gamma, row):
    X, y = noisy_classes()
    X[row] = 1e20
    assert_optimal(name, X, y, X, gamma=gamma)


@every_estimator
def test_a_column_that_is_mostly_a_huge_filler(name):
    """Centring on the median would round the real values away."""
    X, y = noisy_classes(90, 20)
    X[np.arange(90) % 3 > 0, 19] = 1e20
    assert_optimal(name, X, y, X, gamma=0.05)


@pytest.mark.parametrize("name", LOGISTIC)
def test_new_rows_when_training_probabilities_are_saturated(name):
    """On wide, sparse counts the training rows settle long before the others."""
    X = (np.random.default_rng(0).uniform(size=(330, 1100)) < 0.04) * 100.0
    y, K = np.arange(30) % 2, X @ X[:30].T
    model = build(name, kernel="linear").fit(sparse.csr_array(X[:30]), y)
    assert abs(model.predict_proba(X) - reference.newton(K[:30], y, 10.0).proba(K)).max() < 1e-3
