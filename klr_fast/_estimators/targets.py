"""From labels or numbers to the solver's targets, and from its scores back."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from klr_fast._moments import check_total, target_moments
from klr_fast._rows.table import Table
from klr_fast._solver.problem import Expansion
from klr_fast._typing import Array, Matrix

# The constant score of a class without weight: finite, with a probability that rounds to zero.
_ABSENT = -1000.0


def _labels(X: Matrix, y: Array, weight: Array) -> Array:
    if y.dtype.kind == "O" and (None in y or len({isinstance(label, str) for label in y}) > 1):
        raise ValueError("y has missing values, or mixes text labels with numbers.")
    # Integers, booleans and text are always labels, and the general check takes a millisecond.
    if y.dtype.kind not in "iubU":
        check_classification_targets(y)
        return np.unique(y)
    labels = np.unique(y)
    # Time and memory grow with the classes, so this slip would look like a hang.
    if len(labels) > max(20, len(y) / 2):
        warnings.warn(
            f"y has {len(labels)} classes in {len(y)} rows. For regression, use KernelRidge.",
            stacklevel=2,
        )
    return labels


def find_classes(table: Table) -> Array:
    return np.unique(np.concatenate(table.each(_labels)))


def certain_scores(classes: Array, label: Any) -> Array:
    """Return the constant scores that leave all other classes no probability."""
    scores = np.where(classes == label, 0.0, _ABSENT)
    return np.diff(scores) if len(classes) == 2 else scores


def _class_totals(X: Matrix, y: Array, weight: Array, classes: Array) -> Array:
    return np.bincount(np.searchsorted(classes, y), weight, len(classes))


def _class_factors(class_weight: Any, classes: Array) -> Array:
    """Look the classes up. scikit-learn's function would read a label such as "0" as a number."""
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be a dict, 'balanced' or None; got {class_weight!r}.")
    # As there, an integer key also serves for the text of its digits.
    digits = classes.dtype.kind in "UO" and {str(key) for key in class_weight} & set(classes)
    if digits and not any(label in class_weight for label in classes):
        class_weight = {str(key): factor for key, factor in class_weight.items()}
    unweighted = [label for label in classes if label not in class_weight]
    # A fold may lack a class, so an unknown key is a mistake only if a class then has no entry.
    if unweighted and len(classes) - len(unweighted) < len(class_weight):
        raise ValueError(
            f"The classes, {np.array(unweighted).tolist()}, are not in class_weight, which has "
            f"keys that are not classes: {class_weight}."
        )
    factors = np.array([class_weight.get(label, 1) for label in classes])
    if factors.dtype.kind not in "biuf" or not np.all((factors >= 0) & np.isfinite(factors)):
        raise ValueError(f"class_weight must be finite and not negative: {class_weight}.")
    return factors.astype(np.float64)


@dataclass(frozen=True)
class ClassTargets:
    """Classes without weight have no finite optimum, so the solver sees only the others."""

    classes: Array
    #: The classes' weights, over `weight_scale`; zero for those that are left out.
    factors: Array
    class_weight: Array
    #: The mean weight of a row, which moves into C to keep the solver's weights near 1.
    weight_scale: float
    #: The share of a binary model's score that each of two rivals gets: half under softmax.
    rival_share: float
    scale = 1.0

    @classmethod
    def of(cls, table: Table, classes: Array, class_weight: Any, softmax: bool) -> "ClassTargets":
        totals = np.sum(table.each(_class_totals, classes), axis=0)
        check_total(totals.sum())
        if isinstance(class_weight, str) and class_weight == "balanced":
            mean = totals.sum() / np.count_nonzero(totals)
            factors = mean / np.where(totals > 0, totals, np.inf)
        elif class_weight is None:
            factors = np.ones(len(classes))
        else:
            factors = _class_factors(class_weight, classes)
        if np.count_nonzero(factors * totals) < 2:
            raise ValueError(
                "Fitting needs at least two classes with positive weight, but there is only one "
                f"class or none: {classes[factors * totals > 0]}."
            )
        scale = float(factors @ totals) / table.n_rows
        return cls(classes, factors * (totals > 0) / scale, factors, scale, 0.5 if softmax else 1.0)

    @property
    def present(self) -> Array:
        return np.flatnonzero(self.factors)

    @property
    def n_scores(self) -> int:
        return 1 if len(self.present) == 2 else len(self.present)

    def __call__(self, y: Array, weight: Array) -> tuple[Array, Array]:
        codes = np.searchsorted(self.classes, y)
        weight = weight * self.factors[codes]
        # A row without weight shows the solver no label: it may be held out.
        codes[weight == 0] = self.present[0]
        return (codes == self.present[-self.n_scores :, None]).astype(np.float64), weight

    def widen(self, scores: Array, fill: float) -> Array:
        """Give an array with a row for each of the solver's scores one for each of the model's."""
        if len(self.present) == len(self.classes):
            return scores
        if self.n_scores == 1:
            scores = np.stack([-scores[0], scores[0]]) * self.rival_share
        wide = np.full((len(self.classes), *scores.shape[1:]), fill)
        wide[self.present] = scores
        return wide

    def decode_scores(self, scores: Array) -> Array:
        return self.widen(scores, _ABSENT)

    def decode(self, model: Expansion) -> Expansion:
        intercept = self.decode_scores(model.intercept)
        return replace(model, coef=self.widen(model.coef, 0.0), intercept=intercept)

    def encode_guess(self, model: Expansion) -> Expansion | None:
        """Convert an earlier model to a start for the solver, if it has the same scores."""
        whole = len(self.present) == len(self.classes) and len(model.coef) == self.n_scores
        return model if whole and model.intercept.min() > _ABSENT else None


def C_of(alpha: float) -> float:
    return 1 / alpha if alpha else np.inf


@dataclass(frozen=True)
class NumberTargets:
    """Some columns of y, in units of their smallest spread, to which the stopping rule refers."""

    columns: Array
    offset: Array
    scale: float
    weight_scale: float
    #: Whether float32 holds these numbers to a fifth of the promised 1e-4 of their spread.
    fit_float32: bool

    @classmethod
    def of(cls, table: Table, columns: Array, centre: bool) -> "NumberTargets":
        total, mean, spread = target_moments(table.each)
        spread = np.where(spread > 0, spread, np.abs(mean))[columns]
        scale = float(spread[spread > 0].min()) if spread.any() else 1.0
        near = bool(np.all(np.abs(mean[columns]) <= 300 * spread))
        fit_float32 = near and scale > 1e-30 and spread.max() < 1e30
        return cls(columns, mean[columns] * centre, scale, total / table.n_rows, bool(fit_float32))

    @property
    def n_scores(self) -> int:
        return len(self.columns)

    def __call__(self, y: Array, weight: Array) -> tuple[Array, Array]:
        targets = (y.reshape(len(y), -1)[:, self.columns] - self.offset).T / self.scale
        return np.ascontiguousarray(targets * (weight > 0)), weight / self.weight_scale

    def decode_scores(self, scores: Array) -> Array:
        return (scores.T * self.scale + self.offset).T

    def decode(self, model: Expansion) -> Expansion:
        intercept = self.decode_scores(model.intercept)
        return replace(model, coef=model.coef * self.scale, intercept=intercept)

    def encode_guess(self, model: Expansion) -> Expansion | None:
        if len(model.coef) <= self.columns.max():
            return None
        intercept = (model.intercept[self.columns] - self.offset) / self.scale
        return replace(model, coef=model.coef[self.columns] / self.scale, intercept=intercept)


Targets = ClassTargets | NumberTargets
