"""How many pivots a problem deserves: a cost model that weighs them against passes.

It steers speed only. Costs are multiply-adds at the rate of a matrix product.
"""

import math
from dataclasses import dataclass

from klr_fast._solver import tuning


def top_eigenvalue(trace: float, n_pivots: float) -> float:
    """Estimate the top eigenvalue of the loss's Hessian outside the pivots from its trace.

    The constants fit the passes' rates on the benchmark tasks, from 2 to 784 features.
    """
    each = trace / max(n_pivots, 1)
    return 1.3 * each + 1.5 * math.sqrt(each)


def passes_needed(top: float, digits: float) -> float:
    """Passes that shrink the gap by exp(digits), at the rate of conjugate gradients."""
    root = math.sqrt(1 + top)
    return max(1.5, digits / (2 * math.log1p(2 / (root - 1 + 1e-9))))


def pivots_without_pass(
    r: int, decay: float, bound: float, goal: float, negligible: float
) -> float:
    """Estimate how many pivots would bring the `bound` at r below both limits.

    What is negligible grows as the bound falls, so those two meet about half way; and the decay of
    smooth problems quickens.
    """
    digits = max(
        share * (math.log(bound + limit + 1e-300) - math.log(limit + 1e-300))
        for share, limit in ((1, goal), (0.6, negligible))
    )
    return 16 + r * math.exp(min(20, digits / (1.3 * decay + 1e-9)))


@dataclass(frozen=True)
class Costs:
    n_rows: int
    n_scores: int
    #: One pass, one kernel value, and fetching one entry in a sweep.
    one_pass: float
    one_value: float
    one_entry: float
    quadratic: bool

    def sweep(self, r: float) -> float:
        return self.n_rows * r * (2 * self.n_scores + self.one_entry)

    def growth(self, r: float, more: float) -> float:
        """Going from r pivots to `more`, with the preconditioners that follow."""
        if more == r:
            return 0
        # Writing a value to fresh memory costs about 100.
        pivots = self.n_rows * (more - r) * (0.65 * (more + r) + self.one_value + 100)
        if self.quadratic:
            return pivots + (self.n_rows / 2 + more) * more**2
        # About five preconditioners follow, each at 2.5 r^3 for a class.
        return pivots + 5 * self.n_scores * 2.5 * more**3

    def with_passes(self, r: float, more: float, n_passes: float) -> float:
        each = self.one_pass + tuning.SWEEPS_PER_PASS * self.sweep(more) + tuning.PASS_OVERHEAD
        return self.growth(r, more) + n_passes * each

    def best_size(
        self, r: int, trace: float, decay: float, digits: float, restarts: bool
    ) -> tuple[int, float]:
        """Return the best number of pivots from r on, and what finishing with it would cost.

        The Hessian's `trace` outside the pivots falls as r ** -decay. If growing `restarts` the
        directions, that takes another pass.
        """

        def cost(more: int) -> float:
            left = trace * (r / more) ** decay * (self.n_rows - more) / max(1, self.n_rows - r)
            n_passes = passes_needed(top_eigenvalue(left, more), digits)
            return self.with_passes(r, more, n_passes + (restarts and more > r))

        sizes = [min(self.n_rows, int(r * factor)) for factor in (1.5, 2, 2.7, 3.5)]
        best = min(sizes, key=cost)
        return (best, cost(best)) if cost(best) < tuning.WORTHWHILE * cost(r) else (r, cost(r))
