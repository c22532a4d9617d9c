"""An estimator that holds a fitted model: its attributes, its pickles and its predictions."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted, validate_data

from klr_fast._checks import is_dask, result_dtype
from klr_fast._estimators import stored
from klr_fast._estimators.model import Model
from klr_fast._estimators.reading import read_new_rows
from klr_fast._kernels.base import FLOAT64
from klr_fast._primitives import own_cores
from klr_fast._resources.budget import most_threads, parse_size, prediction_bytes, require
from klr_fast._slicing import CHUNK_ENTRIES, count_rows, row_width, spans
from klr_fast._typing import Array
from klr_fast._user_code import UserErrors

#: Turns a fitted estimator's (k, n) scores into its answers, given the dtype for those.
Finish = Callable[[Any, Array, np.dtype], Array]


class Predictor(BaseEstimator):
    """A fit replaces all attributes in one assignment, and never changes a model.

    So a copy of the estimator is a consistent view of one fit, whatever other threads do.
    """

    max_memory: Any
    _model: Model
    #: In a search, a fold's held-out rows with the scores that the fit has left on them.
    _held_out: tuple[Any, Array] | None = None

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in self.__dict__

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return stored.pack(self.__dict__, list(self.get_params(deep=False)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(stored.unpack(state))

    def _blank(self) -> Self:
        """A copy without the results of any fit. Fitting that leaves this one usable meanwhile."""
        blank = copy.copy(self)
        for name in list(vars(blank)):
            if name in ("_model", "_held_out") or (
                name.endswith("_") and not name.startswith("__")
            ):
                delattr(blank, name)
        return blank

    @property
    def _fitted(self) -> Model:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet.")
        return self._model

    @property
    def X_fit_(self) -> Any:
        """The points at which the model's kernel columns are centred."""
        return self._fitted.centres

    @property
    def support_(self) -> Array | None:
        """The positions of the training rows that the model holds."""
        return self._fitted.support

    @property
    def gamma_(self) -> float | Array | dict[str, Any] | None:
        """The gamma used, if the kernel has one."""
        return self._fitted.choice.gamma

    @property
    def coef_(self) -> Array:
        """The weights of the features, for the linear kernel only."""
        model = self._fitted
        if model.weights is None:
            raise AttributeError("coef_ exists only after a fit with the linear kernel.")
        return model.weights[0] if model.flat else model.weights

    @coef_.setter
    def coef_(self, values: Any) -> None:
        self._model = self._fitted.with_values(weights=np.broadcast_to(values, self.coef_.shape))

    @property
    def intercept_(self) -> Any:
        """The scores' constants."""
        model = self._fitted
        return float(model.intercept[0]) if model.flat else model.intercept

    @intercept_.setter
    def intercept_(self, values: Any) -> None:
        self._model = self._fitted.with_values(intercept=values)

    def _predict(self, X: Any, finish: Finish) -> Any:
        """Apply `finish` to the scores of one and the same fit, a block of rows at a time."""
        fitted = copy.copy(self)
        if not fitted.__sklearn_is_fitted__():
            check_is_fitted(fitted)
        model = fitted._model
        if fitted._held_out and X is fitted._held_out[0]:
            return finish(fitted, fitted._held_out[1], FLOAT64)
        if is_dask(X):
            from klr_fast._rows.dask.table import map_rows, whole_rows

            X = whole_rows(X)
            validate_data(fitted, np.empty((0, X.shape[1])), reset=False, skip_check_array=True)
            sample = finish(fitted, np.zeros((len(model.coef), 1)), result_dtype(X))
            return map_rows(partial(Predictor._predict, fitted, finish=finish), X, sample)
        X = read_new_rows(fitted, X, model.choice)
        with UserErrors(), np.errstate(over="ignore", invalid="ignore"):
            if model.choice.objects:
                with own_cores():
                    return np.ascontiguousarray(finish(fitted, model.scores(X), FLOAT64))
            return fitted._predict_blocks(X, finish)

    def _predict_blocks(self, X: Any, finish: Finish) -> Array:
        model, n, dtype = self._model, X.shape[0], result_dtype(X)
        if limit := parse_size(self.max_memory):
            require(prediction_bytes(X, count_rows(model.centres)), limit)
        # These kernels convert a whole block, a slice of sparse rows is a copy, and long text
        # labels are held twice.
        kernel = model.choice.kernel
        converts = kernel.linear or not kernel.trusted
        copies = 4 if sparse.issparse(X) else converts
        label = 2 * self.classes_.itemsize / 8 if hasattr(self, "classes_") else 0
        step = CHUNK_ENTRIES / max(4 * len(model.coef), copies * row_width(X), label)
        # One row never wakes BLAS's threads, and limiting them would add a tenth to its time.
        with own_cores(most_threads(self.max_memory, row_width(X))) if n > 1 else nullcontext():
            if n <= step:
                return np.ascontiguousarray(finish(self, model.scores(X), dtype))
            out = np.empty(0)
            for rows in spans(n, step):
                part = finish(self, model.scores(X[rows]), dtype)
                if not rows.start:
                    out = np.empty((n, *part.shape[1:]), part.dtype)
                out[rows] = part
        return out
