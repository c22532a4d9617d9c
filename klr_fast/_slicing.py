"""Cutting rows into pieces of bounded size and duration."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast._typing import Array, Matrix

#: Entries in a temporary block: 4 MB in float64, which stays in the last-level cache.
CHUNK_ENTRIES = 2**19
#: Multiply-adds in one compiled call. Python cannot see Ctrl-C until it returns, in under 0.3 s.
CALL_WORK = 4e9


def spans(n: int, step: float) -> list[slice]:
    """Cut range(n) into slices of `step` rows, or of one if that is less."""
    size = max(1, int(step))
    return [slice(start, min(n, start + size)) for start in range(0, n, size)]


def take(X: Matrix, rows: slice) -> Matrix:
    """X[rows], without the copy that a sparse matrix would make of all its rows."""
    return X if rows.stop - rows.start == X.shape[0] else X[rows]


def count_rows(data: Any) -> int:
    """Count the rows of an array, a frame or a sequence."""
    return data.shape[0] if hasattr(data, "shape") else len(data)


def take_rows(data: Any, positions: Array) -> Any:
    """Return some rows of an array, a frame or a sequence, in the same kind of container."""
    if hasattr(data, "iloc"):
        return data.iloc[positions]
    return data[positions] if hasattr(data, "shape") else [data[i] for i in positions]


def each_row(data: Any) -> list[Any]:
    """Split an array, a frame or a sequence into single rows. A sparse row keeps two dimensions."""
    if sparse.issparse(data):
        return [data[[i]] for i in range(data.shape[0])]
    if hasattr(data, "iloc"):
        return [data.iloc[i] for i in range(len(data))]
    return data.rows(named=True) if hasattr(data, "columns") else list(data)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """Join dense or sparse sets of rows."""
    if len(parts) == 1:
        return parts[0]
    return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.vstack(parts)


def side_by_side(parts: Sequence[Array]) -> Array:
    """Join arrays along their last axis, without copying a single one."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def row_width(X: Matrix) -> float:
    """Stored entries in an average row."""
    return max(1.0, X.nnz / max(1, X.shape[0])) if sparse.issparse(X) else X.shape[1]


def row_bytes(X: Matrix, itemsize: int | None = None) -> float:
    """What a copy of an average row takes, with entries of this size or of X's own."""
    index = X.indices.itemsize if sparse.issparse(X) else 0
    return row_width(X) * ((itemsize or X.dtype.itemsize) + index)
