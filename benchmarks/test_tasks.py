"""Fitting and predicting on the standard tasks, and on others."""

import time
from contextlib import nullcontext
from functools import cache

import pytest
from sklearn.datasets import make_moons
from threadpoolctl import threadpool_limits

from benchmarks import baselines, data
from benchmarks.baselines import OURS, SVMS, TEXTBOOK, TWIN, Textbook
from klr_fast import KLR, KernelSVC

BUILDS = {TWIN: "numpy", "AVX2 build": "avx2", "baseline build": "baseline"}
SLOW_PEERS = ["calibrated SVC", "calibrated intelex SVC", "Nystroem, lbfgs", "Nystroem, newton-cg"]
SLOW = [pytest.param(who, marks=pytest.mark.slow) for who in SLOW_PEERS]
#: The rows and C of every standard or further task with 10,000 rows or more.
LONG_FITS = {
    name: (n_rows, C)
    for name, n_rows, C in [*((name, *size) for name, size in data.STANDARD.items()), *data.FURTHER]
    if n_rows >= 10_000
}


def fit(measure, case, who, task, C):
    if who in SVMS:
        model = baselines.svm(who, C)
    elif who.startswith("calibrated"):
        model = baselines.calibrated(who.removeprefix("calibrated "), C)
    elif who.startswith("Nystroem"):
        model = baselines.nystroem(task.gamma, C, who.removeprefix("Nystroem, "))
    elif who == TEXTBOOK:
        model = Textbook(C, task.gamma, seconds=5)
    else:
        model = KernelSVC(C=10) if who == "KernelSVC" else KLR(C=C)
    with baselines.backend(BUILDS[who]) if who in BUILDS else nullcontext():
        once = who == TEXTBOOK
        if who not in (OURS, TEXTBOOK):
            # A fit on 1,500 rows warms the contender up, and a second says whether it is slow.
            X, y = task.X[:1500], task.y[:1500] % 2
            model.fit(X, y)
            start = time.perf_counter()
            model.fit(X, y)
            growth = len(task.y) / len(y) * len(set(task.y)) / 2
            once = (time.perf_counter() - start) * growth > 0.25 and task.X.size > 100_000
        _, record = measure(case, who, lambda: model.fit(task.X, task.y), task, once)
    record["timed_out"] = getattr(model, "timed_out", False)
    return model


@cache
def fitted():
    """Models that the fits leave for the predictions."""
    return {}


@pytest.mark.parametrize("who", [OURS, *BUILDS, "KernelSVC", *SVMS, *SLOW, TEXTBOOK])
@pytest.mark.parametrize("name", data.STANDARD)
def test_fit(measure, name, who):
    model = fit(measure, f"fit: {name}", who, data.standard(name), data.STANDARD[name][1])
    if who in (OURS, *SVMS):
        fitted()[name, who] = model


def predictor(name, who):
    task = data.standard(name)
    if (name, who) not in fitted():
        model = KLR(C=data.STANDARD[name][1]) if who == OURS else baselines.svm(who)
        fitted()[name, who] = model.fit(task.X, task.y)
    model = fitted()[name, who]
    return model.predict_proba if who == OURS else model.predict, task.X_test


@pytest.mark.parametrize("who", [OURS, *SVMS])
@pytest.mark.parametrize("name", data.STANDARD)
def test_predict(measure, name, who):
    predict, X = predictor(name, who)
    measure(f"predict: {name}", who, lambda: predict(X), once=who == "SVC" and X.size > 500_000)


@pytest.mark.parametrize("who", [OURS, "SVC"])
@pytest.mark.parametrize("name", data.STANDARD)
def test_predict_one_row(measure, name, who):
    predict, X = predictor(name, who)
    predict(X[:1])
    measure(f"one row: {name}", who, lambda: predict(X[:1]))


@pytest.mark.slow
@pytest.mark.parametrize("who", [OURS, TWIN, *SVMS, *SLOW_PEERS])
@pytest.mark.parametrize(("name", "n_rows", "C"), data.FURTHER)
def test_further(measure, name, n_rows, C, who):
    fit(measure, f"further: {name}, {n_rows:,} rows, C={C}", who, data.load(name, n_rows), C)


@pytest.mark.parametrize("who", [OURS, "one thread"])
@pytest.mark.parametrize("name", LONG_FITS)
def test_threads(measure, name, who):
    n_rows, C = LONG_FITS[name]
    task, model = data.load(name, n_rows), KLR(C=C)
    with threadpool_limits(2 if who == OURS else 1):
        measure(f"threads: {name}", who, lambda: model.fit(task.X, task.y))


@pytest.mark.slow
@pytest.mark.parametrize("who", [OURS, *SVMS])
@pytest.mark.parametrize("n_rows", [2_000, 4_000, 8_000, 16_000, 32_000])
def test_scaling(measure, n_rows, who):
    task = data.load("covtype_subset", n_rows)
    fit(measure, f"scaling: covtype_subset, {n_rows:,} rows", who, task, 10)


@pytest.mark.parametrize("who", [OURS, "SVC", TEXTBOOK])
def test_small(measure, who):
    task = data.Task(
        *(a for seed in (0, 1) for a in make_moons(200, noise=0.25, random_state=seed))
    )
    model, timed_out = KLR() if who == OURS else baselines.svm("SVC"), False
    if who == TEXTBOOK:
        # Find, off the clock, the first step within 1e-3 of the optimum; then time that many.
        exact = KLR(tol=1e-12).fit(task.X, task.y).predict_proba(task.X_test)
        model = Textbook(10, task.gamma, seconds=5)
        model.path = path = []
        model.fit(task.X, task.y)
        for model.n_steps, model.coef in enumerate(path, 1):
            if abs(model.predict_proba(task.X_test) - exact).max() <= 1e-3:
                break
        else:
            timed_out = True
        model.path = None
    _, record = measure("small: 200 moons", who, lambda: model.fit(task.X, task.y), task)
    record["timed_out"] = timed_out
