"""Stored models load, whichever version and instruction set made them."""

import json
import os
import pickle
import sys
from contextlib import ExitStack
from subprocess import PIPE, Popen

import joblib
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier
from stored_models import make
from subjects import build

import klr_fast

STORED = sorted(make.FOLDER.glob("format_*/*.pickle"))
CURRENT = sorted(make.FOLDER.glob(f"format_{make.format_version()}/*.pickle"))
BACKENDS = klr_fast.build_info()["available_backends"]

pytestmark = pytest.mark.filterwarnings("error")


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def load(path):
    """Return the model, some rows, and its description from the time it was stored."""
    expected = json.loads(path.with_suffix(".json").read_text())
    return pickle.loads(path.read_bytes()), np.array(expected["X"]), expected


def assert_results(model, X, expected):
    for name, values in expected["results"].items():
        if name == "predict" and is_classifier(model):
            assert model.predict(X).tolist() == values
        else:
            assert np.shape(getattr(model, name)(X)) == np.shape(values)
            assert_allclose(getattr(model, name)(X), values, rtol=0, atol=1e-10)


def test_the_current_format_has_every_estimator():
    classes = {value.__name__ for value in vars(klr_fast).values() if isinstance(value, type)}
    assert {path.stem for path in CURRENT} == classes


@each(STORED)
def test_a_stored_model_is_as_it_was(path):
    model, X, expected = load(path)
    assert type(model) is getattr(klr_fast, path.stem)
    assert_results(model, X, expected)
    now = make.describe(model, X)
    for part in ("parameters", "attributes"):
        for name, value in expected[part].items():
            assert json.dumps(now[part][name], default=make.plain) == json.dumps(value), name


@each(STORED)
def test_a_stored_model_predicts_what_its_attributes_say(path):
    model, X, _ = load(path)
    params = {"gamma": model.gamma_, **(model.kernel_params or {})}
    K = reference.kernel(model.kernel, X, model.X_fit_, **params)
    if is_classifier(model):
        scores = np.squeeze(K @ model.dual_coef_.T + model.intercept_)
        assert_allclose(model.decision_function(X), scores, atol=1e-8)
    else:
        assert_allclose(model.predict(X), K @ model.dual_coef_ + model.intercept_, atol=1e-8)


@each(STORED)
def test_a_stored_model_can_be_fitted_again(path):
    model, *_ = load(path)
    X = np.random.default_rng(1).normal(size=(20, 3))
    y = 1 * (X[:, 0] > 0)
    if "warm_start" in model.get_params():
        model.set_params(warm_start=True)
    assert_allclose(model.fit(X, y).predict(X), clone(model).fit(X, y).predict(X), atol=1e-4)


def layout(value):
    """The keys of a state at every depth, with the types of their values."""
    if isinstance(value, dict):
        return {key: layout(item) for key, item in value.items() if key != "cv_results_"}
    return type(value)


def test_what_is_stored_changes_only_with_the_format():
    for model in make.fit_models()[1]:
        (path,) = (path for path in CURRENT if path.stem == type(model).__name__)
        assert layout(model.__getstate__()) == layout(raw_state(path))


class Raw:
    """Takes a state in place of an estimator, without reading it."""

    def __setstate__(self, state):
        self.state = state


def raw_state(path):
    """The outermost estimator's state as it is in the file."""
    outer = iter([Raw])

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            real = super().find_class(module, name)
            return next(outer, real) if module.startswith("klr_fast") else real

    with path.open("rb") as file:
        return Reader(file).load().state


def restore(path, state):
    getattr(klr_fast, path.stem)().__setstate__(state)


@each(STORED)
def test_a_newer_or_missing_version_is_refused_by_name(path):
    state = raw_state(path)
    with pytest.raises(ValueError, match="Upgrade klr_fast"):
        restore(path, state | {"_format_version": make.format_version() + 1})
    del state["_format_version"]
    with pytest.raises(ValueError, match="no format version"):
        restore(path, state)


@each([path for path in STORED if "CV" not in path.stem])
@pytest.mark.parametrize(
    ("name", "field", "damage"),
    [
        ("dual_coef_", "coef", lambda array: array[..., 1:]),
        ("X_fit_", "centres", lambda array: array[1:]),
        ("X_fit_", "centres", lambda array: array[:, 1:]),
        ("intercept_", "intercept", lambda array: np.append(array, 0)),
        ("_support", "support", lambda array: array[1:]),
        ("dual_coef_", "coef", None),
        ("X_fit_", "centres", None),
    ],
)
def test_a_damaged_model_is_refused_by_name(path, name, field, damage):
    state = raw_state(path)
    part, key = (state["model"], field) if "model" in state else (state, name)
    if damage:
        part[key] = damage(part[key])
    else:
        del part[key]
    with pytest.raises(ValueError, match=r"damaged: .*(has shape|lacks)"):
        restore(path, state)


@each([path for path in STORED if path.stem == "KernelLogisticRegression"])
@pytest.mark.parametrize("name", ["classes_", "n_features_in_"])
def test_attributes_must_agree_with_the_model(path, name):
    state = raw_state(path)
    part = state.get("fitted", state)
    part[name] = part[name][1:] if name == "classes_" else 4
    with pytest.raises(ValueError, match=r"damaged: (classes_|X_fit_) has shape"):
        restore(path, state)


@each([path for path in STORED if path not in CURRENT])
def test_an_older_model_is_whole_when_stored_again(path):
    model, X, expected = load(path)
    again = pickle.loads(pickle.dumps(model))
    assert_results(again, X, expected)
    assert set(again.fit_info_.values()) == {None}
    assert (again.support_ is None) == (again.n_components is not None)


@pytest.mark.parametrize("name", ["KernelSVC", "KernelRidgeCV"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.float64])
def test_rows_are_stored_once_in_the_narrowest_exact_type(name, form, dtype):
    values = np.random.default_rng(0).uniform(1, 250 if dtype == np.uint8 else 3e4, (60, 500))
    X = values.astype(dtype).astype(np.float64)
    model = build(name).fit(form(X), np.arange(60) % 2)
    stored = pickle.dumps(model)
    per_entry = np.dtype(dtype).itemsize + 4 * (form is not np.asarray)
    assert len(stored) < X.size * per_entry + 10_000
    loaded = pickle.loads(stored)
    assert loaded.X_fit_.dtype == np.float64
    assert not abs(loaded.X_fit_ - model.X_fit_).max()


@each(CURRENT)
def test_joblib_can_map_a_model_read_only(path, tmp_path):
    model, X, expected = load(path)
    joblib.dump(model, tmp_path / "model")
    assert_results(joblib.load(tmp_path / "model", mmap_mode="r"), X, expected)


def test_a_model_contains_training_rows():
    X = np.random.default_rng(0).normal(size=(20, 3))
    stored = pickle.dumps(klr_fast.KernelLogisticRegression().fit(X, X[:, 0] > 0))
    assert all(row.tobytes() in stored for row in X)


# Stores its own models, waits until all the others have, and predicts with every one.
CHILD = """
import pathlib, sys
import klr_fast
from stored_models import make
from test_stored_models import assert_results, load

folder = pathlib.Path(sys.argv[1])
make.write(folder / klr_fast.build_info()["backend"])
print("stored", flush=True)
sys.stdin.read()
for path in folder.glob("*/*.pickle"):
    assert_results(*load(path))
    print(path.parent.name)
"""


@pytest.mark.slow
def test_models_move_between_instruction_sets(tmp_path):
    command, search_path = [sys.executable, "-c", CHILD, tmp_path], os.pathsep.join(sys.path)
    with ExitStack() as stack:
        children = []
        for backend in BACKENDS:
            env = {**os.environ, "KLR_FAST_BACKEND": backend, "PYTHONPATH": search_path}
            child = Popen(command, env=env, cwd=tmp_path, stdin=PIPE, stdout=PIPE, text=True)
            children.append(stack.enter_context(child))
            assert child.stdout.readline() == "stored\n"
        for child in children:
            makers = child.communicate()[0].split()
            assert child.returncode == 0
            assert sorted(makers) == sorted(BACKENDS * len(CURRENT))
