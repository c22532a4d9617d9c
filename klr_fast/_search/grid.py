"""The cells of a search: scoring them, in parallel if asked, and reporting them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from joblib.parallel import effective_n_jobs, get_active_backend
from scipy.stats import rankdata
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from klr_fast._search.folds import Folds, Trial
from klr_fast._search.walk import Walk
from klr_fast._slicing import spans


class Grid:
    """Cells are (i, j), steps of the penalty and of gamma: positions in the lists if given, else on
    the walk's lattice, where (0, 0) is `origin`, a C and a gamma."""

    def __init__(
        self,
        folds: Folds,
        penalties: Sequence[float] | None,
        gammas: Sequence[Any] | None,
        origin: tuple[float, float],
        n_jobs: int | None,
        verbose: bool,
    ) -> None:
        self.folds, self.penalties, self.gammas = folds, penalties, gammas
        self.origin, self.n_jobs, self.verbose = origin, n_jobs, verbose
        self.sign = 1 if folds.penalty == "C" else -1
        self.trials: dict[tuple[int, float], list[Trial]] = {}
        self._bar: Any = None

    def penalty(self, i: int) -> float:
        if self.penalties is not None:
            return self.penalties[i]
        return 10 ** (self.sign * (math.log10(self.origin[0]) + i / 4))

    def gamma(self, j: float) -> Any:
        return self.origin[1] * 2.0**j if self.gammas is None else self.gammas[int(j)]

    def search(self, up_to_one: bool) -> None:
        fixed = None if self.penalties is None else list(range(len(self.penalties)))
        walk, centre = Walk(self._evaluate, fixed, up_to_one), 4  # ten times the typical C
        with tqdm(total=0, desc="search", unit="fit", disable=not self.verbose) as self._bar:
            if self.gammas is None:
                walk.gammas(centre)
            else:
                walk.columns(dict.fromkeys(range(len(self.gammas)), centre))
            walk.refine()
            if self.gammas is None:
                walk.halve_gamma_step()

    def _evaluate(self, wanted: dict[float, list[int]]) -> dict[float, dict[int, float]]:
        paths = {
            j: sorted(new, key=lambda i: self.sign * self.penalty(i))
            for j, steps in wanted.items()
            if (new := [i for i in steps if (i, j) not in self.trials])
        }
        self._bar.total += len(self.folds.splits) * sum(map(len, paths.values()))
        self._run(paths)
        scores: dict[float, dict[int, float]] = {}
        for (i, j), merit in self._merits().items():
            scores.setdefault(j, {})[i] = merit
        return scores

    def _merits(self) -> dict[tuple[int, float], float]:
        """Each cell's mean score, or -inf if it must not be chosen."""
        # If the walk has ventured to a penalty so weak that fits stall, the refit would stall too.
        solved = {
            cell: all(t.status != "stalled" for t in trials) for cell, trials in self.trials.items()
        }
        picky = self.penalties is None and any(solved.values())
        merits = {}
        for cell, trials in self.trials.items():
            mean = float(np.mean([trial.score for trial in trials]))
            merits[cell] = -np.inf if np.isnan(mean) or (picky and not solved[cell]) else mean
        return merits

    def _run(self, paths: dict[float, list[int]]) -> None:
        folds = self.folds
        n_workers = min(effective_n_jobs(self.n_jobs), int(folds.settings.memory // folds.least))
        jobs = [(j, folds) for j in paths]
        if n_workers == 1:
            folds.on_trial = self._bar.update
            results = (folds.evaluate(*self._cells(j, paths)) for j in paths)
        else:
            # A gamma's folds stay together, to share passes, unless workers would stand idle.
            settings = replace(folds.settings, memory=folds.settings.memory / n_workers)
            n_splits = len(folds.splits)
            jobs = [
                (j, replace(folds, splits=folds.splits[some], settings=settings, varied=False))
                for j in paths
                for some in spans(n_splits, np.ceil(n_splits * len(paths) / n_workers))
            ]
            as_they_come = self.verbose and get_active_backend()[0].supports_return_generator
            parallel = Parallel(n_workers, return_as="generator" if as_they_come else "list")
            results = parallel(delayed(part.evaluate)(*self._cells(j, paths)) for j, part in jobs)
        for (j, _), by_fold in zip(jobs, results, strict=True):
            for i, trials in zip(paths[j], zip(*by_fold, strict=True), strict=True):
                self.trials.setdefault((i, j), []).extend(trials)
                self._bar.update(len(trials) * (n_workers > 1))

    def _cells(self, j: float, paths: dict[float, list[int]]) -> tuple[Any, list[float]]:
        return self.gamma(j), [self.penalty(i) for i in paths[j]]

    def results(self, with_gamma: bool) -> dict[str, Any]:
        """Return `cv_results_`, with the keys and the order of GridSearchCV's."""
        way = self.sign if self.penalties is None else 1
        cells = sorted(self.trials, key=lambda cell: (way * cell[0], cell[1]))
        results: dict[str, Any] = {}

        def summarise(field: str, name: str) -> None:
            values = np.array([[getattr(t, field) for t in self.trials[cell]] for cell in cells])
            if field == "score":
                results.update({f"split{s}_{name}": column for s, column in enumerate(values.T)})
            results[f"mean_{name}"], results[f"std_{name}"] = values.mean(1), values.std(1)

        summarise("fit_time", "fit_time")
        summarise("score_time", "score_time")
        columns = {self.folds.penalty: [self.penalty(i) for i, _ in cells]}
        if with_gamma:
            columns["gamma"] = [self.gamma(j) for _, j in cells]
        for name, values in columns.items():
            numeric = all(isinstance(value, int | float) for value in values)
            column = np.fromiter(values, float if numeric else object)
            results[f"param_{name}"] = np.ma.MaskedArray(column, mask=False)
        rows = zip(*columns.values(), strict=True)
        results["params"] = [dict(zip(columns, row, strict=True)) for row in rows]
        summarise("score", "test_score")
        merits = self._merits()
        means = np.array([merits[cell] for cell in cells])
        results["rank_test_score"] = rankdata(-means, method="min").astype(np.int32)
        return results
