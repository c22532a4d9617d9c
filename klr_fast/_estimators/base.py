"""What all estimators share: the course of a fit."""

import copy
import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state, check_scalar

from klr_fast._checks import check_function_rows, check_real, check_rows, is_dask, order_by_name
from klr_fast._estimators.kernel_choice import KernelChoice, choose_kernel
from klr_fast._estimators.model import Model
from klr_fast._estimators.monitor import Monitor
from klr_fast._estimators.predictor import Predictor
from klr_fast._estimators.reading import read_table
from klr_fast._estimators.reporting import fit_info, warn_of
from klr_fast._estimators.stored import FIT_INFO
from klr_fast._estimators.targets import Targets
from klr_fast._losses import Loss
from klr_fast._primitives import own_cores
from klr_fast._resources.budget import most_threads, parse_size, prediction_bytes, require
from klr_fast._rows.table import LocalTable, Table
from klr_fast._solver.plan.plan import least_bytes
from klr_fast._solver.problem import Expansion, Problem, Result, Settings
from klr_fast._solver.solve import solve
from klr_fast._typing import Matrix
from klr_fast._user_code import UserErrors, call_user

#: Each solved problem's targets, with its model in the user's units.
Parts = list[tuple[Targets, Expansion]]


def least_memory(problem: Problem) -> float:
    """Bytes that suffice to fit, and then to predict the training rows."""
    table = problem.table
    predicting = prediction_bytes(table.X, table.n_rows) if isinstance(table, LocalTable) else 0
    return max(predicting, least_bytes(problem.on_kernel_rows()))


def _entries(X: Any) -> Any:
    return X.data if sparse.issparse(X) else X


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

    def _objectives(self, table: Table) -> list[tuple[Targets, Loss, float]]:
        """Check the targets, and return each group that is fitted apart, with its loss and C."""
        raise NotImplementedError

    def _evaluate(self, X: Any, y: Any) -> dict[str, float]:
        """Return the `_metrics` on held-out rows."""
        raise NotImplementedError

    def _assemble(self, choice: KernelChoice, parts: Parts, table: Table) -> Model:
        """Make one model of the problems' solutions. It may share memory with the table."""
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
            needs ``n_components``. A kernel function also takes a list of any objects.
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
            True ends the fit, and any exception reaches the caller.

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
        earlier, fresh = copy.copy(self), self._blank()
        held_out = None if X_val is None else (X_val, y_val)
        with UserErrors(), own_cores():
            table = read_table(fresh, X, y, sample_weight, self._y_checks)
            with own_cores(most_threads(self.max_memory, table.row_width)):
                fresh._fit_table(table, earlier, held_out, callback)
        self.__dict__ = fresh.__dict__
        return self

    def _check_params(self) -> None:
        check_real(self.tol, "tol", least=0)
        check_scalar(self.max_iter, "max_iter", numbers.Integral, min_val=-1)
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

    def _landmarks(self, choice: KernelChoice, table: Table) -> int | Matrix | None:
        given = self.n_components
        if given is None or np.isscalar(given):
            return None if given is None else int(given)  # type: ignore[arg-type]
        if choice.kernel.pairwise or choice.objects:
            raise ValueError(
                "With a precomputed kernel, or rows that are no table of numbers, n_components "
                "must be a number."
            )
        check = check_function_rows if callable(choice.source) else check_rows
        landmarks = check(given, "n_components")
        if landmarks.shape[1] != table.n_features:
            raise ValueError(
                f"The landmarks in n_components have {landmarks.shape[1]} features, but X has "
                f"{table.n_features}."
            )
        return landmarks[:, order_by_name(given, table.names, "n_components")]

    def _settings(self, table: Table) -> Settings:
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        max_iter = math.inf if self.max_iter == -1 else self.max_iter
        memory = table.memory(self.max_memory)
        return Settings(bool(self.fit_intercept), self.tol, max_iter, int(seed), memory)

    def _guess(
        self, earlier: "KernelModel", choice: KernelChoice, table: Table, targets: Targets
    ) -> Expansion | None:
        """Convert an earlier fit to a start for this one, if it can serve."""
        if not (self.warm_start and earlier.__sklearn_is_fitted__()):
            return None
        model, widths = earlier._model, {vars(e).get("n_features_in_") for e in (self, earlier)}
        same = model.choice.form == choice.form
        start = model.as_start(table.n_rows) if same and len(widths) == 1 else None
        guess = start and targets.encode_guess(start)
        return guess and replace(guess, intercept=guess.intercept * self.fit_intercept)

    def _fit_table(
        self,
        table: Table,
        earlier: "KernelModel",
        held_out: tuple[Any, Any] | None,
        callback: Callable[[Any], Any] | None,
    ) -> None:
        objectives, settings = self._objectives(table), self._settings(table)
        choice = choose_kernel(self, self.gamma, table, self._rowwise)
        landmarks = self._landmarks(choice, table)
        if len(objectives) > 1 and (held_out or callback):
            raise ValueError("X_val and callback need the same alpha for all targets.")
        problems = [
            (targets, Problem(table, targets, choice.kernel, loss, [C], settings, landmarks))
            for targets, loss, C in objectives
        ]
        # Only the number of scores and the route make one problem need more than another.
        kinds = {(problem.k, problem.Cs[0] == math.inf): problem for _, problem in problems}
        advice = ", or set n_components" if landmarks is None else ""
        require(max(map(least_memory, kinds.values())), settings.budget, advice)

        sets = ("train", "val") if held_out else ("train",)
        columns = ["objective", "gap", "time", *(f"{s}_{m}" for s in sets for m in self._metrics)]
        solved = []
        with Monitor(columns, self.tol, bool(self.verbose)) as monitor:
            for targets, problem in problems:
                monitor.total_weight, monitor.unit = table.n_rows, targets.scale**2
                if held_out or callback:
                    monitor.inspect = partial(
                        self._inspect, choice, table, targets, monitor, held_out, callback
                    )
                guess = self._guess(earlier, choice, table, targets)
                (result,) = solve(replace(problem, guess=guess), monitor)
                monitor.finish(result)
                solved.append((targets, replace(result, scores=None)))
        warn_of([result for _, result in solved], self.tol, self.max_iter, self._advice)
        self._take_results(choice, solved, table)
        self._model, self.history_ = self._detached(self._model, table), monitor.history()

    def _take_results(
        self, choice: KernelChoice, solved: list[tuple[Targets, Result]], table: Table
    ) -> None:
        """Set the model, and the attributes that describe its fit."""
        parts = [(targets, targets.decode(result.model)) for targets, result in solved]
        self._model = self._assemble(choice, parts, table)
        self.objective_ = sum(result.objective * targets.scale**2 for targets, result in solved)
        self.dual_gap_ = sum(result.gap * targets.scale**2 for targets, result in solved)
        self.n_iter_ = max(result.progress.n_iter for _, result in solved)
        self.fit_info_ = fit_info([result for _, result in solved])

    def _inspect(
        self,
        choice: KernelChoice,
        table: Table,
        targets: Targets,
        monitor: Monitor,
        held_out: tuple[Any, Any] | None,
        callback: Callable[[Any], Any] | None,
        expansion: Expansion,
    ) -> bool:
        """Score the model so far, and show it to the callback."""
        so_far = copy.copy(self)
        model = self._assemble(choice, [(targets, targets.decode(expansion))], table)
        so_far._model = self._detached(model, table)
        if held_out:
            scores = so_far._evaluate(*held_out)
            monitor.record(**{f"val_{name}": value for name, value in scores.items()})
        if callback is None:
            return False
        so_far.history_, so_far.fit_info_ = monitor.history(), dict.fromkeys(FIT_INFO)
        so_far.n_iter_ = len(so_far.history_["objective"])
        so_far.objective_, so_far.dual_gap_ = monitor.columns["objective"][-1], math.nan
        return bool(call_user(callback, so_far))

    def _detached(self, model: Model, table: Table) -> Model:
        """Copy the centres if need be, so that changing the input later cannot change the model."""
        inputs = getattr(table, "X", None), self.n_components
        if model.choice.objects or any(
            np.may_share_memory(_entries(model.centres), _entries(given)) for given in inputs
        ):
            return replace(model, centres=copy.deepcopy(model.centres))
        return model
