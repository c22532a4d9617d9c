"""Where a search without a grid starts: the data's own units of gamma and of the penalty."""

import numpy as np
from sklearn.preprocessing import StandardScaler

from klr_fast._estimators.kernel_choice import KernelChoice
from klr_fast._moments import feature_spread
from klr_fast._rows.table import LocalTable
from klr_fast._slicing import CHUNK_ENTRIES, spans

# Enough rows to tell a kernel's order of magnitude.
_SAMPLE = 64
# The least deviations of X that leave the search room: to raise gamma, and to raise C.
_LEAST_FOR_GAMMA, _LEAST_FOR_C = 1e-140, 1e-14


def typical_gamma(choice: KernelChoice, table: LocalTable) -> float:
    """The gamma that puts a typical pair of rows on the kernel's slope.

    For the RBF kernel on centred features this is "scale". Unlike that, it ignores the columns'
    offsets and has the right units for every kernel. Weights act as repeated rows. Parts of
    a composite kernel share the gamma, and get the geometric mean of their own.
    """
    for part in choice.open_parts:
        feature_spread(table.each, part.columns, _LEAST_FOR_GAMMA)
    columns, kept = StandardScaler(with_mean=False), np.flatnonzero(table.weight)
    for some in spans(len(kept), CHUNK_ENTRIES / 4 / table.row_width):
        rows = kept[some]
        columns.partial_fit(table.X[rows].astype(np.float64), sample_weight=table.weight[rows])
    # The mean's own rounding error is no spread.
    variance = np.where(np.sqrt(columns.var_) > 1e-14 * abs(columns.mean_), columns.var_, 0)
    sizes = {"dot": variance + columns.mean_**2, "manhattan": np.sqrt(variance)}
    gamma = 1.0
    for part in choice.open_parts:
        each = sizes.get(part._reduction, variance)
        size = float((each if part.columns is None else each[part.columns]).sum())
        if size > _LEAST_FOR_GAMMA**2 / 1e10:
            gamma /= size ** (1 / len(choice.open_parts))
    return gamma


def typical_C(choice: KernelChoice, table: LocalTable, seed: int) -> float:
    """The power of ten that acts as C=1 does on a kernel of unit size, as gamma makes others."""
    if choice.has_gamma:
        return 1.0
    if choice.kernel.linear or choice.kernel.pairwise:
        feature_spread(table.each, None, _LEAST_FOR_C if choice.kernel.linear else _LEAST_FOR_C**2)
    kernel, X = choice.kernel.bind(table.X, table.objects)
    n_rows = int(np.clip(CHUNK_ENTRIES / 4 / table.row_width, 4, _SAMPLE))
    X = X[np.random.default_rng(seed).choice(np.flatnonzero(table.weight), n_rows)]
    K = kernel.block(X, kernel.points(X))
    variance = K.diagonal().mean() - K.mean()
    spread = variance > 1e-14 * K.diagonal().mean()
    return 10.0 ** -int(np.clip(np.log10(variance), -22, 20)) if spread else 1.0
