"""The charts of the report."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.baselines import OURS, PROBABILISTIC, SVMS
from benchmarks.results import Results, duration
from benchmarks.summary import fastest

_COLOURS = ["#0072B2", "#E69F00", "#009E73"]


def headline(results: Results, path: Path) -> None:
    """Bars of the fit times on the standard tasks, each panel on its own linear scale."""
    cases = [case for case in results if case.startswith("fit: ")]
    sides = {OURS: (OURS,), "faster SVC": SVMS, "fastest peer with\nprobabilities": PROBABILISTIC}
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for case, ax in zip(cases, figure.subplots(2, 3, sharey=True).flat, strict=False):
        for row, names in enumerate(sides.values()):
            if best := fastest(results[case], names):
                bar = ax.barh(-row, best["seconds"], color=_COLOURS[row])
                ax.bar_label(bar, [duration(best)], padding=3)
        ax.set(title=case.partition(": ")[2], xticks=[], xmargin=0.4)
        ax.set_yticks(-np.arange(len(sides)), list(sides))
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Time to fit (shorter is better)")
    figure.savefig(path, dpi=100)


def scaling(results: Results, path: Path) -> None:
    """Time and memory against the number of rows."""
    cases = [case for case in results if case.startswith("scaling: ")]
    sizes = [int(re.sub(r"\D", "", case)) for case in cases]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    labels = {"seconds": "Seconds to fit", "peak_mb": "Peak memory (MB)"}
    for key, ax in zip(labels, figure.subplots(1, 2), strict=True):
        for who, colour in zip(results[cases[0]], _COLOURS, strict=False):
            values = [results[case].get(who, {}).get(key) for case in cases]
            ax.plot(sizes, np.array(values, float), "o-", c=colour, label=who)
        ax.set(xscale="log", xlabel="Rows of covtype", ylabel=labels[key])
        ax.set_yscale("log" if key == "seconds" else "linear")
        ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
        ax.set_xticks([], minor=True)
        ax.legend()
    figure.savefig(path, dpi=100)
