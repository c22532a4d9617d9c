"""The fitted model: a value that never changes, and that scores rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from klr_fast._estimators.recipe import Recipe, build_kernel
from klr_fast._kernels.base import Kernel, check_finite
from klr_fast._kernels.external import FunctionKernel, ObjectKernel, row_positions
from klr_fast._slicing import count_rows, take_rows
from klr_fast._solver.problem import Expansion
from klr_fast._typing import Array


@dataclass(frozen=True)
class Model:
    """The scores coef @ K(centres, x) + intercept. `coef` has a row for each score."""

    recipe: Recipe
    coef: Array
    centres: Any
    intercept: Array
    #: The centres' positions among the training rows. It is empty if they are not training rows,
    #: and None if the model was stored without it.
    support: Array | None
    #: For the linear kernel, the weights of the features, from which it scores.
    weights: Array | None = None
    #: For regression: whether y had one dimension, and whether float32 can hold the predictions.
    flat: bool = False
    may_round: bool = True

    @cached_property
    def _kernel(self) -> Kernel:
        return build_kernel(self.recipe)

    @cached_property
    def _terms(self) -> tuple[Array, Any]:
        """The coefficients and centres to score with.

        Ridge holds every training row, but on a smooth problem few have a coefficient.
        """
        used = np.flatnonzero(self.coef.any(axis=0))
        if not 0 < len(used) < self.coef.shape[1] / 4:
            return self.coef, self.centres
        return self.coef[:, used], take_rows(self.centres, used)

    def scores(self, X: Any) -> Array:
        """Return the (k, n) scores of checked rows."""
        return check_finite(self._values(X) + self.intercept[:, None])

    def _values(self, X: Any) -> Array:
        if self.weights is not None:
            return (X @ self.weights.T).T
        coef, centres = self._terms
        if self.recipe.kernel == "precomputed":
            return (X[:, centres[:, 0]] @ coef.T).T
        kernel = self._kernel
        if self.recipe.objects:
            assert isinstance(kernel, FunctionKernel)
            positions = row_positions(count_rows(X)), row_positions(coef.shape[1])
            return ObjectKernel(kernel, X, centres).expand(*positions, coef)
        if callable(self.recipe.kernel) and centres.dtype.kind == "f":
            X = X.astype(np.float64, copy=False)  # the function gets what it was trained on
        return kernel.near(X, centres).expand(X, centres, coef)

    def as_start(self, n_rows: int) -> Expansion | None:
        """Return the model as the start of a fit on `n_rows` rows, if it can serve as one."""
        # Ridge's row coefficients only describe its weights, and may have lost digits.
        if self.weights is not None:
            return Expansion(np.eye(len(self.weights)), self.weights, self.intercept)
        centres = self.centres
        if self.recipe.objects:
            # The solver knows objects by their positions, and any model will do as a start.
            if self.support is None or self.support.max() >= n_rows:
                return None
            centres = self.support[:, None]
        return Expansion(self.coef, centres, self.intercept, self.support)
