"""Kernel ridge regression."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import mean_squared_error
from sklearn.utils.validation import check_is_fitted

from klr_fast._checks import check_real
from klr_fast._estimators.base import KernelModel
from klr_fast._estimators.docs import with_shared_docs
from klr_fast._estimators.table import LocalTable, Table
from klr_fast._estimators.targets import NumberTargets, Targets
from klr_fast._kernels.external import MatrixKernel
from klr_fast._losses import SQUARED_ERROR, Loss
from klr_fast._solver.problem import Expansion
from klr_fast._typing import Array


def _values(single: bool, rounds: bool, scores: Array, dtype: np.dtype) -> Array:
    return (scores[0] if single else scores.T).astype(dtype if rounds else np.float64)


def check_alpha(alpha: Any) -> float:
    if alpha == 0:
        raise ValueError("alpha=0 has no unique optimum. Use a small alpha, such as 1e-6.")
    return check_real(alpha, "alpha", 1e-30, 1e30)


class RidgeModel(MultiOutputMixin, RegressorMixin, KernelModel):
    alpha: Any

    _y_checks: ClassVar[dict[str, Any]] = {"multi_output": True, "y_numeric": True}
    _rowwise = True
    _metrics = ("loss",)
    _advice = "raise alpha"

    def _alphas(self, n_targets: int) -> Array:
        alphas = [check_alpha(alpha) for alpha in np.ravel(self.alpha).tolist()]
        if len(alphas) not in (1, n_targets):
            raise ValueError(f"alpha has {len(alphas)} values, but y has {n_targets} targets.")
        return np.broadcast_to(alphas, n_targets)

    def _problems(self, table: Table) -> list[tuple[Targets, Loss, float]]:
        alphas, centre = self._alphas(int(np.prod(table.target_shape))), bool(self.fit_intercept)
        groups = {alpha: np.flatnonzero(alphas == alpha) for alpha in alphas.tolist()}
        return [
            (NumberTargets.of(table, columns, centre), SQUARED_ERROR, 1 / alpha)
            for alpha, columns in groups.items()
        ]

    def _store(self, models: list[tuple[Targets, Expansion]], table: Table) -> None:
        """Lay the model out as scikit-learn does: an exact fit has a coefficient for every row."""
        k, layout = int(np.prod(table.target_shape)), models[0][1]
        exact, linear = self.n_components is None, self._recipe[0] == "linear"
        if exact:
            assert isinstance(table, LocalTable)
            rows = MatrixKernel.positions(table.n_rows)
            centres = rows if self._recipe[0] == "precomputed" else table.X
            layout = replace(layout, centres=centres, support=rows[:, 0])
        self._store_centres(layout)
        dual, intercept = np.zeros((self.X_fit_.shape[0], k)), np.zeros(k)
        coef = np.zeros((k, table.n_features if linear else 0))
        for targets, model in models:
            assert isinstance(targets, NumberTargets)
            intercept[targets.columns] = model.intercept
            if linear:
                coef[targets.columns] = model.coef @ model.centres
            if not exact:
                dual[:, targets.columns] = model.coef.T
            elif model.support is not None:
                dual[np.ix_(model.support, targets.columns)] = model.coef.T
        if exact and linear:
            assert isinstance(table, LocalTable)
            residual = table.y.reshape(-1, k) - self.X_fit_ @ coef.T - intercept
            dual = residual * table.weight[:, None] / self._alphas(k)
        single = table.target_shape == ()
        self._rounds = all(getattr(targets, "fit_float32", True) for targets, _ in models)
        self.dual_coef_ = dual[:, 0] if single else dual
        self.intercept_ = float(intercept[0]) if single else intercept
        if linear:
            self._coef = coef[0] if single else coef

    def _model(self) -> Expansion:
        intercept = np.atleast_1d(self.intercept_)
        if self._recipe[0] == "linear":
            return Expansion(np.eye(len(intercept)), np.atleast_2d(self._coef), intercept)
        coef = self.dual_coef_.reshape(-1, len(intercept)).T
        used = np.flatnonzero(coef.any(axis=0))
        # Smooth problems leave few rows with a coefficient; then copying those repays itself.
        if self._support is None or not 0 < len(used) < coef.shape[1] / 4:
            return Expansion(coef, self.X_fit_, intercept, self._support)
        return Expansion(coef[:, used], self.X_fit_[used], intercept, self._support[used])

    def _evaluate(self, X: Any, y: Any) -> dict[str, float]:
        return {"loss": mean_squared_error(y, self.predict(X), multioutput="raw_values").sum() / 2}

    def predict(self, X: Any) -> Array:
        """Return the predicted targets.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array} of shape (n_samples, n_features)
            The rows. A Dask array gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
        """
        check_is_fitted(self)
        return self._predict(X, partial(_values, np.ndim(self.intercept_) == 0, self._rounds))


@with_shared_docs
class KernelRidge(RidgeModel):
    """Kernel ridge regression, with the parameters and defaults of scikit-learn's.

    Minimises ``sum_i s_i * (y_i - f(x_i) - b)^2 / (2 alpha) + |f|^2 / 2``. At the default ``tol``,
    predictions are within 1e-4 standard deviations of ``y`` from the optimum's. A kernel function
    maps two rows to a number.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1.0
        The weight of the penalty. It must be positive.
    {kernel}
    {gamma}
    {kernel_params}
    {solver}
    {warm_start}

    Attributes
    ----------
    {ridge_fitted}
    {fitted}

    Examples
    --------
    >>> import numpy as np
    >>> from klr_fast import KernelRidge
    >>> X = np.linspace(0, 6, 50)[:, None]
    >>> model = KernelRidge(alpha=1e-3, kernel="rbf").fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 2]]).round(2)
    array([1.])
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: float = 3,
        coef0: float = 1.0,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = False,
        n_components: Any = None,
        max_memory: int | str | None = None,
        tol: float = 1e-10,
        max_iter: int = 10_000,
        warm_start: bool = False,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self._keep(locals())
