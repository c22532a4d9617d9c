"""Scoring one gamma along a path of penalties, on every fold, with the work shared."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier

from klr_fast._estimators.base import KernelModel
from klr_fast._estimators.kernel_choice import KernelChoice, choose_kernel
from klr_fast._estimators.model import Model
from klr_fast._estimators.needs import least_memory, row_bytes
from klr_fast._estimators.ridge import C_of
from klr_fast._estimators.table import LocalTable
from klr_fast._estimators.targets import certain_scores
from klr_fast._estimators.training import train, uses_features
from klr_fast._kernels.named import name_of
from klr_fast._memory import most_threads, require, worker_budget
from klr_fast._primitives import own_cores
from klr_fast._search.scoring import Scorer
from klr_fast._slicing import spans, take_rows
from klr_fast._solver.allowance import least_exact
from klr_fast._solver.exact_path import solve_exact
from klr_fast._solver.problem import Observer, Result, Settings, Status, Task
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
    status: Status


def _is_model_ready(X: Matrix) -> bool:
    """Whether a model can hold these rows as they are."""
    return isinstance(X, np.ndarray) and X.dtype == np.float64 and X.flags.c_contiguous


class _Fold:
    """Scores one fold's results. `estimator` has what their estimators share.

    A precomputed matrix is cut to the `columns` of the fold's table, unless that has them all.
    """

    def __init__(
        self, search: "Folds", table: LocalTable, test: Array, columns: Array | None, gamma: Any
    ) -> None:
        self.search, self.table = search, table
        self.held_out = search.scorer.hold_out(test)
        self.estimator = estimator = copy.copy(search.template)
        if columns is None:
            self.X_test = take_rows(search.given, self.held_out.rows)
        else:
            self.X_test = search.table.X[np.ix_(self.held_out.rows, columns)]
            estimator.n_features_in_ = len(columns)
        ((self.targets, loss, _),) = estimator._problems(table)
        self.settings = replace(search.settings, loss=loss, trial=True)
        self.choice: KernelChoice = choose_kernel(estimator, gamma, table, estimator._rowwise)
        estimator.gamma = gamma
        self.trials: list[Trial] = []

    def score(self, penalties: Sequence[float], result: Result, shared: bool) -> None:
        """Score the next result of the path. A `shared` fit has scored the held-out rows itself."""
        search, start, estimator = self.search, time.perf_counter(), copy.copy(self.estimator)
        setattr(estimator, search.penalty, penalties[len(self.trials)])
        estimator._take_results(self.choice, [(self.targets, result)], self.table)
        if shared:
            assert result.scores is not None
            known = self.targets.decode_scores(result.scores[:, self.held_out.rows])
            estimator._held_out = self.X_test, known
        score = search.scorer(estimator, self.X_test, self.held_out)
        now = time.perf_counter()
        # Folds run in step, so each trial is charged the time since the last one of any fold.
        self.trials.append(Trial(score, start - search.clock, now - start, result.status))
        search.clock = now
        search.on_trial()


@dataclass
class Folds:
    """The data of a search, its splits and its scorer."""

    #: An unfitted estimator with every other parameter set, and the name of its penalty.
    template: KernelModel
    penalty: str
    table: LocalTable
    #: X as the scorer gets it.
    given: Any
    splits: list[Split]
    settings: Settings
    scorer: Scorer
    #: Whether several gammas will be tried here, so that distances are worth keeping.
    varied: bool = False
    on_trial: Callable[[], object] = tuple
    clock: float = 0.0
    #: The least memory for one fold at a time, as `plan` finds it.
    least: float = 0.0
    n_scores: int = 1
    _work: Workspace | None = None

    def plan(self, choices: Sequence[tuple[Any, KernelChoice]]) -> None:
        """Raise MemoryError unless the folds fit for these gammas, and with them the refit."""
        model, table = copy.copy(self.template), self.table
        self.n_scores = model._problems(table)[0][0].n_scores
        choice = choices[0][1]
        # A bootstrap's training rows may outnumber the table's.
        growth = max(1, *(len(train) / table.n_rows for train, _ in self.splits))
        fit = growth * least_memory(
            table, self.n_scores, choice.kernel, model._landmarks(choice, table)
        )
        indices = sum(train.nbytes + test.nbytes for train, test in self.splits)
        self.least = fit + max(self._reserved(self._shares(*pair)) for pair in choices)
        require(self.least + indices, self.settings.memory)
        self.settings = replace(self.settings, memory=self.settings.memory - indices)

    @property
    def _pairwise(self) -> bool:
        return self.template.__sklearn_tags__().input_tags.pairwise

    def _shares(self, gamma: Any, choice: KernelChoice) -> bool:
        """Whether folds share a kernel matrix. "scale" and landmarks are a fold's own."""
        own_gamma = choice.depends_on_rows
        restricted = self.template.n_components is not None
        return not (own_gamma or restricted or uses_features(choice.kernel, self.table))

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

    def evaluate(self, gamma: Any, penalties: Sequence[float]) -> list[list[Trial]]:
        """Return each fold's trials along `penalties`, which run from strong to weak."""
        template, self.clock = self.template, time.perf_counter()
        memory = min(self.settings.memory, worker_budget(template.max_memory, self.least))
        self.settings = replace(self.settings, memory=memory)
        Cs = [value if self.penalty == "C" else C_of(value) for value in penalties]
        with own_cores(most_threads(template.max_memory, self.table.row_width)):
            choice = choose_kernel(template, gamma, self.table, template._rowwise)
            one_class = any(self._only_class(rows) is not None for rows, _ in self.splits)
            if not self._shares(gamma, choice) or np.isinf(Cs[-1]) or one_class:
                self._work = None
                return [self._alone(split, gamma, penalties, Cs) for split in self.splits]
            return self._together(choice, gamma, penalties, Cs)

    def _only_class(self, rows: Array) -> Any:
        """Return the class of a training fold's rows if they have but one, and otherwise None."""
        if not is_classifier(self.template):
            return None
        labels = self.table.y[rows[self.table.weight[rows] > 0]]
        return labels[0] if np.all(labels == labels[0]) else None

    def _constant(self, label: Any, test: Array, n_trials: int) -> list[Trial]:
        """Score the optimum of a fold with one class: certainty of that class, at any penalty."""
        estimator, held_out = copy.copy(self.template), self.scorer.hold_out(test)
        scores = certain_scores(estimator.classes_, label)
        choice = KernelChoice("linear", {})
        weights = np.zeros((len(scores), self.table.n_features))
        estimator._model = Model(choice, np.eye(len(scores)), weights, scores, None, weights)
        X = take_rows(self.given, held_out.rows)
        estimator._held_out = X, np.repeat(scores[:, None], len(held_out.rows), axis=1)
        score = self.scorer(estimator, X, held_out)
        for _ in range(n_trials):
            self.on_trial()
        return [Trial(score, 0.0, 0.0, "converged")] * n_trials

    def _alone(
        self, split: Split, gamma: Any, penalties: Sequence[float], Cs: list[float]
    ) -> list[Trial]:
        (rows, test), whole = split, self.table
        if (label := self._only_class(rows)) is not None:
            return self._constant(label, test, len(Cs))
        weight = whole.weight[rows]
        if is_classifier(self.template):
            # A row without weight keeps a column for each class that the fold lacks.
            classes, firsts = np.unique(whole.y, return_index=True)
            lacking = firsts[~np.isin(classes, whole.y[rows])]
            rows, weight = np.append(rows, lacking), np.append(weight, np.zeros(len(lacking)))
        X = whole.X[np.ix_(rows, rows) if self._pairwise else rows]
        table = replace(whole, X=X, y=whole.y[rows], weight=weight)
        fold = _Fold(self, table, test, rows if self._pairwise else None, gamma)
        landmarks = fold.estimator._landmarks(fold.choice, table)
        settings = replace(fold.settings, memory=fold.settings.memory - self._reserved(False))
        results = train(
            table, fold.targets, fold.choice.kernel, landmarks, Cs, settings, Observer(), None
        )
        for result in results:
            fold.score(penalties, result, shared=False)
        return fold.trials

    def _workspace(self, choice: KernelChoice) -> Workspace:
        """Set up for as many folds in step as leave most of the spare memory to their bases."""
        whole, k = self.table, self.n_scores
        kernel, X = choice.kernel.bind(whole.X, whole.objects)
        memory, spare = (
            self.settings.memory - self._reserved(True),
            self.settings.memory - self.least,
        )
        if not (self._pairwise or sparse.issparse(X) or callable(choice.source)):
            X = np.ascontiguousarray(X, np.float64)  # once, or each trial's model would
        # Distances that are kept hold on to the centred rows that they came from.
        point_bytes = row_bytes(X, 8)
        kept = whole.n_rows * point_bytes * (self.varied and whole.n_rows * point_bytes < spare / 2)
        each = least_exact(whole.n_rows, k, point_bytes) + self._held_out_bytes()
        n_tasks = min(len(self.splits), _MOST_FOLDS, 1 + int(spare / (4 * each)))
        memory -= kept + (n_tasks - 1) * self._held_out_bytes()
        return Workspace(kernel, X, k, memory, n_tasks, kept > 0)

    def _together(
        self, choice: KernelChoice, gamma: Any, penalties: Sequence[float], Cs: list[float]
    ) -> list[list[Trial]]:
        """Fit every fold on all rows, with no weight on its held-out ones, and share the passes."""
        work = self._work = self._work or self._workspace(choice)
        work.kernel, trials = choice.kernel.bind(self.table.X, self.table.objects)[0], []
        whole = self.table if self._pairwise else replace(self.table, X=work.X)
        for some in spans(len(self.splits), work.n_tasks):
            folds, tasks = [], []
            for rows, test in self.splits[some]:
                weight = whole.weight * np.bincount(rows, minlength=whole.n_rows)
                fold = _Fold(self, replace(whole, weight=weight), test, None, gamma)
                path = [C * fold.targets.weight_scale for C in Cs]
                folds.append(fold)
                tasks.append(Task(*fold.targets(whole.y, weight), path, fold.settings, Observer()))
            for number, result in solve_exact(work, tasks):
                folds[number].score(penalties, result, shared=True)
            trials += [fold.trials for fold in folds]
        return trials
