"""The tables of docs/migrating.md, against both libraries."""

import inspect
import re
from functools import partial

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from pages import fitted_attributes, read, section, tables
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import pairwise
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import klr_fast

PAGE = "docs/migrating.md"
THEIRS = {
    "SVC(probability=True)": SVC(probability=True),
    "SVC": SVC(),
    "LogisticRegression": LogisticRegression(),
    "KernelRidge": kernel_ridge.KernelRidge(),
    "GridSearchCV": GridSearchCV(SVC(), {"C": [1]}),
    "LogisticRegressionCV": LogisticRegressionCV(Cs=2),
}
MOVES = re.findall(r"^## (\S+) to (\w+)$", read(PAGE), re.MULTILINE)
VERSION = re.search(r"scikit-learn (\d+\.\d+)", read(PAGE))[1]
NEXT_VERSION = re.search(r"^## scikit-learn (\S+)$", read(PAGE), re.MULTILINE)[1]
(CHANGES,) = tables(section(PAGE, f"scikit-learn {NEXT_VERSION}"))
INSTALLED = re.match(r"\d+\.\d+", sklearn.__version__)[0]
(FUNCTIONS,) = tables(section(PAGE, "Kernel functions"))

each_move = pytest.mark.parametrize(("theirs", "ours"), MOVES)
described_version = pytest.mark.skipif(
    INSTALLED not in (VERSION, NEXT_VERSION),
    reason=f"the page describes scikit-learn {VERSION} and {NEXT_VERSION}",
)
each_function = pytest.mark.parametrize("row", FUNCTIONS, ids=lambda row: row["Function"])
each_classifier = pytest.mark.parametrize(
    "cls", [klr_fast.KernelLogisticRegression, klr_fast.KernelSVC]
)


def stated_defaults(theirs, ours, column):
    rows = tables(section(PAGE, f"{theirs} to {ours}"))[0]
    names = {"nan": np.nan, "required": inspect.Parameter.empty}
    return {row["Parameter"]: eval(row[column], names) for row in rows if row[column] != "-"}


def stated_attributes(theirs, ours):
    rows = tables(section(PAGE, f"{theirs} to {ours}"))[1]
    return {row["Attribute"]: row["Here"] for row in rows}


def defaults(cls):
    return {name: p.default for name, p in inspect.signature(cls).parameters.items()}


def test_every_class_has_its_section_in_order():
    assert [theirs for theirs, _ in MOVES] == list(THEIRS)


@each_move
@described_version
def test_their_parameters_and_defaults(theirs, ours):
    stated, real = stated_defaults(theirs, ours, "Default there"), defaults(type(THEIRS[theirs]))
    for row in CHANGES:
        if INSTALLED == NEXT_VERSION and row["Class"] == theirs:
            name, default = row["Parameter"], row[f"Default in {NEXT_VERSION}"]
            if default == "-":
                del stated[name]
            elif row["Note"].startswith("Deprecated") and real.get(name) == "deprecated":
                stated[name] = "deprecated"  # their stand-in for a deprecated parameter's default
            else:
                stated[name] = eval(default)
    assert stated == real


@pytest.mark.skipif(INSTALLED != VERSION, reason=f"scikit-learn {VERSION} announces the changes")
@pytest.mark.parametrize("theirs", THEIRS)
def test_the_changes_are_those_that_they_announce(theirs):
    cls = type(THEIRS[theirs])
    _, *parts = re.split(r"^(\w+) : ", inspect.getdoc(cls), flags=re.MULTILINE)
    entries = zip(parts[::2], parts[1::2], strict=True)
    announced = {name for name, text in entries if NEXT_VERSION in text}
    assert announced == {row["Parameter"] for row in CHANGES if row["Class"] == theirs}


@each_move
def test_our_parameters_and_defaults(theirs, ours):
    listed, real = stated_defaults(theirs, ours, "Default there"), defaults(getattr(klr_fast, ours))
    shared = {name: real[name] for name in listed if name in real}
    assert stated_defaults(theirs, ours, "Default here") == shared


@each_move
@described_version
def test_their_attributes(theirs, ours):
    assert stated_attributes(theirs, ours).keys() == fitted_attributes(clone(THEIRS[theirs]))


@each_move
def test_our_attributes(theirs, ours):
    real = fitted_attributes(getattr(klr_fast, ours)())
    for name, here in stated_attributes(theirs, ours).items():
        assert here in real or here == "-"
        assert (name in real) == (here == name)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3, 1: 0.5}])
def test_logistic_parameters_mean_the_same(n_classes, fit_intercept, class_weight):
    X, y = load_iris(return_X_y=True)
    X, y = X[30:], y[30:] % n_classes
    params = {"C": 0.7, "fit_intercept": fit_intercept, "class_weight": class_weight}
    theirs = LogisticRegression(solver="newton-cg", tol=1e-11, **params).fit(X, y)
    ours = klr_fast.KernelLogisticRegression("linear", tol=1e-12, **params).fit(X, y)
    for name in ("classes_", "coef_", "intercept_"):
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name))
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4)
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-4)


@pytest.mark.parametrize("gamma", ["scale", "auto", 0.3])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_svc_parameters_give_the_same_kernel_and_shapes(gamma, n_classes):
    X, y = load_iris(return_X_y=True)
    X, y = X[30:] - X.mean(axis=0), y[30:] % n_classes
    params = {"kernel": "poly", "gamma": gamma, "degree": 2, "coef0": 0.5}
    params["class_weight"] = "balanced"
    theirs, ours = SVC(**params).fit(X, y), klr_fast.KernelSVC(**params).fit(X, y)
    assert_allclose(ours.class_weight_, theirs.class_weight_)
    assert ours.decision_function(X).shape == theirs.decision_function(X).shape
    by_number = SVC(**{**params, "gamma": ours.gamma_}).fit(X, y)
    assert_allclose(by_number.decision_function(X), theirs.decision_function(X), atol=1e-2)


@pytest.mark.parametrize("columns", [0, [0], [0, 1]], ids=str)
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_ridge_has_the_same_shapes_and_predictions(columns, kernel):
    data = load_iris().data
    X, y = data[:, 2:], data[:, columns]
    theirs = kernel_ridge.KernelRidge(kernel=kernel).fit(X, y)
    ours = klr_fast.KernelRidge(kernel=kernel).fit(X, y)
    assert ours.dual_coef_.shape == theirs.dual_coef_.shape
    assert_allclose(ours.X_fit_, theirs.X_fit_)
    assert ours.predict(X).shape == theirs.predict(X).shape
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4 * y.std(axis=0).min())


@each_classifier
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_support_has_the_positions_of_the_rows_held(cls, container):
    X, y = load_iris(return_X_y=True)
    model = cls().fit(container(X), y)
    assert sparse.issparse(model.X_fit_) == (container is sparse.csr_array)
    assert len(model.support_) == model.dual_coef_.shape[1] > 0
    assert_array_equal(sparse.csr_array(model.X_fit_).toarray(), X[model.support_])


@each_classifier
def test_a_sparse_model_has_no_len(cls):
    X, y = load_iris(return_X_y=True)
    model = cls().fit(sparse.csr_array(X), y)
    with pytest.raises(TypeError, match="length is ambiguous"):
        len(model.X_fit_)


@each_classifier
def test_support_of_a_precomputed_kernel(cls):
    X, y = load_iris(return_X_y=True)
    model = cls("precomputed").fit(pairwise.rbf_kernel(X), y)
    assert_array_equal(model.X_fit_, model.support_[:, None])


@each_classifier
def test_support_is_empty_without_training_rows(cls):
    X, y = load_iris(return_X_y=True)
    linear, landmarks = cls("linear").fit(X, y), X[::15] + 0.01
    given = cls(n_components=landmarks).fit(X, y)
    assert_array_equal(linear.X_fit_, linear.coef_)
    assert_array_equal(given.X_fit_, landmarks)
    assert len(linear.support_) == len(given.support_) == 0


def scores_on_matrix(cls, K, y, **params):
    return cls(kernel="precomputed", **params).fit(K, y).decision_function(K)


@each_function
def test_their_svc_passes_no_gamma_to_a_function(row):
    X, y = load_iris(return_X_y=True)
    function = getattr(pairwise, row["Function"])
    model = SVC(kernel=function, gamma=5).fit(X, y)
    assert_allclose(model.decision_function(X), scores_on_matrix(SVC, function(X), y), atol=1e-6)


@each_function
@each_classifier
def test_the_stated_parameters_keep_a_functions_own_kernel(row, cls):
    X, y = load_iris(return_X_y=True)
    X, function = X / 4, getattr(pairwise, row["Function"])
    model = cls(function, tol=1e-10, **eval(f"dict({row['Pass']})")).fit(X, y)
    expected = scores_on_matrix(cls, function(X), y, tol=1e-10)
    assert_allclose(model.decision_function(X), expected, atol=1e-3)


@each_classifier
def test_our_gamma_goes_to_their_function_but_not_to_a_partial(cls):
    X, y = load_iris(return_X_y=True)
    for kernel, gamma in [(pairwise.rbf_kernel, 5), (partial(pairwise.rbf_kernel), None)]:
        model = cls(kernel, gamma=5, tol=1e-10).fit(X, y)
        expected = scores_on_matrix(cls, pairwise.rbf_kernel(X, gamma=gamma), y, tol=1e-10)
        assert_allclose(model.decision_function(X), expected, atol=1e-3)


@each_function
def test_their_functions_work_in_our_ridge_only(row):
    X, y = load_iris(return_X_y=True)
    X, function = X / 4, getattr(pairwise, row["Function"])
    with pytest.raises(ValueError, match="Expected 2D array"):
        kernel_ridge.KernelRidge(kernel=function, gamma=0.7).fit(X, y)
    K = function(X, gamma=0.7)
    expected = kernel_ridge.KernelRidge(kernel="precomputed").fit(K, y).predict(K)
    ours = klr_fast.KernelRidge(kernel=function, gamma=0.7).fit(X, y)
    assert_allclose(ours.predict(X), expected, atol=1e-4 * y.std())


@pytest.mark.parametrize("cls", [kernel_ridge.KernelRidge, klr_fast.KernelRidge])
def test_a_function_of_your_own_gets_only_kernel_params(cls):
    X, y = load_iris(return_X_y=True)
    calls = []

    def product(a, b, **params):
        calls.append((a.shape, b.shape, params))
        return a @ b

    cls(kernel=product, gamma=5, kernel_params={"shift": 1}).fit(X[::15], y[::15])
    assert calls
    assert all(call == ((4,), (4,), {"shift": 1}) for call in calls)


@each_classifier
def test_weight_on_one_class_only_is_refused(cls):
    X, y = load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="two classes"):
        cls().fit(X, y, sample_weight=(y == 1) * 1.0)


@pytest.mark.parametrize("name", ["X_fit_", "support_"])
def test_the_rows_of_a_model_cannot_be_assigned_to(name):
    model = klr_fast.KernelLogisticRegression("linear").fit(*load_iris(return_X_y=True))
    value = getattr(model, name).copy()
    with pytest.raises(AttributeError):
        setattr(model, name, value)
