"""Every public estimator and function in one shape, for tests that must hold for them all."""

from functools import partial

import numpy as np
import pytest
import reference
from sklearn.base import is_classifier
from sklearn.model_selection import KFold

import klr_fast

CLASSIFIERS = ["KernelLogisticRegression", "KernelSVC", "KernelLogisticRegressionCV"]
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
    if name == "KernelSVC":
        own["tol"] = 1e-9  # its default promises the objective only, not the scores
    return getattr(klr_fast, name)(kernel=kernel, **own | params)


def answers(model, X):
    """The numbers that the model's promise is about."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X)
    return model.decision_function(X) if is_classifier(model) else model.predict(X)


def assert_optimal(name, X, y, X_new, C=10.0, gamma=1.0, weight=None, **params):
    """Fit with the RBF kernel, and compare with a dense solver."""
    K, K_new = (reference.kernel("rbf", rows, X, gamma) for rows in (X, X_new))
    got = answers(build(name, C, gamma, **params).fit(X, y, weight), X_new)
    if "Ridge" in name:
        penalty = np.diag(np.ones(len(y)) / (C if weight is None else C * weight))
        assert abs(got - K_new @ np.linalg.solve(K + penalty, y)).max() <= 1e-4 * y.std()
    elif name == "KernelSVC":
        best = reference.newton(K, y, C, weight, loss="squared_hinge")
        assert abs(got - best.scores(K_new).squeeze()).max() <= 1e-3
    else:
        assert abs(got - reference.newton(K, y, C, weight).proba(K_new)).max() <= 1e-3


def noisy_classes(n=60, d=3, n_classes=3, seed=0):
    """Rows, and labels that also serve ridge as targets."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n) % n_classes
    return rng.normal(size=(n, d)) + 1.5 * np.eye(d)[y % d], y
