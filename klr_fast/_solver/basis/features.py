"""The linear kernel's basis: the features themselves.

Kernel values would square the features' range, and lose digits on unscaled columns.
"""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import row_norms

from klr_fast._rows import block as blocks
from klr_fast._rows.block import Block
from klr_fast._rows.sources import Centred
from klr_fast._rows.table import LocalTable
from klr_fast._slicing import CHUNK_ENTRIES, spans, take
from klr_fast._solver import tuning
from klr_fast._solver.basis.basis import Basis, FixedBasis
from klr_fast._solver.plan.memory import MemoryPlan
from klr_fast._solver.problem import Expansion, Problem
from klr_fast._typing import Array


def _column_sums(block: Block) -> tuple[Array | float, float]:
    X, weight = block.X, block.weight
    cuts = spans(len(weight), CHUNK_ENTRIES / X.shape[1])
    return sum(weight[rows] @ take(X, rows) for rows in cuts), weight.sum()


def _largest_square_norm(block: Block) -> float:
    return max(row_norms(L, squared=True).max() for _, (L,) in block.pieces())


def feature_basis(problem: Problem, memory: MemoryPlan) -> FixedBasis:
    table, kernel, k = problem.table, problem.kernel, problem.k
    assert isinstance(table, LocalTable)
    (n, d), is_sparse = table.X.shape, sparse.issparse(table.X)
    rows, mean = table.rows(problem.encoding, problem.settings.seed), np.zeros(d)
    stays_sparse = is_sparse and d > tuning.NARROW_FEATURES
    if stays_sparse:
        rows = rows.map(blocks.with_sparse_features, kernel)
    else:
        if problem.settings.fit_intercept:
            sums, total = rows.sum(_column_sums)
            mean = sums / total
        n_stored = 0 if is_sparse else int(memory.panel_bytes // (8 * d))
        rows = rows.with_source(Centred(kernel, mean), n_stored)
    basis = Basis(rows, n, d)
    basis.scores_determine_model = not stays_sparse and d < n / 2
    basis.scale = np.inf if basis.scores_determine_model else max(rows.each(_largest_square_norm))

    def export(coef: Array) -> Expansion:
        # Score c is the linear kernel's column at the point coef[c].
        W = coef[:, 1:].copy()
        return Expansion(np.eye(k), W, coef[:, 0] - W @ mean)

    def project(model: Expansion) -> Array:
        W = kernel.on_own_columns(model.coef @ model.centres)
        return np.column_stack([model.intercept + W @ mean, W])

    return FixedBasis(basis, export, project)
