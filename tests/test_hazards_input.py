"""Data in the forms that users have it, and data or parameters that must be refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError
from subjects import (
    MARGIN_LOSSES,
    allowed_error,
    answers,
    build,
    every_classifier,
    every_estimator,
    every_function,
    hinge_objective,
    noisy_classes,
    tolerances,
)

from klr_fast import kernel_matmul, pairwise_kernels


def pixels():
    """Whole numbers, whose squares and differences do not fit a byte; and a column of flags."""
    X, y = noisy_classes(40, 4)
    X = np.clip(np.round(70 * X + 50), 0, 255)
    X[:, 3] = X[:, 3] > 50
    return X, y


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def mapped(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


def columns(X):
    kinds = zip("abcd", X.T, [np.int64, np.float32, np.uint8, bool], strict=True)
    return {name: values.astype(dtype) for name, values, dtype in kinds}


def with_long_indices(X):
    X = sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def with_repeated_entries(X):
    """Unsorted, read-only CSR in which every entry is stored as two halves."""
    n, d = X.shape
    parts = np.hstack([X, X])[:, ::-1].ravel() / 2, np.tile(np.arange(d)[::-1], 2 * n)
    X = sparse.csr_matrix((*parts, 2 * d * np.arange(n + 1)), X.shape)
    X.data.flags.writeable = X.indices.flags.writeable = False
    return X


FORMS = {
    "list": np.ndarray.tolist,
    "objects": lambda X: X.astype(object),
    "pandas": lambda X: pd.DataFrame(columns(X)),
    "pandas nullable": lambda X: pd.DataFrame(columns(X)).convert_dtypes(),
    "pandas categorical": lambda X: pd.DataFrame(columns(X)).astype({"a": "category"}),
    "polars": lambda X: pl.DataFrame(columns(X)),
    "uint8": np.uint8,
    "uint64": np.uint64,
    "float16": np.float16,
    "big-endian": lambda X: X.astype(">f8"),
    "unaligned": lambda X: np.frombuffer(b"." + X.tobytes(), offset=1).reshape(X.shape),
    "fortran": np.asfortranarray,
    "strided": lambda X: X[::-1].repeat(2, axis=1)[::-1, ::2],
    "read-only": read_only,
    "memmap": mapped,
    "sparse uint8": lambda X: sparse.csc_matrix(np.uint8(X)),
    "sparse lil": sparse.lil_matrix,
    "sparse int64 indices": with_long_indices,
    "sparse repeated entries": with_repeated_entries,
}


@pytest.fixture(params=FORMS)
def given(request, tmp_path):
    form = FORMS[request.param]
    return form(pixels()[0], tmp_path) if form is mapped else form(pixels()[0])


@every_estimator
@pytest.mark.parametrize(
    "params",
    [{}, {"kernel": "linear"}, {"kernel": "poly", "n_components": 9}],
    ids=["rbf", "linear", "landmarks"],
)
def test_estimators_take_any_form(name, params, given):
    X, y = pixels()
    got = answers(build(name, **params).fit(given, read_only(y), read_only(y + 1.0)), given)
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, answers(build(name, **params).fit(X, y, y + 1), X), atol=1e-5)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear", "poly", "cosine"])
def test_functions_take_any_form(kernel, given):
    X, params = pixels()[0], {} if kernel in ("linear", "cosine") else {"gamma": 1e-4}
    K = pairwise_kernels(X, metric=kernel, **params)
    np.testing.assert_allclose(pairwise_kernels(given, metric=kernel, **params), K, rtol=1e-12)
    V = X if sparse.issparse(given) else given
    np.testing.assert_allclose(kernel_matmul(given, given, V, kernel, **params), K @ X, rtol=1e-12)


@every_estimator
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_wide_counts_do_not_wrap_round(name, kernel, form, dtype):
    X = (np.random.default_rng(0).uniform(size=(30, 1100)) < 0.04) * 100
    X, y = X.astype(dtype), np.arange(30) % 2
    got, expected = (
        answers(build(name, 0.01, kernel=kernel).fit(form(rows), y), form(rows[:, ::-1]))
        for rows in (X, X * 1.0)
    )
    np.testing.assert_allclose(got, expected, atol=1e-9)


@every_estimator
def test_float32_in_gives_float32_out(name):
    X, y = noisy_classes()
    model = build(name).fit(np.float32(X), y)
    assert answers(model, np.float32(X)).dtype == np.float32
    assert answers(model, X).dtype == np.float64


@every_estimator
@pytest.mark.parametrize("kind", ["dense", "sparse", "linear", "precomputed", "landmarks"])
def test_input_and_model_are_independent(name, kind):
    X, y = noisy_classes()
    y, weight, gamma, landmarks = y * 1.0, y + 1.0, np.full(3, 0.5), X[:9].copy()
    X = {"sparse": sparse.csr_array(X), "precomputed": reference.kernel("rbf", X, X)}.get(kind, X)
    params = {"kernel": kind} if kind in ("linear", "precomputed") else {"gamma": gamma}
    arrays = [X.data if kind == "sparse" else X, y, weight, gamma, landmarks]
    copies, X_new = [array.copy() for array in arrays], X.copy()
    model = build(name, n_components=landmarks if kind == "landmarks" else None, **params)
    before = answers(model.fit(X, y, weight), X)
    for array, copy in zip(arrays, copies, strict=True):
        np.testing.assert_array_equal(array, copy)
        array[:] = 0
    np.testing.assert_array_equal(answers(model, X_new), before)


LABELS = {
    "text": lambda y: np.array(["pear", "Zest", "apple"])[y],
    "list of text": lambda y: np.array(["10", "9", "100"])[y].tolist(),
    "bool": lambda y: y == 0,
    "signs": lambda y: np.where(y == 0, 1, -1),
    "unsigned": lambda y: np.array([255, 0, 7], np.uint8)[y],
    "huge": lambda y: np.array([2**63 + 2, 2**63, 2**63 + 1], np.uint64)[y],
    "floats": lambda y: -2.0 * y,
    "categorical": lambda y: pd.Series(pd.Categorical.from_codes(y, [*"zma", "unused"], True)),
    "pandas text": lambda y: pd.Series(np.array([*"zma"])[y], dtype="string"),
    "pandas nullable": lambda y: pd.Series(5 - y, dtype="Int64"),
    "polars": lambda y: pl.Series(np.array([*"zma"])[y]).cast(pl.Categorical),
}


@every_classifier
@pytest.mark.parametrize("form", LABELS.values(), ids=LABELS)
def test_columns_follow_sorted_classes(name, form):
    X, y = noisy_classes()
    classes = sorted(set(form(y)))
    codes = [classes.index(label) for label in form(y)]
    model, plain = build(name).fit(X, form(y)), build(name).fit(X, codes)
    assert list(model.classes_) == classes
    assert list(model.predict(X)) == [classes[code] for code in plain.predict(X)]
    np.testing.assert_array_equal(answers(model, X), answers(plain, X))
    assert getattr(model, "best_score_", 0) == getattr(plain, "best_score_", 0)


@every_classifier
def test_a_class_of_one_row(name):
    X, y = noisy_classes()
    X[7], y[7] = 9, -1
    model = build(name, gamma=0.5).fit(X, y)
    assert answers(model, X).shape == (60, 4)
    assert model.predict(X[7:8]) == answers(model, X[7:8]).argmax() - 1 == -1


@pytest.mark.parametrize("name", ["KernelLogisticRegression", "KernelSVC"])
def test_a_class_for_every_row_is_taken_for_a_mistake(name):
    """Prices or identifiers as labels make a fit that seems to hang."""
    with pytest.warns(UserWarning, match="regression"):
        build(name).fit(noisy_classes(30)[0], np.arange(30))


@pytest.mark.parametrize("name", ["KernelRidge", "KernelRidgeCV"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.float32, object])
def test_targets_of_any_dtype(name, dtype):
    X, y = noisy_classes()
    y = (y * 120).astype(dtype)
    model, plain = (build(name, fit_intercept=True).fit(X, t) for t in (y, y.astype(float)))
    np.testing.assert_allclose(model.predict(X), plain.predict(X), atol=1e-9)
    assert getattr(model, "best_score_", 0) == pytest.approx(getattr(plain, "best_score_", 0))


def spoiled(array, value, dtype=float):
    array = np.array(array, dtype)
    array.flat[5] = value
    return array


X, y = noisy_classes()
BAD_ROWS = {
    "NaN": (spoiled(X, np.nan), "NaN"),
    "None": (spoiled(X, None, object), "NaN"),
    "sparse NaN": (sparse.csr_array(spoiled(X, np.nan)), "NaN"),
    "pandas NA": (pd.DataFrame(spoiled(X.round(), np.nan)).astype("Int64"), "NaN"),
    "masked": (np.ma.masked_equal(spoiled(X, -9999), -9999), "masked"),
    "infinity": (spoiled(X, np.inf), "infinity"),
    "text": (spoiled(X, "n/a", object), "string"),
    "complex": (X * 1j, "Complex"),
    "no rows": (X[:0], "0 sample"),
    "no columns": (X[:, :0], "0 feature"),
    "one dimension": (X[:, 0], "2D"),
    "three dimensions": (X[:, :, None], "dim 3"),
}
bad_rows = pytest.mark.parametrize(("rows", "cause"), BAD_ROWS.values(), ids=BAD_ROWS)


def assert_refused(name, cause, X_bad=X, y_bad=y, weight=None, **params):
    """The error names the cause, and leaves both a fitted and a new estimator as they were."""
    fitted, new = build(name).fit(X[:, :2], y + 1), build(name)
    before = fitted.predict(X[:, :2])
    for model in (fitted, new):
        with pytest.raises((ValueError, TypeError), match=cause):
            model.set_params(**build(name, **params).get_params()).fit(X_bad, y_bad, weight)
    np.testing.assert_array_equal(fitted.set_params(max_memory=None).predict(X[:, :2]), before)
    assert not [key for key in vars(new) if key.endswith("_")]
    with pytest.raises(NotFittedError):
        new.predict(X)


@every_estimator
@bad_rows
def test_estimators_refuse_bad_rows(name, rows, cause):
    assert_refused(name, cause, rows)
    with pytest.raises(ValueError, match=cause):
        build(name).fit(X, y).predict(rows)


@every_function
@bad_rows
def test_functions_refuse_bad_rows(function, rows, cause):
    for pair in [(rows, X), (X, rows)]:
        with pytest.raises(ValueError, match=cause):
            function(*pair)


@every_function
def test_functions_refuse_bad_shapes_and_gammas(function):
    with pytest.raises(ValueError, match="features"):
        function(X, X[:, :2])
    for gamma in (-1, np.nan, np.inf, "scale", [1, 2], [1, 2, -3], 1j, {}):
        with pytest.raises((ValueError, TypeError), match="gamma"):
            function(X, X, gamma=gamma)


@pytest.mark.parametrize("V", [y[1:], spoiled(y, np.nan), np.ma.masked_equal(y, 1)])
def test_kernel_matmul_refuses_bad_factors(V):
    with pytest.raises(ValueError, match="V"):
        kernel_matmul(X, X, V)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_functions_refuse_to_overflow(dtype, form, kernel):
    huge = form((X * np.finfo(dtype).max ** 0.75).astype(dtype))
    with pytest.raises(ValueError, match="overflow"):
        pairwise_kernels(huge, metric=kernel)
    with pytest.raises(ValueError, match="overflow"):
        kernel_matmul(huge, huge, X.astype(dtype), kernel)


@every_estimator
def test_predictions_refuse_other_columns_and_overflow(name):
    frame = pd.DataFrame(X, columns=[*"abc"])
    with pytest.raises(ValueError, match="feature names"):
        build(name).fit(frame, y).predict(frame[[*"cba"]])
    model = build(name, kernel="poly").fit(X, y)
    with pytest.raises(ValueError, match="features"):
        model.predict(X[:, :2])
    with pytest.raises(ValueError, match="overflow"):
        model.predict(X * 1e200)


@every_estimator
@pytest.mark.parametrize(
    ("targets", "weight", "cause"),
    [
        (y[1:], None, "inconsistent"),
        (None, None, "requires y"),
        (spoiled(y, np.nan), None, "NaN"),
        (spoiled(y, None, object), None, "NaN|missing"),
        (spoiled(y.astype(str), None, object), None, "NaN|missing"),
        (np.ma.masked_equal(spoiled(y, -1), -1), None, "masked"),
        (y, spoiled(y, -1), "Negative.*sample_weight"),
        (y, spoiled(y, np.nan), "sample_weight.*NaN"),
        (y, np.zeros(60), "sample_weight.*zero"),
        (y, np.full(60, 1e308), "sample_weight.*finite"),
        (y, np.ones(59), "sample_weight.*shape"),
    ],
)
def test_bad_targets_and_weights(name, targets, weight, cause):
    assert_refused(name, cause, X, targets, weight)


@every_classifier
def test_bad_labels(name):
    assert_refused(name, "one class", X, 0 * y)
    assert_refused(name, "one class", X, y, y == 1)
    assert_refused(name, "continuous", X, X[:, 0])
    assert_refused(name, "1d array", X, np.eye(3)[y])
    assert_refused(name, "large finite C", C=np.inf)
    for class_weight in ("balance", {0: -1}, {0: np.nan}, {"0": 2}, [1, 2, 3]):
        assert_refused(name, "class_weight", class_weight=class_weight)


@pytest.mark.parametrize("name", ["KernelRidge", "KernelRidgeCV"])
def test_bad_input_to_ridge(name):
    assert_refused(name, "alpha", C=1e31)
    assert_refused(name, "string", X, np.array([*"abc"])[y])
    assert_refused(name, "dates", X, y.astype("datetime64[D]"))


@every_estimator
@pytest.mark.parametrize(
    "params",
    [
        *({"C": C} for C in (-1, np.nan)),
        *({"gamma": gamma} for gamma in (-1, np.nan, np.inf, "Scale", [1, 2], [1, np.nan, 1])),
        *({"kernel": kernel} for kernel in ("gaussian", None)),
        *({"degree": degree, "kernel": "poly"} for degree in (-1, 2.5, "3")),
        *({"coef0": coef0, "kernel": "poly"} for coef0 in (-1, np.nan)),
        *({"kernel_params": given, "kernel": "matern"} for given in ({"mu": 1}, 1.5)),
        *({"tol": tol} for tol in (-1, np.nan, "1e-3")),
        *({"max_iter": n} for n in (-2, 1.5, None)),
        *({"n_components": n} for n in (0, 0.5, "all", True, X[:, :2])),
        *({"max_memory": size} for size in (0, "lots")),
        *({"random_state": seed} for seed in (-1, "seed")),
        {"fit_intercept": "no"},
        {"verbose": -1},
    ],
    ids=lambda params: str(params)[:40],
)
def test_bad_parameters(name, params):
    culprit = next(iter(params))
    assert_refused(name, {"C": "C|alpha"}.get(culprit, culprit), **params)


@every_estimator
@pytest.mark.parametrize("n_components", [None, 20])
def test_kernels_that_overflow(name, n_components):
    for kernel, size, gamma in [
        ("poly", 1e80, 1.0),
        ("linear", 1e200, 1.0),
        ("rbf", 1e200, "scale"),
    ]:
        params = {"kernel": kernel, "gamma": gamma, "n_components": n_components}
        assert_refused(name, "overflow", X * size, **params)


@every_estimator
@pytest.mark.parametrize("n", [60, 700])
@pytest.mark.parametrize(
    "kind", ["distances", "negated", "tanh", "thresholded", "other rows", "one triangle"]
)
def test_matrices_that_are_no_kernel(name, n, kind):
    X, y = noisy_classes(n)
    K = reference.kernel("rbf", X, X, 0.3)
    matrices = {
        "distances": -np.log(K),
        "negated": -K,
        "tanh": np.tanh(X @ X.T + 1),
        "thresholded": K > 0.5,
        "other rows": K[::-1],
        "one triangle": np.tril(K),
    }
    assert_refused(name, "semi-definite", matrices[kind], y, kernel="precomputed")


@every_estimator
def test_bad_kernel_functions_and_matrices(name):
    assert_refused(name, "square", kernel="precomputed")
    assert_refused(name, "NaN", kernel=lambda A, B: A @ B.T * np.nan)
    assert_refused(name, "semi-definite", kernel=lambda A, B: np.tanh(A @ B.T))
    if "Ridge" not in name:
        assert_refused(name, "distances", kernel=cdist)
        assert_refused(name, "blocks", kernel=lambda A, B: 1.0)


@every_estimator
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("n", [60, 700])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_kernel_rounded_to_float32_is_accepted(name, kernel, n, dtype):
    X, y = noisy_classes(n, 2)
    exact = reference.kernel(kernel, X, X, 0.1)
    K = np.float32(exact).astype(dtype)
    # Rounding leaves K indefinite, so only ridge has a solution for the matrix as it is given.
    if "Ridge" in name:
        expected = K @ np.linalg.solve(K + np.eye(n), y)
    elif name in MARGIN_LOSSES:
        best = reference.newton_cg(exact, y, 1.0, loss=MARGIN_LOSSES[name])
        expected = best.scores(exact)
    else:
        expected = reference.newton_cg(exact, y, 1.0).proba(exact)
    for tol in tolerances(name):
        model = build(name, 1.0, kernel="precomputed", **tol).fit(K, y)
        assert abs(answers(model, K) - expected).max() <= allowed_error(model, y, K.max())
        if name in MARGIN_LOSSES and not tol:
            # The gap speaks of the given matrix, so the reference's model is valued on that too.
            given = K.astype(float)
            least = reference.objective(given, best.coef, best.intercept, y, 1, 1, "squared_hinge")
            assert hinge_objective(model, given, y) - least <= model.dual_gap_ + 1e-12 * least
            assert model.dual_gap_ <= 1e-3 * least
