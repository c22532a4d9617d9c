"""Calling a scorer on held-out rows, whichever classes those have and however they are named."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.utils import check_consistent_length
from sklearn.utils.metadata_routing import get_routing_for_object

from klr_fast._checks import check_weights
from klr_fast._slicing import count_rows, take_rows
from klr_fast._typing import Array
from klr_fast._user_code import call_user


def _neg_log_loss(model: Any, X: Any, y: Array, sample_weight: Array | None = None) -> float:
    """As scikit-learn's scorer, but the labels are not checked anew in every candidate, which would
    take a fifteenth of a search."""
    proba = model.predict_proba(X)
    own = proba[np.arange(len(y)), np.searchsorted(model.classes_, y)]
    eps = np.finfo(proba.dtype).eps
    logs = np.log(own.clip(eps, 1 - eps), dtype=np.float64)
    return float(np.average(logs, weights=sample_weight))


class HeldOut(NamedTuple):
    """Positions of rows to score, their targets and their weights."""

    rows: Array
    y: Any
    weight: Array | None
    #: How many of the rows are real. Any others only stand for a class, and have no weight.
    n_real: int


@dataclass
class Scorer:
    """A scoring function, with the targets and weights of all rows."""

    function: Callable[..., float]
    y: Any
    weight: Array | None
    #: The model's classes, if the function is a metric that infers them from its targets.
    classes: Array | None
    takes_weight: bool = True

    @classmethod
    def of(cls, model: Any, scoring: Any, y: Any, weight: Array | None) -> "Scorer":
        function = _function(model, scoring)
        classes = model.classes_ if is_classifier(model) and _is_metric(function) else None
        wanted = weight is not None and _wants_weight(function)
        return cls(function, y, weight if wanted else None, classes)

    @classmethod
    def for_folds(cls, model: Any, scoring: Any, y: Any, weight: Array | None) -> "Scorer":
        """As `of`, for targets that a fit has checked."""
        if is_classifier(model) and scoring in (None, "neg_log_loss"):
            return cls(_neg_log_loss, y, weight, None)
        return cls.of(model, scoring, y, weight)

    def hold_out(self, rows: Array) -> HeldOut:
        """Take these rows, and repeat one without weight for each class that they lack."""
        y, weight = take_rows(self.y, rows), None if self.weight is None else self.weight[rows]
        n = len(rows)
        if self.classes is not None and len(lacking := np.setdiff1d(self.classes, y)):
            rows, y = np.append(rows, [rows[0]] * len(lacking)), np.append(y, lacking)
            weight = np.append(np.ones(n) if weight is None else weight, np.zeros(len(lacking)))
        return HeldOut(rows, y, weight, n)

    def __call__(self, model: Any, X: Any, held_out: HeldOut) -> float:
        _, y, weight, n_real = held_out
        if weight is not None and self.takes_weight:
            try:
                return _score(self.function, model, X, y, sample_weight=weight)
            except TypeError as error:
                if "sample_weight" not in str(error):
                    raise
            self.takes_weight = False
            if self.weight is not None:
                message = "The scorer takes no sample_weight, so scores ignore it."
                warnings.warn(message, stacklevel=2)
        if n_real < count_rows(y):
            X, y = (take_rows(data, np.arange(n_real)) for data in (X, y))
        return _score(self.function, model, X, y)


def _function(model: Any, scoring: Any) -> Callable[..., float]:
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise TypeError(f"scoring must be one name or one function; got {scoring!r}.")
    return check_scoring(model, "r2" if scoring is None else scoring)


def _is_metric(function: Callable[..., float]) -> bool:
    """Whether scikit-learn has made this scorer of a metric."""
    return hasattr(function, "set_score_request")


def _wants_weight(function: Callable[..., float]) -> bool:
    """Whether the scorer's metadata request, if it has made one, is for the fit's own weights."""
    routing = get_routing_for_object(function)
    request = getattr(getattr(routing, "score", None), "requests", {}).get("sample_weight")
    if isinstance(request, str) and request != "sample_weight":
        raise ValueError(
            f"The scorer asks for its weights under the name {request!r}, but a search has only "
            "sample_weight to give. Request True or False, or use GridSearchCV."
        )
    return request is not False


def _score(function: Callable[..., float], model: Any, X: Any, y: Any, **options: Any) -> float:
    try:
        return float(call_user(function, model, X, y, **options))
    except ValueError as error:
        binary = len(getattr(model, "classes_", ())) == 2
        unnamed = "pos_label=1 " in str(error) or "pos_label is not specified" in str(error)
        if not (binary and unnamed and _is_metric(function) and np.isin(y, model.classes_).all()):
            raise
    # The metric expects 1 as the positive label, so the second class takes that name.
    coded = copy.copy(model)
    coded.classes_ = np.arange(2)
    return float(call_user(function, coded, X, np.searchsorted(model.classes_, y), **options))


def score_fitted(model: Any, scoring: Any, X: Any, y: Any, weight: Any) -> float:
    """Score a fitted model on new rows as a search scores a fold."""
    check_consistent_length(X, y)
    n = count_rows(X)
    scorer = Scorer.of(model, scoring, y, None if weight is None else check_weights(weight, n))
    held_out = scorer.hold_out(np.arange(n))
    if len(held_out.rows) > n:
        X = take_rows(X.tocsr() if sparse.issparse(X) else X, held_out.rows)
    return scorer(model, X, held_out)
