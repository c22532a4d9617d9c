"""Scoring one gamma along a path of penalties, on every fold, with the work shared."""

import copy
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier

from klr_fast._estimators.base import KernelModel
from klr_fast._estimators.needs import least_memory, row_bytes
from klr_fast._estimators.recipe import Recipe, gamma_of, make_recipe
from klr_fast._estimators.table import LocalTable
from klr_fast._estimators.targets import Targets
from klr_fast._estimators.training import kernel_and_rows, train, uses_features
from klr_fast._kernels.named import name_of
from klr_fast._memory import most_threads, require, worker_budget
from klr_fast._primitives import own_cores
from klr_fast._slicing import spans
from klr_fast._solver.allowance import least_exact
from klr_fast._solver.exact_path import solve_exact
from klr_fast._solver.problem import Observer, Settings, Solution, Task
from klr_fast._solver.workspace import Workspace
from klr_fast._typing import Array, Matrix

Split = tuple[Array, Array]
# Folds that run in step. More would add memory, and passes this wide gain nothing further.
_MOST_FOLDS = 10


@dataclass(frozen=True)
class Trial:
    """One fold's result in one cell of the grid."""

    score: float
    fit_time: float
    score_time: float
    converged: bool
    #: Whether rounding errors, and not max_iter, kept it from converging.
    stalled: bool


def _known(
    model: KernelModel, X_known: Matrix, scores: Array, X: Any, finish: Callable[..., Array]
) -> Array:
    """Predict from the scores that the fit left on the held-out rows, if those are asked for."""
    if X is X_known:
        return finish(scores, np.dtype(np.float64))
    return KernelModel._predict(model, X, finish)


def _is_model_ready(X: Matrix) -> bool:
    """Whether a model can hold these rows as they are."""
    return isinstance(X, np.ndarray) and X.dtype == np.float64 and X.flags.c_contiguous


class _Fold:
    """Collects one fold's trials. `model` has what the fold's models share."""

    def __init__(
        self, search: "Folds", table: LocalTable, test: Array, X_test: Matrix, gamma: Any
    ) -> None:
        self.search, self.table, self.test, self.X_test = search, table, test, X_test
        self.model = model = copy.copy(search.template)
        ((self.targets, loss, _),) = model._problems(table)
        self.settings = replace(search.settings, loss=loss, trial=True)
        self.recipe: Recipe = make_recipe(model, gamma, table, model._rowwise)
        model.gamma, model._recipe, model.gamma_ = gamma, self.recipe, gamma_of(self.recipe)
        model.n_features_in_ = table.n_features
        self.observer = Observer()
        self.trials: list[Trial] = []

    def report(self, penalties: Sequence[float], solution: Solution, scores: Array | None) -> None:
        """Score the next solution of the path, whose `scores` on all rows may be known."""
        search, start, model = self.search, time.perf_counter(), copy.copy(self.model)
        targets: Targets = self.targets
        setattr(model, search.penalty, penalties[len(self.trials)])
        model._store([(targets, targets.decode(solution.model))], self.table)
        model.objective_, model.dual_gap_ = np.multiply(
            [solution.objective, solution.gap], targets.scale**2
        )
        model.n_iter_, self.observer.n_iter = self.observer.n_iter, 0
        if scores is not None:
            known = targets.decode_scores(scores[:, self.test])
            model.__dict__["_predict"] = partial(_known, copy.copy(model), self.X_test, known)
        score = search.score(model, self.X_test, self.test)
        closed = solution.gap <= self.settings.tol * solution.objective
        in_time = model.n_iter_ < self.settings.max_iter
        now = time.perf_counter()
        # Folds run in step, so each trial is charged the time since the last one of any fold.
        times = start - search.clock, now - start
        self.trials.append(Trial(score, *times, closed and in_time, in_time and not closed))
        search.clock = now
        search.on_trial()


@dataclass
class Folds:
    """The data of a search, its splits and its scorer."""

    #: An unfitted estimator with every other parameter set, and the name of its penalty.
    template: KernelModel
    penalty: str
    table: LocalTable
    splits: list[Split]
    settings: Settings
    scorer: Callable[..., float]
    weighted: bool
    #: Whether several gammas will be tried here, so that distances are worth keeping.
    varied: bool = False
    on_trial: Callable[[], object] = tuple
    clock: float = 0.0
    #: The least memory for one fold at a time, as `plan` finds it.
    least: float = 0.0
    n_scores: int = 1
    _work: Workspace | None = None

    def plan(self, recipes: Sequence[tuple[Any, Recipe]]) -> None:
        """Raise MemoryError unless the folds fit for these gammas, and with them the refit."""
        model, table = copy.copy(self.template), self.table
        self.n_scores = model._problems(table)[0][0].n_scores
        model._recipe = recipes[0][1]
        # A bootstrap's training rows may outnumber the table's.
        growth = max(1, *(len(train) / table.n_rows for train, _ in self.splits))
        fit = growth * least_memory(table, self.n_scores, model._recipe, model._landmarks(table))
        indices = sum(train.nbytes + test.nbytes for train, test in self.splits)
        self.least = fit + max(self._reserved(self._shares(*pair)) for pair in recipes)
        require(self.least + indices, self.settings.memory)
        self.settings = replace(self.settings, memory=self.settings.memory - indices)

    @property
    def _pairwise(self) -> bool:
        return self.template.__sklearn_tags__().input_tags.pairwise

    def _shares(self, gamma: Any, recipe: Recipe) -> bool:
        """Whether folds share a kernel matrix. "scale" and landmarks are a fold's own."""
        own_gamma = isinstance(gamma, str) and gamma == "scale" and gamma_of(recipe) is not None
        restricted = self.template.n_components is not None
        return not (own_gamma or restricted or uses_features(recipe, self.table))

    def _held_out_bytes(self) -> float:
        """One fold's held-out rows, and their scores."""
        n_test = max(len(test) for _, test in self.splits)
        return n_test * (row_bytes(self.table.X, 8) + 8 * 10 * (self.n_scores + 1))

    def _reserved(self, shared: bool) -> float:
        """What a fold takes besides the solver's memory: for rows, model and scoring."""
        X, n = self.table.X, self.table.n_rows
        # An exact model holds its rows in float64, unless they are linear weights or positions.
        linear = name_of(self.template.kernel) == "linear" and is_classifier(self.template)
        has_rows = self.template.n_components is None and not (linear or self._pairwise)
        if shared:
            rows = n * row_bytes(X, 8) * (not (self._pairwise or _is_model_ready(X)))
            return rows * (1 + sparse.issparse(X)) + self._held_out_bytes()
        n_train = max(len(train) for train, _ in self.splits)
        rows = n_train * (row_bytes(X) + has_rows * (row_bytes(X) + row_bytes(X, 8)) + 16)
        return rows + self._held_out_bytes()

    def score(self, model: KernelModel, X: Matrix, test: Array) -> float:
        y = self.table.y[test]
        if self.weighted:
            try:
                return float(self.scorer(model, X, y, sample_weight=self.table.weight[test]))
            except TypeError as error:
                if "sample_weight" not in str(error):
                    raise
            warnings.warn("The scorer takes no sample_weight, so scores ignore it.", stacklevel=2)
            self.weighted = False
        return float(self.scorer(model, X, y))

    def evaluate(self, gamma: Any, penalties: Sequence[float]) -> list[list[Trial]]:
        """Return each fold's trials along `penalties`, which run from strong to weak."""
        template, self.clock = self.template, time.perf_counter()
        memory = min(self.settings.memory, worker_budget(template.max_memory, self.least))
        self.settings = replace(self.settings, memory=memory)
        Cs = [value if self.penalty == "C" else 1 / value for value in penalties]
        with own_cores(most_threads(template.max_memory, self.table.row_width)):
            recipe = make_recipe(template, gamma, self.table, template._rowwise)
            if not self._shares(gamma, recipe):
                self._work = None
                return [self._alone(split, gamma, penalties, Cs) for split in self.splits]
            return self._together(recipe, gamma, penalties, Cs)

    def _alone(
        self, split: Split, gamma: Any, penalties: Sequence[float], Cs: list[float]
    ) -> list[Trial]:
        (rows, test), whole = split, self.table
        weight = whole.weight[rows]
        if is_classifier(self.template):
            # A row without weight keeps a column for each class that the fold lacks.
            classes, firsts = np.unique(whole.y, return_index=True)
            lacking = firsts[~np.isin(classes, whole.y[rows])]
            rows, weight = np.append(rows, lacking), np.append(weight, np.zeros(len(lacking)))
        X, X_test = (whole.X[np.ix_(r, rows) if self._pairwise else r] for r in (rows, test))
        table = LocalTable(X, whole.y[rows], weight)
        fold = _Fold(self, table, test, X_test, gamma)
        landmarks = fold.model._landmarks(table)
        settings = replace(fold.settings, memory=fold.settings.memory - self._reserved(False))
        report = partial(fold.report, penalties, scores=None)
        train(
            table, fold.targets, fold.recipe, landmarks, Cs, settings, fold.observer, None, report
        )
        return fold.trials

    def _workspace(self, recipe: Recipe) -> Workspace:
        """Set up for as many folds in step as leave most of the spare memory to their bases."""
        whole, k = self.table, self.n_scores
        kernel, X = kernel_and_rows(recipe, whole)
        memory, spare = (
            self.settings.memory - self._reserved(True),
            self.settings.memory - self.least,
        )
        if not (self._pairwise or sparse.issparse(X)):
            X = np.ascontiguousarray(X, np.float64)  # once, or each trial's model would
        # Distances that are kept hold on to the centred rows that they came from.
        point_bytes = row_bytes(X, 8)
        kept = whole.n_rows * point_bytes * (self.varied and whole.n_rows * point_bytes < spare / 2)
        each = least_exact(whole.n_rows, k, point_bytes) + self._held_out_bytes()
        n_tasks = min(len(self.splits), _MOST_FOLDS, 1 + int(spare / (4 * each)))
        memory -= kept + (n_tasks - 1) * self._held_out_bytes()
        return Workspace(kernel, X, k, memory, n_tasks, kept > 0)

    def _together(
        self, recipe: Recipe, gamma: Any, penalties: Sequence[float], Cs: list[float]
    ) -> list[list[Trial]]:
        """Fit every fold on all rows, with no weight on its held-out ones, and share the passes."""
        work = self._work = self._work or self._workspace(recipe)
        work.kernel, trials = kernel_and_rows(recipe, self.table)[0], []
        whole = self.table if self._pairwise else replace(self.table, X=work.X)
        for some in spans(len(self.splits), work.n_tasks):
            folds, tasks = [], []
            for rows, test in self.splits[some]:
                weight = whole.weight * np.bincount(rows, minlength=whole.n_rows)
                fold = _Fold(self, replace(whole, weight=weight), test, whole.X[test], gamma)
                path = [C * fold.targets.weight_scale for C in Cs]
                data, report = fold.targets(whole.y, weight), partial(fold.report, penalties)
                folds.append(fold)
                tasks.append(Task(*data, path, fold.settings, fold.observer, report))
            solve_exact(work, tasks)
            trials += [fold.trials for fold in folds]
        return trials
