"""The Nystroem basis: the kernel's columns at some landmarks, made orthonormal."""

from dataclasses import replace

import numpy as np

from klr_fast._kernels.base import FLOAT64, Kernel
from klr_fast._kernels.external import row_positions
from klr_fast._kernels.indefinite import ShiftedKernel, find_shift
from klr_fast._rows import block as blocks
from klr_fast._rows import sweeps
from klr_fast._rows.block import Block
from klr_fast._rows.rows import LocalRows, Rows
from klr_fast._rows.sources import Landmarks
from klr_fast._slicing import stack
from klr_fast._solver import accuracy
from klr_fast._solver.basis.basis import Basis, FixedBasis
from klr_fast._solver.basis.growing import GrowingBasis, inverse_transpose
from klr_fast._solver.plan.memory import MemoryPlan, n_candidates, task_bytes
from klr_fast._solver.problem import Expansion, Observer, Problem
from klr_fast._typing import Array, Matrix

# Random projections from which the rows' leverage is estimated.
_N_SKETCHES = 8


def _pivot(rows: Rows, n: int, kernel: Kernel, count: int, observer: Observer) -> GrowingBasis:
    basis = GrowingBasis(rows, n, kernel, FLOAT64, MemoryPlan(np.inf, 0, count, 0, 0))
    while basis.n_pivots < count and not basis.complete:
        basis.add_pivots(count, None)
        observer.on_work("landmarks", basis.n_pivots / count)
    if not (basis.n_pivots or basis.indefinite):
        raise ValueError("The kernel is zero at every landmark, so they span no function.")
    return basis


def _contents(block: Block) -> tuple[Matrix, Array, Array]:
    return block.X, block.weight, np.arange(block.start, block.span.stop)


def _choose(
    pool: Rows, n: int, kernel: Kernel, count: int, seed: int, observer: Observer
) -> tuple[Matrix, Array, Array, float, float]:
    """Choose landmarks in the pool, with the kernel's diagonal shifted if it needs that.

    Returns their rows, positions and inverse Cholesky factor, the largest K(x, x), and the shift.
    """
    basis, shift = _pivot(pool, n, kernel, count, observer), 0.0
    centres, positions = basis.landmarks, basis.positions
    # Pivots stay well above the errors in the kernel's values, so those can leave too few of them.
    if basis.indefinite or (basis.n_pivots < count and basis.noise > accuracy.FOREIGN_NOISE):
        parts = list(zip(*pool.each(_contents), strict=True))
        X, weight, places = stack(parts[0]), np.concatenate(parts[1]), np.concatenate(parts[2])
        pool = LocalRows.of(row_positions(len(weight)), np.zeros((0, len(weight))), weight, seed)
        while basis.indefinite or not shift:
            shift = find_shift(kernel, X, shift, basis.noise, seed)
            del basis
            shifted = ShiftedKernel(kernel, kernel.points(X), shift)
            basis = _pivot(pool, len(weight), shifted, count, observer)
        centres, positions = X[basis.positions], places[basis.positions]
    return centres, positions, inverse_transpose(basis.factor), basis.scale, shift


def _unsampled(block: Block, share: float, positions: Array) -> Array:
    """Turn positions in this block's subsample into positions among all rows, and others into 0."""
    own = (positions >= block.start) & (positions < block.span.stop)
    found = np.zeros_like(positions)
    found[own] = block.start + blocks.sampled_rows(block, share)[positions[own] - block.start]
    return found


def _column_sketch(block: Block) -> Array:
    """Return S @ L for random signs S, which come from the low bits of the rows' random numbers."""
    bits = (block.uniform * 2**52).astype(np.int64) >> np.arange(_N_SKETCHES)[:, None] & 1
    return sweeps.project_own(block, (2.0 * bits - 1) * (block.weight > 0))


def _with_leverage(block: Block, W: Array) -> Block:
    return replace(block, leverage=0.1 + np.square(sweeps.values(block, W)).mean(axis=0))


def _estimate_leverage(basis: Basis, seed: int) -> None:
    """Find the rows on which rare functions rest, or a sampled Hessian would miss those.

    A row's leverage is about sum_j L_ij^2 / |L_j|^2. Random projections give both sums in a sweep.
    """
    squares = np.square(basis.from_panels(basis.rows.sum(_column_sketch))).mean(axis=0)
    W = np.random.default_rng(seed).standard_normal((_N_SKETCHES, basis.size))
    W *= np.sqrt(basis.n_rows / basis.size / (squares + 1e-300))
    basis.update(_with_leverage, basis.to_panels(W))


def landmark_basis(
    problem: Problem, landmarks: int | Matrix, memory: MemoryPlan, observer: Observer
) -> FixedBasis:
    """Span the kernel columns of the given landmarks, or of that many chosen among the rows."""
    table, kernel, settings, k = problem.table, problem.kernel, problem.settings, problem.k
    rows, given = table.rows(problem.encoding, settings.seed), not isinstance(landmarks, int)
    n_weighted = rows.sum(blocks.n_weighted)
    count = min(landmarks, n_weighted) if isinstance(landmarks, int) else landmarks.shape[0]
    n_sampled = count if given else n_candidates(n_weighted, count)
    row_bytes, n = 12 * table.row_width, table.n_rows
    rows = rows.with_room(task_bytes(n, count, row_bytes))
    if given:
        pool: Rows = LocalRows.of(landmarks, np.zeros((0, count)), np.ones(count), settings.seed)
    else:
        pool = rows.map(blocks.subsample, n_sampled / n_weighted)
    centres, positions, inverse_factor, scale, shift = _choose(
        pool, n_sampled, kernel, count, settings.seed, observer
    )
    del pool
    if not given:
        positions = rows.sum(_unsampled, n_sampled / n_weighted, positions)

    source = Landmarks(kernel, kernel.points(centres))
    n_stored = int(memory.panel_bytes // (8 * len(inverse_factor)))
    if memory.panel_bytes >= n * (8 * len(inverse_factor) + row_bytes + 8 * (k + 2)):  # with copies
        rows = rows.map(blocks.without_repeats)
        n = sum(length for _, length in rows.each(blocks.extent))
    basis = Basis(rows.with_source(source, n_stored), n, len(inverse_factor), inverse_factor)
    basis.scale = scale
    _estimate_leverage(basis, settings.seed)
    basis.entry_cost += kernel.cost(centres) * max(0, 1 - n_stored / n)

    def export(coef: Array) -> Expansion:
        dual, intercept = basis.to_panels(coef[:, 1:]), coef[:, 0].copy()
        if not given:
            return Expansion(dual, centres, intercept, positions)
        every = np.zeros((k, count))
        every[:, positions] = dual
        return Expansion(every, landmarks, intercept)

    def project(model: Expansion) -> Array:
        values = kernel.expand(centres, model.centres, model.coef)
        return np.column_stack([model.intercept, values @ inverse_factor])

    return FixedBasis(basis, export, project, shift)
