"""Compiled kernels between sparse rows, with no more than a bounded tile ever dense."""

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import manhattan_distances
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from klr_fast import _primitives as primitives
from klr_fast._primitives import Spec
from klr_fast._slicing import CHUNK_ENTRIES, row_width, spans, take
from klr_fast._typing import Array, Matrix

# A sparse product spends this many dense multiply-adds on each entry of its result, so dense
# tiles are the faster way up to about as many features.
_SPARSE_COST = 512


def _by_dense_tiles(spec: Spec, X: Matrix) -> bool:
    # Every feature changes a Sobolev kernel, zero or not.
    return spec.reduction == "sobolev" or X.shape[1] <= max(_SPARSE_COST, 20 * row_width(X))


def cost(spec: Spec, X: Matrix) -> float:
    """Rough multiply-adds for one value."""
    if _by_dense_tiles(spec, X):
        return 2 * X.shape[1] + 100
    return _SPARSE_COST + (400 if spec.reduction == "manhattan" else 20) * row_width(X)


def _dense(X: Matrix, dtype: np.dtype) -> Array:
    return np.ascontiguousarray(X.toarray() if sparse.issparse(X) else X, dtype)


def _squared_distances(X: Matrix, Y: Matrix) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        norms = np.add.outer(row_norms(X, squared=True), row_norms(Y, squared=True))
        D = norms - 2 * safe_sparse_dot(X, Y.T, dense_output=True)
        # As in the compiled tiles, pairs that overflowed or lost over 10 bits are redone.
        i, j = np.nonzero(~(norms <= 1024 * D))
    for some in spans(len(i), CHUNK_ENTRIES / (row_width(X) + row_width(Y))):
        D[i[some], j[some]] = row_norms(X[i[some]] - Y[j[some]], squared=True)
    return D


def _with_narrow_indices(X: Matrix) -> Matrix:
    """Copy for manhattan_distances, which sorts in place and takes only 32-bit indices."""
    return sparse.csr_array((X.data.copy(), X.indices.astype("i4"), X.indptr.astype("i4")), X.shape)


def fill(spec: Spec, X: Matrix, Y: Matrix, out: Array) -> None:
    """Write K(X, Y) into `out`; one of X and Y may be dense."""
    if _by_dense_tiles(spec, X if sparse.issparse(X) else Y):
        step = CHUNK_ENTRIES / X.shape[1]
        for columns in spans(Y.shape[0], step):
            Q = _dense(take(Y, columns), out.dtype)
            for rows in spans(X.shape[0], step):
                primitives.gram(spec, _dense(take(X, rows), out.dtype), Q, out[rows, columns])
        return
    X, Y = sparse.csr_array(X, dtype=np.float64), sparse.csr_array(Y, dtype=np.float64)
    if spec.reduction == "dot":
        reduced = safe_sparse_dot(X, Y.T, dense_output=True)
    elif spec.reduction == "sqeuclidean":
        reduced = _squared_distances(X, Y)
    else:
        reduced = manhattan_distances(_with_narrow_indices(X), _with_narrow_indices(Y))
    values = np.empty(out.shape)
    primitives.finish(spec, np.ascontiguousarray(reduced), values)
    out[:] = values
