"""Least squares without a penalty, by a QR factorisation of a fixed basis.

L-BFGS and the duality gap both rest on the penalty, so ridge with alpha=0 takes this route. Among
equally good models it gives the one of least norm, which is the limit of small penalties.
"""

import numpy as np
from scipy.linalg import lapack, lstsq, qr, solve_triangular

from klr_fast._kernels.base import FLOAT64
from klr_fast._rows.block import Block
from klr_fast._slicing import CALL_WORK, CHUNK_ENTRIES, spans
from klr_fast._solver.plan.plan import Plan
from klr_fast._solver.problem import Observer, Problem, Progress, Result
from klr_fast._solver.routes.fixed import fixed_basis
from klr_fast._typing import Array

# LAPACK's block size for the update of a factor.
_PANEL = 32


def _with_rows(R: Array, rows: Array) -> Array:
    """Update a triangular factor by more rows, in steps short enough to hear Ctrl-C."""
    for some in spans(len(rows), CALL_WORK / R.size + _PANEL):
        R = lapack.dtpqrt(0, min(_PANEL, len(R)), R, rows[some], overwrite_a=True)[0]
    return R


def _factor(block: Block, size: int, inverse_factor: Array | None, fit_intercept: bool) -> Array:
    """Return the triangular factor of this block's weighted rows of [1, L, targets]."""
    width = fit_intercept + size + len(block.targets)
    R = np.zeros((width, width), order="F")
    for span in spans(len(block.weight), CHUNK_ENTRIES / width + _PANEL):
        rows = np.arange(span.start, span.stop)
        ones, values = (
            np.ones((len(rows), int(fit_intercept))),
            block.leading_values(rows, inverse_factor),
        )
        design = np.hstack([ones, values, block.targets[:, span].T])
        R = _with_rows(R, design * np.sqrt(block.weight[span, None]))
    return R


def _least_norm(design: Array, targets: Array, norms: Array) -> Array:
    """Solve least squares for columns of these norms, which may differ by any factor.

    The rank is judged on columns of unit norm, and the solution's norm in their own units.
    """
    scale = 1 / np.where(norms > 0, norms, 1)
    Q, R, order = qr(design * scale, pivoting=True)
    rank = int(np.sum(abs(R.diagonal()) > np.finfo(float).eps * max(100, len(R))))
    W, free = np.zeros(targets.shape), np.zeros((len(R), len(R) - rank))
    if rank:
        W[order[:rank]] = solve_triangular(R[:rank, :rank], Q[:, :rank].T @ targets)
        free[order[:rank]] = -solve_triangular(R[:rank, :rank], R[:rank, rank:])
    free[order[rank:]] = np.eye(len(R) - rank)
    W, free = W * scale[:, None], free * scale[:, None]
    if free.size:
        free /= np.linalg.norm(free, axis=0)
        W -= free @ lstsq(free, W, lapack_driver="gelsy")[0]
    return W


def solve_direct(problem: Problem, plan: Plan, observer: Observer) -> Result:
    """Minimise the squared error alone. The result's objective is that loss."""
    fixed, settings, k = fixed_basis(problem, plan, observer), problem.settings, problem.k
    basis, first = fixed.basis, int(settings.fit_intercept)
    last = first + basis.size
    factors = basis.rows.each(_factor, basis.size, basis.inverse_factor, settings.fit_intercept)
    R = next(factors)
    for other in factors:
        R = _with_rows(R, other)
    # The intercept has no norm to minimise. It takes up the factor's first row, whatever W is.
    design, targets = R[first:last, first:last], R[first:last, last:]
    W = _least_norm(design, targets, np.linalg.norm(R[:, first:last], axis=0))
    intercept = (R[0, last:] - R[0, 1:last] @ W) / R[0, 0] if first else np.zeros(k)
    loss = float(np.square(design @ W - targets).sum() + np.square(R[last:, last:]).sum()) / 2
    return Result(
        fixed.export(np.column_stack([intercept, W.T])),
        loss * problem.encoding.weight_scale,
        0.0,
        loss,
        "converged",
        Progress(),
        plan.route,
        plan.precisions[FLOAT64].planned_bytes,
        shift=fixed.shift,
    )
