"""Sums, products and multiples of kernels, combined a tile at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import FLOAT64, Kernel, check_finite
from klr_fast._kernels.compiled import CompiledKernel
from klr_fast._primitives.spec import Operation
from klr_fast._slicing import CALL_WORK, CHUNK_ENTRIES, row_width, spans, take
from klr_fast._typing import Array, Matrix

Terms = tuple[tuple[float, Kernel], ...]

# A square tile of this side is still in the cache when it is combined, and the calls cost little.
_SIDE = 512


def _tiles(X: Matrix, Y: Matrix) -> tuple[list[tuple[slice, slice]], int]:
    """Cut K(X, Y) into tiles; return their rows and columns, and the entries in the largest."""
    n, m = X.shape[0], Y.shape[0]
    most = CHUNK_ENTRIES / max(row_width(X), row_width(Y))  # the parts convert a tile's rows
    width = max(1, int(min(m, most, max(_SIDE, _SIDE**2 / max(1, n)))))
    height = max(1, int(min(n, most, _SIDE**2 / width)))
    return list(product(spans(n, height), spans(m, width))), height * width


@dataclass(frozen=True)
class CompositeKernel(Kernel):
    """The sum or the product of weighted kernels.

    Its points are the rows as they are, and each part converts what it needs of them for one tile.
    It computes in float64 only, since the audit of a float32 fit assumes values in [0, 1] that
    have been through one formula.
    """

    operation: Operation
    terms: Terms

    @property
    def trusted(self) -> bool:  # type: ignore[override]
        return all(part.trusted for _, part in self.terms)

    def _map(self, change: Callable[[Kernel], Kernel]) -> Kernel:
        return replace(self, terms=tuple((weight, change(part)) for weight, part in self.terms))

    def for_fit(self, X: Matrix, dtype: np.dtype) -> tuple[Kernel, Kernel]:
        def prepared(part: Kernel) -> Kernel:
            of_rows, of_points = part.for_fit(X, dtype)
            if isinstance(of_rows, CompiledKernel) and isinstance(of_points, CompiledKernel):
                return replace(of_rows, spec=of_points.spec)
            return of_points

        return self, self._map(prepared)

    def near(self, X: Matrix, Y: Matrix) -> Kernel:
        return self._map(lambda part: part.near(X, Y))

    def is_ready(self, X: Matrix, dtype: np.dtype) -> bool:
        """Callers must leave room for a copy of the rows unless no part makes one."""
        return all(part.is_ready(X, dtype) for _, part in self.terms)

    def cost(self, X: Matrix) -> float:
        return sum(part.cost(X) for _, part in self.terms)

    def diagonal(self, X: Matrix) -> Array:
        values = np.full(X.shape[0], float(self.operation == "multiply"))
        for weight, part in self.terms:
            primitives.combine(self.operation, weight, part.diagonal(X)[None], values[None])
        return check_finite(values)

    def rows_per_step(self, X: Matrix, Y: Matrix, dtype: np.dtype) -> float:
        by_memory = max(_SIDE, CHUNK_ENTRIES / Y.shape[0])
        by_time = CALL_WORK / (Y.shape[0] * self.cost(X))
        return min(by_memory, by_time, CHUNK_ENTRIES / row_width(X))

    def fill(self, X: Matrix, Y: Matrix, out: Array) -> None:
        tiles, size = _tiles(X, Y)
        scratch = np.empty(size)
        for rows, columns in tiles:
            self._fill_tile(take(X, rows), take(Y, columns), out[rows, columns], scratch)

    def _fill_tile(self, X: Matrix, Y: Matrix, out: Array, scratch: Array) -> None:
        values = scratch[: out.size].reshape(out.shape)
        for number, (weight, part) in enumerate(self.terms):
            in_place = number == 0 and weight == 1
            part.fill(part.points(X), part.points(Y), out if in_place else values)
            if not in_place:
                primitives.combine(self.operation if number else "assign", weight, values, out)

    def products(
        self, X: Matrix, Y: Matrix, U: Array | None, V: Array | None
    ) -> tuple[Array, Array]:
        if self.operation == "multiply":
            return self._products_by_tiles(X, Y, U, V)
        # Products with a sum are the sums of the parts' own, which hold no kernel values.
        lefts = rights = np.zeros((), FLOAT64)
        for weight, part in self.terms:
            left, right = part.products(part.points(X), part.points(Y), U, V)
            lefts, rights = lefts + weight * left, rights + weight * right
        return lefts, rights

    def _products_by_tiles(
        self, X: Matrix, Y: Matrix, U: Array | None, V: Array | None
    ) -> tuple[Array, Array]:
        k = max(len(M) for M in (U, V) if M is not None)
        lefts = np.zeros((k, Y.shape[0] * (U is not None)))
        rights = np.zeros((k, X.shape[0] * (V is not None)))
        tiles, size = _tiles(X, Y)
        memory, scratch = np.empty((2, size))
        for rows, columns in tiles:
            P, Q = take(X, rows), take(Y, columns)
            K = memory[: P.shape[0] * Q.shape[0]].reshape(P.shape[0], Q.shape[0])
            self._fill_tile(P, Q, K, scratch)
            left, right = primitives.products(
                [K], None if U is None else U[:, rows], None if V is None else V[:, columns]
            )
            lefts[:, columns] += left
            rights[:, rows] += right
        return lefts, rights


def _terms(operation: Operation, kernel: Kernel) -> Terms:
    """Split a kernel into terms of this operation, since each level of nesting holds a tile."""
    if isinstance(kernel, CompositeKernel) and (
        kernel.operation == operation or len(kernel.terms) == 1
    ):
        return kernel.terms
    return ((1.0, kernel),)


def join(operation: Operation, left: Kernel, right: Kernel) -> Kernel:
    """Add or multiply two kernels."""
    return CompositeKernel(operation, _terms(operation, left) + _terms(operation, right))


def multiple(factor: float, kernel: Kernel) -> Kernel:
    """Multiply a kernel by a positive number."""
    terms = tuple((factor * weight, part) for weight, part in _terms("add", kernel))
    return CompositeKernel("add", terms)
