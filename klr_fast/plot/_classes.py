"""A classifier's decisions and probabilities over the plane of two features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, to_rgb
from scipy.ndimage import distance_transform_edt
from sklearn.base import is_classifier
from sklearn.utils import column_or_1d
from sklearn.utils.validation import check_is_fitted

from klr_fast._typing import Array
from klr_fast.plot import _style as style
from klr_fast.plot._section import Feature, Range, Section, spaced

_TENTHS = np.linspace(0, 1, 11)


def _tint(index: int, strength: float) -> tuple[float, float, float]:
    """A class's colour, thinned with white."""
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(style.colour(index)))
    return red, green, blue


class _Plane:
    """A grid over two features, with the classes and the data to draw on it."""

    def __init__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        features: Sequence[Feature],
        held: Mapping[Any, Any] | None,
        limits: tuple[Range | None, Range | None] | None,
        resolution: int,
        feature_names: Sequence[str] | None,
        class_names: Sequence[str] | None,
    ) -> None:
        if not is_classifier(estimator):
            raise TypeError("This plot needs a classifier. For a regressor, use plot_regression.")
        check_is_fitted(estimator)
        if np.isscalar(features) or len(features) != 2:
            raise ValueError(f"features must be two indices or names; got {features!r}.")
        if limits is not None and len(limits) != 2:
            raise ValueError(f"limits must have a (low, high) pair for each axis; got {limits!r}.")
        self.classes = np.asarray(estimator.classes_).tolist()
        self.names = [str(name) for name in (self.classes if class_names is None else class_names)]
        if len(self.names) != len(self.classes):
            raise ValueError(f"class_names must have a name for each of {self.classes}.")
        self.section = section = Section(estimator, X, features, held, feature_names)
        self.y = None if y is None else self.indices(column_or_1d(section.check_targets(y)))
        spans = [section.span(i, given, 0.06) for i, given in enumerate(limits or (None, None))]
        self.view = [shown for shown, _ in spans]
        self.grid = np.meshgrid(*(spaced(asked, resolution) for _, asked in spans))

    def indices(self, labels: Any) -> Array:
        """Return the position of each label among the classes."""
        position = {label: index for index, label in enumerate(self.classes)}
        try:
            return np.array([position[label] for label in np.ravel(labels).tolist()])
        except KeyError as error:
            raise ValueError(f"{error} is not among the classes {self.classes}.") from None

    def evaluate(self, method: Any) -> Array:
        values = self.section.evaluate(method, *self.grid)
        return values.reshape(*self.grid[0].shape, *values.shape[1:])

    def outline(self, ax: Axes, winner: Array) -> None:
        """Draw the borders between classes, and name the regions if colours have to repeat."""
        present = np.unique(winner)
        for index in present:
            inside = winner == index
            if len(present) > 1:
                ax.contour(*self.grid, inside, levels=[0.5], colors="0.3", linewidths=0.6)
            if len(self.classes) > len(style.COLOURS):
                deepest = distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1].argmax()
                ax.text(
                    self.grid[0].flat[deepest],
                    self.grid[1].flat[deepest],
                    self.names[index],
                    ha="center",
                    va="center",
                    fontsize="small",
                    bbox={"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none", "alpha": 0.8},
                    clip_on=True,
                    **style.LITERAL,
                )

    def finish(self, ax: Axes) -> Axes:
        """Draw the data, the legend and the labels."""
        across, up = self.section.values
        area, entries = style.marker_area(len(across)), []
        for index, name in enumerate(self.names):
            rows = slice(0) if self.y is None else self.y == index
            points = ax.scatter(
                across[rows],
                up[rows],
                s=area,
                color=style.colour(index),
                marker=style.marker(index),
                edgecolors="black",
                linewidths=area / 60,
                label=name,
                zorder=2.5,
            )
            entries.append((name, points))
        ax.set(xlim=self.view[0], ylim=self.view[1])
        style.label_axes(ax, *self.section.names)
        style.add_to_legend(ax, entries)
        return ax


def plot_decision_regions(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    features: Sequence[Feature] = (0, 1),
    held: Mapping[Any, Any] | None = None,
    limits: tuple[Range | None, Range | None] | None = None,
    resolution: int = 300,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Colour the plane of two features by the class predicted, and draw the data on it.

    Parameters
    ----------
    estimator : classifier
        Any fitted scikit-learn classifier, pipeline or search.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        Rows with all the features that the estimator takes.
    y : array-like of shape (n_samples,), default=None
        Their labels. Without them, no points are drawn.
    features : pair of int or str, default=(0, 1)
        The features across and up, by position or name.
    held : dict, default=None
        Values for the other features, by position or name. Those not given are held at their
        median in ``X``, or their commonest value if they are not numbers.
    limits : pair of (low, high), default=None
        The ranges across and up. None, for both or either, covers the data.
    resolution : int, default=300
        Grid points along each axis.
    feature_names : sequence of str, default=None
        A name for each column of ``X``. None takes them from ``X`` or the estimator.
    class_names : sequence of str, default=None
        A name for each of ``classes_``. None shows the labels.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. None makes a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_iris
    >>> from klr_fast import KLR
    >>> from klr_fast.plot import plot_decision_regions
    >>> X, y = load_iris(return_X_y=True)
    >>> model, ax = KLR().fit(X, y), Figure().subplots()
    >>> plot_decision_regions(model, X, y, features=(2, 3), held={0: 6.0}, ax=ax).get_xlabel()
    'x2'
    """
    plane = _Plane(estimator, X, y, features, held, limits, resolution, feature_names, class_names)
    winner = plane.indices(plane.evaluate(estimator.predict)).reshape(resolution, resolution)
    ax, k = style.axes_or_new(ax), len(plane.classes)
    tints = ListedColormap([_tint(index, 0.35) for index in range(k)])
    ax.pcolormesh(*plane.grid, winner, cmap=tints, vmin=-0.5, vmax=k - 0.5, rasterized=True)
    plane.outline(ax, winner)
    return plane.finish(ax)


def plot_probability(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    features: Sequence[Feature] = (0, 1),
    held: Mapping[Any, Any] | None = None,
    target: Any = None,
    colorbar: bool = True,
    limits: tuple[Range | None, Range | None] | None = None,
    resolution: int = 300,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw contours of probability over the plane of two features, and the data on them.

    Parameters
    ----------
    estimator : classifier
        Any fitted scikit-learn classifier, pipeline or search that has ``predict_proba``.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        Rows with all the features that the estimator takes.
    y : array-like of shape (n_samples,), default=None
        Their labels. Without them, no points are drawn.
    features, held
        The two features to show, and values for the rest, as in `plot_decision_regions`.
    target : label, default=None
        The class whose probability to show. None is ``classes_[1]`` if there are two. With more,
        None gives each point the colour of its likeliest class, stronger where that is likelier.
    colorbar : bool, default=True
        Whether to put the scale beside the plot.
    limits, resolution, feature_names, class_names, ax
        As in `plot_decision_regions`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import make_moons
    >>> from klr_fast import KLR
    >>> from klr_fast.plot import plot_probability
    >>> X, y = make_moons(noise=0.2, random_state=0)
    >>> ax = plot_probability(KLR().fit(X, y), X, y, ax=Figure().subplots())
    >>> ax.figure.axes[-1].get_ylabel()
    'probability of 1'
    """
    plane = _Plane(estimator, X, y, features, held, limits, resolution, feature_names, class_names)
    if not hasattr(estimator, "predict_proba"):
        raise TypeError("This classifier gives no probabilities. Use plot_decision_regions.")
    binary = len(plane.classes) == 2
    index = int(plane.indices(target)[0]) if target is not None else 1 if binary else None
    proba = plane.evaluate(estimator.predict_proba).clip(0, 1)
    ax = style.axes_or_new(ax)
    if index is None:
        winner, tenth = proba.argmax(axis=2), (10 * proba.max(axis=2)).astype(int).clip(max=9)
        # The square keeps the steps visible at the top, where most of the plane lies.
        strengths = 0.7 * _TENTHS[1:] ** 2
        shades = np.array([[_tint(i, s) for s in strengths] for i in range(len(plane.classes))])
        greys = ListedColormap([str(1 - s) for s in strengths])
        # The mesh has its own colours, so its colour map serves the scale alone.
        scale: Any = ax.pcolormesh(
            *plane.grid, shades[winner, tenth], cmap=greys, vmin=0, vmax=1, rasterized=True
        )
        plane.outline(ax, winner)
        subject = "the likeliest class"
    else:
        shown, ramp = proba[:, :, index], [_tint(index, 0), _tint(index, 0.75)]
        if binary:
            ramp.insert(0, _tint(1 - index, 0.75))
        colours = LinearSegmentedColormap.from_list("probability", ramp)
        scale = ax.contourf(*plane.grid, shown, levels=_TENTHS, cmap=colours)
        if shown.min() < 0.5 < shown.max():
            ax.contour(*plane.grid, shown, levels=[0.5], colors="0.2", linewidths=1)
        subject = plane.names[index]
    if colorbar:
        ax.figure.colorbar(scale, ax=ax).set_label(f"probability of {subject}", **style.LITERAL)
    return plane.finish(ax)
