"""How a fit divides its memory budget."""

import math
from dataclasses import dataclass

import numpy as np

from klr_fast._primitives import READ_COST
from klr_fast._resources.budget import require, scratch_bytes
from klr_fast._slicing import CHUNK_ENTRIES

# Landmarks are chosen among a sample of the rows, which keeps that step's cost independent of n.
_ROWS_PER_LANDMARK, _LEAST_SAMPLE = 6, 4000
# Pivots that every exact fit may have.
_LEAST_PIVOTS = 320
# For each coefficient: L-BFGS-B's history of up to 45 vectors, its bounds, and working copies.
_COEFFICIENT_BYTES = 8 * 80


@dataclass(frozen=True)
class MemoryPlan:
    """How large each part of a fit may grow."""

    panel_bytes: float
    matrix_bytes: float
    max_pivots: int
    max_directions: int
    max_hessian: int
    #: The most that the plan expects to allocate. A small problem leaves most of the limit unused.
    planned_bytes: float = 0


def _row_bytes(k: int) -> int:
    """Per row: targets, scores, residuals and draws, and the temporaries of a pass."""
    return 8 * (14 * k + 14)


def _pivot_bytes(k: int, row_bytes: float, n_pivots: float) -> float:
    """The factor and its copies, the landmarks, and L-BFGS-B's history."""
    return n_pivots * (4 * 8 * n_pivots + 3 * row_bytes + _COEFFICIENT_BYTES * k)


def _hessian_size(k: int, n_bytes: float) -> int:
    """Sums of Hessians, their factors and the previous factors live side by side."""
    return max(1, min(int(math.sqrt(n_bytes / (4 * 8 * k))), 8192))


def _scratch(n: int, width: float, n_gathered: int) -> float:
    """Temporary blocks: for rows of this width, or for gathered values on a huge-page boundary."""
    return max(scratch_bytes(n * width), 8 * n_gathered + min(8 * n_gathered, 6e6))


def _gathered(n: int, n_functions: int) -> int:
    """Values of the basis that the preconditioner gathers at a time."""
    return min(4 * CHUNK_ENTRIES, n * n_functions)


def matrix_bytes(n: int, value_cost: float, dtype: np.dtype) -> int:
    """The memory that is worth spending on half of a kernel matrix with a band along its diagonal.

    It is none if a value is about as cheap to recompute as to read.
    """
    return n * (n + 256) // 2 * dtype.itemsize if value_cost > 2.5 * READ_COST else 0


def least_shared(n: int, row_bytes: float, copy_bytes: float) -> float:
    """The memory that exact fits on the same rows need together."""
    return copy_bytes + _scratch(n, max(n, row_bytes), _gathered(n, min(n, _LEAST_PIVOTS)))


def least_exact(n: int, k: int, row_bytes: float) -> float:
    """The memory that one exact fit needs for itself."""
    pivots = _pivot_bytes(k, row_bytes, min(n, _LEAST_PIVOTS))
    return n * _row_bytes(k) + (4 * k + 4) * 24 * n + pivots


def plan_exact(
    limit: float,
    n: int,
    k: int,
    row_bytes: float,
    copy_bytes: float,
    stored_bytes: float,
    n_fits: int,
) -> MemoryPlan:
    """Divide `limit` among exact fits that could share `stored_bytes` of stored kernel values."""
    least = least_shared(n, row_bytes, copy_bytes) + n_fits * least_exact(n, k, row_bytes)
    require(least, limit, ", or set n_components")
    spare = limit - least
    # The bases come first, but rarely need more than 2,000 functions.
    for_bases = min(spare, max(spare - stored_bytes, 0.3 * spare, n_fits * 8 * n * 2000))
    each, least_pivots = for_bases / n_fits, min(n, _LEAST_PIVOTS)
    max_pivots = least_pivots + _largest_pivots(k, row_bytes, 0.15 * each, least_pivots)
    # A direction has its values and its dual coefficients, and adding one copies either.
    max_directions = 4 * k + 4 + int(0.15 * each // (24 * n))
    max_hessian = _hessian_size(k, 0.15 * each + 1e6)
    # However much is allowed, n rows span at most n functions.
    n_pivots, n_directions = min(n, max_pivots), min(n, max_directions)
    basis = (
        min(0.5 * each, 8 * n * n_pivots)
        + _pivot_bytes(k, row_bytes, n_pivots)
        - _pivot_bytes(k, row_bytes, least_pivots)
        + 24 * n * n_directions
        + 4 * 8 * k * min(max_hessian, 1 + n) ** 2
    )
    planned = least + min(spare - for_bases, stored_bytes) + n_fits * min(each, basis)
    return MemoryPlan(
        0.5 * each, spare - for_bases, max_pivots, max_directions, max_hessian, min(limit, planned)
    )


def _largest_pivots(k: int, row_bytes: float, n_bytes: float, n_have: int) -> int:
    """How many pivots beyond `n_have` fit in `n_bytes`."""
    linear = (_pivot_bytes(k, row_bytes, n_have + 1) - _pivot_bytes(k, row_bytes, n_have)) / 64
    return int(math.sqrt(linear**2 + n_bytes / 32) - linear)


def n_candidates(n: int, n_landmarks: int) -> int:
    """How many of n rows the landmarks are chosen among."""
    return min(n, max(_ROWS_PER_LANDMARK * n_landmarks, _LEAST_SAMPLE))


def selection_bytes(n_sampled: int, n_landmarks: int, row_bytes: float) -> float:
    """The memory that choosing landmarks among `n_sampled` rows takes."""
    return 1.3 * n_sampled * (8 * n_landmarks + row_bytes) + _pivot_bytes(1, row_bytes, n_landmarks)


def least_fixed(n: int, k: int, width: int, setup_bytes: float) -> float:
    """The memory for a fit in a fixed basis whose values are all recomputed."""
    scratch = _scratch(n, width, 2 * _gathered(n, width))  # the gathered rows are copied once
    return setup_bytes + scratch + n * _row_bytes(k) * 0.6 + width * k * _COEFFICIENT_BYTES


def landmark_bytes(count: int, row_bytes: float) -> float:
    """The landmarks as rows and as points, and their inverse Cholesky factor with a copy."""
    return count * (16 * count + 2 * row_bytes)


def factorisation_bytes(width: int, k: int) -> float:
    """The direct route's triangular factors, and a pivoted QR factorisation of their sum."""
    return 7 * 8 * (1 + width + k) ** 2


def choosing_bytes(n: int, k: int, count: int, given: bool, row_bytes: float) -> float:
    """The memory to orthonormalise `count` landmarks, given or chosen among n rows."""
    selecting = selection_bytes(count if given else n_candidates(n, count), count, row_bytes)
    return 8 * n * (k + 2) + scratch_bytes(n * count) + selecting


def least_landmarks(n: int, k: int, count: int, given: bool, row_bytes: float) -> float:
    """The memory to orthonormalise `count` landmarks, given or chosen, and then to fit."""
    fitting = least_fixed(n, k, count, landmark_bytes(count, row_bytes))
    return max(choosing_bytes(n, k, count, given, row_bytes), fitting)


def task_bytes(n: int, count: int, row_bytes: float) -> float:
    """What any process needs to work on some of n rows with `count` landmarks, however few."""
    return _scratch(n, count, 2 * _gathered(n, count)) + landmark_bytes(count, row_bytes)


def plan_fixed(
    limit: float,
    n: int,
    k: int,
    width: int,
    setup_bytes: float = 0,
    earlier_bytes: float = 0,
    largest_sum: float = math.inf,
) -> MemoryPlan:
    """Divide `limit` for a fixed basis of `width` functions that takes `setup_bytes` to hold.

    Making the basis takes `earlier_bytes`, and a sum of Hessians may take `largest_sum`.
    """
    least = least_fixed(n, k, width, setup_bytes)
    require(least, limit)
    spare = limit - least
    for_hessians = min(0.5 * spare, 4 * 8 * k * (width + 2) ** 2, 4 * largest_sum)
    panel_bytes = 0.85 * (spare - for_hessians)
    # Merging repeated rows takes about as much as the rest of a row's state.
    stored = min(panel_bytes, n * (8 * width + 0.4 * _row_bytes(k)))
    planned = min(limit, max(earlier_bytes, least + for_hessians + stored))
    return MemoryPlan(panel_bytes, 0, width, 0, _hessian_size(k, for_hessians + 1e6), planned)
