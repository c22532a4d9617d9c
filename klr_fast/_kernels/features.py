"""What a kernel's `columns` and `gamma` mean for the features of some data."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from klr_fast._checks import check_real, order_by_name
from klr_fast._typing import Array


def check_gamma_text(gamma: Any) -> None:
    if isinstance(gamma, str) and gamma not in ("scale", "auto"):
        raise ValueError(f"gamma must be 'scale', 'auto' or a number; got {gamma!r}.")


def _check_gamma(gamma: Any, count: int, names: list[Any] | None) -> float | Array:
    """Return a number, or one for each feature, in the order of `names` if gamma has names too."""
    if isinstance(gamma, numbers.Real):
        return check_real(gamma, "gamma", 0, 1e300)
    if np.asarray(gamma).dtype.kind not in "fiub":
        raise TypeError(f"gamma must be a number, or one for each feature; got {gamma!r}.")
    values = np.array(gamma, dtype=np.float64)
    if values.ndim == 0:
        return check_real(float(values), "gamma", 0, 1e300)
    if values.shape != (count,) or not np.all((values >= 0) & np.isfinite(values)):
        raise ValueError(
            f"gamma must be one number or {count}, one for each feature of the kernel, all finite "
            f"and not negative; got {gamma!r}."
        )
    return values[order_by_name(gamma, names, "gamma")]


@dataclass(frozen=True)
class Features:
    """The columns of the data on which a kernel is to run."""

    count: int
    names: list[Any] | None
    #: Returns the standard deviation of the entries in some columns, or in all for None.
    spread: Callable[[Array | None], float]
    #: The gamma of the kernels that have none of their own.
    gamma: Any = None

    def resolve_gamma(self, own: Any, columns: Array | None) -> float | Array:
        """Return the gamma of a kernel on these columns as a number, or as one for each."""
        gamma = self.gamma if own is None else own
        count = self.count if columns is None else len(columns)
        if gamma is None or isinstance(gamma, str):
            check_gamma_text(gamma)
            spread = self.spread(columns) if gamma == "scale" else 1
            return 1 / (count * spread**2) if spread else 1.0
        if columns is None:
            return _check_gamma(gamma, count, self.names)
        if own is None:  # an estimator's gamma has a value for every column of the data
            values = _check_gamma(gamma, self.count, self.names)
            return values[columns] if isinstance(values, np.ndarray) else values
        return _check_gamma(gamma, count, self.names and [self.names[i] for i in columns])

    def positions(self, columns: Any) -> Array | None:
        """Return the positions of the chosen columns, or None if those are all, in order."""
        if columns is None:
            return None
        chosen = self._slice(columns) if isinstance(columns, slice) else self._list(columns)
        if not len(chosen):
            raise ValueError(f"columns={columns!r} selects none of the {self.count} columns of X.")
        if len(np.unique(chosen)) < len(chosen):
            raise ValueError(f"columns={columns!r} selects a column twice.")
        return None if np.array_equal(chosen, np.arange(self.count)) else chosen

    def _slice(self, columns: slice) -> Array:
        start, stop = columns.start, columns.stop
        start = self._position(start) if isinstance(start, str) else start
        # As in pandas, a slice of names includes its end.
        backwards = isinstance(columns.step, numbers.Integral) and int(columns.step) < 0
        if isinstance(stop, str):
            stop = self._position(stop) + (-1 - self.count if backwards else 1)
        return np.arange(self.count)[start : stop : columns.step].copy()

    def _list(self, columns: Any) -> Array:
        items = np.atleast_1d(np.asarray(columns, dtype=object))
        if len(items) and all(isinstance(item, bool | np.bool_) for item in items):
            if len(items) != self.count:
                raise ValueError(
                    f"columns is a mask of length {len(items)}, but X has {self.count} columns."
                )
            return np.flatnonzero(items[order_by_name(columns, self.names, "columns")])
        return np.array([self._position(item) for item in items], dtype=np.intp)

    def _position(self, column: Any) -> int:
        if isinstance(column, str):
            if self.names is None:
                raise ValueError(f"columns has the name {column!r}, but X is not a frame.")
            if (count := self.names.count(column)) != 1:
                raise ValueError(f"X has {count or 'no'} columns named {column!r}.")
            return self.names.index(column)
        if isinstance(column, bool) or not isinstance(column, numbers.Integral):
            raise TypeError(f"columns must be positions, names, a slice or a mask; got {column!r}.")
        if not -self.count <= int(column) < self.count:
            raise ValueError(f"columns has the position {column}, but X has {self.count} columns.")
        return int(column) % self.count
