"""A section through feature space: the features on the axes vary, and the others are held."""

import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, check_scalar, get_tags

from klr_fast._slicing import CHUNK_ENTRIES, spans
from klr_fast._typing import Array

Feature: TypeAlias = int | str
Range: TypeAlias = tuple[float, float]


def _typical(column: Array) -> Any:
    """The median of numbers, else the commonest value."""
    if column.dtype.kind in "iuf":
        return np.nanmedian(column)
    # Missing values are left out: None, and NaN, which differs from itself.
    counts = Counter(v for v in column.tolist() if not (isinstance(v, float) and v != v))
    counts.pop(None, None)
    return counts.most_common(1)[0][0] if counts else None


class Section:
    """Reads an array, a sparse matrix or a data frame, and makes new rows of the same kind."""

    def __init__(
        self,
        estimator: Any,
        X: Any,
        features: Sequence[Feature],
        held: Mapping[Any, Any] | None,
        feature_names: Sequence[str] | None,
    ) -> None:
        if get_tags(estimator).input_tags.pairwise:
            raise ValueError("A precomputed kernel has no features to plot.")
        self._is_frame = hasattr(X, "columns")
        if not self._is_frame:
            X = check_array(X, accept_sparse="csc", dtype=None, ensure_all_finite=False)
        self._X = X
        self.n_rows, width = X.shape
        if feature_names is None:
            fitted_names = getattr(estimator, "feature_names_in_", [f"x{i}" for i in range(width)])
            feature_names = X.columns if self._is_frame else fitted_names
        self._all_names = [str(name) for name in feature_names]
        if len(self._all_names) != width:
            raise ValueError(f"X has {width} features, but there are {len(self._all_names)} names.")
        self._free = [self._position(feature) for feature in features]
        self._given = {self._position(feature): value for feature, value in (held or {}).items()}
        if len({*self._free, *self._given}) < len(self._free) + len(self._given):
            raise ValueError("A feature can be on one axis or held, and not more than that.")
        #: The names of the features on the axes, and their values in the data.
        self.names = [self._all_names[i] for i in self._free]
        self.values = [self._numbers(i) for i in self._free]

    def _position(self, feature: Feature) -> int:
        names = self._all_names
        if isinstance(feature, str) and feature in names:
            return names.index(feature)
        if isinstance(feature, numbers.Integral) and -len(names) <= int(feature) < len(names):
            return int(feature) % len(names)
        some = ", ".join(map(repr, names[:10])) + ", ..." * (len(names) > 10)
        raise ValueError(f"X has no feature {feature!r}. It has {len(names)}: {some}.")

    def _column(self, i: int) -> Array:
        X = self._X
        if self._is_frame:
            return X[X.columns[i]].to_numpy()
        return X[:, [i]].toarray()[:, 0] if sparse.issparse(X) else X[:, i]

    def _numbers(self, i: int) -> Array:
        try:
            values = self._column(i).astype(np.float64)
        except (TypeError, ValueError) as error:
            name = self._all_names[i]
            raise ValueError(f"Feature {name!r} is not numeric, so cannot be an axis.") from error
        if not np.isfinite(values).any():
            raise ValueError(f"Feature {self._all_names[i]!r} has no finite value.")
        return values

    def span(self, axis: int, limits: Range | None, margin: float) -> tuple[Range, Range]:
        """Return the range to show along an axis, and the part of it to ask the model about."""
        if limits is not None:
            if np.shape(limits) != (2,) or not -np.inf < limits[0] < limits[1] < np.inf:
                raise ValueError(f"Limits must be finite (low, high) pairs; got {limits!r}.")
            return limits, limits
        values = self.values[axis][np.isfinite(self.values[axis])]
        low, high = float(values.min()), float(values.max())
        pad = margin * (high - low) if high > low else max(0.5, abs(low) / 20)
        # Some models take nothing negative (chi2), or nothing outside [0, 1] (sobolev).
        floor = 0 if low >= 0 else -np.inf
        ceiling = 1 if low >= 0 and high <= 1 else np.inf
        start, stop = max(low - pad, floor), min(high + pad, ceiling)
        return (min(start, low - pad / 3), max(stop, high + pad / 3)), (start, stop)

    def evaluate(self, method: Callable[[Any], Any], *coordinates: Array) -> Array:
        """Call a model's method on the rows with these values along the axes, a block at a time."""
        X, width = self._X, len(self._all_names)
        base: list[Any] = [0.0] * width
        # A sparse column that is mostly empty has a median of zero.
        filled = 2 * np.diff(X.indptr) >= self.n_rows if sparse.issparse(X) else [True] * width
        for i in {*np.flatnonzero(filled).tolist()} - {*self._free, *self._given}:
            base[i] = _typical(self._column(i))
        for i, value in self._given.items():
            base[i] = value
        points = np.column_stack([np.ravel(values) for values in coordinates])
        blocks = spans(len(points), CHUNK_ENTRIES / width)
        return np.concatenate([np.asarray(method(self._rows(base, points[b]))) for b in blocks])

    def _rows(self, base: list[Any], points: Array) -> Any:
        X = self._X
        if self._is_frame:
            columns = [np.full(len(points), value) for value in base]
            for i, values in zip(self._free, points.T, strict=True):
                columns[i] = values
            return type(X)(dict(zip(X.columns, columns, strict=True)))
        rows = np.tile(np.array(base, object if X.dtype.kind in "OU" else float), (len(points), 1))
        rows[:, self._free] = points
        return type(X)(rows) if sparse.issparse(X) else rows

    def check_targets(self, y: Any) -> Array:
        """Return y with a column for each target."""
        y = np.asarray(y)
        if y.ndim not in (1, 2) or len(y) != self.n_rows:
            raise ValueError(f"y has shape {y.shape}, but X has {self.n_rows} rows.")
        return y.reshape(self.n_rows, -1)


def spaced(span: Range, resolution: int) -> Array:
    check_scalar(resolution, "resolution", numbers.Integral, min_val=2)
    return np.linspace(*span, resolution)
