"""The searches against GridSearchCV, with every core given to each side."""

import time
from functools import partial

import numpy as np
import pytest
from scipy.stats import sem
from sklearn import kernel_ridge
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from benchmarks import data
from benchmarks.baselines import GRID_OURS, GRID_SVC, OURS
from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidgeCV

pytestmark = pytest.mark.slow
GRID = {"C": [0.1, 0.5, 1, 5, 10, 50], "gamma": [0.001, 0.005, 0.01, 0.05, 0.1, 0.5]}
RIDGE_GRID = {"alpha": np.logspace(-2, 0.5, 6), "gamma": np.logspace(-2.5, 0, 6)}


def score_before(deadline, scoring, model, X, y):
    if time.time() > deadline:
        raise TimeoutError
    return get_scorer(scoring)(model, X, y)


def grid_search(measure, case, who, model, grid, scoring, task, seconds):
    """Time GridSearchCV, giving up after `seconds`; the time is then a lower bound."""

    def work():
        scorer = partial(score_before, time.time() + seconds, scoring)
        search = GridSearchCV(model, grid, scoring=scorer, n_jobs=-1, error_score="raise")
        try:
            return search.fit(task.X, task.y)
        except TimeoutError:
            return None

    search, record = measure(case, who, work, once=True)
    record.update(timed_out=search is None, peak_mb=None)  # its memory is in other processes


@pytest.mark.parametrize("who", [OURS, GRID_OURS, GRID_SVC])
@pytest.mark.parametrize("name", ["magic", "mnist"])
def test_grid(measure, seconds_of, name, who):
    task, case = data.standard(name), f"search: {name}"
    if who == OURS:
        search = KernelLogisticRegressionCV(Cs=GRID["C"], gammas=GRID["gamma"])
        measure(case, who, lambda: search.fit(task.X, task.y), task, once=True)
    elif who == GRID_OURS:
        limit = 10 * seconds_of(case, OURS)
        grid_search(measure, case, who, KLR(), GRID, "neg_log_loss", task, limit)
    else:
        limit = 10 * seconds_of(case, OURS)
        grid_search(measure, case, who, SVC(cache_size=2000), GRID, "accuracy", task, limit)


@pytest.mark.parametrize("who", [OURS, "GridSearchCV(KernelRidge)"])
def test_ridge_grid(measure, who):
    task, case = data.load("california_housing", 5000), "ridge search: california_housing"
    if who == OURS:
        search = KernelRidgeCV(RIDGE_GRID["alpha"], gammas=RIDGE_GRID["gamma"])
        measure(case, who, lambda: search.fit(task.X, task.y), task, once=True)
    else:
        model = kernel_ridge.KernelRidge(kernel="rbf")
        grid_search(measure, case, who, model, RIDGE_GRID, "r2", task, np.inf)


@pytest.mark.parametrize("name", data.STANDARD)
def test_automatic(measure, name):
    """Compare the automatic choice with the best test log-loss of a wide grid."""
    task, search = data.standard(name), KernelLogisticRegressionCV()
    _, record = measure(f"automatic: {name}", OURS, lambda: search.fit(task.X, task.y), task, True)

    def losses_of(model):
        own = np.searchsorted(model.classes_, task.y_test)
        return -model.predict_log_proba(task.X_test)[np.arange(len(own)), own]

    candidates = []
    for gamma in task.gamma * 4.0 ** np.arange(-3, 3):
        column, model = [], KLR(gamma=gamma, tol=1e-4, warm_start=True)
        for C in np.logspace(0, 4, 9):
            column.append(losses_of(model.set_params(C=C).fit(task.X, task.y)))
            if column[-1].mean() > min(map(np.mean, column)):
                break  # overfitting has set in, and the fits beyond are the slowest
        candidates += column
    best = min(candidates, key=np.mean)
    excess = (losses_of(search) - best) / best.mean()
    record["candidates"] = len(search.cv_results_["params"])
    record["excess"], record["excess_error"] = excess.mean(), sem(excess)
