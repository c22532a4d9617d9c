"""Scoring one gamma along a path of penalties, on every fold, with the work shared."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier

from klr_fast._estimators.base import KernelModel, least_memory
from klr_fast._estimators.kernel_choice import KernelChoice, choose_kernel
from klr_fast._estimators.model import Model
from klr_fast._estimators.targets import C_of, certain_scores
from klr_fast._primitives import own_cores
from klr_fast._resources.budget import most_threads, require, worker_budget
from klr_fast._rows.table import LocalTable
from klr_fast._search.scoring import Scorer
from klr_fast._slicing import row_bytes, spans, take_rows
from klr_fast._solver.plan.plan import choose_route, fits_in_step
from klr_fast._solver.problem import Observer, Problem, Result, Settings, Status
from klr_fast._solver.routes.exact.workspace import Distances
from klr_fast._solver.solve import solve, solve_together
from klr_fast._typing import Array, Matrix

Split = tuple[Array, Array]


@dataclass(frozen=True)
class FoldFit:
    """One fold's result in one candidate of the grid."""

    score: float
    fit_time: float
    score_time: float
    status: Status


def _is_model_ready(X: Matrix) -> bool:
    """Whether a model can hold these rows as they are."""
    return isinstance(X, np.ndarray) and X.dtype == np.float64 and X.flags.c_contiguous


class _Fold:
    """Scores one fold's results. Each is given to a copy of `estimator` for the scorer.

    A precomputed matrix is cut to the `columns` of the fold's table, unless that has them all.
    """

    def __init__(
        self, search: "Folds", table: LocalTable, test: Array, columns: Array | None, gamma: Any
    ) -> None:
        self.search, self.table = search, table
        self.test = test
        self.estimator = estimator = copy.copy(search.template)
        if columns is None:
            self.X_test = take_rows(search.given, self.test)
        else:
            self.X_test = search.table.X[np.ix_(self.test, columns)]
            estimator.n_features_in_ = len(columns)
        ((self.targets, self.loss, _),) = estimator._objectives(table)
        self.choice: KernelChoice = choose_kernel(estimator, gamma, table, estimator._rowwise)
        estimator.gamma = gamma
        self.fits: list[FoldFit] = []

    def problem(self, Cs: Sequence[float], budget: float) -> Problem:
        settings = replace(self.search.settings, budget=budget, for_scoring=True)
        landmarks = self.estimator._landmarks(self.choice, self.table)
        parts = self.table, self.targets, self.choice.kernel, self.loss
        return Problem(*parts, Cs, settings, landmarks)

    def score(self, penalties: Sequence[float], result: Result, shared: bool) -> None:
        """Score the next result of the path. A `shared` fit has scored the held-out rows itself."""
        search, start, estimator = self.search, time.perf_counter(), copy.copy(self.estimator)
        setattr(estimator, search.penalty, penalties[len(self.fits)])
        estimator._take_results(self.choice, [(self.targets, result)], self.table)
        if shared:
            assert result.scores is not None
            known = self.targets.decode_scores(result.scores[:, self.test])
            estimator._held_out = self.X_test, known
        score = search.scorer(estimator, self.X_test, self.test)
        now = time.perf_counter()
        # Folds run in step, so each fit is charged the time since the last one of any fold.
        self.fits.append(FoldFit(score, start - search.clock, now - start, result.status))
        search.clock = now
        search.on_fit()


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
    on_fit: Callable[[], object] = tuple
    clock: float = 0.0
    #: The least memory for one fold at a time, as `plan` finds it.
    least: float = 0.0
    n_scores: int = 1
    _is_exact: bool = False
    _is_linear: bool = False
    _distances: Distances = field(default_factory=Distances)

    def plan(self, choices: Sequence[KernelChoice]) -> None:
        """Raise MemoryError unless the folds fit for these gammas, and with them the refit."""
        whole = self._whole_problem(choices[0])
        self.n_scores = whole.k
        # A bootstrap's training rows may outnumber the table's.
        growth = max(1, *(len(train) / self.table.n_rows for train, _ in self.splits))
        indices = sum(train.nbytes + test.nbytes for train, test in self.splits)
        self._is_exact = choose_route(whole.on_kernel_rows())[0] == "exact"
        self._is_linear = whole.kernel.linear
        reserved = max(self._reserved(self._shares(choice)) for choice in choices)
        self.least = growth * least_memory(whole) + reserved
        require(self.least + indices, self.settings.budget)
        self.settings = replace(self.settings, budget=self.settings.budget - indices)

    def _whole_problem(self, choice: KernelChoice) -> Problem:
        estimator = copy.copy(self.template)
        ((targets, loss, C),) = estimator._objectives(self.table)
        landmarks = estimator._landmarks(choice, self.table)
        return Problem(self.table, targets, choice.kernel, loss, [C], self.settings, landmarks)

    @property
    def _pairwise(self) -> bool:
        return self.template.__sklearn_tags__().input_tags.pairwise

    def _shares(self, choice: KernelChoice) -> bool:
        """Whether folds share a kernel matrix. "scale" and landmarks are a fold's own."""
        return self._is_exact and not choice.depends_on_rows

    def _held_out_bytes(self) -> float:
        """One fold's held-out rows, and their scores."""
        n_test = max(len(test) for _, test in self.splits)
        return n_test * (row_bytes(self.table.X, 8) + 8 * 10 * (self.n_scores + 1))

    def _reserved(self, shared: bool) -> float:
        """What a fold takes besides the solver's memory: for rows, model and scoring."""
        X, n = self.table.X, self.table.n_rows
        # An exact model holds its rows in float64, unless they are linear weights or positions.
        linear = self._is_linear and is_classifier(self.template)
        has_rows = self.template.n_components is None and not (linear or self._pairwise)
        if shared:
            rows = n * row_bytes(X, 8) * (not (self._pairwise or _is_model_ready(X)))
            return rows * (1 + sparse.issparse(X)) + self._held_out_bytes()
        n_train = max(len(train) for train, _ in self.splits)
        rows = n_train * (row_bytes(X) + has_rows * (row_bytes(X) + row_bytes(X, 8)) + 16)
        return rows + self._held_out_bytes()

    def evaluate(self, gamma: Any, penalties: Sequence[float]) -> list[list[FoldFit]]:
        """Return each fold's fits along `penalties`, which run from strong to weak."""
        template, self.clock = self.template, time.perf_counter()
        budget = min(self.settings.budget, worker_budget(template.max_memory, self.least))
        self.settings = replace(self.settings, budget=budget)
        Cs = [value if self.penalty == "C" else C_of(value) for value in penalties]
        with own_cores(most_threads(template.max_memory, self.table.row_width)):
            choice = choose_kernel(template, gamma, self.table, template._rowwise)
            one_class = any(self._only_class(rows) is not None for rows, _ in self.splits)
            if not self._shares(choice) or np.isinf(Cs[-1]) or one_class:
                self._distances.matrix = None
                return [self._alone(split, gamma, penalties, Cs) for split in self.splits]
            return self._together(choice, gamma, penalties, Cs)

    def _only_class(self, rows: Array) -> Any:
        """Return the class of a training fold's rows if they have but one, and otherwise None."""
        if not is_classifier(self.template):
            return None
        labels = self.table.y[rows[self.table.weight[rows] > 0]]
        return labels[0] if np.all(labels == labels[0]) else None

    def _constant(self, label: Any, test: Array, n_fits: int) -> list[FoldFit]:
        """Score the optimum of a fold with one class: certainty of that class, at any penalty."""
        estimator = copy.copy(self.template)
        scores = certain_scores(estimator.classes_, label)
        choice = KernelChoice("linear", {})
        weights = np.zeros((len(scores), self.table.n_features))
        estimator._model = Model(choice, np.eye(len(scores)), weights, scores, None, weights)
        X = take_rows(self.given, test)
        estimator._held_out = X, np.repeat(scores[:, None], len(test), axis=1)
        score = self.scorer(estimator, X, test)
        for _ in range(n_fits):
            self.on_fit()
        return [FoldFit(score, 0.0, 0.0, "converged")] * n_fits

    def _alone(
        self, split: Split, gamma: Any, penalties: Sequence[float], Cs: list[float]
    ) -> list[FoldFit]:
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
        problem = fold.problem(Cs, self.settings.budget - self._reserved(False))
        for result in solve(problem, Observer()):
            fold.score(penalties, result, shared=False)
        return fold.fits

    def _together(
        self, choice: KernelChoice, gamma: Any, penalties: Sequence[float], Cs: list[float]
    ) -> list[list[FoldFit]]:
        """Fit every fold on all rows, with no weight on its held-out ones, and share the passes."""
        whole, n, fits = self.table, self.table.n_rows, []
        if not (self._pairwise or choice.objects):
            # Converting the rows once spares each fold's model a copy of its own.
            whole = replace(whole, X=choice.kernel.hold(whole.X, None))
        spare, own = self.settings.budget - self.least, self._held_out_bytes()
        size = row_bytes(choice.kernel.bind(whole.X, whole.objects)[1], 8)
        n_fits = min(len(self.splits), fits_in_step(n, self.n_scores, size, spare, own))
        # Distances that are kept hold on to the centred rows that they came from.
        keeps = self.varied and n * size < spare / 2
        budget = self.settings.budget - self._reserved(True) - keeps * n * size - (n_fits - 1) * own
        for some in spans(len(self.splits), n_fits):
            folds = []
            for rows, test in self.splits[some]:
                table = replace(whole, weight=whole.weight * np.bincount(rows, minlength=n))
                folds.append(_Fold(self, table, test, None, gamma))
            problems = [fold.problem(Cs, budget) for fold in folds]
            for number, result in solve_together(problems, self._distances if keeps else None):
                folds[number].score(penalties, result, shared=True)
            fits += [fold.fits for fold in folds]
        return fits
