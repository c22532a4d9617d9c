"""The candidates of a search: scoring them, in parallel if asked, and reporting them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from joblib.parallel import effective_n_jobs, get_active_backend
from scipy.stats import rankdata
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from klr_fast._search.folds import FoldFit, Folds
from klr_fast._search.local_search import LocalSearch
from klr_fast._slicing import spans


class Grid:
    """The candidates of a search, and their fits.

    A candidate is (i, j), steps of the penalty and of gamma. They are positions in the lists if
    those are given, and else on a lattice whose (0, 0) is `origin`, a C and a gamma.
    """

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
        self.fits: dict[tuple[int, float], list[FoldFit]] = {}
        self._bar: Any = None

    def penalty(self, i: int) -> float:
        if self.penalties is not None:
            return self.penalties[i]
        return 10 ** (self.sign * (math.log10(self.origin[0]) + i / 4))

    def gamma(self, j: float) -> Any:
        return self.origin[1] * 2.0**j if self.gammas is None else self.gammas[int(j)]

    def search(self, up_to_one: bool) -> None:
        fixed = None if self.penalties is None else list(range(len(self.penalties)))
        local, centre = LocalSearch(self._evaluate, fixed, up_to_one), 4  # ten times the typical C
        with tqdm(total=0, desc="search", unit="fit", disable=not self.verbose) as self._bar:
            if self.gammas is None:
                local.gammas(centre)
            else:
                local.columns(dict.fromkeys(range(len(self.gammas)), centre))
            local.refine()
            if self.gammas is None:
                local.halve_gamma_step()

    def _evaluate(self, wanted: dict[float, list[int]]) -> dict[float, dict[int, float]]:
        paths = {
            j: sorted(new, key=lambda i: self.sign * self.penalty(i))
            for j, steps in wanted.items()
            if (new := [i for i in steps if (i, j) not in self.fits])
        }
        self._bar.total += len(self.folds.splits) * sum(map(len, paths.values()))
        self._run(paths)
        scores: dict[float, dict[int, float]] = {}
        for (i, j), mean in self._mean_scores().items():
            scores.setdefault(j, {})[i] = mean
        return scores

    def _mean_scores(self) -> dict[tuple[int, float], float]:
        """Each candidate's mean score, or -inf if it must not be chosen."""
        # A penalty so weak that the folds' fits stall would make the refit stall too.
        solved = {
            candidate: all(t.status != "stalled" for t in fits)
            for candidate, fits in self.fits.items()
        }
        picky = self.penalties is None and any(solved.values())
        means = {}
        for candidate, fits in self.fits.items():
            mean = float(np.mean([fit.score for fit in fits]))
            means[candidate] = (
                -np.inf if np.isnan(mean) or (picky and not solved[candidate]) else mean
            )
        return means

    def _run(self, paths: dict[float, list[int]]) -> None:
        folds = self.folds
        n_workers = min(effective_n_jobs(self.n_jobs), int(folds.settings.budget // folds.least))
        jobs = [(j, folds) for j in paths]
        if n_workers == 1:
            folds.on_fit = self._bar.update
            results = (folds.evaluate(*self._path(j, paths)) for j in paths)
        else:
            # A gamma's folds stay together, to share passes, unless workers would stand idle.
            settings = replace(folds.settings, budget=folds.settings.budget / n_workers)
            n_splits = len(folds.splits)
            jobs = [
                (j, replace(folds, splits=folds.splits[some], settings=settings, varied=False))
                for j in paths
                for some in spans(n_splits, np.ceil(n_splits * len(paths) / n_workers))
            ]
            as_they_come = self.verbose and get_active_backend()[0].supports_return_generator
            parallel = Parallel(n_workers, return_as="generator" if as_they_come else "list")
            results = parallel(delayed(part.evaluate)(*self._path(j, paths)) for j, part in jobs)
        for (j, _), by_fold in zip(jobs, results, strict=True):
            for i, fits in zip(paths[j], zip(*by_fold, strict=True), strict=True):
                self.fits.setdefault((i, j), []).extend(fits)
                self._bar.update(len(fits) * (n_workers > 1))

    def _path(self, j: float, paths: dict[float, list[int]]) -> tuple[Any, list[float]]:
        return self.gamma(j), [self.penalty(i) for i in paths[j]]

    def results(self, with_gamma: bool) -> dict[str, Any]:
        """Return `cv_results_`, with the keys and the order of GridSearchCV's."""
        way = self.sign if self.penalties is None else 1
        candidates = sorted(self.fits, key=lambda candidate: (way * candidate[0], candidate[1]))
        results: dict[str, Any] = {}

        def summarise(field: str, name: str) -> None:
            values = np.array(
                [[getattr(t, field) for t in self.fits[candidate]] for candidate in candidates]
            )
            if field == "score":
                results.update({f"split{s}_{name}": column for s, column in enumerate(values.T)})
            results[f"mean_{name}"], results[f"std_{name}"] = values.mean(1), values.std(1)

        summarise("fit_time", "fit_time")
        summarise("score_time", "score_time")
        columns = {self.folds.penalty: [self.penalty(i) for i, _ in candidates]}
        if with_gamma:
            columns["gamma"] = [self.gamma(j) for _, j in candidates]
        for name, values in columns.items():
            numeric = all(isinstance(value, int | float) for value in values)
            column = np.fromiter(values, float if numeric else object)
            results[f"param_{name}"] = np.ma.MaskedArray(column, mask=False)
        rows = zip(*columns.values(), strict=True)
        results["params"] = [dict(zip(columns, row, strict=True)) for row in rows]
        summarise("score", "test_score")
        scores = self._mean_scores()
        means = np.array([scores[candidate] for candidate in candidates])
        results["rank_test_score"] = rankdata(-means, method="min").astype(np.int32)
        return results
