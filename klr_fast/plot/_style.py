"""The look that all plots share: colours, markers, and text that is shown as it was given."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection

# Okabe and Ito's colours, which stay apart under colour blindness, with grey for their black.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#777777")
# Nine markers against eight colours give 72 different pairs.
MARKERS = "os^DvPX<>"

#: Text properties under which "$" and backslashes mean themselves.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_LEGEND_ROWS = 13
_FULL_AREA = 28


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def marker_area(n_points: int) -> float:
    """In square points: smaller in a crowd, so that what lies beneath still shows."""
    return min(_FULL_AREA, max(3, 8000 / n_points))


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    # Those who bring their own Axes, in a server for instance, never load pyplot and its backend.
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def label_axes(ax: Axes, across: str, up: str) -> None:
    ax.set_xlabel(across, **LITERAL)
    ax.set_ylabel(up, **LITERAL)


def add_to_legend(ax: Axes, entries: Sequence[tuple[str, Artist]]) -> None:
    """Show named artists in the legend, after those of other names that it already has."""
    if earlier := ax.get_legend():
        new = {name for name, _ in entries}
        shown = zip(earlier.get_texts(), earlier.legend_handles, strict=True)
        entries = [(t.get_text(), a) for t, a in shown if a and t.get_text() not in new] + [
            *entries
        ]
    # A long legend would cover the plot, so it stands beside it.
    beside: dict[str, Any] = {
        "loc": "upper left",
        "bbox_to_anchor": (1, 1),
        "ncols": -(-len(entries) // _LEGEND_ROWS),
        "columnspacing": 0.6,
    }
    # The names go in afterwards: before matplotlib 3.10, one that starts with "_" is dropped.
    legend = ax.legend(
        [artist for _, artist in entries],
        [" "] * len(entries),
        fontsize="small",
        handletextpad=0.3,
        **(beside if len(entries) > 5 else {"loc": "best"}),
    )
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, **LITERAL)
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes([_FULL_AREA])
