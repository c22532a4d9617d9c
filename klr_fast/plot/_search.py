"""The scores of a search over its parameters."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from klr_fast._typing import Array
from klr_fast.plot import _style as style
from klr_fast.plot._history import fitted_attribute

_SCORE = "mean held-out score"
_MOST_TICKS = 12


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


@dataclass
class _Parameter:
    """The values that a parameter took, one to a step: numbers rising, then any others."""

    name: str
    ticks: list[str]
    #: The step of each candidate.
    steps: Array

    @classmethod
    def of(cls, name: str, values: list[Any]) -> "_Parameter":
        keys = [(0, float(v)) if _is_number(v) else (1, str(v)) for v in values]
        ordered = sorted(set(keys))
        ticks = [v if isinstance(v, str) else f"{float(f'{v:.3g}'):g}" for _, v in ordered]
        return cls(name, ticks, np.array([ordered.index(key) for key in keys]))

    def mark(self, axis: Axis, best: int, **text: Any) -> None:
        """Label as many steps as there is room for, the best candidate's among them."""
        stride = -(-len(self.ticks) // _MOST_TICKS)
        shown = range(self.steps[best] % stride, len(self.ticks), stride)
        axis.set_ticks(shown, [self.ticks[i] for i in shown], **style.LITERAL, **text)
        axis.set_label_text(self.name, **style.LITERAL)


def _draw_surface(ax: Axes, up: _Parameter, across: _Parameter, scores: Array) -> None:
    surface = np.full((len(up.ticks), len(across.ticks)), np.nan)
    surface[up.steps, across.steps] = scores
    # Hopeless candidates can score so low that all the good ones would get one colour.
    worst, middle, top = np.nanpercentile(scores, [0, 50, 100])
    floor = max(worst, top - 2 * (top - middle)) if middle < top else worst
    image = ax.imshow(
        surface, cmap="viridis", vmin=floor, origin="lower", aspect="auto", interpolation="nearest"
    )
    ax.figure.colorbar(image, ax=ax, extend="min" if worst < floor else "neither", label=_SCORE)


def plot_cv_results(search: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the mean score of each candidate of a search, with a star on the one chosen.

    Two parameters give a map, blank where the search did not go. One gives a curve, with a band of
    one standard deviation over the folds. The values tried are spaced evenly, in order.

    Parameters
    ----------
    search : estimator
        A fitted ``KernelLogisticRegressionCV`` or ``KernelRidgeCV``, a ``GridSearchCV`` with one
        score and one or two parameters, or a pipeline that ends in one of these.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. None makes a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_iris
    >>> from klr_fast import KernelLogisticRegressionCV
    >>> from klr_fast.plot import plot_cv_results
    >>> search = KernelLogisticRegressionCV(Cs=[1, 100], gammas=[0.1, 10], cv=3)
    >>> ax = plot_cv_results(search.fit(*load_iris(return_X_y=True)), ax=Figure().subplots())
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('gamma', 'C')
    """
    results = fitted_attribute(search, "cv_results_")
    if "mean_test_score" not in results:
        raise ValueError("This plot needs a search with a single score.")
    best, candidates = fitted_attribute(search, "best_index_"), results["params"]
    scores = np.where(np.isfinite(results["mean_test_score"]), results["mean_test_score"], np.nan)
    names = dict.fromkeys(name for candidate in candidates for name in candidate)
    parameters = [
        _Parameter.of(name, [candidate.get(name) for candidate in candidates]) for name in names
    ]
    varied = [parameter for parameter in parameters if len(parameter.ticks) > 1] or parameters[:1]
    if len(varied) not in (1, 2):
        found = [parameter.name for parameter in varied]
        raise ValueError(f"This plot shows one or two parameters, but the search varies {found}.")
    ax, across = style.axes_or_new(ax), varied[-1]
    if len(varied) == 2:
        _draw_surface(ax, varied[0], across, scores)
        varied[0].mark(ax.yaxis, best)
        height = varied[0].steps[best]
    else:
        order = np.argsort(across.steps)
        steps, mean, spread = across.steps[order], scores[order], results["std_test_score"][order]
        ax.fill_between(steps, mean - spread, mean + spread, color=style.colour(0), alpha=0.2, lw=0)
        ax.plot(steps, mean, "o-", color=style.colour(0), markersize=4)
        ax.set_ylabel(_SCORE)
        height = scores[best]
    across.mark(ax.xaxis, best, rotation=45, ha="right", rotation_mode="anchor")
    ax.plot(across.steps[best], height, "*", markersize=14, color="white", markeredgecolor="black")
    chosen = ", ".join(f"{p.name} = {p.ticks[p.steps[best]]}" for p in varied)
    ax.set_title(f"{chosen}: score {scores[best]:.4g}", fontsize="medium", **style.LITERAL)
    return ax
