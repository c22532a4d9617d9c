"""The fitted model: a value that never changes, and that scores rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from klr_fast._estimators.kernel_choice import KernelChoice
from klr_fast._kernels.base import check_finite
from klr_fast._slicing import take_rows
from klr_fast._solver.problem import Expansion
from klr_fast._typing import Array


@dataclass(frozen=True)
class Model:
    """The scores coef @ K(centres, x) + intercept. `coef` has a row for each score."""

    choice: KernelChoice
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
    fits_float32: bool = True

    @cached_property
    def _is_mostly_zero(self) -> bool:
        """Ridge holds every training row, but on a smooth problem few have a coefficient."""
        return bool(0 < np.count_nonzero(self.coef.any(axis=0)) < self.coef.shape[1] / 4)

    def _terms(self) -> tuple[Array, Any]:
        """The coefficients and centres to score with. Users may have written into the first."""
        if self._is_mostly_zero and len(used := np.flatnonzero(self.coef.any(axis=0))):
            return self.coef[:, used], take_rows(self.centres, used)
        return self.coef, self.centres

    def scores(self, X: Any) -> Array:
        """Return the (k, n) scores of checked rows."""
        return check_finite(self._values(X) + self.intercept[:, None])

    def _values(self, X: Any) -> Array:
        if self.weights is not None:
            return (X @ self.weights.T).T
        coef, centres = self._terms()
        return self.choice.kernel.predict(X, centres, coef)

    def with_values(self, **values: Any) -> "Model":
        """Return a model with other numbers in the arrays named, which keep their shapes."""
        arrays: dict[str, Any] = {
            name: np.array(np.broadcast_to(value, getattr(self, name).shape), np.float64)
            for name, value in values.items()
        }
        return replace(self, **arrays)

    def as_start(self, n_rows: int) -> Expansion | None:
        """Return the model as the start of a fit on `n_rows` rows, if it can serve as one."""
        # Ridge's row coefficients only describe its weights, and may have lost digits.
        if self.weights is not None:
            return Expansion(np.eye(len(self.weights)), self.weights, self.intercept)
        centres = self.centres
        if self.choice.objects:
            # The solver knows objects by their positions, and any model will do as a start.
            if self.support is None or self.support.max() >= n_rows:
                return None
            centres = self.support[:, None]
        return Expansion(self.coef, centres, self.intercept, self.support)
