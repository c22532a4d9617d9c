"""Fits in a basis that is fixed beforehand: landmarks, or the linear kernel's own features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.utils.extmath import row_norms

from klr_fast._kernels.base import FLOAT64, Kernel
from klr_fast._kernels.external import row_positions
from klr_fast._kernels.indefinite import ShiftedKernel, find_shift
from klr_fast._slicing import CHUNK_ENTRIES, spans, stack, take
from klr_fast._solver import block as blocks
from klr_fast._solver.allowance import (
    Allowance,
    choosing_bytes,
    n_candidates,
    plan_fixed,
    task_bytes,
)
from klr_fast._solver.basis import Basis, GrowingBasis, inverse_transpose
from klr_fast._solver.block import Block
from klr_fast._solver.features import Centred, Landmarks
from klr_fast._solver.problem import Expansion, Observer, Progress, Result, Route, Settings, stages
from klr_fast._solver.rows import LocalRows, Rows
from klr_fast._solver.solver import Solver
from klr_fast._typing import Array, Matrix

_N_SKETCHES = 8
# A long fit starts on every 13th row: a prime, since labels often come in cycles.
_STRIDE = 13
# Sparse input with more features is never made dense, not even a block at a time.
_NARROW = 128


@dataclass(frozen=True)
class Shape:
    """The size of a problem."""

    n_rows: int
    n_features: int
    #: Stored entries in an average row.
    row_width: float
    n_scores: int


@dataclass(frozen=True)
class FixedBasis:
    basis: Basis
    allowance: Allowance
    #: From coefficients in the basis to a model, and from a model to the nearest coefficients.
    export: Callable[[Array], Expansion]
    project: Callable[[Expansion], Array]
    route: Route
    #: What was added to the diagonal of the landmarks' kernel matrix to make it valid.
    shift: float = 0.0


def _pivot(rows: Rows, n: int, kernel: Kernel, count: int, observer: Observer) -> GrowingBasis:
    basis = GrowingBasis(rows, n, kernel, FLOAT64, Allowance(np.inf, 0, count, 0, 0))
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

    Returns their rows, positions and mixing matrix, the largest K(x, x), and the shift.
    """
    basis, shift = _pivot(pool, n, kernel, count, observer), 0.0
    centres, positions = basis.landmarks, basis.positions
    if basis.indefinite:
        parts = list(zip(*pool.each(_contents), strict=True))
        X, weight, places = stack(parts[0]), np.concatenate(parts[1]), np.concatenate(parts[2])
        pool = LocalRows.of(row_positions(len(weight)), np.zeros((0, len(weight))), weight, seed)
        while basis.indefinite:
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
    """Return S @ L for random signs S, which come from the low bits of the rows' lottery."""
    bits = (block.lottery * 2**52).astype(np.int64) >> np.arange(_N_SKETCHES)[:, None] & 1
    return blocks.project_own(block, (2.0 * bits - 1) * (block.weight > 0))


def _with_leverage(block: Block, W: Array) -> Block:
    return replace(block, leverage=0.1 + np.square(blocks.values(block, W)).mean(axis=0))


def _estimate_leverage(basis: Basis, seed: int) -> None:
    """Find the rows on which rare functions rest, or a sampled Hessian would miss those.

    A row's leverage is about sum_j L_ij^2 / |L_j|^2. Random projections give both sums in a sweep.
    """
    squares = np.square(basis.from_panels(basis.rows.sum(_column_sketch))).mean(axis=0)
    W = np.random.default_rng(seed).standard_normal((_N_SKETCHES, basis.size))
    W *= np.sqrt(basis.n_rows / basis.size / (squares + 1e-300))
    basis.rows = basis.rows.map(_with_leverage, basis.to_panels(W))


def landmark_basis(
    rows: Rows,
    shape: Shape,
    kernel: Kernel,
    landmarks: int | Matrix,
    settings: Settings,
    observer: Observer,
) -> FixedBasis:
    """Span the kernel columns of the given landmarks, or of that many chosen among the rows."""
    given = not isinstance(landmarks, int)
    n_weighted = rows.sum(blocks.n_weighted)
    count = min(landmarks, n_weighted) if isinstance(landmarks, int) else landmarks.shape[0]
    n_sampled = count if given else n_candidates(n_weighted, count)
    row_bytes, n, k = 12 * shape.row_width, shape.n_rows, shape.n_scores
    rows = rows.with_room(task_bytes(n, count, row_bytes))
    setup_bytes = count * (16 * count + 2 * row_bytes)
    choosing = choosing_bytes(n, k, count, given, row_bytes)
    allowance = plan_fixed(settings.memory, n, k, count, setup_bytes, choosing, rows.largest_sum())
    if given:
        pool: Rows = LocalRows.of(landmarks, np.zeros((0, count)), np.ones(count), settings.seed)
    else:
        pool = rows.map(blocks.subsample, n_sampled / n_weighted)
    centres, positions, mixing, scale, shift = _choose(
        pool, n_sampled, kernel, count, settings.seed, observer
    )
    del pool
    if not given:
        positions = rows.sum(_unsampled, n_sampled / n_weighted, positions)

    source = Landmarks(kernel, kernel.points(centres))
    n_stored = int(allowance.panel_bytes // (8 * len(mixing)))
    if allowance.panel_bytes >= n * (8 * len(mixing) + row_bytes + 8 * (k + 2)):  # with copies
        rows = rows.map(blocks.without_repeats)
        n = sum(length for _, length in rows.each(blocks.extent))
    basis = Basis(rows.with_source(source, n_stored), n, len(mixing), mixing)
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
        return np.column_stack([model.intercept, values @ mixing])

    return FixedBasis(basis, allowance, export, project, "landmarks", shift)


def _column_sums(block: Block) -> tuple[Array | float, float]:
    X, weight = block.X, block.weight
    cuts = spans(len(weight), CHUNK_ENTRIES / X.shape[1])
    return sum(weight[rows] @ take(X, rows) for rows in cuts), weight.sum()


def _largest_square_norm(block: Block) -> float:
    return max(row_norms(L, squared=True).max() for _, (L,) in block.pieces())


def linear_basis(rows: Rows, shape: Shape, is_sparse: bool, settings: Settings) -> FixedBasis:
    """Use the features themselves. Kernel values would square their range, and lose digits."""
    n, d, k = shape.n_rows, shape.n_features, shape.n_scores
    wide = is_sparse and d > _NARROW
    allowance = plan_fixed(settings.memory, n, k, d, 36 * n * shape.row_width * is_sparse)
    mean = np.zeros(d)
    if wide:
        rows = rows.map(blocks.with_own_columns)
    else:
        if settings.fit_intercept:
            sums, total = rows.sum(_column_sums)
            mean = sums / total
        n_stored = 0 if is_sparse else int(allowance.panel_bytes // (8 * d))
        rows = rows.with_source(Centred(mean), n_stored)
    basis = Basis(rows, n, d)
    basis.shows_on_rows = not wide and d < n / 2
    basis.scale = np.inf if basis.shows_on_rows else max(rows.each(_largest_square_norm))
    if wide and d > 1000:
        # A dense Hessian would dwarf the sparse sweeps; its diagonal serves.
        allowance = replace(allowance, max_hessian=1)

    def export(coef: Array) -> Expansion:
        # Score c is the linear kernel's column at the point coef[c].
        W = coef[:, 1:].copy()
        return Expansion(np.eye(k), W, coef[:, 0] - W @ mean)

    def project(model: Expansion) -> Array:
        W = model.coef @ model.centres
        return np.column_stack([model.intercept + W @ mean, W])

    return FixedBasis(basis, allowance, export, project, "features")


def _repays_a_sample(fixed: FixedBasis, settings: Settings) -> bool:
    """Whether a sample still has 15 rows a function, and the loss needs several Newton steps."""
    basis = fixed.basis
    many = basis.n_rows >= max(15 * _STRIDE * basis.size, 50_000)
    return many and basis.shows_on_rows and not settings.loss.quadratic


def _solve_sample(fixed: FixedBasis, k: int, C: float, settings: Settings) -> Array:
    """Take the first steps, which are long and rough, on a sample of the rows."""
    whole = fixed.basis
    basis = Basis(
        whole.rows.map(blocks.strided, _STRIDE), whole.n_rows // _STRIDE, whole.size, whole.mixing
    )
    basis.entry_cost = whole.entry_cost
    max_hessian = fixed.allowance.max_hessian
    solver = Solver(basis, k, settings, max_hessian, Observer(), Progress(), fixed.export)
    solver.move_to(solver.point.coef, C * _STRIDE)
    solver.descend(1e-3)
    return solver.point.coef


def solve_fixed(
    fixed: FixedBasis,
    k: int,
    Cs: Sequence[float],
    settings: Settings,
    observer: Observer,
    guess: Expansion | None,
) -> Iterator[Result]:
    """Yield the result at each C, starting from the one before."""
    allowance = fixed.allowance
    solver = Solver(
        fixed.basis, k, settings, allowance.max_hessian, observer, Progress(), fixed.export
    )
    for number, (C, wanted) in enumerate(stages(Cs, settings.loss)):
        start = solver.point.coef
        if not number and guess is None and _repays_a_sample(fixed, settings):
            start = _solve_sample(fixed, k, C, settings)
        solver.move_to(start, C)
        if not number and guess is not None:
            solver.try_start(fixed.project(guess))
        solver.converge(polish=solver.is_tiny)
        if wanted:
            point = solver.point
            yield Result(
                fixed.export(point.coef),
                point.objective,
                solver.gap,
                point.loss,
                solver.status,
                solver.progress,
                fixed.route,
                allowance.planned_bytes,
                shift=fixed.shift,
            )
            solver.progress = Progress()
