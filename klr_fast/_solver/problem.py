"""What goes into a fit, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from klr_fast._losses import Loss
from klr_fast._solver.descent import Point
from klr_fast._typing import Array, Matrix

#: How a fit ended: by the stopping rule, at the limit of iterations, at an observer's wish, or
#: because rounding errors prevented further progress.
Status = Literal["converged", "max_iter", "stopped", "stalled"]
Route = Literal["exact", "landmarks", "features", "direct"]

# A loss with a kink is solved from at most this C upwards, a factor of ten at a time.
_EASY_KINK = 100


@dataclass(frozen=True)
class Settings:
    loss: Loss
    fit_intercept: bool
    tol: float
    max_iter: float
    seed: int
    #: The memory budget, in bytes.
    memory: float
    #: Whether the model is only to be scored. The gap's goal stays, but single rows may be less
    #: still, the objective keeps its float32 digits, and rows without a coefficient are not cut.
    trial: bool = False

    @property
    def small_move(self) -> float:
        """A move of the predictions that shows them settled: 3e-4 at tol=1e-6."""
        return (3 if self.trial else 0.3) * self.tol**0.5

    def is_settled(self, scaled_gap: Any, moved: Any) -> Any:
        """The second half of the stopping rule, given the gap times the largest K(x, x).

        A relative gap is not enough: the objective grows with the rows, while the error at an
        outlier does not shrink. So the gap must also be small in itself, which bounds every score,
        or the predictions must have stopped moving.
        """
        # A score is off by at most sqrt(2 gap K(x, x)), and a probability by a quarter of that.
        return (scaled_gap <= 8 * self.tol) | (moved <= self.small_move)


@dataclass(frozen=True)
class Expansion:
    """The scores coef @ K(centres, x) + intercept."""

    coef: Array
    centres: Matrix
    intercept: Array
    #: The centres' positions among the training rows, if they are training rows.
    support: Array | None = None


@dataclass
class Progress:
    """The work done towards one result. It outlives a solver, as when the precision changes."""

    n_iter: int = 0
    #: Products with the whole kernel matrix.
    n_products: int = 0
    #: Why no further step may be taken, once that is so.
    halt: Literal["max_iter", "stopped"] | None = None


@dataclass(frozen=True)
class Result:
    """A model, how good it is, and how it was reached."""

    model: Expansion
    objective: float
    gap: float
    #: The weighted loss, without C.
    loss: float
    status: Status
    progress: Progress
    route: Route
    planned_bytes: float
    precision: str = "float64"
    #: What was added to the kernel's diagonal to make it positive semi-definite, and whether the
    #: penalty was lowered by as much, which leaves the solution that of the kernel as given.
    shift: float = 0.0
    compensated: bool = False
    #: The scores of all rows, if the solver has them at hand.
    scores: Array | None = None


class Observer:
    """Hears of a fit's progress. This one does nothing."""

    def on_step(self, point: Point, model: Callable[[], Expansion]) -> bool:
        """Hear of an iteration, and return whether to stop. `model` builds the model so far."""
        return False

    def on_gap(self, objective: float, gap: float) -> None:
        """Hear of a new bound on the excess."""

    def on_work(self, label: str, share: float) -> None:
        """Hear how far a long step between iterations has come."""


@dataclass(frozen=True)
class Task:
    """One model to fit on shared rows, at each C in turn. Rows outside it have no weight."""

    targets: Array
    weight: Array
    Cs: Sequence[float]
    settings: Settings
    observer: Observer
    guess: Expansion | None = None
    #: Whether to give every row its coefficient, even where the landmarks' alone would serve.
    dense: bool = False
    #: The rows' positions in the user's data, if some were left out.
    positions: Array | None = None


def stages(Cs: Sequence[float], loss: Loss) -> list[tuple[float, bool]]:
    """List each C to solve for, with whether its result is wanted or it only leads to the next.

    At a large C each row that crosses the hinge's margin cuts a step short, unless the active rows
    are known from a smaller C.
    """
    n_leading = int(np.ceil(np.log10(Cs[0] / _EASY_KINK))) if loss.kinked else 0
    leading = [(Cs[0] / 10**step, False) for step in range(n_leading, 0, -1)]
    return [*leading, *((C, True) for C in Cs)]
