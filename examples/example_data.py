"""The examples' data: real, from the folder that KLR_FAST_DATA names, or else a stand-in."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits


def _real(name: str) -> Path | None:
    folder = os.environ.get("KLR_FAST_DATA")
    return Path(folder, name) if folder else None


def fruit() -> tuple[pd.DataFrame, pd.Series]:
    """The weights and sizes of 40 apples and oranges."""
    if path := _real("small/apples_and_oranges.csv"):
        table = pd.read_csv(path)
    else:
        rng, apple = np.random.default_rng(0), np.arange(40) % 2 == 0
        table = pd.DataFrame(
            {
                "Weight": rng.normal(np.where(apple, 72, 67), 1.5).round(),
                "Size": rng.normal(np.where(apple, 5.5, 4.4), 0.3),
                "Class": np.where(apple, "apple", "orange"),
            }
        )
    return table[["Weight", "Size"]], table["Class"]


def microchips() -> tuple[pd.DataFrame, pd.Series]:
    """Two test results for each of 118 microchips, and whether it was accepted."""
    if path := _real("small/ex2data2.txt"):
        rows = np.loadtxt(path, delimiter=",")
    else:
        rng = np.random.default_rng(0)
        X = rng.uniform(-1, 1, (118, 2))
        radius = np.hypot(X[:, 0] + 0.3 * X[:, 1], X[:, 1])
        rows = np.column_stack([X, radius + rng.normal(0, 0.2, 118) < 0.78])
    return pd.DataFrame(rows[:, :2], columns=["test 1", "test 2"]), pd.Series(rows[:, 2], dtype=int)


def adverts() -> tuple[pd.DataFrame, pd.DataFrame, pd.Series, pd.Series]:
    """Who bought after seeing an advert: X_train, X_test, y_train, y_test."""
    if path := _real("small/Social_Network_Ads.csv"):
        table = pd.read_csv(path)
        table.insert(0, "Male", table.pop("Gender") == "Male")
    else:
        rng = np.random.default_rng(0)
        age, salary = rng.integers(18, 61, 400), 1000 * rng.integers(15, 151, 400)
        keenness = np.maximum((age - 46) / 2, (salary - 115_000) / 6000) + rng.logistic(size=400)
        table = pd.DataFrame({"Male": rng.random(400) < 0.5, "Age": age, "EstimatedSalary": salary})
        table["Purchased"] = (keenness > 0).astype(int)
    X = table.iloc[np.random.RandomState(1).permutation(400)]
    y = X.pop("Purchased")
    return X[:300], X[300:], y[:300], y[300:]


def penguins() -> tuple[pd.DataFrame, pd.DataFrame, pd.Series, pd.Series]:
    """Penguins' bills, and which are Chinstraps: X_train, X_test, y_train, y_test."""
    bill = ["bill_depth_mm", "bill_length_mm"]
    if path := _real("small/penguins.csv"):
        table = pd.read_csv(path).dropna()
    else:
        rng = np.random.default_rng(0)
        kind = rng.choice(3, 333, p=[0.44, 0.2, 0.36])
        centres = np.array([[18.3, 39], [18.4, 49], [15, 47.5]])
        table = pd.DataFrame(
            centres[kind] + rng.multivariate_normal([0, 0], [[1.2, 1.8], [1.8, 9]], 333),
            columns=bill,
        )
        table["species"] = np.array(["Adelie", "Chinstrap", "Gentoo"])[kind]
    test = table.index.isin(np.random.RandomState(34).choice(table.index, len(table) // 4))
    X, y = table[bill], table["species"].where(table["species"] == "Chinstrap", "other")
    return X[~test], X[test], y[~test], y[test]


def motorcycle() -> tuple[pd.DataFrame, pd.Series]:
    """A head's acceleration in a simulated crash, against time as a share of 60 ms."""
    if path := _real("small/mcycle.csv"):
        table = pd.read_csv(path)
    else:
        rng = np.random.default_rng(0)
        times = np.sort(rng.uniform(2, 58, 133))
        swing = 40 * np.exp(-(((times - 32) / 4) ** 2)) - 120 * np.exp(-(((times - 21) / 4) ** 2))
        table = pd.DataFrame({"times": times, "accel": swing + rng.normal(0, 15, 133)})
    return table[["times"]] / 60, table["accel"]


def digits() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Handwritten digits with pixels in [0, 1]: X_train, X_test, y_train, y_test.

    MNIST gives its first 10,000 and its test set. The stand-in is scikit-learn's 8 x 8 digits.
    """
    if path := _real("mnist.npz"):
        with np.load(path) as mnist:
            X, y = mnist["X"], mnist["y"]
        return X[:10_000] / 255, X[60_000:] / 255, y[:10_000], y[60_000:]
    X, y = load_digits(return_X_y=True)
    train = np.arange(len(y)) % 3 == 0
    return X[train] / 16, X[~train] / 16, y[train], y[~train]
