"""A ridge search with enough rows for its cells to be solved together, against dense solves."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, ShuffleSplit

from klr_fast import KernelRidgeCV

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(700, 5)), RNG.normal(size=(40, 5))
Y = np.column_stack([np.sin(2 * X[:, 0]) + X[:, 1] + 7, 20 * X[:, 2] ** 2]) + RNG.normal(
    size=(700, 2)
)
WEIGHT = RNG.integers(0, 4, 700).astype(float)


def dense_predictions(K, K_new, y, weight, alpha, fit_intercept):
    n = len(y)
    system = np.block([[weight[:, None] * K + alpha * np.eye(n), weight[:, None]], [np.ones(n), 0]])
    size = n + fit_intercept
    solution = np.linalg.solve(
        system[:size, :size], np.vstack([weight[:, None] * y, 0 * y[:1]])[:size]
    )
    return K_new @ solution[:n] + solution[n:].sum(axis=0)


def search_and_predictions(rows, y, weight=None, **params):
    """Return the search, and each cell's predictions of its held-out rows and of new ones."""
    seen = {}

    def scorer(model, held_out, y, sample_weight=None):
        both = np.vstack([model.predict(held_out), model.predict(NEW)])
        seen.setdefault(model.alpha, []).append(both)
        assert model.dual_gap_ <= model.tol * model.objective_ or model.max_iter < 10
        return 0.0

    return KernelRidgeCV(scoring=scorer, **params).fit(rows, y, weight), seen


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize(
    ("kernel", "gamma", "k", "weighted", "cv"),
    [
        ("rbf", 0.5, 1, False, KFold(3)),
        ("rbf", 0.02, 2, True, KFold(2)),
        ("rbf", 30.0, 1, True, ShuffleSplit(2, train_size=0.5, test_size=0.1, random_state=0)),
        ("laplacian", 0.2, 2, False, KFold(2)),
        ("poly", 0.2, 1, True, KFold(2)),
    ],
)
@pytest.mark.slow
def test_every_fold_keeps_the_promise(kernel, gamma, k, weighted, cv, fit_intercept):
    y, weight = Y[:, :k], WEIGHT if weighted else np.ones(len(X))
    params = {"kernel": kernel, "gammas": [gamma], "cv": cv, "fit_intercept": fit_intercept}
    # The last is too weak to be solved with the others.
    alphas = [100, 1, 1e-3, 1e-4] + [2e-6] * (kernel == "laplacian")
    _, seen = search_and_predictions(X, y, weight, alphas=alphas, **params)
    K = reference.kernel(kernel, np.vstack([X, NEW]), X, gamma)
    for alpha in alphas:
        for (train, test), found in zip(cv.split(X), seen[alpha], strict=True):
            others = np.append(test, len(X) + np.arange(len(NEW)))
            blocks = K[np.ix_(train, train)], K[np.ix_(others, train)]
            expected = dense_predictions(*blocks, y[train], weight[train], alpha, fit_intercept)
            assert np.all(abs(found - expected) <= 1e-4 * y.std(axis=0))


def test_no_held_out_target_influences_its_fold():
    changed = np.vstack([100 * Y[:350][::-1], Y[350:]])
    params = {"alphas": [1, 0.01], "gammas": [0.5], "cv": KFold(2), "fit_intercept": True}
    first, second = (search_and_predictions(X, y, **params)[1] for y in (Y, changed))
    for alpha in params["alphas"]:
        assert_allclose(first[alpha][0], second[alpha][0], rtol=1e-12)
        assert abs(first[alpha][1] - second[alpha][1]).max() > 1


@pytest.mark.parametrize("y", [np.zeros(700), np.full(700, 3.0)])
def test_constant_targets(y):
    params = {"alphas": [1, 0.01], "gammas": [0.5], "cv": 2, "fit_intercept": True}
    for folds in search_and_predictions(X, y[:, None], **params)[1].values():
        assert_allclose(folds, y[0], atol=1e-9)


@pytest.mark.parametrize(
    "options", [{"rows": sparse.csr_array(X)}, {"rows": X, "max_memory": "40MB"}]
)
@pytest.mark.slow
def test_sparse_rows_and_little_memory_change_nothing(options):
    params = {"y": Y, "alphas": [1, 0.01], "gammas": [0.5], "cv": 2}
    plain, other = (
        search_and_predictions(X, **params)[1],
        search_and_predictions(**options, **params)[1],
    )
    for alpha in params["alphas"]:
        assert np.all(abs(np.subtract(plain[alpha], other[alpha])) <= 1e-4 * Y.std(axis=0))


def test_cells_that_run_out_of_iterations_are_reported():
    with pytest.warns(ConvergenceWarning) as caught:
        search_and_predictions(X, Y, alphas=[0.01], gammas=[0.5], cv=2, max_iter=2)
    assert any("2 of the search's fits" in str(warning.message) for warning in caught)
