"""Repeated rows, which a fit merges into weights."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

from klr_fast import KLR, KernelRidge
from klr_fast._rows.repeats import merged_weights

RNG = np.random.default_rng(0)
POINTS, NEW = RNG.integers(0, 9, size=(150, 4)), RNG.uniform(0, 8, size=(50, 4))
WHICH = RNG.integers(150, size=3000)
X, WEIGHT = POINTS[WHICH], RNG.integers(0, 3, 3000).astype(float)
# Equal rows may differ in their labels.
Y = np.digitize(X[:, 0] + RNG.normal(size=3000), [3, 5])


def optimum(C, gamma):
    pairs, inverse = np.unique(np.column_stack([X, Y])[WEIGHT > 0], axis=0, return_inverse=True)
    rows, weight = pairs[:, :-1], np.bincount(inverse.ravel(), WEIGHT[WEIGHT > 0])
    best = reference.newton(reference.kernel("rbf", rows, rows, gamma), pairs[:, -1], C, weight)
    return best.objective, best.proba(reference.kernel("rbf", NEW, rows, gamma))


@pytest.mark.parametrize("n_components", [None, 400])
def test_the_optimum_is_that_of_all_rows(n_components):
    objective, proba = optimum(3, 0.2)
    model = KLR(C=3, gamma=0.2, n_components=n_components).fit(X, Y, WEIGHT)
    assert len(model.X_fit_) < 450
    assert model.objective_ == pytest.approx(objective, rel=1e-6)
    assert_allclose(model.predict_proba(NEW), proba, atol=1e-3)
    assert model.history_["train_accuracy"][-1] == pytest.approx(model.score(X, Y, WEIGHT))


def test_a_warm_start_finds_its_rows_again():
    model = KLR(gamma=0.2, warm_start=True).fit(X, Y)
    cold = model.n_iter_
    assert model.fit(X, Y).n_iter_ < cold / 2


@pytest.mark.parametrize("form", [np.asfortranarray, np.float32, np.uint8])
def test_dtype_and_layout_do_not_change_the_merging(form):
    targets = np.eye(3)[:, Y]
    expected = merged_weights(X * 1.0, targets, WEIGHT)
    assert np.count_nonzero(expected) < 450
    assert_array_equal(merged_weights(form(X), targets, WEIGHT), expected)


def test_rows_that_differ_below_the_keys_rounding_stay_apart():
    rows = np.column_stack([np.full(3000, 1e20), np.arange(3000)])
    assert_array_equal(merged_weights(rows, np.ones((1, 3000)), WEIGHT), WEIGHT)


def test_ridge_keeps_every_row():
    model = KernelRidge(kernel="rbf", gamma=0.2).fit(X, Y)
    assert_array_equal(model.X_fit_, X)
    assert np.count_nonzero(model.dual_coef_) == len(X)
