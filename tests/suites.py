"""Running the installed scikit-learn's own tests with our estimators in place of its classes.

An adapter is a function that takes their parameters and returns one of our estimators, unchanged.
"""

import builtins
import importlib.util
import inspect
import itertools
import re
import warnings
from dataclasses import dataclass
from functools import cached_property, wraps
from types import ModuleType

import numpy as np
import pytest
from sklearn import kernel_ridge, linear_model, svm
from sklearn.exceptions import ConvergenceWarning

import klr_fast

MODULES = {
    "ridge": "sklearn.tests.test_kernel_ridge",
    "svm": "sklearn.svm.tests.test_svm",
    "logistic": "sklearn.linear_model.tests.test_logistic",
}
#: The fixtures that their tests get, with the values that their own configuration has by default.
FIXTURES = {"global_random_seed": 42, "global_dtype": float}

OTHER_CLASS = "It tests another class or function."
SOLVERS = "It is about one of their solvers, or repeats a case for it."
SKIPPED = "They skip it themselves, or expect it to fail."
L1 = "It needs an L1 or elastic-net penalty."


class NotApplicable(BaseException):
    """A test has no bearing on our classes. No `pytest.raises(Exception)` can swallow this."""


def without(params, *names, **values):
    """Drop the named parameters, and those whose value asks for what ours always does."""
    return {
        name: value
        for name, value in params.items()
        if name not in names and not (name in values and value == values[name])
    }


def SVC(*, probability=False, **params):
    params = without(
        params, "cache_size", "shrinking", decision_function_shape="ovr", break_ties=True
    )
    if probability:
        return klr_fast.KernelLogisticRegression(**{"C": 1.0, "coef0": 0.0, **params})
    return klr_fast.KernelSVC(**params)


def logistic_params(params):
    ratios = params.get("l1_ratios", params.get("l1_ratio"))
    if params.get("penalty") in ("l1", "elasticnet") or np.any(ratios):
        raise NotApplicable(L1)
    solver = ("solver", "dual", "l1_ratio", "l1_ratios", "use_legacy_attributes")
    return without(params, *solver, penalty="l2", refit=True, multi_class="auto")


def LogisticRegression(**params):
    return klr_fast.KernelLogisticRegression("linear", **{"C": 1.0, **logistic_params(params)})


def LogisticRegressionCV(**params):
    return klr_fast.KernelLogisticRegressionCV("linear", **{"Cs": 10, **logistic_params(params)})


ADAPTERS = {
    kernel_ridge.KernelRidge: klr_fast.KernelRidge,
    svm.SVC: SVC,
    linear_model.LogisticRegression: LogisticRegression,
    linear_model.LogisticRegressionCV: LogisticRegressionCV,
}
MENTION = re.compile(rf"\b({'|'.join(cls.__name__ for cls in ADAPTERS)})\b")


class View:
    """One of their modules as a suite sees it. The module itself is never patched."""

    def __init__(self, module, swaps):
        self.__module, self.__swaps = module, swaps

    def __getattr__(self, name):
        value = getattr(self.__module, name)
        if isinstance(value, ModuleType):
            return View(value, self.__swaps)
        return self.__swaps.get(value, value) if isinstance(value, type) else value


class Suite:
    """A fresh copy of one of their test modules, whose imports give it the adapters."""

    def __init__(self, name):
        self.name, self.n_made, self.loading = name, 0, True
        self.swaps = {theirs: self.counted(theirs, ours) for theirs, ours in ADAPTERS.items()}
        spec = importlib.util.find_spec(MODULES[name])
        self.module = importlib.util.module_from_spec(spec)
        self.module.__builtins__ = {**vars(builtins), "__import__": self.import_view}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # their marks are not registered here
            spec.loader.exec_module(self.module)
        self.loading = False

    def import_view(self, name, *args, **kwargs):
        module = builtins.__import__(name, *args, **kwargs)
        return View(module, self.swaps) if name.split(".")[0] == "sklearn" else module

    def counted(self, theirs, adapter):
        @wraps(adapter, updated=())
        def make(*args, **params):
            self.n_made += 1
            try:
                return adapter(*args, **params)
            except (NotApplicable, TypeError):
                if not self.loading:
                    raise
                # One estimator in a list of parameters must not cost the whole module.
                return theirs(*args, **params)

        return make

    def cases(self):
        for name, test in list(vars(self.module).items()):
            if name.startswith("test_") and inspect.isfunction(test):
                marks = getattr(test, "pytestmark", [])
                axes = [axis(*m.args[:2]) for m in marks if m.name == "parametrize"]
                for choice in itertools.product(*axes):
                    params = {key: value for _, part, _ in choice for key, value in part.items()}
                    label = "-".join(label for label, _, _ in choice)
                    own = [mark for _, _, some in choice for mark in some]
                    yield Case(self, name, label, test, params, [*marks, *own])


def axis(names, rows):
    """Return each row of a `parametrize` mark as a label, its arguments and its own marks."""
    single = isinstance(names, str) and "," not in names
    names = re.findall(r"\w+", names) if isinstance(names, str) else names
    found = []
    for position, row in enumerate(rows):
        if not isinstance(row, type(pytest.param())):
            row = pytest.param(row) if single else pytest.param(*row)
        label = getattr(row.values[0], "__name__", str(row.values[0]))
        label = label if re.fullmatch(r"[\w.-]{1,20}", label) else f"{names[0]}{position}"
        found.append((label, dict(zip(names, row.values, strict=True)), row.marks))
    return found


@dataclass(eq=False)
class Case:
    """One of their tests with one choice of its parameters."""

    suite: Suite
    name: str
    label: str
    test: object
    params: dict
    marks: list

    def __str__(self):
        return f"{self.suite.name}-{self.name}" + (f"-{self.label}" if self.label else "")

    @property
    def given_ours(self):
        """Whether one of our estimators is among the parameters."""
        return any(type(v).__module__.startswith("klr_fast.") for v in self.params.values())

    @cached_property
    def arguments(self):
        """The parameters and fixtures, or None if it needs a fixture that only they have."""
        known = FIXTURES | self.params
        needed = inspect.signature(self.test).parameters.values()
        names = {p.name for p in needed if p.default is p.empty} | self.params.keys()
        return {name: known[name] for name in names} if names <= known.keys() else None

    def reason_to_leave_out(self):
        """Return what rules the case out before it runs, if anything does."""
        source = inspect.getsource(self.test)
        given = any(v is make for v in self.params.values() for make in self.suite.swaps.values())
        if not (given or self.given_ours or MENTION.search(source[source.index("def test_") :])):
            return OTHER_CLASS
        if self.params.get("solver", "lbfgs") != "lbfgs":
            return SOLVERS
        if "array_namespace" in self.params:
            return "It needs their array API dispatch."
        if self.arguments is None:
            return "It needs one of their own fixtures."
        for mark in self.marks:
            if mark.name in ("skip", "xfail", "skipif") and all(mark.args[:1]):
                return SKIPPED
        return None

    def run(self, may_stop_early=False):
        """Return None for a pass, or else the exception, which may be a `NotApplicable`."""
        before = self.suite.n_made
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", RuntimeWarning)
                if not may_stop_early:
                    warnings.simplefilter("error", ConvergenceWarning)
                self.test(**self.arguments)
            error = None
        except (pytest.skip.Exception, pytest.xfail.Exception):
            return NotApplicable(SKIPPED)
        except (Exception, NotApplicable, pytest.fail.Exception) as caught:
            error = caught
        used = self.given_ours or self.suite.n_made > before
        return error if used else NotApplicable(OTHER_CLASS)
