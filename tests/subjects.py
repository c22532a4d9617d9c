"""Every public estimator and function in one shape, for tests that must hold for them all."""

from functools import partial

import numpy as np
import pytest
import reference
from sklearn.base import is_classifier
from sklearn.model_selection import KFold

import klr_fast

#: The classifiers without probabilities, and the names of their losses in `reference`.
MARGIN_LOSSES = {"KernelSVC": "squared_hinge"}
CLASSIFIERS = ["KernelLogisticRegression", *MARGIN_LOSSES, "KernelLogisticRegressionCV"]
LOGISTIC = [name for name in CLASSIFIERS if "Logistic" in name]
ESTIMATORS = [*CLASSIFIERS, "KernelRidge", "KernelRidgeCV"]
#: Each returns the RBF kernel matrix of X and Y.
FUNCTIONS = {
    "rbf_kernel": klr_fast.rbf_kernel,
    "pairwise_kernels": partial(klr_fast.pairwise_kernels, metric="rbf"),
    "kernel_matmul": lambda X, Y, **params: klr_fast.kernel_matmul(
        X, Y, np.eye(np.shape(Y)[0], dtype=np.float32), **params
    ),
}
TIGHT = 1e-9
every_estimator = pytest.mark.parametrize("name", ESTIMATORS)
every_classifier = pytest.mark.parametrize("name", CLASSIFIERS)
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def build(name, C=10.0, gamma="scale", kernel="rbf", **params):
    """An estimator whose loss has the weight C. A search gets a grid of that one cell."""
    penalty, value = ("alpha", 1 / C) if "Ridge" in name else ("C", C)
    if name.endswith("CV"):
        own = {f"{penalty}s": [value], "gammas": [gamma]}
        own["cv"] = KFold(2, shuffle=True, random_state=0)
        if "Ridge" in name:
            own["fit_intercept"] = False  # as the plain estimator has it
    else:
        own = {penalty: value, "gamma": gamma}
    return getattr(klr_fast, name)(kernel=kernel, **own | params)


def tolerances(name):
    """The default tol, and a tight one for KernelSVC, whose default says little of the scores."""
    return [{}, {"tol": TIGHT}] if name in MARGIN_LOSSES else [{}]


def answers(model, X):
    """The numbers that the model's promise is about."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X)
    return model.decision_function(X) if is_classifier(model) else model.predict(X)


def allowed_error(model, y, diagonal=1.0):
    """How far the model's answers may be from the optimum's, if no K(x, x) exceeds `diagonal`."""
    if not is_classifier(model):
        return 1e-4 * np.std(y)
    if hasattr(model, "predict_proba") or model.tol <= TIGHT:
        return 1e-3
    # The penalty makes |f - f*|^2 / 2 at most the gap. That bounds f(x) - f*(x), and the best
    # intercept moves no further than the training rows' values do.
    return 2 * np.sqrt(2 * (model.dual_gap_ + 1e-12 * model.objective_) * diagonal)


def hinge_objective(model, K, y, weight=None):
    """KernelSVC's objective from its coefficients, given the training rows' kernel matrix."""
    coef = np.zeros((len(y), len(model.intercept_)))
    coef[model.support_] = model.dual_coef_.T
    weight = 1.0 if weight is None else weight
    loss = MARGIN_LOSSES[type(model).__name__]
    return reference.objective(K, coef, model.intercept_, y, model.C, weight, loss)


def assert_hinge_promise(model, K, y, minimum, weight=None):
    """KernelSVC's objective is within tol of the minimum, and its gap bounds the excess."""
    excess, rounding = hinge_objective(model, K, y, weight) - minimum, 1e-12 * minimum
    assert -rounding <= excess <= model.tol * minimum + rounding
    assert excess <= model.dual_gap_ + rounding
    assert model.dual_gap_ <= model.tol * model.objective_


def assert_optimal(name, X, y, X_new, C=10.0, gamma=1.0, weight=None, **params):
    """Fit with the RBF kernel, and compare with a dense solver."""
    K, K_new = (reference.kernel("rbf", rows, X, gamma) for rows in (X, X_new))
    if "Ridge" in name:
        penalty = np.diag(np.ones(len(y)) / (C if weight is None else C * weight))
        expected = K_new @ np.linalg.solve(K + penalty, y)
    elif name in MARGIN_LOSSES:
        best = reference.newton(K, y, C, weight, loss=MARGIN_LOSSES[name])
        expected = best.scores(K_new).squeeze()
    else:
        expected = reference.newton(K, y, C, weight).proba(K_new)
    for tol in tolerances(name):
        model = build(name, C, gamma, **params | tol).fit(X, y, weight)
        assert abs(answers(model, X_new) - expected).max() <= allowed_error(model, y)
        if name in MARGIN_LOSSES and not tol:
            assert_hinge_promise(model, K, y, best.objective, weight)


def noisy_classes(n=60, d=3, n_classes=3, seed=0):
    """Rows, and labels that also serve ridge as targets."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n) % n_classes
    return rng.normal(size=(n, d)) + 1.5 * np.eye(d)[y % d], y
