"""Dask arrays as training data and as rows to predict. Only summaries leave the workers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from klr_fast._estimators.table import Encoder, Table
from klr_fast._memory import budget
from klr_fast._primitives import own_cores
from klr_fast._solver.block import Block, new_block
from klr_fast._solver.rows import Rows, add_up
from klr_fast._typing import Array, Matrix

Part = tuple[Matrix, Array, Array]
# Results that one task adds up, so that no process receives those of all blocks.
_FAN_IN = 8


def _call(function: Callable[[Any], Any], item: Any) -> Any:
    with own_cores():
        return function(item)


def _with_args(function: Callable[..., Any], args: tuple[Any, ...], item: Any) -> Any:
    return function(item, *args)


def _tasks(items: Sequence[Any], function: Callable[..., Any], *args: Any) -> list[Any]:
    # As one node of the graph, the arguments are sent once, and outlive the worker that has them.
    shared = dask.delayed(partial(_with_args, function, args), traverse=False)
    return [dask.delayed(_call)(shared, item) for item in items]


class DaskRows(Rows):
    """Blocks held by Dask's scheduler, which remakes those of a worker that dies."""

    def __init__(self, blocks: Sequence[Any]) -> None:
        self.blocks = dask.persist(*blocks)

    def map(self, function: Callable[..., Block], *args: Any) -> Rows:
        return DaskRows(_tasks(self.blocks, function, *args))

    def each(self, function: Callable[..., Any], *args: Any) -> Iterator[Any]:
        return iter(dask.compute(*_tasks(self.blocks, function, *args)))

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        sums = _tasks(self.blocks, function, *args)
        while len(sums) > _FAN_IN:
            sums = [
                dask.delayed(add_up)(sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)
            ]
        return add_up(dask.compute(*sums))


def _as_array(X: Any, name: str) -> da.Array:
    if not isinstance(X, da.Array):
        raise TypeError(f"{name} must be a Dask array; call {name}.to_dask_array(lengths=True).")
    return X


def whole_rows(X: Any) -> da.Array:
    """Return X in chunks of whole rows."""
    if _as_array(X, "X").ndim != 2:
        raise ValueError(f"X must have two dimensions; got shape {X.shape}.")
    if np.isnan(X.shape[1]):
        X = X.copy().compute_chunk_sizes()
    return X.rechunk({1: -1})


def _with_sizes(X: da.Array) -> da.Array:
    return X.copy().compute_chunk_sizes() if np.isnan(X.size) else X


def _cut_like(X: da.Array, values: Any, name: str) -> list[Any]:
    if values is None or np.isscalar(values):
        return [values] * X.numblocks[0]
    lazy = dask.is_dask_collection(values)
    values = _with_sizes(_as_array(values, name)) if lazy else np.asarray(values)
    if len(values) != len(X):
        raise ValueError(f"{name} has {len(values)} rows, but X has {len(X)}.")
    chunks = (X.chunks[0], *values.shape[1:])
    values = values.rechunk(chunks) if lazy else da.from_array(values, chunks)
    return list(values.to_delayed().ravel())


def _spread(part: Part, function: Callable[..., Any], *args: Any) -> Any:
    return function(*part, *args)


def _target_shape(X: Matrix, y: Array, weight: Array) -> tuple[int, ...]:
    return y.shape[1:]


def _block(encode: Encoder, seed: int, start: int, part: Part) -> Block:
    return new_block(start, part[0], *encode(*part[1:]), seed)


class DaskTable(Table):
    """`check` validates one chunk of X, y and the weights, on its worker."""

    def __init__(self, X: Any, y: Any, weight: Any, check: Callable[..., Part]) -> None:
        X = _with_sizes(whole_rows(X))
        if not X.size or y is None:
            raise ValueError(f"Fitting needs rows, features and y; X has shape {X.shape}.")
        self.n_rows, self.n_features = X.shape
        self.row_width = self.n_features
        sizes = X.chunks[0]
        chunks = zip(
            X.to_delayed().ravel(),
            _cut_like(X, y, "y"),
            _cut_like(X, weight, "sample_weight"),
            strict=True,
        )
        parts = [dask.delayed(check)(*chunk) for chunk in chunks]
        self.parts = dask.persist(*(part for part, n in zip(parts, sizes, strict=True) if n))
        self.starts = [int(end - n) for end, n in zip(np.cumsum(sizes), sizes, strict=True) if n]
        self.target_shape = self.each(_target_shape)[0]

    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return list(dask.compute(*_tasks(self.parts, _spread, function, *args)))

    def rows(self, encode: Encoder, seed: int) -> Rows:
        make = dask.delayed(partial(_block, encode, seed))
        return DaskRows([make(*pair) for pair in zip(self.starts, self.parts, strict=True)])

    def memory(self, max_memory: object) -> float:
        """By default a third of the workers' memory: they start to spill at 60%."""
        if max_memory is not None or dask.config.get("scheduler", None) != "dask.distributed":
            return budget(max_memory)
        from distributed import default_client  # Dask's own threads work without it

        limits = default_client().run(_memory_limit).values()
        return sum(limits) / 3 if all(limits) else budget(None)


def _memory_limit(dask_worker: Any) -> int | None:
    return dask_worker.memory_manager.memory_limit


def _apply(function: Callable[[Any], Array], empty: Array, X: Matrix) -> Array:
    return function(X) if X.shape[0] else empty


def map_rows(function: Callable[[Any], Array], X: da.Array, sample: Array) -> da.Array:
    """Apply `function` lazily to each chunk of rows. `sample` is its result for one row."""
    return X.map_blocks(
        partial(_apply, function, sample[:0]),
        chunks=(X.chunks[0], *sample.shape[1:]),
        drop_axis=1 if sample.ndim == 1 else None,
        meta=sample[:0],
    )
