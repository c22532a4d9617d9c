"""The promise of kernel logistic regression, against a dense Newton solver."""

import warnings

import numpy as np
import pytest
import reference
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from klr_fast import KernelLogisticRegression


def overlapping_classes(n, d, n_classes, seed=0):
    """Training rows, their labels, and new rows from the same distribution."""
    rng = np.random.default_rng(seed)
    y = np.arange(n + 300) % n_classes
    X = rng.normal(size=(n_classes, d))[y] * 1.5 / d**0.25 + rng.normal(size=(len(y), d))
    return X[:n], y[:n], X[n:]


def scale_gamma(X, weight):
    mean = np.average(X.mean(axis=1), weights=weight)
    return 1 / np.average(((X - mean) ** 2).sum(axis=1), weights=weight)


def gram(X, Y, gamma):
    parts = np.array_split(X, 1 + len(X) // 100)
    return np.vstack([reference.kernel("rbf", part, Y, gamma) for part in parts])


def check_promise(X, y, X_new, C, gamma, weight=None, tols=(1e-6, 1e-12), fit_intercept=True):
    K, K_new = gram(X, X, gamma), gram(X_new, X, gamma)
    best = reference.newton(K, y, C, weight, fit_intercept)
    total_weight = len(y) if weight is None else weight.sum()
    for tol in tols:
        model = KernelLogisticRegression(C=C, gamma=gamma, tol=tol, fit_intercept=fit_intercept)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            model.fit(X, y, weight)
        error = abs(model.predict_proba(X_new) - best.proba(K_new)).max()
        assert error <= {1e-6: 1e-3, 1e-12: 1e-5}[tol]

        coef, K_fit = model.dual_coef_.T, gram(model.X_fit_, model.X_fit_, gamma)
        scores = gram(X, model.X_fit_, gamma) @ coef + model.intercept_
        loss = np.sum((1 if weight is None else weight) * reference.losses("log", scores, y)[0])
        value = C * loss + np.vdot(coef, K_fit @ coef) / 2
        # The reference rounds each row's softmax at 1, and each sum at its largest terms.
        sizes = value + C * total_weight + np.vdot(abs(coef), K_fit @ abs(coef))
        rounding = np.finfo(float).eps * sizes
        assert value - best.objective <= model.dual_gap_ + rounding
        assert model.objective_ - best.objective <= model.dual_gap_ + rounding
        assert 0 <= model.dual_gap_ <= max(tol * model.objective_, rounding)
        assert bool(caught) == (model.dual_gap_ > tol * model.objective_)
        assert abs(model.objective_ - value) <= tol * value + rounding


@pytest.mark.parametrize("C", [1e-2, 10, 1e3, 1e5])
@pytest.mark.parametrize("factor", [0.01, 1, 50])
@pytest.mark.parametrize(
    ("n", "d", "n_classes", "weighted"),
    [(450, 2, 2, True), (450, 10, 2, False), (150, 4, 3, False), (60, 3, 10, True)],
)
def test_probabilities_and_gap(n, d, n_classes, weighted, factor, C):
    X, y, X_new = overlapping_classes(n, d, n_classes)
    weight = np.random.default_rng(1).lognormal(size=n) if weighted else None
    check_promise(X, y, X_new, C, factor * scale_gamma(X, weight), weight)


@pytest.mark.parametrize("C", [1, 1e4])
@pytest.mark.slow
def test_softmax_on_more_rows_than_pivots(C):
    X, y, X_new = overlapping_classes(400, 12, 3)
    check_promise(X, y, X_new, C, scale_gamma(X, None))


@pytest.mark.parametrize(
    ("n", "d", "C", "factor", "weighted"),
    [
        (2100, 20, 10, 1, False),
        (2200, 8, 100, 5, True),
        (2050, 30, 0.1, 1, False),
        (2100, 10, 100, 1, False),
    ],
)
@pytest.mark.slow
def test_enough_rows_for_float32(n, d, C, factor, weighted):
    X, y, X_new = overlapping_classes(n, d, 2)
    weight = np.random.default_rng(1).uniform(0.2, 3, n) if weighted else None
    check_promise(X + 100, y, X_new + 100, C, factor * scale_gamma(X, weight), weight, [1e-6])


@pytest.mark.parametrize("seed", [1, 20, 23])
@pytest.mark.slow
def test_noisy_labels_under_a_smooth_kernel(seed):
    """Large coefficients meet small pivots, which in float32 would spoil the outlying new rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(6000, 3))
    y = (X[:, 0] + 2 * rng.normal(size=6000) > 0).astype(int)
    check_promise(X[:2000], y[:2000], X[2000:], 150, 0.3, tols=[1e-6])


@pytest.mark.parametrize("seed", [3, 6])
@pytest.mark.slow
def test_new_rows_far_from_a_tight_cloud(seed):
    """The training rows hardly show a change of the model that the new rows do."""
    rng = np.random.default_rng(seed)
    X, y = 0.02 * rng.normal(size=(2500, 50)), rng.integers(2, size=2000)
    X[:6] += 3
    X_new = rng.normal(size=(500, 50)) * rng.uniform(0, 3, (500, 1))
    check_promise(X[:2000], y, X_new, 100, 0.002, tols=[1e-6])


@pytest.mark.parametrize("n_classes", [2, 4])
def test_without_intercept(n_classes):
    check_promise(*overlapping_classes(120, 5, n_classes), 100, 0.2, fit_intercept=False)


@pytest.mark.parametrize("C", [1, 1e5])
def test_smooth_problem(C):
    X, y = make_moons(900, noise=0.25, random_state=0)
    check_promise(X[:600], y[:600], X[600:], C, 1.0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("max_iter", [1, 3, 8])
@pytest.mark.parametrize(("n", "n_classes"), [(450, 2), (100, 3)])
@pytest.mark.slow
def test_gap_of_an_unfinished_fit_is_a_bound_too(n, n_classes, max_iter):
    X, y, _ = overlapping_classes(n, 6, n_classes)
    model = KernelLogisticRegression(C=100, gamma=0.2, max_iter=max_iter).fit(X, y)
    best = reference.newton(gram(X, X, 0.2), y, 100)
    assert 0 < model.objective_ - best.objective <= model.dual_gap_ + 1e-12 * best.objective


def test_scale_is_weighted_and_auto_is_not():
    X, y, _ = overlapping_classes(50, 3, 2)
    weight = np.random.default_rng(1).lognormal(size=50)
    for given in (None, weight):
        model = KernelLogisticRegression().fit(X, y, given)
        assert model.gamma_ == pytest.approx(scale_gamma(X, given), rel=1e-12)
    assert KernelLogisticRegression(gamma="auto").fit(X, y, weight).gamma_ == 1 / 3


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 2: 0.1}])
def test_class_weight_multiplies_sample_weight(class_weight):
    X, y, X_new = overlapping_classes(90, 3, 3)
    weight = np.random.default_rng(1).lognormal(size=90) * (1 + 3 * y)
    balanced = weight.sum() / (3 * np.bincount(y, weight))
    factors = balanced if class_weight == "balanced" else np.array([5, 1, 0.1])
    model = KernelLogisticRegression(gamma=0.3, class_weight=class_weight).fit(X, y, weight)
    best = reference.newton(gram(X, X, 0.3), y, 10, weight * factors[y])
    assert abs(model.predict_proba(X_new) - best.proba(gram(X_new, X, 0.3))).max() < 1e-3


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_linear_kernel_is_logistic_regression(n_classes, fit_intercept):
    X, y, X_new = overlapping_classes(300, 5, n_classes)
    shared = {"C": 2.0, "fit_intercept": fit_intercept}
    ours = KernelLogisticRegression("linear", **shared).fit(X + 3, y)
    theirs = LogisticRegression(solver="newton-cg", tol=1e-10, **shared).fit(X + 3, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    assert abs(ours.predict_proba(X_new + 3) - theirs.predict_proba(X_new + 3)).max() < 1e-4
