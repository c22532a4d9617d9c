"""How long an exact fit's passes will take, and the limits on that."""

import warnings

import numpy as np
from scipy.linalg import lapack

from klr_fast import _primitives as primitives
from klr_fast._kernels.base import FLOAT64, Kernel
from klr_fast._solver.plan.memory import matrix_bytes
from klr_fast._typing import Matrix

#: A longer estimate gives a warning, and one over `_MOST_SECONDS` an error.
WARNING_SECONDS, _MOST_SECONDS = 5 * 60, 8 * 3600
# The passes of a usual fit, and the multiply-adds that a thread does in a second of a pass. A
# nominal rate makes the outcome the same in every run.
_PASSES, _RATE = 10, 2.5e10
# A kernel counts as smooth if this many rows have a matrix of lower rank, to this tolerance.
_SAMPLE, _RANK_TOLERANCE = 1000, 1e-8


def estimate(kernel: Kernel, X: Matrix, n_scores: int, memory: float) -> float:
    """Return the seconds that the passes of a usual fit on these rows take."""
    n_pairs, cost = X.shape[0] ** 2 / 2, kernel.cost(X)
    n_stored = min(n_pairs, min(matrix_bytes(X.shape[0], cost, FLOAT64), memory / 2) / 8)
    values = n_stored * (cost + _PASSES * primitives.READ_COST) + (n_pairs - n_stored) * (
        cost * _PASSES
    )
    return (values + _PASSES * n_pairs * 2 * n_scores) / (_RATE * primitives.n_threads())


def is_smooth(kernel: Kernel, X: Matrix, seed: int) -> bool:
    """Whether pivots may explain the whole kernel, so that a fit needs no pass."""
    # A costly kernel function gets a smaller sample, so that the answer comes within a second.
    size = int(min(_SAMPLE, X.shape[0], max(32, np.sqrt(_RATE / kernel.cost(X)))))
    sample = X[np.sort(np.random.default_rng(seed).choice(X.shape[0], size, replace=False))]
    K = kernel.block(sample, kernel.points(sample))
    scale = np.sqrt(np.maximum(K.diagonal(), np.finfo(float).tiny))
    rank = lapack.dpstrf(K / scale / scale[:, None], tol=_RANK_TOLERANCE)[2]
    return rank < 0.9 * size


def _in_words(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"


def check(seconds: float, n_rows: int) -> None:
    """Warn of a long fit, and refuse one that is too long."""
    if seconds <= WARNING_SECONDS:
        return
    facts = (
        f"An exact fit on {n_rows:,} rows takes time quadratic in their number: roughly "
        f"{_in_words(seconds)} on {primitives.n_threads()} threads"
    )
    advice = "Set n_components, such as 1000, for a fit in linear time."
    if seconds > _MOST_SECONDS:
        raise ValueError(f"{facts}, and the limit is {_in_words(_MOST_SECONDS)}. {advice}")
    warnings.warn(f"{facts}. {advice}", stacklevel=2)
