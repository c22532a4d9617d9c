"""Functions that are orthonormal in the kernel's space, known by their values on the rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import FLOAT64, Kernel
from klr_fast._losses import Loss
from klr_fast._slicing import spans, stack
from klr_fast._solver import block as blocks
from klr_fast._solver import pivots
from klr_fast._solver.allowance import Allowance
from klr_fast._solver.block import Block
from klr_fast._solver.features import Landmarks
from klr_fast._solver.rows import Rows
from klr_fast._typing import Array, Matrix

# The least unexplained share that may become a pivot, by item size: well above the rounding
# error in it, which is about the precision times the root of the rank.
_FLOOR = {4: 3e-4, 8: 1e-13}
# Added functions with squared norms below this many units of rounding are mostly cancellation.
# In float32 that is 1e-3, which only smooth problems fall below, so others are spared the cleaning.
_FAINT = 1e4
# The most columns that the primitives hold in registers at a time.
_STRIP = 64
# The largest error in a kernel's values, as a share of its diagonal, that is treated as rounding.
# Pivots stay ten times above the error, so a larger one would leave too few of them.
_MOST_NOISE = 1e-3


class Growth(NamedTuple):
    """What became of the part of some functions that lay outside the basis."""

    #: Its squared norm, and the values of the functions that were added for it.
    square_norm: float
    values: Array
    #: The values of what was too faint to be added, in float64; None if nothing was.
    faint: Array | None


class Basis:
    """A fixed basis. The model is coef @ [1, L].T, with the penalty |coef[:, 1:]|^2 / 2."""

    def __init__(self, rows: Rows, n_rows: int, size: int, mixing: Array | None = None) -> None:
        self.rows = rows
        self.n_rows = n_rows
        self.size = size
        #: Turns the leading panels into orthonormal functions, unless they are those already.
        self.mixing = mixing
        self.dtype = FLOAT64
        #: Multiply-adds to fetch one entry of L in a sweep, which is bound by memory if stored.
        self.entry_cost: float = primitives.READ_COST
        #: The largest K(x, x), which scales the bound that a gap puts on the scores.
        self.scale = 1.0
        #: Whether every change of the model shows in the training rows' scores.
        self.shows_on_rows = True

    def room(self, k: int) -> int:
        """How many more functions to expect."""
        return 0

    def to_panels(self, W: Array) -> Array:
        """Convert coefficients of the basis functions to coefficients of the panels."""
        if self.mixing is None:
            return W
        return np.hstack([W[:, : len(self.mixing)] @ self.mixing.T, W[:, len(self.mixing) :]])

    def from_panels(self, Z: Array) -> Array:
        """Convert inner products with the panels to inner products with the basis functions."""
        if self.mixing is None:
            return Z
        return np.hstack([Z[:, : len(self.mixing)] @ self.mixing, Z[:, len(self.mixing) :]])

    def _with_intercept(self, coef: Array) -> Array:
        return (
            coef if self.mixing is None else np.hstack([coef[:, :1], self.to_panels(coef[:, 1:])])
        )

    def loss_gradient(self, loss: Loss, coef: Array) -> tuple[float, float, Array]:
        """Return the loss, the hits and minus the loss's gradient, all without C."""
        value, hits, pull = self.rows.sum(blocks.loss_gradient, loss, self._with_intercept(coef))
        if self.mixing is not None:
            pull[:, 1:] = self.from_panels(pull[:, 1:])
        return value, hits, pull

    def update_scores(self, loss: Loss, coef: Array) -> None:
        self.rows = self.rows.map(blocks.with_scores, loss, self._with_intercept(coef))

    def values(self, W: Array) -> Array:
        """Return the values on the rows of the functions with coefficients W."""
        return self.rows.joined(blocks.values, self.to_panels(W))

    def project(self, U: Array) -> Array:
        """Return the coefficients of the functions U @ K in this basis."""
        return self.from_panels(self.rows.sum(blocks.project, U))


class GrowingBasis(Basis):
    """Pivot functions, followed by the functions that passes add.

    An added function is a combination of kernel columns, its "atom", less the pivots' part of it.
    """

    def __init__(
        self, rows: Rows, n_rows: int, kernel: Kernel, dtype: np.dtype, allowance: Allowance
    ) -> None:
        super().__init__(rows.map(pivots.with_diagonal, kernel, dtype), n_rows, 0)
        self.kernel, self.dtype, self.allowance = kernel, dtype, allowance
        self.scale = max(self.rows.each(_largest_diagonal))
        #: The pivots' positions, their rows, and the Cholesky factor of their kernel matrix.
        self.positions = np.zeros(0, np.intp)
        self.landmarks: Matrix = None
        self.factor = np.zeros((0, 0))
        #: Relative error of the kernel's values: the precision, or the most by which they have been
        #: seen to depart from a symmetric, positive semi-definite matrix.
        self.noise = float(np.finfo(dtype).eps)
        self.floor = _FLOOR[dtype.itemsize]
        #: Row coefficients whose part outside the basis belongs to the model; see `Block.offset`.
        self.remainder: Array | None = None
        self._panel_bytes = 0
        self._trace: list[tuple[int, float]] = []
        self._measure()

    @property
    def n_pivots(self) -> int:
        return len(self.positions)

    @property
    def indefinite(self) -> bool:
        """Whether the kernel has proved too far from a valid one to go on with."""
        return self.noise > _MOST_NOISE

    @property
    def complete(self) -> bool:
        """Whether the pivots explain all that the kernel's values can tell."""
        return self.largest_unexplained <= self.floor or self.indefinite

    @property
    def decay(self) -> float:
        """The power of the number of pivots by which the unexplained share has lately fallen."""
        r, now = self._trace[-1]
        before, then = next(item for item in reversed(self._trace) if item[0] <= r / 1.5)
        if not (now > 0 and then > 0):
            return 0.0
        # From no pivots at all, the first eight or so explain little more than a constant would.
        return max(0.0, np.log(then / now) / np.log(max(r, 16) / max(before, 8)))

    def room(self, k: int) -> int:
        return 8 * k + 24

    def _bytes_of(self, count: int) -> int:
        return primitives.allocated_bytes(self.n_rows * count * self.dtype.itemsize)

    def can_store(self, count: int) -> bool:
        """Whether the values of `count` more pivots fit in memory."""
        room = self.allowance.panel_bytes - self._panel_bytes
        return self.mixing is None and self._bytes_of(count) <= room

    def _measure(self) -> None:
        largest, least, total = zip(*self.rows.each(pivots.remainder), strict=True)
        self.largest_unexplained, self.mean_unexplained = max(largest), sum(total) / self.n_rows
        self._trace.append((self.n_pivots, self.mean_unexplained))
        if not self.kernel.trusted and -min(least) > 10 * _MOST_NOISE:
            self.noise = max(self.noise, -min(least))

    def add_pivots(self, n_pivots: int, loss: Loss | None, floor: float = 0.0) -> None:
        """Add a batch towards `n_pivots`, favouring rows where `loss` is curved, if it is given.

        No pivot is smaller than `floor`.
        """
        assert self.size == self.n_pivots
        whole = self.n_rows <= min(n_pivots, pivots.FEW_ROWS) and not self.size
        count = self.n_rows if whole else min(pivots.BATCH, n_pivots - self.n_pivots)
        n_drawn = count + count // 2 + 16
        drawn = self.rows.each(
            pivots.propose, n_drawn, self.largest_unexplained, self.floor, loss, self.mixing
        )
        if not self._add_among(pivots.best_of(list(drawn), n_drawn), count, floor, whole):
            self.floor *= 2  # what seemed unexplained was rounding error

    def adopt_pivots(self, positions: Array) -> None:
        """Take the pivots of another basis on the same rows."""
        for batch in spans(len(positions), pivots.BATCH):
            count = batch.stop - batch.start
            offered = self.rows.each(pivots.nominate, positions[batch], self.mixing)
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
            mixing = inverse_transpose(corner)
            M = np.vstack([-values.T @ mixing, mixing])
            points = self.kernel.points(X, self.dtype)
            self.rows = self.rows.map(
                pivots.with_stored_batch, self.kernel, points, positions, M, self.dtype
            )
        else:
            self.mixing = inverse_transpose(factor)
            self.entry_cost = primitives.READ_COST + self.kernel.cost(X)
            source = Landmarks(self.kernel, self.kernel.points(self.landmarks))
            self.rows = self.rows.map(
                pivots.with_recomputed_batch, source, positions, self.mixing[:, old:]
            )
        self._measure()

    def atoms(self, W: Array) -> Array:
        """Return the row coefficients behind the added part of the functions W."""
        if self.size == self.n_pivots:
            return np.zeros((len(W), self.n_rows))
        return self.rows.joined(_combine_atoms, W[:, self.n_pivots :])

    def direction(self, U: Array) -> Array:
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

    def add_functions(self, U: Array, UK: Array) -> Growth:
        """Add the part of the functions U @ K that lies outside the basis."""
        (Z, R), U = self.split(U, UK), U.astype(FLOAT64)
        gram = U @ R.T
        # For unit rows of U, errors in `gram` are about those of the kernel's values.
        lengths = np.sqrt(np.einsum("ci,ci->c", U, U)) + 1e-150
        sizes, rotation = np.linalg.eigh((gram + gram.T) / np.outer(2 * lengths, lengths))
        if not self.kernel.trusted and sizes[0] < 0:
            self.noise = max(self.noise, -sizes[0] / self.scale)
        kept = sizes > 10 * self.noise * self.scale
        rotation = rotation[:, kept] / np.outer(lengths, np.sqrt(sizes[kept]))
        if kept.any() and sizes[kept][0] < _FAINT * self.noise * self.scale:
            self._clean(R)
        values = R.T @ rotation
        faint = None if kept.all() or self.dtype != FLOAT64 else R - U @ values @ values.T
        if kept.any():
            U -= self.atoms(Z)
            self.rows = self.rows.map(_with_added, values, U.T @ rotation)
            self.size += values.shape[1]
        return Growth(float(np.abs(gram.diagonal()).sum()), values, faint)

    def _clean(self, R: Array) -> None:
        """Remove the rounding errors of new functions' values that the gradient would feel most.

        The gradient sums the values against the weighted residuals. Those are nearly a combination
        of the pivots' rows and the atoms, against which exact values would sum to zero.
        """
        R[:, self.positions] = 0
        if self.size > self.n_pivots:
            R -= self.rows.joined(_combine_added, self.rows.sum(_onto_atoms, R))

    def drop_added(self) -> None:
        self.rows = self.rows.map(_without_added)
        self.size = self.n_pivots

    def interpolate(self, values: Array) -> Array:
        """Return the coefficients of the pivot functions that take `values` at the landmarks."""
        return solve_triangular(self.factor, values.T, lower=True, check_finite=False).T

    def dual_coef(self, W: Array, outside: Array | None = None) -> Array:
        """Return the coefficient of each row's kernel column in the functions W.

        The part of `outside` @ K that the basis misses is added to them.
        """
        A, rest = self.atoms(W), W[:, : self.n_pivots]
        if outside is not None:
            A += outside
            if self.size > self.n_pivots:
                A -= self.atoms(self.project(outside))
        if A.any():
            rest = rest - self.project(A)[:, : self.n_pivots]
        if self.mixing is not None:
            A[:, self.positions] += rest @ self.mixing.T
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


def _combine_atoms(block: Block, W: Array) -> Array:
    return primitives.products(block.atoms, None, W)[1]


def _onto_atoms(block: Block, R: Array) -> Array:
    return primitives.products(block.atoms, R[:, block.span], None)[0]


def _combine_added(block: Block, W: Array) -> Array:
    return primitives.products(block.added, None, W)[1]


def _joined(panels: tuple[Array, ...], new: Array, dtype: np.dtype) -> tuple[Array, ...]:
    """Append columns. A sweep pays for each panel and each ragged end, so all but the last panel
    are whole multiples of the widest strip."""
    if panels and panels[-1].shape[1] % _STRIP:
        panels, new = panels[:-1], np.concatenate([panels[-1], new], axis=1, dtype=dtype)
    whole = new.shape[1] - new.shape[1] % _STRIP
    parts = new[:, :whole], new[:, whole:]
    return (*panels, *(np.ascontiguousarray(part, dtype) for part in parts if part.shape[1]))


def _with_added(block: Block, values: Array, atoms: Array) -> Block:
    dtype = block.panels[0].dtype if block.panels else FLOAT64
    return replace(
        block,
        added=_joined(block.added, values[block.span], dtype),
        atoms=_joined(block.atoms, atoms[block.span], dtype),
    )


def _without_added(block: Block) -> Block:
    return replace(block, added=(), atoms=())
