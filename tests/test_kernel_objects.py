"""The objects of klr_fast.kernels, against plain formulas and scikit-learn."""

import doctest
import inspect
import json
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.gaussian_process import kernels as gp
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.svm import SVC
from stored_models import make
from subjects import MARGIN_LOSSES, answers, build, every_estimator

from klr_fast import (
    KLR,
    KernelLogisticRegressionCV,
    KernelRidge,
    KernelRidgeCV,
    _primitives,
    kernel_matmul,
    kernels,
    pairwise_kernels,
)
from klr_fast.kernels import RBF, Laplacian, Linear, Matern, Multiple, Polynomial, Sobolev, Sum

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
X, NEW = np.split(RNG.uniform(size=(80, 4)) * (RNG.random((80, 4)) < 0.8), [60])
y = (np.sin(5 * X[:, 0]) + X[:, 1] + 0.3 * RNG.normal(size=60) > 0.6).astype(int)
NAMES = {
    "rbf": RBF,
    "laplacian": Laplacian,
    "matern": Matern,
    "poly": Polynomial,
    "linear": Linear,
    "sobolev": Sobolev,
}


def on(columns, name, A, B, **params):
    return reference.kernel(name, A[:, columns], B[:, columns], **params)


def mixed():
    return 2 * RBF([1, 3], columns=[2, 0]) + Laplacian(0.5, columns=[0]) * (Linear() + Matern(2))


def mixed_formula(A, B):
    inner = reference.kernel("linear", A, B) + reference.kernel("matern", A, B, 2)
    first = on([2, 0], "rbf", A, B, gamma=np.array([1, 3]))
    return 2 * first + on([0], "laplacian", A, B, gamma=0.5) * inner


CASES = {
    "mixed": (mixed(), mixed_formula),
    "columns": (
        Matern(2, 0.5, columns=[3, 0]),
        lambda *Z: on([3, 0], "matern", *Z, gamma=2, nu=0.5),
    ),
    "linear": (Linear(columns=[0, 1]), lambda *Z: on([0, 1], "linear", *Z)),
    "multiple": (Linear() * 0.3, lambda A, B: 0.3 * A @ B.T),
    "product": (
        3 * Sobolev(columns=0) * (0.5 * Polynomial([1, 0, 2, 3], 2)),
        lambda A, B: 1.5 * on([0], "sobolev", A, B) * (A * [1, 0, 2, 3] @ B.T + 1) ** 2,
    ),
}
every_case = pytest.mark.parametrize(("kernel", "formula"), CASES.values(), ids=CASES)
every_form = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])


def plain(name, kernel, **params):
    """An estimator whose gamma, or list of them, is left at its default."""
    key = "gammas" if name.endswith("CV") else "gamma"
    model = build(name, kernel=kernel, **params)
    return model.set_params(**{key: type(model)().get_params()[key]})


@every_case
@every_form
def test_values_and_products_follow_the_formula(kernel, formula, form):
    assert_allclose(kernel(form(NEW), form(X)), formula(NEW, X), atol=1e-13)
    assert_allclose(pairwise_kernels(form(X), metric=kernel), formula(X, X), atol=1e-13)
    assert_allclose(kernel_matmul(form(NEW), X, y, kernel), formula(NEW, X) @ y, atol=1e-12)
    assert kernel(form(X.astype(np.float32))).dtype == np.float32


@pytest.mark.parametrize("backend", _primitives.available_backends())
def test_ragged_tiles_on_every_backend(backend):
    A, B = RNG.uniform(size=(530, 4)), RNG.uniform(size=(520, 4))
    K = mixed_formula(A, B)
    with mock.patch.object(_primitives, "backend", _primitives.load_backend(backend)):
        assert_allclose(mixed()(A, B), K, atol=1e-12)
        assert_allclose(kernel_matmul(A, B, B, mixed()), K @ B)
        assert_allclose(kernel_matmul(A[:3], B, B, mixed()), K[:3] @ B)


def test_wide_sparse_rows():
    A = sparse.csr_array(RNG.normal(size=(30, 2000)) * (RNG.random((30, 2000)) < 0.01))
    columns, D = RNG.permutation(2000)[:1500], A.toarray()
    expected = on(columns, "laplacian", D, D, gamma=0.1) + on(columns, "rbf", D, D, gamma=0.1)
    assert_allclose((Laplacian(0.1, columns=columns) + RBF(0.1, columns=columns))(A), expected)


def test_rows_far_from_the_origin_keep_their_differences():
    far = X + np.array([1.7e9, 0, 0, 0])
    kernel = RBF([3, 1], columns=[1, 0]) + Laplacian(1)
    K = on([1, 0], "rbf", far, far, gamma=np.array([3, 1])) + reference.kernel(
        "laplacian", far, far
    )
    assert_allclose(kernel(far), K, atol=1e-12)
    expected = K @ np.linalg.solve(K + np.eye(60), y)
    assert_allclose(KernelRidge(kernel=kernel).fit(far, y).predict(far), expected, atol=1e-5)


@every_estimator
@every_case
@every_form
def test_fits_reach_the_optimum(name, kernel, formula, form):
    K, K_new = formula(X, X), formula(NEW, X)
    if "Ridge" in name:
        expected = K_new @ np.linalg.solve(K + np.eye(60) / 10, y)
    elif name in MARGIN_LOSSES:
        expected = reference.newton(K, y, 10, loss=MARGIN_LOSSES[name]).scores(K_new)[:, 0]
    else:
        expected = reference.newton(K, y, 10).proba(K_new)
    model = pickle.loads(pickle.dumps(plain(name, kernel).fit(form(X), y)))
    assert_allclose(answers(model, form(NEW)), expected, atol=1e-3)
    assert hasattr(model, "coef_") == (type(model.kernel) is Linear)


@every_estimator
@pytest.mark.parametrize("kernel", NAMES)
def test_a_plain_object_gives_the_bits_of_its_name(name, kernel):
    given = plain(name, NAMES[kernel]()).fit(X[:30], y[:30])
    named = plain(name, kernel, coef0=1).fit(X[:30], y[:30])  # KernelSVC's default is 0
    assert_array_equal(answers(given, NEW), answers(named, NEW))
    assert given.gamma_ == named.gamma_
    assert hasattr(given, "coef_") == (kernel == "linear")


def test_a_kernel_on_some_columns_may_use_float32():
    rows = RNG.normal(size=(2500, 5))
    labels = rows[:, 0] * rows[:, 3] + RNG.normal(size=2500) > 0
    model, cut = KLR(RBF(columns=[3, 0]), C=1).fit(rows, labels), rows[:, [3, 0]]
    assert model.fit_info_["precision"] == "float32"
    assert_allclose(
        model.predict_proba(rows), KLR(C=1).fit(cut, labels).predict_proba(cut), atol=1e-3
    )


@every_case
def test_landmarks(kernel, formula):
    for landmarks in (2, X[:2]):
        model = KernelRidge(0.1, kernel=kernel, n_components=landmarks).fit(X, y)
        Z = model.X_fit_
        coef = np.linalg.solve(
            formula(Z, X) @ formula(X, Z) + 0.1 * formula(Z, Z), formula(Z, X) @ y
        )
        assert_allclose(model.predict(NEW), formula(NEW, Z) @ coef, atol=1e-4)


def test_dask():
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    model = KLR(RBF(columns=[0, 1]) + Laplacian(columns=2) * Linear(), n_components=X[:10])
    with dask.config.set(scheduler="synchronous"):
        got = clone(model).fit(da.from_array(X, 25), y).predict_proba(da.from_array(NEW)).compute()
    assert_allclose(got, model.fit(X, y).predict_proba(NEW), atol=1e-3)


def test_a_warm_start_may_change_the_kernel():
    model = KLR(warm_start=True)
    some = Linear(columns=[0, 1])
    for kernel in (mixed(), mixed(), RBF() + some, some, Linear(), some, RBF(columns=0), RBF()):
        got = model.set_params(kernel=kernel).fit(X, y).predict_proba(NEW)
        assert_allclose(got, KLR(kernel).fit(X, y).predict_proba(NEW), atol=1e-3)


@pytest.mark.parametrize("operation", [Sum, kernels.Product])
def test_no_part_has_a_matrix_of_its_own(operation):
    rows = RNG.normal(size=(3000, 4))
    model = KLR(operation(RBF(columns=[0, 1]), 2 * Matern(nu=2.5)), C=0.1, max_memory="40MB")
    tracemalloc.start()
    try:
        model.fit(rows, rows[:, 0] > 0).predict(rows)
        assert tracemalloc.get_traced_memory()[1] < 40e6  # one matrix would take 72 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    "columns",
    [[1, 2], (-3, -2), range(1, 3), slice(1, 3), slice("b", "c"), slice("c", "b", -1), ["c", "b"],
     [False, True, True, False], np.array(["b", "c"]), ["b", 2]],
)  # fmt: skip
def test_ways_to_choose_columns(library, columns):
    frame = pytest.importorskip(library).DataFrame(dict(zip("abcd", X.T, strict=True)))
    K = on([1, 2], "rbf", X, X)
    assert_allclose(RBF(1, columns=columns)(frame), K)
    model = KernelRidge(kernel=RBF(1, columns=columns)).fit(frame, y)
    assert_allclose(model.predict(frame), K @ np.linalg.solve(K + np.eye(60), y), atol=1e-5)


def test_series_are_matched_by_name():
    pd = pytest.importorskip("pandas")
    kernel = RBF(pd.Series({"c": 3, "a": 1}), columns=pd.Series([0, 1, 0, 1], [*"dcba"]) > 0)
    expected = on([0, 2], "rbf", X, X, gamma=np.array([1, 3]))
    assert_allclose(kernel(pd.DataFrame(X, columns=[*"abcd"])), expected)


@every_form
def test_gammas_refer_to_each_parts_own_columns(form):
    counts = RNG.integers(0, 3, 60)
    kernel = RBF(columns=[0, 1]) + Laplacian("auto", columns=[1, 2, 3]) * Matern("scale", columns=3)
    model, repeated = KLR(kernel).fit(form(X), y, counts), X.repeat(counts, axis=0)
    expected = {
        "k1__gamma": 1 / (2 * repeated[:, :2].var()),
        "k2__k1__gamma": 1 / 3,
        "k2__k2__gamma": 1 / repeated[:, 3].var(),
    }
    assert model.gamma_ == pytest.approx(expected)
    K = clone(kernel).set_params(**model.gamma_)(NEW, model.X_fit_)
    assert_allclose(K @ model.dual_coef_[0] + model.intercept_, model.decision_function(NEW))


def test_an_open_gamma_is_the_callers():
    assert KLR(RBF() + RBF(2), gamma=3).fit(X, y).gamma_ == {"k1__gamma": 3, "k2__gamma": 2}
    assert KLR(RBF(columns=[3, 1]), gamma=[1, 2, 3, 4]).fit(X, y).gamma_.tolist() == [4, 2]
    assert_array_equal(pairwise_kernels(X, metric=RBF(), gamma=3), RBF(3)(X))
    assert_array_equal(pairwise_kernels(X, metric=RBF(1), filter_params=True, gamma=3), RBF(1)(X))


@pytest.mark.parametrize(
    ("kernel", "gammas"), [(RBF("scale", columns=0) + Linear(), None), (RBF() + RBF(9), [0.1, 2])]
)
def test_a_search_agrees_with_grid_search(kernel, gammas):
    ours = KernelRidgeCV([0.1, 1], kernel=kernel, gammas=gammas, cv=KFold(3)).fit(X, y)
    grid = {"alpha": [0.1, 1]} | ({"gamma": gammas} if gammas else {})
    theirs = GridSearchCV(KernelRidge(kernel=kernel, fit_intercept=True), grid, cv=3).fit(X, y)
    assert ours.best_params_ == theirs.best_params_
    assert_allclose(*(s.cv_results_["mean_test_score"] for s in (ours, theirs)), atol=1e-4)


def test_a_search_starts_from_the_units_of_the_open_columns():
    wide = KernelRidgeCV([0.1], kernel=RBF(columns=[0, 1])).fit(X * [1, 1, 1e6, 1e6], y)
    assert wide.gamma_ == pytest.approx(KernelRidgeCV([0.1]).fit(X[:, :2], y).gamma_)


def test_scikit_learn_can_tune_and_call_them():
    grid = {
        "kernel__k1__gamma": [1e-6, 5],
        "kernel__k2": [Linear(columns=3), 2 * Sobolev(columns=2)],
    }
    search = GridSearchCV(KLR(RBF() + Linear()), grid, cv=2, error_score="raise").fit(X, y)
    assert search.best_estimator_.gamma_ == {"k1__gamma": 5}
    for kernel, theirs in [(mixed(), mixed_formula), (RBF("scale"), "rbf")]:
        scores = (
            SVC(kernel=k, tol=1e-9).fit(X, y).decision_function(NEW) for k in (kernel, theirs)
        )
        assert_allclose(*scores, atol=1e-5)


@pytest.mark.parametrize(
    "kernel",
    [mixed(), RBF() + (Linear() + RBF()), (2 * RBF()) * (3 * Linear()), 2 * (RBF() * Linear()),
     np.float64(2) * Matern(nu=0.5, columns=slice(1, 3)), sum(RBF(columns=i) for i in range(3))],
    ids=repr,
)  # fmt: skip
def test_copies_are_equal(kernel):
    assert kernel == clone(kernel) == pickle.loads(pickle.dumps(kernel))
    assert eval(repr(kernel), vars(kernels).copy()) == kernel


def test_different_kernels_are_unequal():
    assert RBF(np.array([1, 2])) == RBF([1.0, 2.0])
    some = [RBF(), "rbf", Laplacian(), RBF(1), RBF([1]), 2 * RBF(), 3 * RBF(), RBF() + RBF()]
    some += [RBF() * RBF(), RBF(columns=[1, 0]), RBF(columns=[True, False])]
    assert [some.index(kernel) for kernel in some] == list(range(len(some)))


def test_changing_an_object_leaves_the_model_alone():
    gamma, columns, theirs = np.ones(2), np.array([0, 1]), gp.RationalQuadratic()
    kernel = 2 * RBF(gamma, columns=columns) + Linear()
    models = [KLR(kernel).fit(X, y), KLR(theirs).fit(X, y)]
    before = [model.predict_proba(NEW) for model in models]
    gamma[:], columns[:], theirs.alpha = 9, 3, 9
    kernel.set_params(k1__factor=5, k2=RBF())
    for model, expected in zip(models, before, strict=True):
        assert_array_equal(model.predict_proba(NEW), expected)
        assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(NEW), expected)


@pytest.mark.parametrize(
    ("kernel", "compiled"),
    [
        (gp.RBF(0.7), True),
        (gp.RBF([0.7]), True),
        *((gp.Matern([0.5, 1, 2, 3], nu=nu), True) for nu in (0.5, 1.5, 2.5, np.inf)),
        (gp.ConstantKernel(2) * 3 * gp.RBF() + gp.Matern(0.5) * gp.RBF(2) * 0.5, True),
        (gp.Matern(nu=1.0), False),
        (gp.RBF() + 1, False),
        (gp.RBF() * gp.DotProduct(), False),
    ],
    ids=repr,
)
def test_gaussian_process_kernels(kernel, compiled):
    K, K_new = kernel(X), kernel(NEW, X)
    cls = type(kernel)
    with mock.patch.object(cls, "__call__", autospec=True, side_effect=cls.__call__) as call:
        assert_allclose(pairwise_kernels(NEW, X, kernel), K_new)
        predicted = KernelRidge(kernel=kernel).fit(X, y).predict(NEW)
    assert_allclose(predicted, K_new @ np.linalg.solve(K + np.eye(60), y), atol=1e-5)
    assert call.called != compiled


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (RBF(columns=[4]), "position 4, but X has 4"),
        (RBF(columns="a"), "not a frame"),
        (RBF(columns=[]), "selects none"),
        (RBF(columns=[3, -1]), "twice"),
        (RBF(columns=[True]), "mask of length 1"),
        (RBF(columns=[0.5]), "columns must be"),
        (RBF(columns=[[0, 1]]), "columns must be"),
        (RBF([1, 2, 3, 4], columns=[0, 1]), "one number or 2"),
        (Linear() + RBF(-1), "gamma"),
        (RBF("wide"), "'scale', 'auto'"),
        (Matern(nu=2), "nu must be"),
        (Multiple(RBF(), -1), "factor"),
        (Sum(RBF(), "rbf"), "can be combined"),
        (RBF, r"write RBF\(\)"),
    ],
    ids=repr,
)
def test_bad_kernels_are_refused_by_cause(kernel, message):
    for use in (lambda: KLR(kernel).fit(X, y), lambda: kernel_matmul(X, X, y, kernel)):
        with pytest.raises((TypeError, ValueError), match=message):
            use()


def test_other_misuse_is_refused_by_cause():
    for factor in (0, -1, np.nan, np.inf):
        with pytest.raises(ValueError, match="factor"):
            factor * RBF()
    with pytest.raises(TypeError, match="unsupported operand"):
        RBF() + 1
    with pytest.raises(ValueError, match="not positive semi-definite"):
        KLR(RBF() + Polynomial(coef0=-1)).fit(X, y)
    with pytest.raises(ValueError, match="overflowed"):
        (RBF() + Polynomial(1e200))(X)
    with pytest.raises(ValueError, match=r"needs features in \[0, 1\]"):
        KLR(RBF() + Sobolev(columns=1)).fit(X * [1, 9, 1, 1], y)
    assert (RBF() + Sobolev(columns=0))(X * [1, 9, 1, 1]).shape == (60, 60)


def test_values_that_would_have_no_effect_are_refused():
    for model in (
        KLR(RBF(1), gamma=2),
        KLR(gp.RBF(), gamma=2),
        KLR(Polynomial(), degree=2),
        KernelRidge(kernel=Matern(), kernel_params={"nu": 0.5}),
        KernelLogisticRegressionCV(RBF(1) + Linear(), gammas=[1, 2]),
    ):
        with pytest.raises(ValueError, match="would have no effect"):
            model.fit(X, y)
    with pytest.raises(TypeError, match="takes no parameter"):
        pairwise_kernels(X, metric=RBF(1), gamma=2)


@pytest.mark.parametrize("path", sorted(make.FOLDER.glob("format_*/composite/*.pickle")))
def test_a_stored_composite_is_as_it_was(path):
    class Public(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("klr_fast._")
            return super().find_class(module, name)

    expected = json.loads(path.with_suffix(".json").read_text())
    with path.open("rb") as file:
        model = Public(file).load()
    assert model.kernel == make.fit_composite()[1].kernel
    assert_allclose(model.predict_proba(expected["X"]), expected["results"]["predict_proba"])


@pytest.mark.parametrize(
    "k1", [RBF(1, columns=[4]), RBF(1, columns=[-1]), RBF(np.ones(3)), RBF("scale"), RBF(), "rbf"]
)
def test_a_damaged_kernel_is_refused_on_loading(k1):
    state = KLR(mixed()).fit(X, y).__getstate__()
    state["model"]["kernel"]["params"]["k1"] = k1
    with pytest.raises(ValueError, match="damaged: its kernel"):
        KLR().__setstate__(state)


def test_the_docstrings_have_the_parameters_and_examples_that_run():
    for cls in (getattr(kernels, name) for name in kernels.__all__):
        assert ">>> " in cls.__doc__
        assert all(f"{name} : " in cls.__doc__ for name in inspect.signature(cls).parameters)
    assert not doctest.testmod(kernels).failed


@pytest.mark.parametrize("name", ["KernelLogisticRegression", "KernelRidge", "KernelRidgeCV"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("width", "n_components"), [(5, None), (200, None), (5, 9)])
def test_a_linear_kernel_on_some_columns_is_that_on_those_alone(name, form, width, n_components):
    rows = np.random.default_rng(0).uniform(size=(300, width))
    labels = rows[:, 0] + rows[:, 3] + rows[:, 4] > 1.5
    if not n_components:
        rows[:, 3] = 1.7e9 + 3e7 * rows[:, 3] if width == 5 else 1e6 * rows[:, 3]
    params = {"n_components": n_components, "fit_intercept": True}
    some = plain(name, Linear(columns=[0, 3]), **params).fit(form(rows), labels)
    alone = plain(name, Linear(), **params).fit(rows[:, [0, 3]], labels)
    assert_allclose(answers(some, rows), answers(alone, rows[:, [0, 3]]), atol=1e-4)
    assert np.flatnonzero(some.coef_).tolist() == [0, 3]


def test_a_warm_start_from_another_sum_starts_afresh():
    rows = np.random.default_rng(0).uniform(size=(30, 2))
    labels, kernel = rows[:, 0] > 0.5, RBF() + Sobolev()
    model = KLR(RBF() + Linear(), warm_start=True).fit(5 * rows, labels)
    got, expected = (m.fit(rows, labels) for m in (model.set_params(kernel=kernel), KLR(kernel)))
    assert_allclose(got.predict_proba(rows), expected.predict_proba(rows))


def test_objects_are_hashable_and_do_not_pass_for_what_they_are_not():
    class Doubled(RBF):
        def __call__(self, X, Y=None):
            return 2 * super().__call__(X, Y)

    assert len({RBF(), RBF(), RBF(2), RBF() + Linear(), RBF() + Linear()}) == 3
    rows, labels = np.random.default_rng(0).uniform(size=(30, 2)), np.arange(30) % 2
    got, expected = (KLR(k).fit(rows, labels) for k in (Doubled(1), 2 * RBF(1)))
    assert_allclose(got.predict_proba(rows), expected.predict_proba(rows), atol=1e-5)
    with pytest.raises(TypeError, match="cannot be combined"):
        KLR(gp.RBF() + RBF()).fit(rows, labels)
