"""The estimators that tune themselves."""

import copy
import numbers
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_is_fitted

from klr_fast._checks import is_dask
from klr_fast._estimators.base import KernelModel
from klr_fast._estimators.docs import with_shared_docs
from klr_fast._estimators.kernel_choice import choose_kernel, refuse_unused
from klr_fast._estimators.reading import read_table
from klr_fast._kernels.named import name_of
from klr_fast._rows.table import LocalTable
from klr_fast._search.folds import Folds, Split
from klr_fast._search.grid import Grid
from klr_fast._search.scoring import Scorer, score_fitted
from klr_fast._search.start import typical_C, typical_gamma
from klr_fast._user_code import UserErrors
from klr_fast.classification import KernelLogisticRegression, LogisticModel, check_C
from klr_fast.regression import KernelRidge, RidgeModel, check_alpha


def _as_list(values: Any, name: str) -> list[Any] | None:
    if values is None:
        return None
    values = [values] if np.isscalar(values) else list(values)
    if not values:
        raise ValueError(f"{name} is empty. Give values, or None to search.")
    return [value.item() if isinstance(value, np.generic) else value for value in values]


class Search(KernelModel):
    """Cross-validates a plain estimator, refits it, and takes over its fitted attributes."""

    gammas: Any
    cv: Any
    scoring: Any
    n_jobs: int | None

    #: The plain estimator, the name of its penalty, and the check of one value of that.
    _plain: ClassVar[type[KernelModel]]
    _penalty: ClassVar[str]
    _check_penalty: ClassVar[Callable[[Any], float]]

    # Splitters ask for groups by default, and this stands in for one.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:  # type: ignore[override]
        """Search, then fit the best model to all rows. If that fails, an earlier fit stays.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The training rows, or their kernel matrix if ``kernel="precomputed"``.
        y : array-like of shape (n_samples,)
            The targets. Ridge also takes shape (n_samples, n_targets).
        sample_weight : array-like of shape (n_samples,), default=None
            Weights, for fitting and for scoring.
        groups : array-like of shape (n_samples,), default=None
            Passed to the splitter.

        Returns
        -------
        self
        """
        if is_dask(X):
            raise TypeError(
                "A search needs X in memory. Tune on a sample, then fit the plain estimator on the "
                "Dask array; or run the search on a cluster with joblib's 'dask' backend."
            )
        shared = self.get_params(deep=False).keys() & self._plain().get_params().keys()
        best = self._plain(**{name: getattr(self, name) for name in shared})
        best._check_params()
        fresh = self._blank()
        with UserErrors():
            fresh._search(fresh._folds(best, X, y, sample_weight, groups))
        best.set_params(**fresh.best_params_).fit(X, y, sample_weight)
        fitted = vars(best).keys() - best.get_params(deep=False).keys()
        fresh.__dict__.update({name: getattr(best, name) for name in fitted})
        fresh.best_estimator_ = best
        setattr(fresh, f"{self._penalty}_", fresh.best_params_[self._penalty])
        self.__dict__ = fresh.__dict__
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the ``scoring``; without one, the accuracy of a classifier or ridge's R^2.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights.

        Returns
        -------
        float
            Higher is better.
        """
        if self.scoring is None:
            return super().score(X, y, sample_weight)
        fitted = copy.copy(self)
        check_is_fitted(fitted)
        with UserErrors():
            return score_fitted(fitted.best_estimator_, self.scoring, X, y, sample_weight)

    def __getstate__(self) -> dict[str, Any]:
        """Store the model only once, in `best_estimator_`, as long as that has the same one."""
        twin = copy.copy(self)
        if twin.__sklearn_is_fitted__() and twin._model is vars(twin.best_estimator_).get("_model"):
            del twin._model
        return KernelModel.__getstate__(twin)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "best_estimator_") and not self.__sklearn_is_fitted__():
            self._model = self.best_estimator_._model

    def _folds(self, plain: KernelModel, X: Any, y: Any, weight: Any, groups: Any) -> Folds:
        template = plain._blank()
        table = read_table(template, X, y, weight, self._y_checks)
        assert isinstance(table, LocalTable)
        # One seed for every fit, so that candidates differ by their parameters alone.
        template._objectives(table)  # which checks the targets, and finds the classes
        settings = template._settings(table)
        plain.random_state = template.random_state = settings.seed
        # A user's scorer gets frames as they were given, but a kernel matrix is cut as an array.
        y = y if callable(self.scoring) and hasattr(y, "to_numpy") else table.y
        scorer = Scorer.for_folds(
            template, self.scoring, y, None if weight is None else table.weight
        )
        given = table.X if table.objects is None else table.objects
        if callable(self.scoring) and table.names and name_of(self.kernel) != "precomputed":
            given = X
        else:
            template.__dict__.pop("feature_names_in_", None)
        splits = self._splits(table, groups)
        return Folds(template, self._penalty, table, given, splits, settings, scorer)

    def _splits(self, table: LocalTable, groups: Any) -> list[Split]:
        splitter = check_cv(self.cv, table.y, classifier=is_classifier(self))
        rows = np.arange(table.n_rows)
        splits = [(rows[a], rows[b]) for a, b in splitter.split(table.X, table.y, groups)]
        if not splits:
            raise ValueError("cv gave no splits. Is it a generator that has been used up?")
        if not all(table.weight[part].any() for split in splits for part in split):
            raise ValueError("cv gave a training or test set that has no rows with weight.")
        return splits

    def _penalties(self) -> list[float] | None:
        name = f"{self._penalty}s"
        given = getattr(self, name)
        if isinstance(given, numbers.Integral):  # a count, as in LogisticRegressionCV
            if int(given) < 1:
                raise ValueError(f"{name}={given} is a count of values. For one, write [{given}].")
            given = np.logspace(-4, 4, int(given))
        values = _as_list(given, name)
        for value in values or ():
            type(self)._check_penalty(value)
        return values

    def _search(self, folds: Folds) -> None:
        penalties, gammas = self._penalties(), _as_list(self.gammas, "gammas")
        plain, table = folds.template, folds.table
        choices = [choose_kernel(plain, g, table, self._rowwise) for g in gammas or ["auto"]]
        choice, seed = choices[0], folds.settings.seed
        choice.kernel.bind(table.X, None)  # checks the shape of a precomputed matrix
        if not choice.has_gamma:
            refuse_unused(self, ["gammas"])
            gammas = ["auto"]
        elif "gamma" in (plain.kernel_params or {}):
            raise ValueError("A search takes gamma from gammas, not from kernel_params.")
        folds.varied = gammas is None or len(gammas) > 1
        folds.plan(choices)
        origin = (
            1.0 if penalties else typical_C(choice, table, seed),
            1.0 if gammas else typical_gamma(choice, table),
        )
        grid = Grid(folds, penalties, gammas, origin, self.n_jobs, bool(self.verbose))
        scoring = self.scoring or ("neg_log_loss" if is_classifier(self) else "r2")
        grid.search(up_to_one=isinstance(scoring, str) and not scoring.startswith("neg_"))
        results = self.cv_results_ = grid.results(choice.has_gamma)
        if np.isnan(results["mean_test_score"]).all():
            raise ValueError("Every score is NaN. Use larger test folds, or another scoring.")
        self.best_index_ = int(results["rank_test_score"].argmin())
        self.best_params_ = results["params"][self.best_index_]
        self.best_score_ = float(results["mean_test_score"][self.best_index_])
        self.n_splits_ = len(folds.splits)
        # Candidates that the user did not ask for are no cause to warn, unless the refit does.
        n_short = sum(t.status != "converged" for fits in grid.fits.values() for t in fits)
        if n_short and penalties is not None:
            warnings.warn(
                f"{n_short} of the search's fits did not converge to tol={self.tol:g}. "
                f"Raise max_iter or tol, or {self._advice} in the grid.",
                ConvergenceWarning,
                stacklevel=3,
            )


@with_shared_docs
class KernelLogisticRegressionCV(Search, LogisticModel):
    """Kernel logistic regression with C and gamma chosen by cross-validation.

    Parameters
    ----------
    {kernel}
    Cs : array-like, int or None, default=None
        Values of C, or that many from 1e-4 to 1e4. None searches for the range.
    {search}
    {kernel_params}
    {class_weight}
    {solver}

    Attributes
    ----------
    C_ : float
        The C chosen.
    {search_fitted}
    {classifier_fitted}
    {fitted}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from klr_fast import KernelLogisticRegressionCV
    >>> X, y = load_iris(return_X_y=True)
    >>> KernelLogisticRegressionCV(Cs=[0.1, 100], gammas=[0.1, 10]).fit(X, y).best_params_
    {'C': 100, 'gamma': 0.1}
    """

    _plain, _penalty, _check_penalty = KernelLogisticRegression, "C", check_C

    def __init__(
        self,
        kernel: Any = "rbf",
        *,
        Cs: Any = None,
        gammas: Any = None,
        cv: Any = None,
        scoring: Any = None,
        n_jobs: int | None = None,
        degree: int = 3,
        coef0: float = 1.0,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = True,
        class_weight: Any = None,
        n_components: Any = None,
        max_memory: int | str | None = None,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.kernel = kernel
        self.Cs = Cs
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.n_components = n_components
        self.max_memory = max_memory
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose


@with_shared_docs
class KernelRidgeCV(Search, RidgeModel):
    """Kernel ridge regression with alpha and gamma chosen by cross-validation.

    Parameters
    ----------
    alphas : array-like, int or None, default=None
        Values of alpha, or that many from 1e-4 to 1e4. None searches for the range.
    {kernel}
    {search}
    {kernel_params}
    {solver}

    Attributes
    ----------
    alpha_ : float
        The alpha chosen.
    {search_fitted}
    {ridge_fitted}
    {fitted}

    Examples
    --------
    >>> import numpy as np
    >>> from klr_fast import KernelRidgeCV
    >>> X = np.random.default_rng(0).uniform(0, 6, (60, 1))
    >>> KernelRidgeCV(alphas=[1e-3, 10], gammas=[1, 100]).fit(X, np.sin(X[:, 0])).best_params_
    {'alpha': 0.001, 'gamma': 1}
    """

    _plain, _penalty, _check_penalty = KernelRidge, "alpha", check_alpha

    def __init__(
        self,
        alphas: Any = None,
        *,
        kernel: Any = "rbf",
        gammas: Any = None,
        cv: Any = None,
        scoring: Any = None,
        n_jobs: int | None = None,
        degree: float = 3,
        coef0: float = 1.0,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = True,
        n_components: Any = None,
        max_memory: int | str | None = None,
        tol: float = 1e-10,
        max_iter: int = 10_000,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.alphas = alphas
        self.kernel = kernel
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.fit_intercept = fit_intercept
        self.n_components = n_components
        self.max_memory = max_memory
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose
