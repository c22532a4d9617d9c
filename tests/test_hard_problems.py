"""Problems on which the solver once stalled, or certified a wrong answer."""

import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.datasets import load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC
from subjects import noisy_classes

from klr_fast import KLR, KernelRidge, KernelSVC, rbf_kernel

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 3))
y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=120)


def test_a_gap_that_rounding_hides_is_not_reported_as_closed():
    with pytest.warns(ConvergenceWarning, match="scale the features"):
        model = KernelRidge(kernel="poly").fit(*load_wine(return_X_y=True))
    assert model.dual_gap_ > 0.1 * model.objective_


def test_ridge_shows_the_right_model_when_rows_have_no_weight():
    weight = 1.0 * (np.arange(120) >= 10)
    model = KernelRidge(0.1, kernel="rbf").fit(X, y, weight, X_val=X, y_val=y)
    final = np.mean((model.predict(X) - y) ** 2) / 2
    assert model.history_["val_loss"][-1] == pytest.approx(final, rel=1e-4)


@pytest.mark.parametrize("C", [1e4, 1e8])
@pytest.mark.slow
def test_separable_sparse_rows_at_a_large_C_give_the_hard_margin(C):
    rows = sparse.random(400, 3000, 0.01, format="csr", random_state=0)
    labels = np.arange(400) % 2
    model = KernelSVC("linear", C=C).fit(rows, labels)
    hard = SVC(kernel="linear", C=1e8, tol=1e-6).fit(rows.toarray(), labels)
    assert model.objective_ == pytest.approx((hard.coef_**2).sum() / 2, rel=2e-3)


@pytest.mark.parametrize(("load", "kernel"), [(load_wine, "linear"), (load_iris, "rbf")])
@pytest.mark.slow
def test_the_hinge_converges_at_a_large_C(load, kernel):
    rows, labels = load(return_X_y=True)
    model = KernelSVC(kernel, C=1e7).fit(rows, labels)
    assert model.dual_gap_ <= model.tol * model.objective_
    assert model.score(rows, labels) == 1


def test_float32_rows_do_not_blur_targets_far_from_zero():
    rows, far = X.astype(np.float32), y + 1e5
    exact = kernel_ridge.KernelRidge(kernel="rbf").fit(rows.astype(float), far)
    ours = KernelRidge(kernel="rbf").fit(rows, far).predict(rows)
    assert abs(ours - exact.predict(rows.astype(float))).max() < 1e-4 * y.std()


def test_a_kernel_function_cannot_write_to_the_input():
    def cosine(A, B):
        A /= np.linalg.norm(A, axis=1, keepdims=True)
        B /= np.linalg.norm(B, axis=1, keepdims=True)
        return A @ B.T

    rows = X.copy()
    KLR(cosine).fit(rows, y > 0).predict(rows)
    np.testing.assert_array_equal(rows, X)


def test_an_indefinite_corner_with_a_zero_diagonal_is_refused():
    K = np.eye(400)
    K[398:, 398:] = [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match="positive semi-definite"):
        KLR("precomputed").fit(K, np.arange(400) % 2)


def test_an_overflowed_distance_at_gamma_zero_is_an_error_not_nan():
    with pytest.raises(ValueError, match="overflowed"):
        rbf_kernel([[1e200], [-1e200]], gamma=0)


def test_a_huge_feature_leaks_no_warning_of_numpys():
    with pytest.warns(ConvergenceWarning, match="scale the features"):
        KLR("linear", C=1).fit([[0], [1e100]], [0, 1])


@pytest.mark.parametrize("seed", range(4))
def test_a_refinement_that_diverges_is_taken_back(seed):
    """Unscaled columns leave a polynomial kernel's values too few digits for alpha=1."""
    rows = np.random.default_rng(seed).lognormal([7, 1, -2, 4, -5], 1, (400, 5))
    targets = 125 - rows[:, 0] / 500 - 20 * rows[:, 2] + np.random.default_rng(0).normal(size=400)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = KernelRidge(kernel="poly", degree=2, fit_intercept=True).fit(rows, targets)
    objectives = model.history_["objective"]
    assert np.square(model.predict(rows) - targets).sum() / 2 <= 1.01 * objectives.min()


@pytest.mark.parametrize("seed", [2, 5, 8])
@pytest.mark.slow
def test_the_hinge_gets_past_the_margins_of_heavy_rows(seed):
    model = KernelSVC("poly", C=1e8, degree=6).fit(*noisy_classes(50, n_classes=2, seed=seed))
    assert model.fit_info_["status"] == "converged"
