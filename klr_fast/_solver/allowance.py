"""How a fit divides its memory budget."""

import math
from dataclasses import dataclass

from klr_fast._memory import require, scratch_bytes


@dataclass(frozen=True)
class Allowance:
    """How large each part of a fit may grow."""

    panel_bytes: float
    matrix_bytes: float
    max_pivots: int
    max_added: int
    max_hessian: int


def _row_bytes(k: int) -> int:
    """Per row: targets, scores, residuals and draws, and the temporaries of a pass."""
    return 8 * (14 * k + 14)


def _pivot_bytes(k: int, row_bytes: float, n_pivots: float) -> float:
    """The factor and its copies, the landmarks, and L-BFGS-B's history."""
    return n_pivots * (4 * 8 * n_pivots + 3 * row_bytes + 8 * 60 * k)


def _hessian_size(k: int, n_bytes: float) -> int:
    """Sums of Hessians, their factors and the previous factors live side by side."""
    return max(1, min(int(math.sqrt(n_bytes / (4 * 8 * k))), 8192))


def least_exact(n: int, k: int, row_bytes: float) -> float:
    """The memory that one exact fit needs for itself."""
    return n * _row_bytes(k) + (4 * k + 4) * 24 * n + _pivot_bytes(k, row_bytes, min(n, 320))


def plan_exact(
    limit: float,
    n: int,
    k: int,
    row_bytes: float,
    copy_bytes: float,
    matrix_bytes: float,
    n_fits: int,
) -> Allowance:
    """Divide `limit` among exact fits that could share `matrix_bytes` of stored kernel values."""
    least = (
        copy_bytes + scratch_bytes(n * max(n, row_bytes)) + n_fits * least_exact(n, k, row_bytes)
    )
    require(least, limit, ", or set n_components")
    spare = limit - least
    # The bases come first, but rarely need more than 2,000 functions.
    for_bases = min(spare, max(spare - matrix_bytes, 0.3 * spare, n_fits * 8 * n * 2000))
    each, least_pivots = for_bases / n_fits, min(n, 320)
    return Allowance(
        panel_bytes=0.5 * each,
        matrix_bytes=spare - for_bases,
        max_pivots=least_pivots + _largest_pivots(k, row_bytes, 0.15 * each, least_pivots),
        # A function has its values and its atom, and merging panels copies one of them.
        max_added=4 * k + 4 + int(0.15 * each // (24 * n)),
        max_hessian=_hessian_size(k, 0.15 * each + 1e6),
    )


def _largest_pivots(k: int, row_bytes: float, n_bytes: float, n_have: int) -> int:
    """How many pivots beyond `n_have` fit in `n_bytes`."""
    linear = (_pivot_bytes(k, row_bytes, n_have + 1) - _pivot_bytes(k, row_bytes, n_have)) / 64
    return int(math.sqrt(linear**2 + n_bytes / 32) - linear)


def selection_bytes(n_sampled: int, n_landmarks: int, row_bytes: float) -> float:
    """The memory that choosing landmarks among `n_sampled` rows takes."""
    return 1.3 * n_sampled * (8 * n_landmarks + row_bytes) + _pivot_bytes(1, row_bytes, n_landmarks)


def plan_fixed(limit: float, n: int, k: int, width: int, setup_bytes: float = 0) -> Allowance:
    """Divide `limit` for a fixed basis of `width` functions that takes `setup_bytes` to hold."""
    least = setup_bytes + scratch_bytes(n * width) + n * _row_bytes(k) * 0.6 + width * 8 * 60 * k
    require(least, limit)
    spare = limit - least
    for_hessians = min(0.5 * spare, 4 * 8 * k * (width + 2) ** 2)
    return Allowance(
        0.85 * (spare - for_hessians), 0, width, 0, _hessian_size(k, for_hessians + 1e6)
    )
