"""Pictures of fitted models, of fits and of searches. These need matplotlib."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "klr_fast.plot needs matplotlib, which the 'plot' extra brings. Install it with: "
        "pip install matplotlib",
        name=error.name,
    ) from error

from klr_fast.plot._animation import animate_fit
from klr_fast.plot._classes import plot_decision_regions, plot_probability
from klr_fast.plot._history import plot_history
from klr_fast.plot._regression import plot_regression
from klr_fast.plot._search import plot_cv_results

__all__ = [
    "animate_fit",
    "plot_cv_results",
    "plot_decision_regions",
    "plot_history",
    "plot_probability",
    "plot_regression",
]
