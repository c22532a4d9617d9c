"""Training curves."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from klr_fast.plot import _style as style

#: For each metric: its name on the axis, and the columns of the history with their names.
_CURVES = {
    "loss": ("mean loss", {"train_loss": "training", "val_loss": "held out"}),
    "accuracy": ("accuracy", {"train_accuracy": "training", "val_accuracy": "held out"}),
    "objective": ("objective", {"objective": "objective"}),
    "gap": ("duality gap", {"gap": "duality gap"}),
}


def fitted_attribute(estimator: Any, name: str) -> Any:
    """Find an attribute on an estimator, at the end of a pipeline or on a search's best model."""
    check_is_fitted(estimator)
    if hasattr(estimator, name):
        return getattr(estimator, name)
    if isinstance(estimator, Pipeline):
        return fitted_attribute(estimator[-1], name)
    if hasattr(estimator, "best_estimator_"):
        return fitted_attribute(estimator.best_estimator_, name)
    raise TypeError(f"This plot needs {name}, which {type(estimator).__name__} does not have.")


def plot_history(
    estimator: Any, metric: str = "loss", *, against: str = "iteration", ax: Axes | None = None
) -> Axes:
    """Draw the course of a fit, with the held-out curve too if ``fit`` had ``X_val``.

    Parameters
    ----------
    estimator : estimator
        A fitted klr_fast estimator, or a pipeline or search around one.
    metric : {"loss", "accuracy", "objective", "gap"}, default="loss"
        What to draw. The duality gap is on a logarithmic scale, at the iterations that computed it.
    against : {"iteration", "time"}, default="iteration"
        The horizontal axis.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. None makes a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import make_moons
    >>> from klr_fast import KLR
    >>> from klr_fast.plot import plot_history
    >>> X, y = make_moons(200, noise=0.2, random_state=0)
    >>> model = KLR().fit(X[:150], y[:150], X_val=X[150:], y_val=y[150:])
    >>> ax = plot_history(model, "accuracy", ax=Figure().subplots())
    >>> [line.get_label() for line in ax.lines]
    ['training', 'held out']
    """
    history = fitted_attribute(estimator, "history_")
    known = [name for name, (_, columns) in _CURVES.items() if columns.keys() & history.keys()]
    if metric not in known:
        raise ValueError(f"metric must be one of {known} for this estimator; got {metric!r}.")
    if against not in ("iteration", "time"):
        raise ValueError(f"against must be 'iteration' or 'time'; got {against!r}.")
    by_time, (title, columns) = against == "time", _CURVES[metric]
    along = history["time"] if by_time else np.arange(1, len(history["time"]) + 1)
    ax, entries = style.axes_or_new(ax), []
    for column in (column for column in columns if column in history):
        values = history[column]
        # Between passes the gap is NaN, and at the end it can round to zero.
        shown = values > 0 if metric == "gap" else np.isfinite(values)
        (line,) = ax.plot(
            along[shown],
            values[shown],
            color=style.colour(len(ax.lines)),
            linestyle="--" if column.startswith("val") else "-",
            marker="o" if shown.sum() <= 30 else "",
            markersize=3,
            label=columns[column],
        )
        entries.append((columns[column], line))
    if metric == "gap" and shown.any():
        ax.set_yscale("log")
    if not by_time:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    style.label_axes(ax, "time (s)" if by_time else "iteration", title)
    if len(columns) > 1:
        style.add_to_legend(ax, entries)
    return ax
