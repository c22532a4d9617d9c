"""Watching a fit: its history, a progress bar, held-out scores and the user's callback."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# tqdm.auto would warn at import in a notebook without ipywidgets; the text bar works there too.
from tqdm import tqdm

from klr_fast._solver.problem import Expansion, Observer, Result
from klr_fast._typing import Array


class Monitor(Observer):
    """Records each iteration.

    `inspect`, if set, is shown the model so far and returns whether to stop. Its time is kept off
    the clock.
    """

    def __init__(self, columns: list[str], tol: float, verbose: bool) -> None:
        #: The columns of the problem under way, and those of each finished one with its last row.
        self.columns: dict[str, list[float]] = {name: [] for name in columns}
        self._finished: list[tuple[dict[str, list[float]], dict[str, float]]] = []
        self._n_steps = 0
        self.inspect: Callable[[Expansion], bool] | None = None
        #: The solver's total weight, and the factor from its units of loss to the user's.
        self.total_weight = self.unit = 1.0
        self._start = self._work_start = self._last_shown = time.perf_counter()
        #: The long step under way, and how far it has come.
        self._work = ("", 1.0)
        # The stopping rule usually ends a fit at a few per cent of tol.
        self._digits = -math.log(min(max(tol, 1e-16), 0.1) / 30)
        self._bar = None
        if verbose:
            layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(total=100, desc="fit", bar_format=layout, smoothing=0, miniters=0)

    def history(self) -> dict[str, Array]:
        """Add up the problems, iteration by iteration. One that has ended keeps its last values."""
        runs = [*self._finished, (self.columns, {})]
        history = {
            name: np.zeros(max(len(run["time"]) for run, _ in runs)) for name in self.columns
        }
        for run, last in runs:
            for name, values in run.items():
                history[name][: len(values)] += values
                history[name][len(values) :] += last.get(name, 0)
        return history

    def finish(self, result: Result) -> None:
        """Close the current problem's history with its result."""
        self.on_gap(result.objective, result.gap)
        last = {name: values[-1] for name, values in self.columns.items() if values}
        last["objective"], last["gap"] = result.objective * self.unit, result.gap * self.unit
        last["train_loss"] = result.loss * self.unit / self.total_weight
        self._finished.append((self.columns, last))
        self.columns, self._start = {name: [] for name in self.columns}, time.perf_counter()

    def record(self, **values: float) -> None:
        for name in values.keys() & self.columns.keys():
            self.columns[name].append(values[name])

    def on_step(
        self, objective: float, loss: float, correct: float, model: Callable[[], Expansion]
    ) -> bool:
        now = time.perf_counter()
        self._n_steps += 1
        self.record(
            objective=objective * self.unit,
            gap=np.nan,
            time=now - self._start,
            train_loss=loss * self.unit / self.total_weight,
            train_accuracy=min(1, correct / self.total_weight),
        )
        stop = False
        if self.inspect is not None:
            stop = self.inspect(model())
            self._start += time.perf_counter() - now
        if self._bar is not None:
            self._show(f"iteration {self._n_steps}, objective {objective * self.unit:.6g}")
        return stop

    def on_gap(self, objective: float, gap: float) -> None:
        if self.columns["gap"]:
            self.columns["objective"][-1] = objective * self.unit
            self.columns["gap"][-1] = gap * self.unit
        if self._bar is not None and 0 < gap < objective:
            # The gap falls geometrically, so its digits measure the way done.
            done = min(99, 100 * math.log(objective / gap) / self._digits)
            self._bar.update(max(0, done - self._bar.n))

    def on_work(self, label: str, share: float) -> None:
        if self._bar is None or not share:
            return
        if label != self._work[0] or share < self._work[1]:
            # A step first reports with part of it done, so it began at the report before.
            self._work_start = self._last_shown
        self._work = label, share
        left = (time.perf_counter() - self._work_start) * (1 / share - 1)
        self._show(f"{label} {share:.0%}, {left:.0f} s left")

    def _show(self, text: str) -> None:
        assert self._bar is not None
        self._last_shown = time.perf_counter()
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(0)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._bar is not None:
            if kind is None:
                self._bar.update(100 - self._bar.n)
                self._bar.set_postfix_str(f"{self._n_steps} iterations")
            self._bar.close()
