"""Ridge and the linear kernel, against peers that are run to the same accuracy."""

import warnings

import numpy as np
import pytest
from sklearn import kernel_ridge
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

from benchmarks import data
from benchmarks.baselines import OURS, SKLEARN
from klr_fast import KLR, KernelRidge


def loosest(make, error, bound):
    """Return the model with the loosest of a ladder of tolerances whose error is within `bound`."""
    with warnings.catch_warnings(action="ignore"):
        return next(
            model for model in map(make, 10 ** -np.arange(1, 12, 0.5)) if error(model) <= bound
        )


@pytest.mark.parametrize("who", [OURS, SKLEARN, "himalaya"])
def test_ridge(measure, who):
    task = data.load("california_housing", 8000)
    model = kernel_ridge.KernelRidge(kernel="rbf")
    exact = model.fit(task.X, task.y).predict(task.X_test)

    def error(model):
        return abs(model.fit(task.X, task.y).predict(task.X_test) - exact).max() / task.y.std()

    if who == OURS:
        model = KernelRidge(kernel="rbf")
    elif who == "himalaya":
        kind = pytest.importorskip("himalaya.kernel_ridge").KernelRidge

        def make(tol):
            options = {"solver_params": {"tol": tol, "max_iter": 2000}}
            return kind(kernel="rbf", solver="conjugate_gradient", **options)

        model = loosest(make, error, 1e-4)
    _, record = measure(
        "ridge: california_housing, 8,000 rows", who, lambda: model.fit(task.X, task.y), task
    )
    record["error"] = error(model)


@pytest.mark.parametrize("solver", [None, "lbfgs", "newton-cholesky", "newton-cg"])
def test_linear(measure, solver):
    X, y = make_classification(110_000, 50, n_informative=30, random_state=0)
    task = data.Task(X[:100_000], y[:100_000], X[100_000:], y[100_000:])
    exact = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(task.X, task.y)

    def error(model):
        proba = model.fit(task.X, task.y).predict_proba(task.X_test)
        return abs(proba - exact.predict_proba(task.X_test)).max()

    model, who = KLR("linear", C=1), OURS
    if solver:
        model = loosest(
            lambda tol: LogisticRegression(solver=solver, tol=tol, max_iter=5000), error, 1e-3
        )
        who = f"LogisticRegression, {solver}"
    _, record = measure("linear: 100,000 x 50", who, lambda: model.fit(task.X, task.y), task)
    record["error"] = error(model)
