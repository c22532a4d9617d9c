"""Calling a scorer on held-out rows, whichever classes those have and however they are named."""

import copy
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import config_context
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


@dataclass
class Scorer:
    """A scoring function, with the targets and weights of all rows."""

    function: Callable[..., float]
    y: Any
    weight: Array | None

    @classmethod
    def of(cls, model: Any, scoring: Any, y: Any, weight: Array | None) -> "Scorer":
        function = _function(model, scoring)
        return cls(function, y, weight if weight is not None and _wants_weight(function) else None)

    @classmethod
    def for_folds(cls, model: Any, scoring: Any, y: Any, weight: Array | None) -> "Scorer":
        """As `of`, for targets that a fit has checked."""
        if is_classifier(model) and scoring in (None, "neg_log_loss"):
            return cls(_neg_log_loss, y, weight)
        return cls.of(model, scoring, y, weight)

    def __call__(self, model: Any, X: Any, rows: Array) -> float:
        """Score the model on X, which holds the rows at these positions."""
        y = take_rows(self.y, rows)
        if self.weight is not None:
            try:
                return _score(self.function, model, X, y, sample_weight=self.weight[rows])
            except TypeError as error:
                if "sample_weight" not in str(error):
                    raise
            warnings.warn("The scorer takes no sample_weight, so scores ignore it.", stacklevel=2)
            self.weight = None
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


def _ways_to_name_classes(
    function: Callable[..., float], model: Any, y: Any
) -> list[dict[str, Any]]:
    """List arguments that tell a metric of probabilities or scores of classes that y lacks.

    A scorer shows what it asks of the model, and the arguments that it has, only in its repr.
    """
    if not (is_classifier(model) and _is_metric(function)):
        return []
    if re.search(r"response_method='predict'|\b(labels|pos_label)=", repr(function)):
        return []
    classes = model.classes_
    if np.isin(classes, y).all():
        return []
    binary = [{"labels": classes, "pos_label": classes[1]}] if len(classes) == 2 else []
    return [*binary, {"labels": classes}]


def _score(function: Callable[..., float], model: Any, X: Any, y: Any, **options: Any) -> float:
    for names in _ways_to_name_classes(function, model, y):
        try:
            # A scorer passes further arguments to its metric only while routing is on.
            with config_context(enable_metadata_routing=True):
                return float(call_user(function, model, X, y, **options, **names))
        except TypeError as error:
            if not any(f"'{name}'" in str(error) for name in names):
                raise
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
    return scorer(model, X, np.arange(n))
