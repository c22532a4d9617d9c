"""Cutting rows into pieces of bounded size and duration."""

from collections.abc import Sequence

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
