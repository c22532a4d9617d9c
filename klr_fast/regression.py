"""Kernel ridge regression."""

import math
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from scipy.linalg import lstsq
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import mean_squared_error

from klr_fast._checks import check_real, order_by_name, refuse_masked
from klr_fast._estimators.base import KernelModel, Parts
from klr_fast._estimators.docs import with_shared_docs
from klr_fast._estimators.kernel_choice import KernelChoice
from klr_fast._estimators.model import Model
from klr_fast._estimators.targets import C_of, NumberTargets, Targets
from klr_fast._kernels.base import Kernel
from klr_fast._losses import SQUARED_ERROR, Loss
from klr_fast._rows.table import LocalTable, Table
from klr_fast._typing import Array, Matrix


def _values(estimator: Any, scores: Array, dtype: np.dtype) -> Array:
    model = estimator._model
    return (scores[0] if model.flat else scores.T).astype(
        dtype if model.fits_float32 else np.float64
    )


def check_alpha(alpha: Any) -> float:
    return check_real(alpha, "alpha", 0 if alpha == 0 else 1e-30, 1e30)


def _row_coefficients(
    table: LocalTable, kernel: Kernel, alpha: float, W: Array, b: Array, y: Array
) -> Array:
    """Return coefficients of the training rows that add up to the features' weights W."""
    X, weight = table.X, table.weight[:, None]
    if alpha:
        return (y - X @ W.T - b) * weight / alpha
    # Columns of unit norm keep the normal equations sound, whatever their units.
    X = kernel.on_own_columns(X.astype(np.float64, copy=False))
    norms = np.sqrt(table.weight @ (X * X))
    scale = 1 / np.where(norms > 0, norms, 1)
    X, W = X * scale, W * scale
    if X.shape[1] > X.shape[0]:
        return lstsq(_dense(X.T), W.T)[0]
    return X * weight @ lstsq(_dense(X.T @ (X * weight)), W.T)[0]


def _dense(X: Matrix) -> Array:
    return X.toarray() if sparse.issparse(X) else X


class RidgeModel(MultiOutputMixin, RegressorMixin, KernelModel):
    alpha: Any

    _y_checks: ClassVar[dict[str, Any]] = {"multi_output": True, "y_numeric": True}
    _rowwise = True
    _metrics = ("loss",)
    _advice = "raise alpha"

    def _alphas(self, table: Table) -> Array:
        alphas = np.array([check_alpha(alpha) for alpha in np.ravel(self.alpha).tolist()])
        n_targets = math.prod(table.target_shape)
        if len(alphas) not in (1, n_targets):
            raise ValueError(f"alpha has {len(alphas)} values, but y has {n_targets} targets.")
        order = order_by_name(self.alpha, table.target_names, "alpha")
        return np.broadcast_to(alphas[order], n_targets)

    def _objectives(self, table: Table) -> list[tuple[Targets, Loss, float]]:
        alphas, centre = self._alphas(table), bool(self.fit_intercept)
        groups = {alpha: np.flatnonzero(alphas == alpha) for alpha in alphas.tolist()}
        return [
            (NumberTargets.of(table, columns, centre), SQUARED_ERROR, C_of(alpha))
            for alpha, columns in groups.items()
        ]

    def _assemble(self, choice: KernelChoice, parts: Parts, table: Table) -> Model:
        """Lay the model out as scikit-learn does: an exact fit has a coefficient for every row."""
        k, exact = math.prod(table.target_shape), self.n_components is None
        centres, support = parts[0][1].centres, parts[0][1].support
        if exact:
            assert isinstance(table, LocalTable)
            support = np.arange(table.n_rows)
            centres = choice.kernel.bind(table.X, table.objects)[1]
        coef, intercept = np.zeros((centres.shape[0], k)), np.zeros(k)
        weights = np.zeros((k, table.n_features)) if choice.kernel.linear else None
        for targets, part in parts:
            assert isinstance(targets, NumberTargets)
            columns = targets.columns
            intercept[columns] = part.intercept
            if weights is not None:
                weights[columns] = choice.kernel.on_own_columns(part.coef @ part.centres)
            if not exact:
                coef[:, columns] = part.coef.T
            elif part.support is not None:
                coef[np.ix_(part.support, columns)] = part.coef.T
            else:
                assert isinstance(table, LocalTable) and weights is not None
                y, alpha = table.y.reshape(-1, k)[:, columns], self._alphas(table)[columns[0]]
                coef[:, columns] = _row_coefficients(
                    table, choice.kernel, alpha, weights[columns], part.intercept, y
                )
        return Model(
            choice,
            coef.T,
            choice.kernel.hold(centres, table.objects),
            intercept,
            np.zeros(0, np.intp) if support is None else support,
            weights,
            table.target_shape == (),
            all(getattr(targets, "fit_float32", True) for targets, _ in parts),
        )

    @property
    def dual_coef_(self) -> Array:
        """The coefficients of the kernel's columns, with a column for each target."""
        model = self._fitted
        return model.coef[0] if model.flat else model.coef.T

    @dual_coef_.setter
    def dual_coef_(self, values: Any) -> None:
        self._model = self._fitted.with_values(coef=np.transpose(values))

    def _evaluate(self, X: Any, y: Any) -> dict[str, float]:
        refuse_masked(y_val=y)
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
        return self._predict(X, _values)


@with_shared_docs
class KernelRidge(RidgeModel):
    """Kernel ridge regression, with the parameters and defaults of scikit-learn's.

    Minimises ``sum_i s_i * (y_i - f(x_i) - b)^2 / (2 alpha) + |f|^2 / 2``. At the default ``tol``,
    predictions are within 1e-4 standard deviations of ``y`` from the optimum's. A kernel function
    maps two rows to a number.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1.0
        The weight of the penalty. Zero gives the least-squares fit of least norm.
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
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.fit_intercept = fit_intercept
        self.n_components = n_components
        self.max_memory = max_memory
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose
