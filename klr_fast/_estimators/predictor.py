"""Prediction from a fitted model, in blocks of rows."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted, validate_data

from klr_fast._checks import (
    ROWS,
    is_dask,
    refuse_masked,
    result_dtype,
    tidy,
)
from klr_fast._estimators.recipe import Recipe, build_kernel
from klr_fast._estimators.stored import Stored
from klr_fast._kernels.base import check_finite
from klr_fast._memory import most_threads, parse_size, prediction_bytes, require
from klr_fast._primitives import own_cores
from klr_fast._slicing import CHUNK_ENTRIES, row_width, spans
from klr_fast._solver.problem import Expansion
from klr_fast._typing import Array, Matrix


class Predictor(Stored):
    """Scores K(x, X_fit_) @ dual_coef_.T + intercept_."""

    max_memory: Any
    X_fit_: Matrix
    intercept_: Any
    _recipe: Recipe
    _coef: Array

    def _model(self) -> Expansion:
        """Return the fitted model."""
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "dual_coef_")

    @property
    def coef_(self) -> Array:
        """The weights of the features, for the linear kernel only."""
        if getattr(self, "_recipe", (None,))[0] != "linear":
            raise AttributeError("coef_ exists only after a fit with the linear kernel.")
        return self._coef

    def _scores(self, X: Matrix) -> Array:
        """Return the (k, n) scores of checked rows."""
        model = self._model()
        if self._recipe[0] == "linear":
            values = (X @ np.atleast_2d(self._coef).T).T
        elif self._recipe[0] == "precomputed":
            values = (X[:, model.centres[:, 0]] @ model.coef.T).T
        else:
            kernel = build_kernel(self._recipe).near(X, model.centres)
            values = kernel.expand(X, model.centres, model.coef)
        return check_finite(values + model.intercept[:, None])

    def _predict(self, X: Any, finish: Callable[[Array, np.dtype], Array]) -> Any:
        """Apply `finish` to the (k, n) scores and the result's dtype, a block of rows at a time."""
        check_is_fitted(self)
        k = np.size(self.intercept_)
        if is_dask(X):
            from klr_fast._estimators.dask_data import map_rows, whole_rows

            X = whole_rows(X)
            validate_data(self, np.empty((0, X.shape[1])), reset=False, skip_check_array=True)
            # The copy keeps the lazy result true to this fit, whatever becomes of the estimator.
            function = partial(Predictor._predict, copy.copy(self), finish=finish)
            return map_rows(function, X, finish(np.zeros((k, 1)), result_dtype(X)))
        refuse_masked(X=X)
        X = tidy(validate_data(self, X, reset=False, **ROWS))
        n, dtype = X.shape[0], result_dtype(X)
        if limit := parse_size(self.max_memory):
            require(prediction_bytes(X, self.X_fit_.shape[0]), limit)
        by_matrix = self._recipe[0] in ("linear", "precomputed")
        # A slice of sparse rows is a copy, and long text labels are held twice.
        copies = 4 if sparse.issparse(X) else by_matrix
        label = 2 * self.classes_.itemsize / 8 if hasattr(self, "classes_") else 0
        step = CHUNK_ENTRIES / max(4 * k, copies * row_width(X), label)
        # One row never wakes BLAS's threads, and limiting them would add a tenth to its time.
        cores = own_cores(most_threads(self.max_memory, row_width(X))) if n > 1 else nullcontext()
        with cores, np.errstate(over="ignore", invalid="ignore"):
            if n <= step:
                return np.ascontiguousarray(finish(self._scores(X), dtype))
            out = None
            for rows in spans(n, step):
                part = finish(self._scores(X[rows]), dtype)
                if out is None:
                    out = np.empty((n, *part.shape[1:]), part.dtype)
                out[rows] = part
        return out
