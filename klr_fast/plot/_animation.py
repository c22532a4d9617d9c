"""A fit as an animated GIF."""

import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image  # a dependency of matplotlib
from sklearn.base import clone, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import check_scalar
from sklearn.utils.validation import has_fit_parameter

from klr_fast._checks import check_real
from klr_fast.plot._classes import plot_decision_regions, plot_probability
from klr_fast.plot._history import fitted_attribute
from klr_fast.plot._regression import plot_regression

_LAST_FRAME_MS = 1500


def _fit_watched(model: Any, X: Any, y: Any, weight: Any, see: Callable[[Any], None]) -> Any:
    """Fit a model, showing `see` all of it after each iteration, a pipeline's first steps too."""
    if isinstance(model, Pipeline):
        head, (name, last) = model[:-1], model.steps[-1]
        rows = head.fit_transform(X, y) if len(head) else X

        def whole(end: Any) -> Pipeline:
            return Pipeline([*head.steps, (name, end)])

        return whole(_fit_watched(last, rows, y, weight, lambda so_far: see(whole(so_far))))
    if not has_fit_parameter(model, "callback"):
        raise TypeError(
            f"{type(model).__name__}.fit takes no callback, so it cannot be watched. For a search, "
            "animate its best_estimator_."
        )
    return model.fit(X, y, weight, callback=see)


class _Reel:
    """Keeps the models of up to `length` iterations, crowded early, where a fit changes most."""

    def __init__(self, length: int) -> None:
        self.length, self.count = length, 0
        self.models: dict[int, Any] = {}

    def add(self, model: Any) -> None:
        self.count += 1
        self.models[self.count] = model
        if len(self.models) > self.length:
            # Drop the one whose neighbours are closest in ratio: never the first or the latest.
            kept = np.array(list(self.models))
            del self.models[kept[1 + (kept[2:] / kept[:-2]).argmin()]]


def animate_fit(
    estimator: Any,
    X: Any,
    y: Any,
    path: str | os.PathLike[str],
    *,
    sample_weight: Any = None,
    plot: Callable[..., Any] | None = None,
    max_frames: int = 30,
    fps: float = 4,
    figsize: tuple[float, float] = (5.5, 4.2),
    dpi: float = 90,
    **plot_params: Any,
) -> Any:
    """Fit a clone of the estimator, and save its iterations as an animated GIF.

    Parameters
    ----------
    estimator : estimator
        A klr_fast estimator or a pipeline that ends in one, fitted or not. It is left as it is.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        The training rows.
    y : array-like of shape (n_samples,)
        Their targets.
    path : str or path-like
        The file to write, ending in ".gif".
    sample_weight : array-like of shape (n_samples,), default=None
        Weights for the fit; in a pipeline, for its last step.
    plot : callable, default=None
        Draws a frame as ``plot(model, X, y, ax=ax, **plot_params)``. None is `plot_regression`
        for a regressor, `plot_probability` if there are probabilities, else
        `plot_decision_regions`.
    max_frames : int, default=30
        A longer fit shows its first and last iterations, and others ever further apart.
    fps : float, default=4
        Frames a second, at most 50. The last frame lingers.
    figsize : (width, height), default=(5.5, 4.2)
        In inches.
    dpi : float, default=90
        Pixels an inch.
    **plot_params
        Passed to ``plot``: ``features``, ``held`` and so on.

    Returns
    -------
    estimator
        The fitted clone.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from sklearn.datasets import make_moons
    >>> from klr_fast import KLR
    >>> from klr_fast.plot import animate_fit
    >>> X, y = make_moons(noise=0.1, random_state=0)
    >>> with TemporaryDirectory() as folder:
    ...     model = animate_fit(KLR(gamma=2), X, y, f"{folder}/fit.gif", max_frames=3)
    >>> model.score(X, y)
    1.0
    """
    path = Path(path)
    if path.suffix.lower() != ".gif":
        raise ValueError(f"path must end in .gif; got {path.name!r}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    check_scalar(max_frames, "max_frames", numbers.Integral, min_val=2)
    frame_ms = 1000 / check_real(fps, "fps", 0.1, 50)
    if plot is None and is_regressor(estimator):
        plot = plot_regression
    elif plot is None:
        plot = plot_probability if hasattr(estimator, "predict_proba") else plot_decision_regions

    def draw(model: Any) -> tuple[Figure, Any]:
        ax = (figure := Figure(figsize, dpi, layout="constrained")).subplots()
        plot(model, X, y, ax=ax, **plot_params)
        ax.set_title(f"iteration {fitted_attribute(model, 'n_iter_')}")
        return figure, ax

    reel = _Reel(max_frames)

    def see(model: Any) -> None:
        if not reel.count:
            draw(model)  # so that a mistake in plot_params shows before a long fit, not after it
        reel.add(model)

    fitted = _fit_watched(clone(estimator), X, y, sample_weight, see)
    reel.models[reel.count] = fitted
    frames, view = [], draw(fitted)[1].axis()
    for model in reel.models.values():
        figure, ax = draw(model)
        ax.axis(view)
        (canvas := FigureCanvasAgg(figure)).draw()
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    durations = [frame_ms] * (len(frames) - 1) + [max(frame_ms, _LAST_FRAME_MS)]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return fitted
