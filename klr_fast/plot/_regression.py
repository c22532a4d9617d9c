"""A regressor's curve along one feature."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted

from klr_fast.plot import _style as style
from klr_fast.plot._section import Feature, Range, Section, spaced


def _target_names(y: Any, count: int) -> list[str]:
    if hasattr(y, "columns"):
        return [str(name) for name in y.columns]
    return [str(getattr(y, "name", None) or "y")] if count == 1 else [f"y{i}" for i in range(count)]


def plot_regression(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    feature: Feature = 0,
    held: Mapping[Any, Any] | None = None,
    label: str | None = None,
    limits: Range | None = None,
    resolution: int = 500,
    feature_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the prediction of each target along one feature, over the data.

    Parameters
    ----------
    estimator : regressor
        Any fitted scikit-learn regressor, pipeline or search.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        Rows with all the features that the estimator takes.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
        Their targets. Without them, no points are drawn.
    feature : int or str, default=0
        The feature to follow, by position or name.
    held : dict, default=None
        Values for the other features, as in `plot_decision_regions`.
    label : str, default=None
        The curve's name in the legend. Each call on the same ``ax`` takes new colours.
    limits : (low, high), default=None
        The range of the curve. None is that of the data.
    resolution : int, default=500
        Points on the curve.
    feature_names : sequence of str, default=None
        A name for each column of ``X``. None takes them from ``X`` or the estimator.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. None makes a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np
    >>> from matplotlib.figure import Figure
    >>> from klr_fast import KernelRidge
    >>> from klr_fast.plot import plot_regression
    >>> X = np.linspace(0, 6, 50)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> model = KernelRidge(alpha=1e-3, kernel="rbf").fit(X, y)
    >>> ax = plot_regression(model, X, y, ax=Figure().subplots())
    >>> print(ax.lines[0].get_ydata().max().round(2))
    1.0
    """
    if not is_regressor(estimator):
        raise TypeError("This plot needs a regressor. For a classifier, use plot_decision_regions.")
    check_is_fitted(estimator)
    section = Section(estimator, X, [feature], held, feature_names)
    along = spaced(section.span(0, limits, margin=0)[1], resolution)
    curves = section.evaluate(estimator.predict, along).reshape(resolution, -1).T
    observed = None if y is None else section.check_targets(y).T
    if observed is not None and len(observed) != len(curves):
        raise ValueError(f"y has {len(observed)} targets, but the model has {len(curves)}.")
    ax, single = style.axes_or_new(ax), len(curves) == 1
    targets, entries = _target_names(y, len(curves)), []
    for i, curve in enumerate(curves):
        colour = style.colour(len(ax.lines))
        name = ": ".join(filter(None, [label, None if single else targets[i]]))
        if observed is not None:
            ax.scatter(
                section.values[0],
                observed[i],
                s=style.marker_area(section.n_rows) / 2,
                color="0.45" if single else colour,
                marker=style.marker(i),
                alpha=0.6,
                linewidths=0,
            )
        (line,) = ax.plot(along, curve, color=colour, linewidth=2, label=name)
        if name:
            entries.append((name, line))
    if limits is not None:
        ax.set_xlim(limits)
    # A further curve without data keeps the name that the data gave.
    up = (y is None and ax.get_ylabel()) or (targets[0] if single else "y")
    style.label_axes(ax, section.names[0], up)
    if entries:
        style.add_to_legend(ax, entries)
    return ax
