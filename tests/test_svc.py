"""The squared-hinge SVM, against a dense Newton solver and against liblinear."""

import numpy as np
import pytest
import reference
from sklearn.svm import SVC, LinearSVC
from test_exactness import gram, overlapping_classes

from klr_fast import KernelSVC


@pytest.mark.parametrize("C", [0.01, 1, 100])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("n", "n_classes", "weighted"), [(450, 2, False), (120, 4, True)])
@pytest.mark.slow
def test_reaches_the_optimum(n, n_classes, weighted, fit_intercept, C):
    X, y, X_new = overlapping_classes(n, 6, n_classes)
    weight = np.random.default_rng(1).lognormal(size=n) if weighted else None
    best = reference.newton(gram(X, X, 0.2), y, C, weight, fit_intercept, "squared_hinge")
    expected = best.scores(gram(X_new, X, 0.2)).squeeze()
    for tol, allowed in [(1e-3, 0.05), (1e-10, 1e-4)]:
        model = KernelSVC(C=C, gamma=0.2, tol=tol, fit_intercept=fit_intercept).fit(X, y, weight)
        assert abs(model.decision_function(X_new) - expected).max() < allowed
        rounding = 1e-12 * best.objective
        assert -rounding <= model.objective_ - best.objective <= model.dual_gap_ + rounding
        assert model.dual_gap_ <= tol * model.objective_


@pytest.mark.slow
def test_enough_rows_for_float32():
    X, y, X_new = overlapping_classes(2100, 20, 2)
    best = reference.newton(gram(X, X, 0.04), y, 1.0, loss="squared_hinge")
    model = KernelSVC(gamma=0.04).fit(X, y)
    assert model.objective_ - best.objective <= model.dual_gap_ <= 1e-3 * model.objective_
    assert (
        abs(model.decision_function(X_new) - best.scores(gram(X_new, X, 0.04))[:, 0]).max() < 0.05
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_linear_kernel_is_linear_svc(n_classes):
    X, y, _ = overlapping_classes(200, 5, n_classes)
    ours = KernelSVC("linear", fit_intercept=False, tol=1e-10).fit(X, y)
    theirs = LinearSVC(fit_intercept=False, dual=False, tol=1e-10).fit(X, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-5)


def test_defaults_and_accuracy_are_those_of_svc():
    for name in ("C", "kernel", "gamma", "degree", "coef0", "tol", "max_iter", "class_weight"):
        assert getattr(KernelSVC(), name) == getattr(SVC(), name)
    X, y, _ = overlapping_classes(900, 6, 3)
    ours, theirs = (m.fit(X[:400], y[:400]).score(X[400:], y[400:]) for m in (KernelSVC(), SVC()))
    assert ours > theirs - 0.02
    assert not hasattr(KernelSVC(), "predict_proba")
