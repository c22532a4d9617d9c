"""The tasks. Data comes from the folder in KLR_FAST_DATA, else from OpenML, else is generated."""

import os
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

#: The six standard tasks: training rows, and our C. Every SVM runs at C=10.
STANDARD = {
    "moons": (10_000, 10),
    "spambase": (3_680, 10),
    "magic": (15_216, 10),
    "adult": (20_000, 10),
    "mnist": (10_000, 100),
    "letter": (16_000, 100),
}
#: Other data, sizes and values of C.
FURTHER = [
    ("shuttle", 20_000, 10),
    ("covtype_subset", 15_000, 10),
    ("skin", 20_000, 10),
    ("mnist", 3_000, 10),
    ("letter", 5_000, 10),
    ("magic", 6_000, 100),
    ("adult", 2_000, 1),
]

# The OpenML id; and the rows, features and classes of a generated stand-in.
_SETS = {
    "spambase": (44, 4_601, 57, 2),
    "magic": (1120, 19_020, 10, 2),
    "adult": (1590, 48_842, 108, 2),
    "mnist": (554, 70_000, 784, 10),
    "letter": (6, 20_000, 16, 26),
    "shuttle": (40685, 58_000, 9, 7),
    "skin": (1502, 245_057, 3, 2),
    "covtype_subset": (1596, 92_962, 54, 7),
    "california_housing": (537, 20_640, 8, 0),
}


@dataclass(frozen=True)
class Task:
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    @property
    def gamma(self) -> float:
        """The value of gamma="scale"."""
        return 1 / (self.X.shape[1] * self.X.var())


def _from_openml(name: str) -> tuple[np.ndarray, np.ndarray]:
    number, n_rows, _, n_classes = _SETS[name]
    X, y = datasets.fetch_openml(data_id=number, return_X_y=True, as_frame=True, n_retries=1)
    X, y = pd.get_dummies(X).to_numpy(float), pd.factorize(y, sort=True)[0] if n_classes else y
    kept = np.sort(np.random.default_rng(0).permutation(len(X))[:n_rows])
    return X[kept], np.asarray(y)[kept]


def _stand_in(name: str) -> tuple[np.ndarray, np.ndarray]:
    _, n, d, k = _SETS[name]
    if not k:
        return datasets.make_friedman1(n, d, noise=1, random_state=0)
    if name == "mnist":  # the bundled digits, enlarged, with noise
        X, y = datasets.load_digits(return_X_y=True)
        rng = np.random.default_rng(0)
        rows = rng.integers(len(y), size=n)
        images = np.pad(X.reshape(-1, 8, 8).repeat(3, 1).repeat(3, 2), [(0, 0), (2, 2), (2, 2)])
        return (12 * images.reshape(-1, d)[rows] + rng.integers(60, size=(n, d))), y[rows]
    options = {"n_informative": min(d, 10), "n_redundant": 0, "n_classes": k, "class_sep": 1.5}
    return datasets.make_classification(n, d, random_state=0, **options)


@cache
def source() -> str:
    """Say where the data comes from."""
    if os.environ.get("KLR_FAST_DATA"):
        return "KLR_FAST_DATA"
    try:
        with warnings.catch_warnings(action="ignore"):
            _from_openml("spambase")
    except OSError:
        return "generated"
    return "OpenML"


def whole(name: str) -> tuple[np.ndarray, np.ndarray]:
    if source() == "KLR_FAST_DATA":
        with np.load(Path(os.environ["KLR_FAST_DATA"]) / f"{name}.npz") as file:
            return file["X"], file["y"]
    return _from_openml(name) if source() == "OpenML" else _stand_in(name)


def moons(n_rows: int) -> Task:
    X, y = datasets.make_moons(n_rows * 5 // 4, noise=0.25, random_state=0)
    return _prepared("moons", *train_test_split(X, y, test_size=0.2, random_state=0), n_rows)


def _prepared(
    name: str, X: np.ndarray, X_test: np.ndarray, y: np.ndarray, y_test: np.ndarray, n: int | None
) -> Task:
    X, X_test = X[:n].astype(float), X_test[:10_000].astype(float)
    scale = (lambda A: A / 255) if name == "mnist" else StandardScaler().fit(X).transform
    labels = float if name == "california_housing" else int
    return Task(scale(X), y[:n].astype(labels), scale(X_test), y_test[:10_000].astype(labels))


def load(name: str, n_rows: int | None = None) -> Task:
    """Hold out a fifth, keep `n_rows` of the rest and 10,000 test rows, and standardise."""
    if name == "moons":
        return moons(n_rows or 10_000)
    X, y = whole(name)
    if name == "mnist" and n_rows == 60_000:  # the customary split
        return _prepared(name, X[:n_rows], X[n_rows:], y[:n_rows], y[n_rows:], n_rows)
    return _prepared(name, *train_test_split(X, y, test_size=0.2, random_state=0), n_rows)


def standard(name: str) -> Task:
    return load(name, STANDARD[name][0])
