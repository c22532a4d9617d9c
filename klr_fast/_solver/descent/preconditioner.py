"""A change of variables that makes the Hessian near the identity, class by class."""

from dataclasses import replace

import numpy as np

from klr_fast import _primitives as primitives
from klr_fast._losses import Loss
from klr_fast._rows.block import Block
from klr_fast._rows.rows import add_up
from klr_fast._slicing import CALL_WORK, CHUNK_ENTRIES, row_width, spans
from klr_fast._solver import tuning
from klr_fast._solver.basis.basis import Basis
from klr_fast._typing import Array

# Entries of the Hessians that are made at a time, so that hundreds of classes still hear Ctrl-C.
_GROUP_ENTRIES = 2**23


def _importance(block: Block) -> Array:
    """How much the basis rests on each row. Directions rest on what the pivots left."""
    left = np.maximum(block.residual_share, 0)
    if not left.any():
        return block.weight * block.leverage
    return block.weight * (block.leverage + left * (0.3 * np.mean(block.leverage) / left.mean()))


def _total_chance(block: Block, loss: Loss) -> Array:
    return loss.curvature(block.residual) @ (_importance(block))


def _with_sample(block: Block, loss: Loss, rate: Array, C: float) -> Block:
    """Draw rows for each class in proportion to curvature times leverage."""
    h = loss.curvature(block.residual[: len(rate)])
    importance = _importance(block)
    h *= rate[:, None]
    with np.errstate(divide="ignore"):
        drawn = np.flatnonzero(h > block.uniform / importance)
    classes, rows = np.divmod(drawn, len(importance))
    h = h[classes, rows]
    weight = C * block.weight[rows] * h / rate[classes] / np.minimum(h * importance[rows], 1)
    return replace(block, sample=(rows, weight, np.searchsorted(classes, np.arange(len(rate) + 1))))


def _sampled_hessians(
    block: Block, classes: slice, first: int, size: int, inverse_factor: Array | None
) -> tuple[Array, Array]:
    assert block.sample is not None
    rows, weight, starts = block.sample
    starts = starts[classes.start : classes.stop + 1]
    rows, weight, starts = (
        rows[starts[0] : starts[-1]],
        weight[starts[0] : starts[-1]],
        starts - starts[0],
    )
    if block.panels is not None and inverse_factor is None:
        panels = [*block.panels, *block.directions]
        return block.primitives.curvature(panels, rows, weight, starts, first, size)

    def hessians(span: slice) -> tuple[Array, Array]:
        # Transforming the summed matrix instead of the rows would square its condition number.
        entries = np.flatnonzero(np.isin(rows, distinct[span]))
        some = distinct[span]
        panels = [block.leading_values(some, inverse_factor), *(L[some] for L in block.directions)]
        index, edges = np.searchsorted(some, rows[entries]), np.searchsorted(entries, starts)
        return primitives.curvature(panels, index, weight[entries], edges, first, size)

    assert block.source is not None
    distinct = np.unique(rows)
    width = max(block.source.width, row_width(block.X))
    step = min(4 * CHUNK_ENTRIES / width, 4 * CALL_WORK / size**2)
    return add_up(map(hessians, spans(len(distinct), step) or [slice(0, 0)]))


class Preconditioner:
    """Cholesky factors of the Hessian for the leading functions, and its diagonal for any others.

    `sample_factor` multiplies the work spent on it, and `max_size` bounds the leading block.
    """

    def __init__(
        self,
        basis: Basis,
        loss: Loss,
        C: float,
        fit_intercept: bool,
        sample_factor: float,
        max_size: int,
    ) -> None:
        self.basis, self.loss, self.fit_intercept = basis, loss, fit_intercept
        totals = basis.rows.sum(_total_chance, loss)
        k = len(totals)
        if loss.quadratic:
            totals = totals[:1]  # every target has the same Hessian
        sweep = basis.n_rows * basis.size * (2 * k + basis.entry_cost) * sample_factor / len(totals)
        per_row = 0.5 if basis.inverse_factor is None else 0.5 + 1 / len(totals)
        affordable = np.cbrt(
            tuning.MOST_SWEEPS * sweep / (tuning.ROWS_PER_FUNCTION * per_row + 0.5)
        )
        size = int(min(1 + basis.size, max_size, max(affordable, 200)))
        usual = tuning.USUAL_SWEEPS
        if loss.quadratic:
            # One Hessian serves the whole fit, and if exact it leaves one iteration a pass.
            size, usual = min(1 + basis.size, max_size), max(tuning.MOST_SWEEPS, size / 20)
        n_sampled = max(
            max(usual * sweep, tuning.LEAST_WORK) / (per_row * size**2 + 20 * basis.size),
            tuning.ROWS_PER_FUNCTION * size * sample_factor,
        )
        # Under softmax, a step between rival classes meets up to twice the curvature of each.
        self.C = C * (1.3 if loss.coupled else 1)
        rate = n_sampled / np.maximum(totals, 1e-200)
        basis.update(_with_sample, loss, rate, self.C)
        capacity = min(max_size, size + basis.expected_growth(k))
        self.factors = primitives.aligned_empty((len(totals), capacity, capacity), basis.dtype)
        self.size = 0
        # In steps, so that Ctrl-C is heard; recomputed rows come in steps by themselves.
        self._groups = spans(len(totals), _GROUP_ENTRIES / size**2)
        step = 8 * CALL_WORK / (self._groups[0].stop * min(n_sampled, basis.n_rows) * size) + 64
        for span in spans(size, step if basis.inverse_factor is None else size):
            self._cover(span.stop)

    def extend(self) -> bool:
        """Cover the functions just added, with the same sample. Return False if out of room."""
        if self.tail.size:
            self._cover(self.size)
        elif 1 + self.basis.size <= self.factors.shape[1]:
            self._cover(1 + self.basis.size)
        else:
            return False
        return True

    def _cover(self, size: int) -> None:
        diagonal = np.vstack([self._cover_group(classes, size) for classes in self._groups])
        self.size, self.tail = size, 1 / np.sqrt(1 + diagonal[:, size:])

    def _cover_group(self, classes: slice, size: int) -> Array:
        """Extend these classes' factors to `size`, and return their Hessians' diagonals."""
        first, basis = self.size, self.basis
        border, diagonal = basis.rows.sum(
            _sampled_hessians, classes, first, size, basis.inverse_factor
        )
        if not np.isfinite(diagonal).all():
            raise ValueError("The fit overflowed. Scale the features, or lower C.")
        if size == first:
            return diagonal
        if not self.fit_intercept:
            border[:, :, 0] = 0
        corner = np.einsum("cii->ci", border[:, :, first:])
        penalty = np.ones(size)
        penalty[0] = min(1, 1e-2 * self.C)  # the intercept has none; this keeps its steps finite
        corner += penalty[first:]
        jitter = 10 * np.finfo(border.dtype).eps
        corner *= 1 + jitter
        while not all(
            primitives.factorize(
                self.factors[classes], np.ascontiguousarray(border[:, rows, : first + rows.stop])
            )
            for rows in spans(size - first, 4 * CALL_WORK / (len(border) * size**2) + 64)
        ):
            jitter *= 30
            corner *= 1 + jitter
        return diagonal

    def _constrain(self, M: Array) -> Array:
        if not self.fit_intercept:
            M[:, 0] = 0
        # Along the sum over classes only the penalty curves, and the optimum is zero.
        return M - M.mean(axis=0) if self.loss.coupled else M

    def _solve(self, M: Array, transposed: bool) -> Array:
        size = self.size
        head = M[:, :size].astype(self.factors.dtype)
        primitives.substitute(self.factors, head, transposed)
        return np.hstack([head, M[:, size:] * self.tail], dtype=np.float64)

    def step(self, x: Array) -> Array:
        """Map the optimiser's variables to a change of the coefficients."""
        return self._constrain(self._solve(x, transposed=True))

    def gradient(self, gradient: Array) -> Array:
        """Map a gradient by the coefficients to one by the optimiser's variables."""
        return self._solve(self._constrain(gradient.copy()), transposed=False)
