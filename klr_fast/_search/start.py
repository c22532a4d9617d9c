"""Where a search without a grid starts: the data's own units of gamma and of the penalty."""

import numpy as np

from klr_fast._estimators.recipe import Recipe
from klr_fast._estimators.table import LocalTable
from klr_fast._estimators.training import kernel_and_rows
from klr_fast._slicing import CHUNK_ENTRIES
from klr_fast._typing import Array

# Enough rows for a median within a fraction of the walk's first step.
_SAMPLE = 128


def _sample(table: LocalTable, seed: int) -> Array:
    size = int(np.clip(CHUNK_ENTRIES / 4 / table.row_width, 4, _SAMPLE))
    chances = table.weight / table.weight.sum()
    return np.random.default_rng(seed).choice(table.n_rows, size, p=chances)


def _typical(values: Array) -> float:
    """The median, leaving out the zeros of repeated rows."""
    values = values[(values > 1e-200) & (values < 1e200)]
    return float(np.median(values)) if len(values) else 1.0


def typical_gamma(kernel: str, table: LocalTable, seed: int) -> float:
    """The gamma that puts a typical pair of rows on the kernel's slope.

    For the RBF kernel on standardised features this is about "scale". Unlike that, it ignores the
    columns' offsets and outlying rows, and has the right units for every kernel.
    """
    X = table.X[_sample(table, seed)].astype(np.float64)
    if kernel in ("poly", "polynomial"):
        return 1 / _typical((X * X).sum(axis=1))
    steps = abs(X[1:] - X[:-1])
    if kernel in ("laplacian", "chi2"):
        return 1 / _typical(steps.sum(axis=1))
    return 2 / _typical((steps * steps).sum(axis=1))


def typical_C(recipe: Recipe, table: LocalTable, seed: int) -> float:
    """The power of ten that acts as C=1 does with unit weights and a kernel of unit size."""
    size = float(table.weight.mean())
    if "gamma" not in recipe[1]:
        kernel, X = kernel_and_rows(recipe, table)
        X = X[_sample(table, seed)]
        K = kernel.block(X, kernel.points(X))
        size *= _typical(np.add.outer(K.diagonal(), K.diagonal()) / 2 - K)
    return 10.0 ** -int(np.clip(np.log10(size), -20, 20))
