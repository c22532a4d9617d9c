"""The tables of docs/migrating.md, against both libraries."""

import inspect
import re

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from pages import fitted_attributes, read, section, tables
from sklearn import kernel_ridge
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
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

each_move = pytest.mark.parametrize(("theirs", "ours"), MOVES)
described_version = pytest.mark.skipif(
    not sklearn.__version__.startswith(f"{VERSION}."),
    reason=f"the page describes scikit-learn {VERSION}",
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
    assert stated_defaults(theirs, ours, "Default there") == defaults(type(THEIRS[theirs]))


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
