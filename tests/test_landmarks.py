"""n_components: the optimum among combinations of the landmarks' kernel columns."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from klr_fast import KLR, KernelRidge, KernelSVC

RNG = np.random.default_rng(0)
X, NEW, POINTS = (RNG.normal(size=(n, 3)) for n in (160, 50, 25))
SIGNAL = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * RNG.normal(size=160)
LABELS = {2: (SIGNAL > 0).astype(int), 3: np.digitize(SIGNAL, [-0.6, 0.6])}
WEIGHT = RNG.integers(0, 4, 160).astype(float)
GAMMA = 0.4


def features(name, rows, landmarks):
    """Features whose linear model is the restricted problem."""
    root = np.linalg.cholesky(reference.kernel(name, landmarks, landmarks, GAMMA))
    return np.linalg.solve(root, reference.kernel(name, landmarks, rows, GAMMA)).T


def restricted(model, y, loss="log"):
    """Return the reference's optimum and new scores, and the objective at the model."""
    F, F_new = (features(model.kernel, rows, model.X_fit_) for rows in (X, NEW))
    best = reference.newton(F @ F.T, y, model.C, WEIGHT, model.fit_intercept, loss)
    K, K_m = (
        reference.kernel(model.kernel, rows, model.X_fit_, GAMMA) for rows in (X, model.X_fit_)
    )
    A = model.dual_coef_.T
    value = WEIGHT @ reference.losses(loss, K @ A + model.intercept_, y)[0]
    return best.objective, best.scores(F_new @ F.T), model.C * value + np.vdot(A, K_m @ A) / 2


@pytest.mark.parametrize("landmarks", [25, POINTS], ids=["chosen", "given"])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "params",
    [
        {"C": 0.01},
        {"C": 1e4},
        {"kernel": "laplacian", "fit_intercept": False},
        {"kernel": "matern"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_restricted_optimum_is_found_and_the_gap_refers_to_it(landmarks, n_classes, params):
    y = LABELS[n_classes]
    model = KLR(gamma=GAMMA, n_components=landmarks, **params).fit(X, y, WEIGHT)
    least, scores, objective = restricted(model, y)
    assert model.X_fit_.shape == (25, 3)
    assert_allclose(model.predict_proba(NEW), reference.probabilities(scores), atol=1e-3)
    assert model.objective_ == pytest.approx(objective, rel=1e-10)
    assert objective - least - 1e-10 * least <= model.dual_gap_ <= 1e-6 * objective


@pytest.mark.parametrize("max_iter", [1, 3])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.slow
def test_the_gap_bounds_the_excess_of_an_unfinished_fit(n_classes, max_iter):
    model = KLR(gamma=GAMMA, n_components=25, max_iter=max_iter)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, LABELS[n_classes], WEIGHT)
    least, _, objective = restricted(model, LABELS[n_classes])
    assert 0 < objective - least <= model.dual_gap_


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_svm_finds_its_restricted_optimum(n_classes):
    y = LABELS[n_classes]
    model = KernelSVC(gamma=GAMMA, n_components=25, tol=1e-9).fit(X, y, WEIGHT)
    least, scores, objective = restricted(model, y, "squared_hinge")
    assert_allclose(model.decision_function(NEW), scores.squeeze(), atol=1e-4)
    assert objective - least - 1e-10 * least <= model.dual_gap_


@pytest.mark.parametrize("landmarks", [25, POINTS], ids=["chosen", "given"])
@pytest.mark.parametrize("alphas", [[0.01, 0.01], [1e-4, 10]])
def test_ridge_finds_its_restricted_optimum(landmarks, alphas):
    Y = np.c_[SIGNAL, X[:, 2]]
    model = KernelRidge(alphas, kernel="rbf", gamma=GAMMA, n_components=landmarks).fit(X, Y, WEIGHT)
    F, F_new = (features("rbf", rows, model.X_fit_) for rows in (X, NEW))
    for y, alpha, predicted in zip(Y.T, alphas, model.predict(NEW).T, strict=True):
        w = np.linalg.solve(F.T * WEIGHT @ F + alpha * np.eye(25), F.T * WEIGHT @ y)
        assert_allclose(predicted, F_new @ w, atol=1e-4 * y.std())


def test_classes_in_groups_and_rows_in_runs_give_the_same_optimum(monkeypatch):
    """Hundreds of classes are worked through in such steps, so that Ctrl-C is heard."""
    monkeypatch.setattr("klr_fast._solver.descent.preconditioner._GROUP_ENTRIES", 2 * 26**2)
    monkeypatch.setattr("klr_fast._rows.block.CALL_WORK", 2000)
    model = KLR(gamma=GAMMA, n_components=25).fit(X, LABELS[3], WEIGHT)
    scores = restricted(model, LABELS[3])[1]
    assert_allclose(model.predict_proba(NEW), reference.probabilities(scores), atol=1e-3)
    assert model.n_iter_ < 40


def test_chosen_landmarks_are_distinct_rows_with_weight_and_follow_the_seed():
    first, again, other = (
        KLR(n_components=30, random_state=seed).fit(X, LABELS[2], WEIGHT) for seed in (0, 0, 1)
    )
    assert len({*map(tuple, first.X_fit_)} & {*map(tuple, X[WEIGHT > 0])}) == 30
    assert_array_equal(first.dual_coef_, again.dual_coef_)
    assert not np.array_equal(first.X_fit_, other.X_fit_)


def test_chosen_landmarks_reach_small_distant_clusters():
    """Twenty uniform draws would be likely to miss each of them."""
    centres = 50.0 * np.repeat(np.arange(5), [1980, 5, 5, 5, 5])
    rows = np.random.default_rng(0).normal(centres, 0.1)[:, None]
    model = KLR(gamma=1, n_components=20).fit(rows, centres % 100 == 0)
    assert set(np.round(model.X_fit_[:, 0] / 50)) == set(range(5))


@pytest.mark.parametrize("landmarks", [160, 10_000, X], ids=["all", "too many", "the rows"])
@pytest.mark.slow
def test_every_row_as_a_landmark_gives_the_exact_model(landmarks):
    model = KLR(gamma=GAMMA, n_components=landmarks).fit(X, LABELS[3])
    best = reference.newton(reference.kernel("rbf", X, X, GAMMA), LABELS[3], 10)
    expected = best.proba(reference.kernel("rbf", NEW, X, GAMMA))
    assert_allclose(model.predict_proba(NEW), expected, atol=1e-3)


def test_a_kernel_of_low_rank_takes_fewer_landmarks():
    model = KLR("poly", degree=2, n_components=50).fit(X, LABELS[2])
    exact = KLR("poly", degree=2).fit(X, LABELS[2])
    assert len(model.X_fit_) == 10
    assert_allclose(model.predict_proba(NEW), exact.predict_proba(NEW), atol=1e-3)


@pytest.mark.parametrize(
    "form", [np.copy, np.ndarray.tolist, sparse.csr_matrix, lambda P: np.vstack([P, P[:9]])]
)
def test_given_landmarks_may_be_lists_sparse_or_repeated(form):
    landmarks = form(POINTS)
    model = KLR(n_components=landmarks).fit(X, LABELS[2])
    expected = KLR(n_components=POINTS).fit(X, LABELS[2]).predict_proba(NEW)
    assert model.X_fit_.shape == np.shape(landmarks)
    assert_allclose(model.predict_proba(NEW), expected, atol=1e-4)


def test_the_model_keeps_its_own_copy_of_given_landmarks():
    landmarks = POINTS.copy()
    model = KLR(n_components=landmarks).fit(X, LABELS[2])
    landmarks[:] = 0
    assert_array_equal(model.X_fit_, POINTS)


def test_sparse_and_precomputed_input_give_the_same_model():
    model = KLR(gamma=GAMMA, n_components=25)
    expected = clone(model).fit(X, LABELS[3]).predict_proba(NEW)
    assert_allclose(model.fit(sparse.csr_array(X), LABELS[3]).predict_proba(NEW), expected, 0, 1e-4)
    K, K_new = (reference.kernel("rbf", rows, X, GAMMA) for rows in (X, NEW))
    model.set_params(kernel="precomputed").fit(K, LABELS[3])
    assert_allclose(model.predict_proba(K_new), expected, atol=1e-4)


@pytest.mark.parametrize(
    "landmarks", [0, -3, 2.5, "many", POINTS[:, :2], POINTS[0], POINTS[:0], POINTS * np.nan]
)
def test_bad_landmarks_are_refused(landmarks):
    with pytest.raises((ValueError, TypeError), match=r"n_components|2D array|0 sample"):
        KLR(n_components=landmarks).fit(X, LABELS[2])
