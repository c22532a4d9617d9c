"""A basis that grows: by pivots, and by the directions that passes find."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import FLOAT64, Kernel
from klr_fast._losses import Loss
from klr_fast._rows import sweeps
from klr_fast._rows.block import Block
from klr_fast._rows.rows import Rows
from klr_fast._rows.sources import Landmarks
from klr_fast._slicing import spans, stack
from klr_fast._solver import accuracy, tuning
from klr_fast._solver.basis import pivots
from klr_fast._solver.basis.basis import Basis
from klr_fast._solver.plan.memory import MemoryPlan
from klr_fast._typing import Array, Matrix


class Outside(NamedTuple):
    """What became of the part of some functions that lay outside the basis."""

    #: Half its squared norm, and the values of the directions that were added for it.
    gap: float
    values: Array
    #: The values of what was too small to be added, in float64; None if nothing was.
    leftover: Array | None


class GrowingBasis(Basis):
    """The functions of a pivoted Cholesky factorisation, followed by directions.

    A direction is a combination of kernel columns, less the pivots' part of it.
    """

    def __init__(
        self, rows: Rows, n_rows: int, kernel: Kernel, dtype: np.dtype, memory: MemoryPlan
    ) -> None:
        super().__init__(rows.map(pivots.with_diagonal, kernel, dtype), n_rows, 0)
        self.kernel, self.dtype, self.memory = kernel, dtype, memory
        self.scale = max(self.rows.each(_largest_diagonal))
        #: The pivots' positions, their rows, and the Cholesky factor of their kernel matrix.
        self.positions = np.zeros(0, np.intp)
        self.landmarks: Matrix = None
        self.factor = np.zeros((0, 0))
        #: Relative error of the kernel's values: the precision, or the most by which they have been
        #: seen to depart from a symmetric, positive semi-definite matrix.
        self.noise = float(np.finfo(dtype).eps)
        self.floor = accuracy.LEAST_PIVOT[dtype.itemsize]
        #: Row coefficients whose part outside the basis belongs to the model; see `Block.offset`.
        self.remainder: Array | None = None
        self.remainder_penalty = 0.0
        self._panel_bytes = 0
        self._history: list[tuple[int, float]] = []
        self._measure()

    @property
    def n_pivots(self) -> int:
        return len(self.positions)

    @property
    def n_directions(self) -> int:
        return self.size - self.n_pivots

    @property
    def has_room(self) -> bool:
        """Whether memory allows another batch. Pivots that are not stored need float64."""
        return not self.is_float32 or self.can_store(tuning.BATCH)

    @property
    def indefinite(self) -> bool:
        """Whether the kernel has proved too far from a valid one to go on with."""
        return self.noise > accuracy.MOST_NOISE

    @property
    def complete(self) -> bool:
        """Whether the pivots explain all that the kernel's values can tell."""
        return self.largest_residual <= self.floor or self.indefinite

    @property
    def decay(self) -> float:
        """The power of the number of pivots by which the residual diagonal has lately fallen."""
        r, now = self._history[-1]
        before, then = next(item for item in reversed(self._history) if item[0] <= r / 1.5)
        if not (now > 0 and then > 0):
            return 0.0
        # From no pivots at all, the first eight or so explain little more than a constant would.
        return max(0.0, np.log(then / now) / np.log(max(r, 16) / max(before, 8)))

    def expected_growth(self, k: int) -> int:
        return 8 * k + 24

    def _bytes_of(self, count: int) -> int:
        return primitives.allocated_bytes(self.n_rows * count * self.dtype.itemsize)

    def can_store(self, count: int) -> bool:
        """Whether the values of `count` more pivots fit in memory."""
        room = self.memory.panel_bytes - self._panel_bytes
        return self.inverse_factor is None and self._bytes_of(count) <= room

    def _measure(self) -> None:
        largest, least, total = zip(*self.rows.each(pivots.residual_diagonal), strict=True)
        self.largest_residual, self.mean_residual = max(largest), sum(total) / self.n_rows
        self._history.append((self.n_pivots, self.mean_residual))
        if not self.kernel.trusted and -min(least) > 10 * accuracy.MOST_NOISE:
            self.noise = max(self.noise, -min(least))

    def add_pivots(self, n_pivots: int, loss: Loss | None, floor: float = 0.0) -> None:
        """Add a batch towards `n_pivots`, favouring rows where `loss` is curved, if it is given.

        No pivot is smaller than `floor`.
        """
        assert self.size == self.n_pivots
        whole = self.n_rows <= min(n_pivots, tuning.FEW_ROWS) and not self.size
        count = self.n_rows if whole else min(tuning.BATCH, n_pivots - self.n_pivots)
        n_drawn = count + count // 2 + 16
        drawn = self.rows.each(
            pivots.propose, n_drawn, self.largest_residual, self.floor, loss, self.inverse_factor
        )
        if not self._add_among(pivots.best_of(list(drawn), n_drawn), count, floor, whole):
            self.floor *= 2  # what seemed to be left was rounding error

    def adopt_pivots(self, positions: Array) -> None:
        """Take the pivots of another basis on the same rows."""
        for batch in spans(len(positions), tuning.BATCH):
            count = batch.stop - batch.start
            offered = self.rows.each(pivots.nominate, positions[batch], self.inverse_factor)
            self._add_among(pivots.best_of(list(offered), count), count, 0.0, whole=True)

    def _add_among(self, pool: pivots.Candidates, count: int, floor: float, whole: bool) -> bool:
        """Make pivots of up to `count` of the candidates, and return whether any would serve."""
        chosen, corner, noise = pivots.choose(
            self.kernel, pool.X, pool.values, count, max(floor, self.floor), whole
        )
        self.noise, self.floor = max(self.noise, noise), max(self.floor, 10 * noise)
        if self.indefinite or not len(chosen):
            return False
        self._extend(pool.positions[chosen], pool.X[chosen], pool.values[chosen], corner)
        return True

    def _extend(self, positions: Array, X: Matrix, values: Array, corner: Array) -> None:
        old, new = self.n_pivots, self.n_pivots + len(positions)
        factor = np.zeros((new, new))
        factor[:old, :old], factor[old:, :old], factor[old:, old:] = self.factor, values, corner
        self.factor, self.size = factor, new
        self.positions = np.concatenate([self.positions, positions])
        self.landmarks = stack([self.landmarks, X]) if old else X
        if self.can_store(new - old):
            self._panel_bytes += self._bytes_of(new - old)
            inverse_factor = inverse_transpose(corner)
            M = np.vstack([-values.T @ inverse_factor, inverse_factor])
            points = self.kernel.points(X, self.dtype)
            self.update(pivots.with_stored_batch, self.kernel, points, positions, M, self.dtype)
        else:
            self.inverse_factor = inverse_transpose(factor)
            self.entry_cost = primitives.READ_COST + self.kernel.cost(X)
            source = Landmarks(self.kernel, self.kernel.points(self.landmarks))
            self.update(
                pivots.with_recomputed_batch, source, positions, self.inverse_factor[:, old:]
            )
        self._measure()

    def direction_coef(self, W: Array) -> Array:
        """Return the dual coefficients of the part of the functions W that is in the directions."""
        if self.size == self.n_pivots:
            return np.zeros((len(W), self.n_rows))
        return self.rows.joined(_combine_coef, W[:, self.n_pivots :])

    def for_pass(self, U: Array) -> Array:
        """Round row coefficients for a pass, and drop those that the pivots account for."""
        U = U.astype(self.dtype)
        U[:, self.positions] = 0
        return U

    def split(self, U: Array, UK: Array) -> tuple[Array, Array]:
        """Return the coefficients of the functions U @ K in the basis, and the rest's values."""
        Z = self.project(U)
        R = self.values(-Z)
        R += UK
        return Z, R

    def add_directions(self, U: Array, UK: Array) -> Outside:
        """Add the part of the functions U @ K that lies outside the basis."""
        (Z, R), U = self.split(U, UK), U.astype(FLOAT64)
        gram = U @ R.T
        # For unit rows of U, errors in `gram` are about those of the kernel's values.
        lengths = np.sqrt(np.einsum("ci,ci->c", U, U)) + 1e-150
        sizes, rotation = np.linalg.eigh((gram + gram.T) / np.outer(2 * lengths, lengths))
        if not self.kernel.trusted and sizes[0] < 0:
            self.noise = max(self.noise, -sizes[0] / self.scale)
        kept = sizes > accuracy.LEAST_DIRECTION_UNITS * self.noise * self.scale
        rotation = rotation[:, kept] / np.outer(lengths, np.sqrt(sizes[kept]))
        if kept.any() and sizes[kept][0] < accuracy.CLEANED_UNITS * self.noise * self.scale:
            self._clean(R)
        values = R.T @ rotation
        leftover = None if kept.all() or self.dtype != FLOAT64 else R - U @ values @ values.T
        if kept.any():
            U -= self.direction_coef(Z)
            self.update(_with_directions, values, U.T @ rotation)
            self.size += values.shape[1]
        return Outside(float(np.abs(gram.diagonal()).sum()) / 2, values, leftover)

    def _clean(self, R: Array) -> None:
        """Remove the rounding errors of new functions' values that the gradient would feel most.

        The gradient sums the values against the weighted residuals. Those are nearly a combination
        of the pivots' rows and the directions' coefficients, against which exact values would sum
        to zero.
        """
        R[:, self.positions] = 0
        if self.n_directions:
            R -= self.rows.joined(_combine_values, self.rows.sum(_onto_coef, R))

    def drop_directions(self) -> None:
        self.update(_without_directions)
        self.size = self.n_pivots

    def dual_point(self) -> Array:
        """Return G / C at the rows' current scores."""
        return self.rows.joined(sweeps.dual_point)

    def set_remainder(self, U: Array | None, R: Array | None) -> None:
        """Make the part of U @ K outside the basis, whose values are R, a part of every model."""
        self.remainder = U
        self.remainder_penalty = 0.0 if U is None or R is None else float(np.vdot(U, R)) / 2
        self.update(sweeps.with_offset, R)

    def interpolate(self, values: Array) -> Array:
        """Return the coefficients of the pivot functions that take `values` at the landmarks."""
        return solve_triangular(self.factor, values.T, lower=True, check_finite=False).T

    def dual_coef(self, W: Array, outside: Array | None = None) -> Array:
        """Return the coefficient of each row's kernel column in the functions W.

        The part of `outside` @ K that the basis misses is added to them.
        """
        A, rest = self.direction_coef(W), W[:, : self.n_pivots]
        if outside is not None:
            A += outside
            if self.n_directions:
                A -= self.direction_coef(self.project(outside))
        if A.any():
            rest = rest - self.project(A)[:, : self.n_pivots]
        if self.inverse_factor is not None:
            A[:, self.positions] += rest @ self.inverse_factor.T
        elif self.n_pivots:
            A[:, self.positions] += solve_triangular(
                self.factor, rest.T, trans="T", lower=True, check_finite=False
            ).T
        return A


def inverse_transpose(factor: Array) -> Array:
    """Return the matrix that turns kernel columns into orthonormal functions."""
    return lapack.dtrtri(factor, lower=True)[0].T


def _largest_diagonal(block: Block) -> float:
    return block.diagonal.max(initial=0, where=block.weight > 0)


def _combine_coef(block: Block, W: Array) -> Array:
    return primitives.products(block.direction_coef, None, W)[1]


def _onto_coef(block: Block, R: Array) -> Array:
    return primitives.products(block.direction_coef, R[:, block.span], None)[0]


def _combine_values(block: Block, W: Array) -> Array:
    return primitives.products(block.directions, None, W)[1]


def _with_directions(block: Block, values: Array, coef: Array) -> Block:
    dtype = block.panels[0].dtype if block.panels else FLOAT64

    def joined(panels: tuple[Array, ...], new: Array) -> tuple[Array]:
        whole = np.concatenate([*panels, new[block.span]], axis=1, dtype=dtype)
        return (np.ascontiguousarray(whole),)

    return replace(
        block,
        directions=joined(block.directions, values),
        direction_coef=joined(block.direction_coef, coef),
    )


def _without_directions(block: Block) -> Block:
    return replace(block, directions=(), direction_coef=())
