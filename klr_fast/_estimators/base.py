"""What all estimators share: the course of a fit."""

import copy
import math
import numbers
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_X_y, validate_data

from klr_fast._checks import (
    ROWS,
    check_real,
    check_rows,
    check_weights,
    is_dask,
    refuse_masked,
    tidy,
)
from klr_fast._estimators.monitor import Monitor
from klr_fast._estimators.needs import least_memory
from klr_fast._estimators.predictor import Predictor
from klr_fast._estimators.recipe import gamma_of, make_recipe
from klr_fast._estimators.table import LocalTable, Table
from klr_fast._estimators.targets import Targets
from klr_fast._estimators.training import train
from klr_fast._losses import Loss
from klr_fast._memory import most_threads, parse_size, require
from klr_fast._primitives import own_cores
from klr_fast._solver.problem import Expansion, Settings, Solution
from klr_fast._typing import Array, Matrix


def _check_part(checks: dict[str, Any], X: Any, y: Any, weight: Any) -> tuple[Matrix, Array, Array]:
    X, y = check_X_y(X, y, **ROWS, **checks)
    return tidy(X), y, check_weights(weight, len(y))


class KernelModel(Predictor):
    """Fits a kernel model. Subclasses supply loss and targets."""

    kernel: Any
    gamma: Any
    fit_intercept: bool
    n_components: Any
    tol: float
    max_iter: int
    warm_start: bool
    random_state: Any
    verbose: int

    #: Arguments for checking y; whether a callable kernel takes single rows; the history's scores.
    _y_checks: ClassVar[dict[str, Any]]
    _rowwise = False
    _metrics: tuple[str, ...]
    #: How to strengthen the penalty.
    _advice: str

    def _problems(self, table: Table) -> list[tuple[Targets, Loss, float]]:
        """Check the targets, and return each problem to solve with its loss and its C."""
        raise NotImplementedError

    def _evaluate(self, X: Any, y: Any) -> dict[str, float]:
        """Return the `_metrics` on held-out rows."""
        raise NotImplementedError

    def _store(self, models: list[tuple[Targets, Expansion]], table: Table) -> None:
        """Set the attributes of the model."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = isinstance(self.kernel, str) and self.kernel == "precomputed"
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        callback: Callable[[Any], Any] | None = None,
    ) -> Self:
        """Fit the model. If that fails, an earlier fit stays as it was.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array} of shape (n_samples, n_features)
            The training rows, or their kernel matrix if ``kernel="precomputed"``. A Dask array
            needs ``n_components``.
        y : array-like of shape (n_samples,)
            The targets. Ridge also takes shape (n_samples, n_targets).
        sample_weight : array-like of shape (n_samples,), default=None
            Weights, which act as counts of repeated rows.
        X_val : {array-like, sparse matrix}, default=None
            Held-out rows, scored in ``history_`` after each iteration. They do not affect the fit.
        y_val : array-like, default=None
            Their targets.
        callback : callable, default=None
            Called after each iteration with a fitted copy of the estimator as it stands. Returning
            True ends the fit.

        Returns
        -------
        self
        """
        self._check_params()
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be given together.")
        if is_dask(X_val) or is_dask(y_val):
            raise TypeError("X_val and y_val must be in memory, not Dask collections.")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function; got {callback!r}.")
        fresh = self._blank()
        with own_cores():
            table = fresh._read(X, y, sample_weight)
            with own_cores(most_threads(self.max_memory, table.row_width)):
                fresh._fit_table(table, self, None if X_val is None else (X_val, y_val), callback)
        self.__dict__ = fresh.__dict__
        return self

    def _check_params(self) -> None:
        check_real(self.tol, "tol", least=0)
        check_scalar(self.max_iter, "max_iter", numbers.Integral, min_val=-1)
        if self.max_iter == 0:
            raise ValueError("max_iter must be positive, or -1 for no limit; got 0.")
        check_scalar(self.verbose, "verbose", (numbers.Integral, np.bool_), min_val=0)
        for name in ("fit_intercept", "warm_start"):
            check_scalar(getattr(self, name), name, (bool, np.bool_))
        if isinstance(self.n_components, bool):
            raise TypeError("n_components must be a number of landmarks, or an array of them.")
        if np.isscalar(self.n_components):
            check_scalar(self.n_components, "n_components", numbers.Integral, min_val=1)
        if not isinstance(self.random_state, np.random.RandomState | None):
            check_scalar(self.random_state, "random_state", numbers.Integral, min_val=0)
        parse_size(self.max_memory)

    def _read(self, X: Any, y: Any, sample_weight: Any) -> Table:
        """Check the training data, and note its width and its feature names."""
        if not is_dask(X):
            if is_dask(y) or is_dask(sample_weight):
                raise TypeError("y and sample_weight can be Dask arrays only if X is one.")
            refuse_masked(X=X, y=y)
            X, y = validate_data(self, X, y, **ROWS, **self._y_checks)
            if sparse.issparse(y):
                y = y.toarray()
            return LocalTable(tidy(X), y, check_weights(sample_weight, len(y)))
        if self.n_components is None or self.__sklearn_tags__().input_tags.pairwise:
            raise ValueError(
                "An exact or precomputed fit needs all rows in one process, and will not gather a "
                "Dask array. Set n_components, such as 1000, or pass X.compute()."
            )
        from klr_fast._estimators.dask_data import DaskTable

        table = DaskTable(X, y, sample_weight, partial(_check_part, self._y_checks))
        self.n_features_in_ = table.n_features
        return table

    def _landmarks(self, table: Table) -> int | Matrix | None:
        if self.n_components is None or np.isscalar(self.n_components):
            return None if self.n_components is None else int(self.n_components)  # type: ignore[arg-type]
        if self._recipe[0] == "precomputed":
            raise ValueError("With a precomputed kernel, n_components must be a number.")
        landmarks = check_rows(self.n_components, "n_components")
        if landmarks.shape[1] != table.n_features:
            raise ValueError(
                f"The landmarks in n_components have {landmarks.shape[1]} features, but X has "
                f"{table.n_features}."
            )
        return landmarks

    def _set_kernel(self, table: Table) -> None:
        self._recipe = make_recipe(self, self.gamma, table, self._rowwise)
        self.gamma_ = gamma_of(self._recipe)

    def _settings(self, loss: Loss, table: Table) -> Settings:
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        max_iter = math.inf if self.max_iter == -1 else self.max_iter
        memory = table.memory(self.max_memory)
        return Settings(loss, bool(self.fit_intercept), self.tol, max_iter, int(seed), memory)

    def _guess(self, earlier: "KernelModel", targets: Targets) -> Expansion | None:
        """Convert an earlier fit to a start for this one, if it can serve."""
        if not (self.warm_start and earlier.__sklearn_is_fitted__()):
            return None
        same = earlier.n_features_in_ == self.n_features_in_
        if not same or earlier._recipe[0] != self._recipe[0]:
            return None
        guess = targets.encode_guess(earlier._model())
        return guess and replace(guess, intercept=guess.intercept * self.fit_intercept)

    def _fit_table(
        self,
        table: Table,
        earlier: "KernelModel",
        held_out: tuple[Any, Any] | None,
        callback: Callable[[Any], Any] | None,
    ) -> None:
        problems = self._problems(table)
        self._set_kernel(table)
        landmarks = self._landmarks(table)
        if len(problems) > 1 and (held_out or callback):
            raise ValueError("X_val and callback need the same alpha for all targets.")
        sets = ("train", "val") if held_out else ("train",)
        columns = ["objective", "gap", "time", *(f"{s}_{m}" for s in sets for m in self._metrics)]
        self.objective_ = self.dual_gap_ = 0.0
        models, settings = [], self._settings(problems[0][1], table)
        k = max(targets.n_scores for targets, _, _ in problems)
        advice = ", or set n_components" if landmarks is None else ""
        require(least_memory(table, k, self._recipe, landmarks), settings.memory, advice)
        with Monitor(columns, self.tol, bool(self.verbose)) as monitor:
            for targets, loss, C in problems:
                settings = replace(settings, loss=loss)
                monitor.total_weight, monitor.unit = table.n_rows, targets.scale**2
                if held_out or callback:
                    monitor.inspect = partial(
                        self._inspect, table, targets, monitor, held_out, callback
                    )
                guess = self._guess(earlier, targets)
                solved: list[Solution] = []
                recipe = self._recipe
                train(
                    table, targets, recipe, landmarks, [C], settings, monitor, guess, solved.append
                )
                (solution,) = solved
                monitor.on_gap(solution.objective, solution.gap)
                self._warn_unless_converged(solution, monitor.n_iter)
                self.objective_ += solution.objective * monitor.unit
                self.dual_gap_ += solution.gap * monitor.unit
                models.append((targets, targets.decode(solution.model)))
        self.n_iter_, self.history_ = monitor.n_iter, monitor.history()
        self._store_own(models, table)

    def _inspect(
        self,
        table: Table,
        targets: Targets,
        monitor: Monitor,
        held_out: tuple[Any, Any] | None,
        callback: Callable[[Any], Any] | None,
        model: Expansion,
    ) -> bool:
        """Score the model so far, and show it to the callback."""
        so_far = copy.copy(self)
        so_far._store_own([(targets, targets.decode(model))], table)
        if held_out:
            scores = so_far._evaluate(*held_out)
            monitor.record(**{f"val_{name}": value for name, value in scores.items()})
        if callback is None:
            return False
        so_far.n_iter_, so_far.history_ = monitor.n_iter, monitor.history()
        so_far.objective_, so_far.dual_gap_ = monitor.columns["objective"][-1], math.nan
        return bool(callback(so_far))

    def _warn_unless_converged(self, solution: Solution, n_iter: int) -> None:
        if solution.interrupted:
            return
        share = solution.gap / solution.objective if solution.objective else 0.0
        if not math.isfinite(share):
            raise ValueError(f"The fit overflowed. Scale the features, or {self._advice}.")
        if 0 < self.max_iter <= n_iter:
            cure = f"It reached max_iter={self.max_iter}: raise that,"
        elif share > max(self.tol, 1e-3):
            cure = "Rounding errors prevent a smaller one, and the model may be poor:"
        elif share > self.tol:
            cure = "Rounding errors prevent a smaller one: raise tol,"
        else:
            return
        warnings.warn(
            f"The fit stopped with a duality gap of {share:.2g} times the objective, for "
            f"tol={self.tol:g}. {cure} scale the features or {self._advice}.",
            ConvergenceWarning,
            stacklevel=4,
        )

    def _store_centres(self, model: Expansion) -> None:
        """Keep the centres in float64, or for a precomputed kernel their positions."""
        centres, self._support = model.centres, model.support
        if sparse.issparse(centres):
            self.X_fit_ = centres.astype(np.float64)
        elif self._recipe[0] == "precomputed":
            self.X_fit_ = centres
        else:
            self.X_fit_ = np.ascontiguousarray(centres, np.float64)

    def _store_own(self, models: list[tuple[Targets, Expansion]], table: Table) -> None:
        """As `_store`, but so that changing the input later cannot change the model."""
        self._store(models, table)
        for given in (getattr(table, "X", None), self.n_components):
            dense = given is not None and not (
                sparse.issparse(given) or sparse.issparse(self.X_fit_)
            )
            if dense and np.may_share_memory(self.X_fit_, given):
                self.X_fit_ = self.X_fit_.copy()
