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
from sklearn.base import clone, is_classifier
from stored_models import make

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


def test_what_is_stored_changes_only_with_the_format():
    for model in make.fit_models()[1]:
        (path,) = (path for path in CURRENT if path.stem == type(model).__name__)
        kinds = [{k: type(v) for k, v in vars(m).items()} for m in (model, load(path)[0])]
        assert kinds[0] == kinds[1]


@each(CURRENT)
def test_a_newer_format_is_refused(path, monkeypatch):
    model, *_ = load(path)
    state = {**model.__getstate__(), "_format_version": make.format_version() + 1}
    monkeypatch.setattr(type(model), "__getstate__", lambda self: state)
    newer = pickle.dumps(model)
    with pytest.raises(ValueError, match="Upgrade klr_fast"):
        pickle.loads(newer)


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
