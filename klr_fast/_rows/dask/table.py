"""Dask arrays as training data and as rows to predict. Only summaries leave the workers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from scipy import sparse

from klr_fast._resources.budget import parse_size
from klr_fast._rows.block import new_block
from klr_fast._rows.dask.cluster import (
    Worker,
    able_to_hold,
    assign,
    cut,
    find_client,
    find_workers,
    on,
    persist,
)
from klr_fast._rows.dask.rows import FAN_IN, DaskRows, tasks
from klr_fast._rows.dask.shard import Shard
from klr_fast._rows.rows import BLOCK_ROWS, Rows
from klr_fast._rows.table import Encoder, Table
from klr_fast._slicing import spans, take
from klr_fast._typing import Array, Matrix

Part = tuple[Matrix, Array, Array]
# The largest chunk to make, when joining columns or predicting. Small workers can hold several.
_CHUNK_BYTES = 2**26


def _as_array(X: Any, name: str) -> da.Array:
    if not isinstance(X, da.Array):
        raise TypeError(f"{name} must be a Dask array; call {name}.to_dask_array(lengths=True).")
    return X


def _lengths(n: int, step: float) -> list[int]:
    return [rows.stop - rows.start for rows in spans(n, step)] or [0]


def whole_rows(X: Any) -> da.Array:
    """Return X in chunks of whole rows."""
    if _as_array(X, "X").ndim != 2:
        raise ValueError(f"X must have two dimensions; got shape {X.shape}.")
    if np.isnan(X.shape[1]):
        X = X.copy().compute_chunk_sizes()
    if X.numblocks[1] == 1 or np.isnan(X.shape[0]):
        return X.rechunk({1: -1})
    # Joining columns must not make a chunk far larger than those that were given.
    entries = max(_CHUNK_BYTES / X.dtype.itemsize, max(X.chunks[0]) * max(X.chunks[1]))
    step = entries / max(1, X.shape[1])
    return X.rechunk((tuple(size for n in X.chunks[0] for size in _lengths(n, step)), -1))


def _with_sizes(X: da.Array) -> da.Array:
    return X.copy().compute_chunk_sizes() if np.isnan(X.size) else X


def _cut_like(X: da.Array, values: Any, name: str) -> list[Any]:
    if values is None or np.isscalar(values):
        return [values] * X.numblocks[0]
    lazy = dask.is_dask_collection(values)
    if lazy:
        values = _with_sizes(_as_array(values, name))
    elif not np.ma.isMaskedArray(values):  # a mask must reach the check of each chunk
        values = np.asarray(values)
    if len(values) != len(X):
        raise ValueError(f"{name} has {len(values)} rows, but X has {len(X)}.")
    chunks = (X.chunks[0], *values.shape[1:])
    values = values.rechunk(chunks) if lazy else da.from_array(values, chunks, asarray=False)
    return list(values.to_delayed().ravel())


def _spread(part: Part, function: Callable[..., Any], *args: Any) -> Any:
    return function(*part, *args)


def _target_shape(X: Matrix, y: Array, weight: Array) -> tuple[int, ...]:
    return y.shape[1:]


def _slice(chunk: Any, rows: slice) -> Any:
    return chunk.tocsr()[rows] if sparse.issparse(chunk) else chunk[rows]


@dataclass(frozen=True)
class _View:
    """Some rows of a chunk. Dask does not look inside, so it does not count them a second time."""

    X: Any


def _view(X: Any, rows: slice) -> _View:
    return _View(_slice(X, rows))


def _piece(
    check: Callable[..., Part], rows: slice, copy: bool, view: _View, y: Any, weight: Any
) -> Part:
    y, weight = (_slice(v, rows).copy() if np.ndim(v) else v for v in (y, weight))
    return check(view.X.copy() if copy else view.X, y, weight)


def _shard(encode: Encoder, seed: int, start: int, part: Part) -> Shard:
    X, y, weight = part
    return Shard(
        [
            new_block(start + rows.start, take(X, rows), *encode(y[rows], weight[rows]), seed)
            for rows in spans(len(weight), BLOCK_ROWS)
        ]
    )


class DaskTable(Table):
    """`check` validates one chunk of X, y and the weights, on its worker."""

    def __init__(self, X: Any, y: Any, weight: Any, check: Callable[..., Part]) -> None:
        X = _with_sizes(whole_rows(X))
        if not X.size or y is None:
            raise ValueError(f"Fitting needs rows, features and y; X has shape {X.shape}.")
        self.n_rows, self.n_features = X.shape
        self.row_width = self.n_features
        self.client = find_client(X)
        self.workers = find_workers(self.client)
        columns = (
            X.to_delayed().ravel(),
            _cut_like(X, y, "y"),
            _cut_like(X, weight, "sample_weight"),
        )
        chunks = [
            chunk for chunk, n in zip(zip(*columns, strict=True), X.chunks[0], strict=True) if n
        ]
        self.sizes = [n for n in X.chunks[0] if n]
        self.homes: list[Worker | None] = [None] * len(chunks)
        if self.client:
            parts = self._place(chunks, check, X.shape[1] * X.dtype.itemsize)
        else:
            parts = [dask.delayed(check)(*chunk) for chunk in chunks]
        self.parts = persist(self.client, parts)
        self.target_shape = self.each(_target_shape)[0]

    def _place(self, chunks: list[Any], check: Callable[..., Part], row_bytes: int) -> list[Any]:
        """Cut and move the chunks, so that each worker checks rows in proportion to its memory."""
        from distributed import wait  # Dask's own threads work without it

        able = able_to_hold(max(self.sizes) * row_bytes, self.workers)
        lazy = [item for chunk in chunks for item in chunk if dask.is_dask_collection(item)]
        started = persist(self.client, lazy, () if able == self.workers else able)
        by_key = {item.key: item for item in started}
        chunks = [[by_key[v.key] if dask.is_dask_collection(v) else v for v in c] for c in chunks]
        with self.client.as_current():
            wait(started)
        # A cluster that scales with its load may have had no worker until now.
        self.workers = self.workers or find_workers(self.client)
        if not self.workers:
            return [dask.delayed(check)(*chunk) for chunk in chunks]
        known = {worker.address: worker for worker in self.workers}
        where = self.client.who_has(self.client.futures_of(started))
        held_at = [where.get(X.key, ()) for X, _, _ in chunks]
        holders = [next((known[a] for a in addresses if a in known), None) for addresses in held_at]
        cuts = cut(self.sizes, self.workers)
        pieces = [(i, rows) for i, slices in enumerate(cuts) for rows in slices]
        sizes = [rows.stop - rows.start for _, rows in pieces]
        homes = assign(sizes, [holders[i] for i, _ in pieces], self.workers)
        n_kept = [0] * len(cuts)
        for (i, _), size, home in zip(pieces, sizes, homes, strict=True):
            n_kept[i] += size * (home == holders[i])
        parts = []
        for (i, rows), home in zip(pieces, homes, strict=True):
            task, (X, y, weight) = check, chunks[i]
            if len(cuts[i]) > 1:
                # Cutting where the chunk is held sends each piece alone, and never the whole.
                with on(*held_at[i]):
                    X = dask.delayed(_view)(X, rows)
                # A view that stays would keep the whole chunk in memory, even if Dask spilled it.
                copy = home == holders[i] and n_kept[i] <= self.sizes[i] / 2
                task = partial(_piece, check, rows, copy)
            with on(home):
                parts.append(dask.delayed(task)(X, y, weight))
        self.sizes, self.homes = sizes, list(homes)
        return parts

    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return list(dask.compute(*tasks(self.parts, self.homes, _spread, function, *args)))

    def rows(self, encode: Encoder, seed: int) -> Rows:
        make, shards = dask.delayed(partial(_shard, encode, seed)), []
        starts = accumulate(self.sizes[:-1], initial=0)
        for start, part, home in zip(starts, self.parts, self.homes, strict=True):
            with on(home):
                shards.append(make(start, part))
        shards = list(persist(self.client, shards))
        return DaskRows(self.client, self.workers, shards, self.sizes, self.homes)

    def largest_sum(self, task_bytes: float) -> float:
        # A task holds its sum, a term and the new sum, and another task may be adding others while
        # as many wait.
        able = [worker for worker in self.workers if worker.room >= task_bytes]
        return min((w.portion / (2 * FAN_IN + 3 * w.n_threads) for w in able), default=np.inf)

    def memory(self, max_memory: object) -> float:
        """By default a third of the workers' memory, and never more than they have room for."""
        if not self.workers:
            return super().memory(max_memory)
        if limit := parse_size(max_memory):
            return min(limit, sum(worker.room for worker in self.workers))
        return sum(min(max(w.portion, w.limit / 10), 0.75 * w.room) for w in self.workers)


def _apply(function: Callable[[Any], Array], empty: Array, X: Matrix) -> Array:
    return function(X) if X.shape[0] else empty


def _apply_to(apply: Callable[[Any], Array], rows: slice, X: Matrix) -> Array:
    return apply(_slice(X, rows))


def map_rows(function: Callable[[Any], Array], X: da.Array, sample: Array) -> da.Array:
    """Apply `function` lazily to each chunk of rows. `sample` is its result for one row."""
    apply, step = partial(_apply, function, sample[:0]), _CHUNK_BYTES / max(1, sample.nbytes)
    if np.isnan(X.shape[0]) or max(X.chunks[0]) <= step:
        return X.map_blocks(
            apply,
            chunks=(X.chunks[0], *sample.shape[1:]),
            drop_axis=1 if sample.ndim == 1 else None,
            meta=sample[:0],
        )
    # A result can be far larger than its rows. Rechunking those would copy them, so each task
    # takes a view.
    name = f"predict-{tokenize(X, apply)}"
    cuts = [(i, s) for i, n in enumerate(X.chunks[0]) for s in spans(n, step) or [slice(0, 0)]]
    layer: dict[Any, Any] = {
        (name, number, 0)[: 1 + sample.ndim]: (partial(_apply_to, apply, rows), (X.name, i, 0))
        for number, (i, rows) in enumerate(cuts)
    }
    chunks = (tuple(rows.stop - rows.start for _, rows in cuts), *((n,) for n in sample.shape[1:]))
    graph = HighLevelGraph.from_collections(name, layer, [X])  # type: ignore[list-item]
    return da.Array(graph, name, chunks, meta=sample[:0])
