"""What goes into a fit, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from klr_fast._losses import Loss
from klr_fast._solver.descent import Point
from klr_fast._typing import Array, Matrix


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
    #: The centres' positions among the training rows, if they are known.
    support: Array | None = None


@dataclass(frozen=True)
class Solution:
    model: Expansion
    objective: float
    gap: float
    #: Whether an observer ended the fit.
    interrupted: bool


class Observer:
    """Hears of a fit's progress. This one does nothing."""

    #: Iterations so far, over all solvers that the fit has used.
    n_iter = 0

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
    #: Is given each solution, with the scores of all rows.
    report: Callable[[Solution, Array], object]
    guess: Expansion | None = None
    #: Whether to give every row its coefficient, even where the landmarks' alone would serve.
    dense: bool = False
    #: The rows' positions in the user's data, if some were left out.
    positions: Array | None = None
