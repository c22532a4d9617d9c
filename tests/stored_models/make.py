"""Store a small model of each estimator in the current format, with what it should predict.

Run this once for each format, with the oldest supported NumPy: newer ones read its arrays.
"""

import json
import pickle
from pathlib import Path

import numpy as np

import klr_fast
from klr_fast.kernels import RBF, Laplacian, Linear, Matern, Polynomial, Sobolev

FOLDER = Path(__file__).parent
METHODS = ("predict", "predict_proba", "decision_function")


def fit_models():
    """Return some new rows, and models that between them hold every kind of state."""
    rng = np.random.default_rng(0)
    X, X_new = rng.normal(size=(30, 3)), rng.normal(size=(5, 3))
    y = X[:, 0] + np.sin(2 * X[:, 1])
    labels = np.array(["low", "mid", "high"])[np.digitize(y, [-0.5, 0.5])]
    matern = {"kernel": "matern", "gamma": [0.5, 1, 0.1], "kernel_params": {"nu": 2.5}}
    return X_new, [
        klr_fast.KernelLogisticRegression(class_weight="balanced").fit(X, labels),
        klr_fast.KernelSVC(**matern).fit(X, y > 0),
        klr_fast.KernelRidge(fit_intercept=True).fit(X, np.column_stack([y, X[:, 2]])),
        klr_fast.KernelLogisticRegressionCV("poly", Cs=[1, 10], gammas=[0.3], cv=2).fit(X, y > 0),
        klr_fast.KernelRidgeCV([0.1, 1], gammas=[0.1, 1], cv=2, n_components=10).fit(X, y),
    ]


def fit_composite():
    """Return some new rows, and a model whose kernel has an object of every class."""
    X, X_new = np.split(np.random.default_rng(0).uniform(size=(35, 3)), [30])
    kernel = (
        2 * RBF([1, 2], columns=[2, 0])
        + Laplacian("scale", columns=1) * Linear()
        + Matern(nu=2.5) * (Polynomial(0.5, degree=2) + Sobolev(columns=slice(1, None)))
    )
    return X_new, klr_fast.KernelLogisticRegression(kernel).fit(X, X[:, 0] > X[:, 1])


def format_version():
    return klr_fast.KernelRidge().__getstate__()["_format_version"]


def plain(value):
    """Convert what JSON does not know."""
    if isinstance(value, klr_fast.kernels.BaseKernel | slice):
        return repr(value)
    return type(value).__name__ if hasattr(value, "fit") else value.tolist()


def describe(model, X):
    """A model's parameters, fitted attributes and predictions."""
    names = [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]
    return {
        "parameters": model.get_params(),
        "attributes": {name: getattr(model, name) for name in names if hasattr(model, name)},
        "results": {name: getattr(model, name)(X) for name in METHODS if hasattr(model, name)},
    }


def store(folder, X, *models):
    folder.mkdir(exist_ok=True)
    for model in models:
        path = folder / f"{type(model).__name__}.pickle"
        if path.exists():  # a model that was stored once must stay as it is
            continue
        path.write_bytes(pickle.dumps(model, protocol=4))
        expected = json.dumps({"X": X, **describe(model, X)}, default=plain)
        path.with_suffix(".json").write_text(expected + "\n")


def write(folder):
    X, models = fit_models()
    store(folder, X, *models)
    store(folder / "composite", *fit_composite())


if __name__ == "__main__":
    write(FOLDER / f"format_{format_version()}")
