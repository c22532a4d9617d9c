"""Kernel logistic regression, and the squared-hinge SVM."""

import math
import numbers
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d

from klr_fast import _losses as losses
from klr_fast import _primitives as primitives
from klr_fast._checks import check_real, refuse_masked
from klr_fast._estimators.base import KernelModel, Parts
from klr_fast._estimators.docs import with_shared_docs
from klr_fast._estimators.kernel_choice import KernelChoice
from klr_fast._estimators.model import Model
from klr_fast._estimators.targets import ClassTargets, Targets, find_classes
from klr_fast._losses import Loss
from klr_fast._rows.table import Table
from klr_fast._typing import Array


def _decisions(estimator: Any, scores: Array, dtype: np.dtype) -> Array:
    return (scores[0] if len(scores) == 1 else scores.T).astype(dtype)


def _labels(estimator: Any, scores: Array, dtype: np.dtype) -> Array:
    best = (scores[0] > 0).astype(np.intp) if len(scores) == 1 else scores.argmax(axis=0)
    return estimator.classes_[best]


def _relative(scores: Array) -> Array:
    """Return a score for each class, with zero as each row's largest."""
    if len(scores) == 1:
        scores = scores * [[0.0], [1.0]]
    return scores - scores.max(axis=0)


def _probabilities(estimator: Any, scores: Array, dtype: np.dtype) -> Array:
    odds = np.exp(_relative(scores))
    return (odds / odds.sum(axis=0)).T.astype(dtype)


def _log_probabilities(estimator: Any, scores: Array, dtype: np.dtype) -> Array:
    scores = _relative(scores)
    # Leaving the top class's 1 out of the sum keeps the digits of a log-probability near zero.
    top = scores == 0
    rest = np.where(top, 0, np.exp(scores)).sum(axis=0) + (top.sum(axis=0) - 1)
    return (scores - np.log1p(rest)).T.astype(dtype)


def check_C(C: Any) -> float:
    if isinstance(C, numbers.Real) and math.isinf(C):
        raise ValueError(f"C={C} has no finite optimum. Use a large finite C, such as 1e8.")
    return check_real(C, "C", 1e-30, 1e30)


class KernelClassifier(ClassifierMixin, KernelModel):
    C: float
    class_weight: Any

    _y_checks: ClassVar[dict[str, Any]] = {}
    _metrics = ("loss", "accuracy")
    _advice = "lower C"
    #: The losses for one score and for several.
    _losses: tuple[Loss, Loss]

    def _objectives(self, table: Table) -> list[tuple[Targets, Loss, float]]:
        C, self.classes_ = check_C(self.C), find_classes(table)
        targets = ClassTargets.of(table, self.classes_, self.class_weight, self._losses[1].coupled)
        self.class_weight_ = targets.class_weight
        return [(targets, self._losses[targets.n_scores > 1], C)]

    def _assemble(self, choice: KernelChoice, parts: Parts, table: Table) -> Model:
        ((_, part),) = parts
        centres = choice.kernel.hold(part.centres, table.objects)
        support = np.zeros(0, np.intp) if part.support is None else part.support
        weights = (
            choice.kernel.on_own_columns(part.coef @ centres) if choice.kernel.linear else None
        )
        return Model(choice, part.coef, centres, part.intercept, support, weights)

    @property
    def dual_coef_(self) -> Array:
        """The coefficients of the kernel's columns, with a row for each score."""
        return self._fitted.coef

    @dual_coef_.setter
    def dual_coef_(self, values: Any) -> None:
        self._model = self._fitted.with_values(coef=values)

    def _evaluate(self, X: Any, y: Any) -> dict[str, float]:
        refuse_masked(y_val=y)
        y, k = column_or_1d(y), len(self.intercept_)
        scores = self._predict(X, lambda _, scores, dtype: scores.T)
        if len(y) != len(scores) or not np.isin(y, self.classes_).all():
            raise ValueError("y_val must have a label for each row of X_val, and only those of y.")
        targets = (y == self.classes_[-k:, None]).astype(np.float64)
        value, correct, _ = primitives.residuals(
            self._losses[k > 1].name, scores.T.copy(), np.zeros(k), targets, np.ones(len(y))
        )
        return {"loss": value / len(y), "accuracy": correct / len(y)}

    def decision_function(self, X: Any) -> Array:
        """Return the scores.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array} of shape (n_samples, n_features)
            The rows. A Dask array gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, one score that is positive for ``classes_[1]``.
        """
        return self._predict(X, _decisions)

    def predict(self, X: Any) -> Array:
        """Return the class with the highest score.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array} of shape (n_samples, n_features)
            The rows. A Dask array gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return self._predict(X, _labels)


class LogisticModel(KernelClassifier):
    _losses = (losses.LOGISTIC, losses.SOFTMAX)

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each class.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array} of shape (n_samples, n_features)
            The rows. A Dask array gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow ``classes_``.
        """
        return self._predict(X, _probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of each class's probability, which is always finite.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array} of shape (n_samples, n_features)
            The rows. A Dask array gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow ``classes_``.
        """
        return self._predict(X, _log_probabilities)


@with_shared_docs
class KernelLogisticRegression(LogisticModel):
    """Kernel logistic regression, solved exactly.

    Minimises ``C * sum_i s_i * log_loss(y_i, f(x_i) + b) + |f|^2 / 2`` over the kernel's function
    space. Two classes have one score, and more use softmax. At the default ``tol``, probabilities
    are within 1e-3 of the optimum's. A kernel function maps two blocks of rows to their Gram block.

    Parameters
    ----------
    {kernel}
    C : float, default=10.0
        The weight of the loss against the penalty, as in ``LogisticRegression``.
    {gamma}
    {kernel_params}
    {class_weight}
    {solver}
    {warm_start}

    Attributes
    ----------
    {classifier_fitted}
    {fitted}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from klr_fast import KernelLogisticRegression
    >>> X, y = load_iris(return_X_y=True)
    >>> model = KernelLogisticRegression().fit(X, y)
    >>> model.predict_proba(X[:1]).round(1)
    array([[1., 0., 0.]])
    """

    def __init__(
        self,
        kernel: Any = "rbf",
        *,
        C: float = 10.0,
        gamma: Any = "scale",
        degree: int = 3,
        coef0: float = 1.0,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = True,
        class_weight: Any = None,
        n_components: Any = None,
        max_memory: int | str | None = None,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        warm_start: bool = False,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.n_components = n_components
        self.max_memory = max_memory
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose


@with_shared_docs
class KernelSVC(KernelClassifier):
    """A kernel support vector classifier with the squared hinge loss.

    Minimises ``C * sum_i s_i * max(0, 1 - y_i (f(x_i) + b))^2 + |f|^2 / 2``, for each class against
    the rest. libsvm's ``SVC`` has the plain hinge and votes among pairs of classes, so its scores
    differ, and its model keeps fewer rows. The defaults are ``SVC``'s, except that ``tol`` and
    ``max_iter`` refer to this solver.

    Parameters
    ----------
    {kernel}
    C : float, default=1.0
        The weight of the loss against the penalty.
    {gamma}
    {kernel_params}
    {class_weight}
    {solver}
    {warm_start}

    Attributes
    ----------
    {classifier_fitted}
    {fitted}

    Examples
    --------
    >>> from klr_fast import KernelSVC
    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "odd", "odd"]
    >>> KernelSVC().fit(X, y).predict([[0.9, 0.1]]).tolist()
    ['odd']
    """

    _losses = (losses.SQUARED_HINGE, losses.SQUARED_HINGE)

    def __init__(
        self,
        kernel: Any = "rbf",
        *,
        C: float = 1.0,
        gamma: Any = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = True,
        class_weight: Any = None,
        n_components: Any = None,
        max_memory: int | str | None = None,
        tol: float = 1e-3,
        max_iter: int = -1,
        warm_start: bool = False,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.n_components = n_components
        self.max_memory = max_memory
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose
