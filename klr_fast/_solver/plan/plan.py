"""The one place that chooses a fit's route, its precision and what it stores.

Every function here takes a problem that has been through `Problem.on_kernel_rows`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from klr_fast._kernels.base import FLOAT32, FLOAT64
from klr_fast._resources.budget import require
from klr_fast._rows.repeats import may_repeat, merged_weights
from klr_fast._rows.table import LocalTable
from klr_fast._slicing import row_bytes
from klr_fast._solver import accuracy, tuning
from klr_fast._solver.plan import memory
from klr_fast._solver.plan.memory import MemoryPlan
from klr_fast._solver.problem import Problem, Route
from klr_fast._typing import Array, Matrix


@dataclass(frozen=True)
class Plan:
    route: Route
    #: The precisions to work in, each with its division of the memory. A fit moves on to the next
    #: if one cannot keep the promise, or proves the slower way. The last is always float64.
    precisions: dict[np.dtype, MemoryPlan]
    #: For a fixed basis: its landmarks, or None for the features.
    landmarks: int | Matrix | None = None
    #: For an exact fit: weights in place of the table's, if rows are merged or have none. Rows
    #: without weight are then left out.
    weight: Array | None = None
    #: Whether every row gets its coefficient, even where the pivots' alone would serve.
    dense: bool = False
    #: Whether the fits try conjugate gradients together first, as those of a ridge search can.
    conjugate_gradients: bool = False


def _is_uneven(X: Matrix) -> bool:
    """Whether inner products would round most columns away, as beside a timestamp."""
    ends = X.min(axis=0), X.max(axis=0)
    low, high = (np.ravel(end.toarray() if sparse.issparse(X) else end) * 1.0 for end in ends)
    spreads, largest = (high - low)[high > low], max(high.max(), -low.min())
    return bool(spreads.size and largest > accuracy.UNEVEN_COLUMNS * np.median(spreads))


def _local(problem: Problem) -> LocalTable:
    assert isinstance(problem.table, LocalTable), "only landmarks are fitted on Dask"
    return problem.table


def choose_route(problem: Problem) -> tuple[Route, int | Matrix | None]:
    """Return the route, and the landmarks if its basis has any."""
    unpenalised = problem.Cs[0] == math.inf
    if problem.landmarks is not None:
        return "direct" if unpenalised else "landmarks", problem.landmarks
    X = _local(problem).X
    n, d = X.shape
    if not problem.kernel.linear:
        features = False
    elif d <= max(n, tuning.WIDE_FEATURES):
        features = True
    elif sparse.issparse(X):  # the direct route would make them dense
        features = not unpenalised and (n > tuning.FEW_SPARSE_ROWS or _is_uneven(X))
    else:
        features = _is_uneven(X)
    if unpenalised:
        return "direct", None if features else n  # all rows span the kernel's whole space
    return "features" if features else "exact", None


def _count(problem: Problem, landmarks: int | Matrix) -> int:
    return (
        min(landmarks, problem.table.n_rows) if isinstance(landmarks, int) else landmarks.shape[0]
    )


def _sparse_copy_bytes(X: Matrix) -> float:
    """A float64 copy of sparse features, and two more while a Hessian is sampled from them."""
    return 3 * X.shape[0] * row_bytes(X, 8) * sparse.issparse(X)


def _point_bytes(problem: Problem, n: int, dtype: np.dtype) -> tuple[float, float]:
    """Return the size of one point, and of the copy that n rows need to become points."""
    X, kernel = _local(problem).X, problem.kernel
    size = row_bytes(X, dtype.itemsize)
    # Stationary kernels work on centred rows.
    return size, n * size * (kernel.stationary or not kernel.is_ready(X, dtype))


def least_bytes(problem: Problem) -> float:
    """The memory that the problem needs if nothing optional is stored."""
    (route, landmarks), table, k = choose_route(problem), problem.table, problem.k
    n = table.n_rows
    if landmarks is not None:
        width, given = _count(problem, landmarks), not isinstance(landmarks, int)
        least = memory.least_landmarks(n, k, width, given, 12 * table.row_width)
    elif route != "exact":
        width = table.n_features
        least = memory.least_fixed(n, k, width, _sparse_copy_bytes(_local(problem).X))
    else:
        size, copies = _point_bytes(problem, n, FLOAT64)
        n_kept = int(np.count_nonzero(_local(problem).weight))
        copies += n_kept * size * (n_kept < n)  # rows with weight are copied apart from the others
        return memory.least_shared(n, size, copies) + memory.least_exact(n, k, size)
    return least + memory.factorisation_bytes(width, k) * (route == "direct")


def _fixed_memory(problem: Problem, landmarks: int | Matrix | None, budget: float) -> MemoryPlan:
    table, k = problem.table, problem.k
    n = table.n_rows
    if landmarks is None:
        X = _local(problem).X
        plan = memory.plan_fixed(budget, n, k, table.n_features, _sparse_copy_bytes(X))
        # A dense Hessian would dwarf the sweeps over wide, sparse rows, so its diagonal serves.
        diagonal = sparse.issparse(X) and table.n_features > tuning.WIDE_FEATURES
        return replace(plan, max_hessian=1) if diagonal else plan
    count, size = _count(problem, landmarks), 12 * table.row_width
    choosing = memory.choosing_bytes(n, k, count, not isinstance(landmarks, int), size)
    largest_sum = table.largest_sum(memory.task_bytes(n, count, size))
    held = memory.landmark_bytes(count, size)
    return memory.plan_fixed(budget, n, k, count, held, choosing, largest_sum)


def _exact_precisions(
    problem: Problem, n: int, budget: float, largest_weight: float, n_fits: int, n_matrices: int
) -> dict[np.dtype, MemoryPlan]:
    """Plan `n_fits` exact fits on n of the rows, which may store this many kernel matrices."""
    X, kernel = _local(problem).X, problem.kernel

    def divide(dtype: np.dtype) -> MemoryPlan:
        stored = n_matrices * memory.matrix_bytes(n, kernel.cost(X), dtype)
        sizes = _point_bytes(problem, n, dtype)
        return memory.plan_exact(budget, n, problem.k, *sizes, stored, n_fits)

    least, most = tuning.FLOAT32_C
    moderate = least < problem.stages[0][0] * largest_weight <= most
    promising = moderate and problem.settings.tol >= tuning.FLOAT32_TOL and n >= tuning.FLOAT32_ROWS
    precisions = {FLOAT64: divide(FLOAT64)}
    if promising and not problem.loss.quadratic and kernel.allows_float32(X):
        rounded = divide(FLOAT32)
        # Recomputed pivots need float64, so two batches must fit, with their huge pages.
        if rounded.panel_bytes >= 2 * tuning.BATCH * 4 * n + 1e7:
            return {FLOAT32: rounded} | precisions
    return precisions


def _plan_exact(problem: Problem) -> Plan:
    table, budget = _local(problem), problem.settings.budget
    (targets, weight), n = problem.encoding(table.y, table.weight), table.n_rows
    dense = problem.loss.quadratic and int(np.count_nonzero(weight)) <= tuning.DENSE_ROWS
    # Merging copies the rows that remain, and the fit may convert that copy.
    size = row_bytes(table.X, 8)
    needed = memory.least_shared(n, size, 2 * n * size) + memory.least_exact(n, problem.k, size)
    if not dense and may_repeat(table.X) and needed <= budget:
        weight = merged_weights(table.X, targets, weight)
    # Rows without weight would only lengthen the passes.
    n_kept = int(np.count_nonzero(weight))
    budget -= n_kept * row_bytes(table.X) * (n_kept < n)
    precisions = _exact_precisions(problem, n_kept, budget, weight.max(), 1, 1)
    return Plan("exact", precisions, weight=weight if n_kept < n else None, dense=dense)


def make_plan(problem: Problem) -> Plan:
    """Plan a fit, or raise MemoryError if it cannot start."""
    (route, landmarks), budget = choose_route(problem), problem.settings.budget
    if route == "exact":
        return _plan_exact(problem)
    width = problem.table.n_features if landmarks is None else _count(problem, landmarks)
    factors = memory.factorisation_bytes(width, problem.k) * (route == "direct")
    if factors:
        require(least_bytes(problem), budget, ", raise alpha or set n_components")
    fixed = _fixed_memory(problem, landmarks, budget - factors)
    fixed = replace(fixed, planned_bytes=fixed.planned_bytes + factors)
    return Plan(route, {FLOAT64: fixed}, landmarks)


def make_shared_plan(problems: Sequence[Problem], keeps_distances: bool) -> Plan:
    """Plan exact fits that keep all rows, so that they can share the kernel matrix."""
    first, table = problems[0], _local(problems[0])
    largest = max(p.encoding(table.y, _local(p).weight)[1].max() for p in problems)
    sizes = table.n_rows, first.settings.budget, largest, len(problems), 1 + keeps_distances
    together = first.loss.quadratic and first.kernel.trusted and table.n_rows in tuning.GRID_ROWS
    return Plan("exact", _exact_precisions(first, *sizes), conjugate_gradients=together)


def fits_in_step(n: int, k: int, size: float, spare: float, own_bytes: float) -> int:
    """How many fits on n rows of this size can share their passes.

    Beyond the first they may take a quarter of the `spare` memory, which leaves most to their
    bases. The caller holds `own_bytes` for each.
    """
    each = memory.least_exact(n, k, size) + own_bytes
    return min(tuning.MOST_FITS_IN_STEP, 1 + int(spare / (4 * each)))
