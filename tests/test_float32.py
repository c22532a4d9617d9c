"""Fits that run in float32, against an independent solver; and the constants of their audit."""

import numpy as np
import pytest
import reference
from sklearn.model_selection import KFold
from test_exactness import overlapping_classes

from klr_fast import KernelLogisticRegression, KernelLogisticRegressionCV, KernelSVC
from klr_fast._solver import accuracy
from klr_fast._solver.routes.exact import audit


@pytest.mark.parametrize("loss", ["log", "squared_hinge"])
@pytest.mark.parametrize(("n_classes", "fit_intercept"), [(2, True), (3, False), (4, True)])
@pytest.mark.parametrize("d", [1, 6], ids=["low rank", "full rank"])
def test_the_two_references_agree(loss, n_classes, fit_intercept, d):
    X, y, X_new = overlapping_classes(220 if n_classes == 2 else 60, d, n_classes)
    weight = np.random.default_rng(1).lognormal(size=len(y))
    K, K_new = (reference.kernel("rbf", rows, X, 0.2) for rows in (X, X_new))
    dense = reference.newton(K, y, 30, weight, fit_intercept, loss)
    wrong = dense.coef + 0.1, dense.intercept + 1
    for start in (None, wrong):
        quick = reference.newton_cg(K, y, 30, weight, fit_intercept, loss, start)
        assert quick.objective == pytest.approx(dense.objective, rel=1e-11)
        assert abs(quick.scores(K_new) - dense.scores(K_new)).max() < 2e-5


@pytest.mark.parametrize("name", ["rbf", "laplacian", "matern"])
def test_the_two_kernel_formulas_agree(name):
    X, _, Y = overlapping_classes(20, 3, 2)
    quick, plain = reference.large_kernel(name, X, Y, 0.3), reference.kernel(name, X, Y, 0.3)
    np.testing.assert_allclose(quick, plain, rtol=1e-12)


def check_model(model, X, y, X_new, weight=None):
    """Check all that a fitted model promises."""
    assert (model.fit_info_["precision"], model.fit_info_["status"]) == ("float32", "converged")
    loss = "squared_hinge" if isinstance(model, KernelSVC) else "log"
    params = {"gamma": model.gamma_} | (model.kernel_params or {})
    K = reference.large_kernel(model.kernel, np.vstack([X, X_new]), X, **params)
    K_fit, weight = K[: len(y)], np.ones(len(y)) if weight is None else weight
    coef = np.zeros((len(y), len(model.intercept_)))
    coef[model.support_] = model.dual_coef_.T
    # Starting at the model only saves time: the reference certifies its own answer.
    start = coef, model.intercept_
    best = reference.newton_cg(K_fit, y, model.C, weight, model.fit_intercept, loss, start)

    value = reference.objective(K_fit, *start, y, model.C, weight, loss)
    assert 0 <= value - best.objective <= model.dual_gap_ <= model.tol * model.objective_
    assert model.objective_ - best.objective <= model.dual_gap_
    assert abs(model.objective_ - value) <= model.tol * value
    rows = np.vstack([X, X_new])
    if loss == "log":
        assert abs(model.predict_proba(rows) - best.proba(K)).max() <= 1e-3
    else:
        # The gap bounds |f - f*|^2 / 2, and K(x, x) is 1.
        change = model.decision_function(rows) - model.intercept_ - K @ best.coef
        assert abs(change).max() <= np.sqrt(2 * model.dual_gap_)


@pytest.mark.parametrize(
    ("model", "d", "n_classes", "weighted"),
    [
        (KernelLogisticRegression(C=10), 20, 3, False),
        (KernelLogisticRegression(C=10), 6, 10, False),
        (KernelLogisticRegression(C=30), 4, 4, True),
        (KernelLogisticRegression("laplacian", C=3, gamma=0.1), 8, 3, True),
        (KernelLogisticRegression("matern", C=10, fit_intercept=False), 5, 5, False),
        (KernelSVC(), 8, 5, True),
        (KernelSVC("matern", C=3, kernel_params={"nu": 2.5}, tol=1e-6), 5, 3, False),
    ],
    ids=["rbf", "ten classes", "smooth", "laplacian", "matern", "hinge", "tight hinge"],
)
@pytest.mark.slow
def test_multiclass_fits(model, d, n_classes, weighted):
    X, y, X_new = overlapping_classes(2000, d, n_classes)
    weight = np.random.default_rng(1).lognormal(size=len(y)) if weighted else None
    check_model(model.fit(X, y, weight), X, y, X_new, weight)


@pytest.mark.slow
def test_the_folds_of_a_multiclass_search():
    X, y, _ = overlapping_classes(2000, 10, 3)
    weight = np.random.default_rng(1).uniform(0.2, 3, len(y))
    splits, Cs, seen = list(KFold(2).split(X)), [1.0, 30.0], []

    def scorer(model, X_test, y_test, sample_weight=None):
        seen.append((model, X_test, model.predict_proba(X_test)))
        return 0.0

    KernelLogisticRegressionCV(Cs=Cs, gammas=[0.1], cv=splits, scoring=scorer).fit(X, y, weight)
    assert sorted(model.C for model, _, _ in seen) == sorted(2 * Cs)
    for model, X_test, proba in seen:
        assert model.fit_info_["precision"] == "float32"
        (train,) = (train for train, test in splits if np.array_equal(X[test], X_test))
        K, K_test = (
            reference.large_kernel("rbf", rows, X[train], 0.1) for rows in (X[train], X_test)
        )
        best = reference.newton_cg(K, y[train], model.C, weight[train])
        assert abs(proba - best.proba(K_test)).max() <= 1e-3

        K_centres = reference.large_kernel("rbf", X, model.X_fit_, 0.1)
        values = K_centres @ model.dual_coef_.T
        loss = reference.losses("log", values[train] + model.intercept_, y[train])[0]
        penalty = np.vdot(model.dual_coef_.T, values[model.support_]) / 2
        excess = model.C * weight[train] @ loss + penalty - best.objective
        assert 0 <= excess <= model.dual_gap_ <= model.tol * model.objective_


@pytest.fixture(scope="module")
def check():
    # The tests of a wheel run without the repository's tools.
    return pytest.importorskip("tools.check_float32")


@pytest.fixture(scope="module")
def findings(check):
    """The problems of the long run that came closest to each constant."""
    seeds = [50, 55, 135, 206, 227, 321, 331, 342, 355, 415, 661, 707, 739, 1125]
    return [found for seed in seeds if (found := check.measure(seed))]


@pytest.mark.slow
def test_the_constants_of_the_audit_hold(check, findings):
    assert check.report(findings)


@pytest.mark.parametrize(
    ("module", "name", "factor"),
    [
        (audit, "_CEILING", 0.005),
        (audit, "_MAGNIFIED", 0.1),
        (audit, "_PRODUCT_UNITS", 0.05),
        (audit, "_HARMLESS", 30),
        (audit, "_TRUSTED", 30),
        (accuracy, "FLOAT32_NORM", 3),
    ],
)
@pytest.mark.slow
def test_the_check_refuses_a_lax_constant(check, findings, monkeypatch, module, name, factor):
    """The factors leave room for machines whose rounding is kinder to these seeds."""
    monkeypatch.setattr(module, name, factor * getattr(module, name))
    assert check.worst(findings)[name][0].share > 1
    assert not check.report(findings)
