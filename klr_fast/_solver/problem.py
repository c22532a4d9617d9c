"""What goes into a fit, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from klr_fast._kernels.base import Kernel
from klr_fast._losses import Loss
from klr_fast._rows.table import LocalTable, Table
from klr_fast._solver import accuracy, tuning
from klr_fast._typing import Array, Matrix

#: How a fit ended: by the stopping rule, at the limit of iterations, at an observer's wish, or
#: because rounding errors prevented further progress.
Status = Literal["converged", "max_iter", "stopped", "stalled"]
Route = Literal["exact", "landmarks", "features", "direct"]


@dataclass(frozen=True)
class Settings:
    fit_intercept: bool
    tol: float
    max_iter: float
    seed: int
    #: The memory budget, in bytes.
    budget: float
    #: Whether the model is only to be scored. The gap's goal stays, but single predictions may be
    #: less settled, the objective keeps its float32 digits, and no row is cut from the model.
    for_scoring: bool = False

    @property
    def small_move(self) -> float:
        """A move of the predictions that shows them settled: 3e-4 at tol=1e-6."""
        factor = accuracy.SETTLED_MOVE_FOR_SCORING if self.for_scoring else accuracy.SETTLED_MOVE
        return factor * self.tol**0.5

    def is_settled(self, scaled_gap: Any, moved: Any) -> Any:
        """The second half of the stopping rule, given the gap times the largest K(x, x).

        A relative gap is not enough: the objective grows with the rows, while the error at an
        outlier does not shrink. So the gap must also be small in itself, which bounds every score,
        or the predictions must have stopped moving.
        """
        return (scaled_gap <= accuracy.GAP_PER_TOL * self.tol) | (moved <= self.small_move)


@dataclass(frozen=True)
class Expansion:
    """The scores coef @ K(centres, x) + intercept."""

    coef: Array
    centres: Matrix
    intercept: Array
    #: The centres' positions among the training rows, if they are training rows.
    support: Array | None = None


class Encoding(Protocol):
    """Maps a table's targets and weights to the solver's, of shapes (k, n) and (n,)."""

    @property
    def n_scores(self) -> int: ...

    @property
    def weight_scale(self) -> float:
        """What the weights were divided by, to bring them near 1."""

    def __call__(self, y: Array, weight: Array) -> tuple[Array, Array]: ...


@dataclass(frozen=True)
class Problem:
    """Minimise C * sum(weight * loss) + |f|^2 / 2, for each of the rising `Cs` in turn."""

    table: Table
    encoding: Encoding
    kernel: Kernel
    loss: Loss
    #: Infinity stands for no penalty, which only the squared error allows.
    Cs: Sequence[float]
    settings: Settings
    #: A number of landmarks, or their rows, to restrict f to.
    landmarks: int | Matrix | None = None
    #: A model to start from, if it is better than zero.
    guess: Expansion | None = None

    def on_kernel_rows(self) -> "Problem":
        """Return the problem with the rows in the form that its kernel takes."""
        if not isinstance(self.table, LocalTable):
            return self
        kernel, X = self.kernel.bind(self.table.X, self.table.objects)
        return replace(self, kernel=kernel, table=replace(self.table, X=X))

    @property
    def k(self) -> int:
        return self.encoding.n_scores

    @property
    def stages(self) -> list[tuple[float, bool]]:
        """Each C for the encoded weights, with whether its result is wanted or only leads on.

        At a large C each row that crosses the hinge's margin cuts a step short, unless the active
        rows are known from a smaller C.
        """
        Cs = [C * self.encoding.weight_scale for C in self.Cs]
        n_leading = int(np.ceil(np.log10(Cs[0] / tuning.EASY_KINK))) if self.loss.kinked else 0
        leading = [(Cs[0] / 10**step, False) for step in range(n_leading, 0, -1)]
        return [*leading, *((C, True) for C in Cs)]


@dataclass
class Progress:
    """The work done towards one result. It outlives a basis, as when the precision changes."""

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

    def on_step(
        self, objective: float, loss: float, correct: float, model: Callable[[], Expansion]
    ) -> bool:
        """Hear of an iteration, and return whether to stop.

        `correct` is the weight of the rows that are classified correctly, and `model` builds the
        model so far.
        """
        return False

    def on_gap(self, objective: float, gap: float) -> None:
        """Hear of a new bound on the excess."""

    def on_work(self, label: str, share: float) -> None:
        """Hear how far a long step between iterations has come."""
