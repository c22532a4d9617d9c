"""Finding a good penalty and gamma when no grid is given.

The search moves on a lattice: step i weakens the penalty by 10^(1/4), and step j doubles gamma.
Good candidates lie along a ridge, where a narrower kernel wants a stronger penalty. So the search
takes a gamma, finds its best penalty near the neighbour's, and goes on while that improves.
"""

import math
from collections.abc import Callable

#: Scores any new candidates among {j: [i, ...]}, and returns all scores so far by j and i.
Evaluate = Callable[[dict[float, list[int]]], dict[float, dict[int, float]]]

# From 1e-5 to 1e7 times the typical C, and within a factor of 4,096 of the typical gamma.
_I_RANGE, _J_RANGE = range(-20, 29), range(-12, 13)
# A smaller relative gain is not worth another step: cross-validation cannot resolve it.
_GAIN = 1e-3
# A kernel too wide to see the pattern scores alike at every gamma. So the search goes on to
# narrower ones until they are worse than the best by this much.
_LOSS = 0.05


def _best(scores: dict[int, float]) -> int:
    """The best step; among equals, the strongest penalty."""
    return max(sorted(scores), key=scores.__getitem__)


class LocalSearch:
    """`fixed` lists the steps i to try at every gamma; without it they are searched too.

    A perfect score is taken to be 1 if scores are positive or `up_to_one`, and otherwise 0.
    """

    def __init__(self, evaluate: Evaluate, fixed: list[int] | None, up_to_one: bool) -> None:
        self.evaluate, self.fixed, self.up_to_one = evaluate, fixed, up_to_one
        self.scores: dict[float, dict[int, float]] = {}

    def _error(self, score: float) -> float:
        return abs((self.up_to_one or score > 0) - score) if math.isfinite(score) else 0

    def _better(self, score: float, other: float, by: float = _GAIN) -> bool:
        return score > other + by * self._error(score)

    def _top(self, j: float) -> float:
        return max(self.scores[j].values())

    def columns(self, centres: dict[float, int]) -> None:
        """Find the best penalty for each gamma, starting around its centre."""
        wanted = {j: self.fixed or [i - 2, i, i + 2] for j, i in centres.items()}
        while wanted:
            self.scores = self.evaluate(wanted)
            wanted = {} if self.fixed else {j: more for j in wanted if (more := self._beyond(j))}

    def _beyond(self, j: float) -> list[int]:
        """The next steps past an edge of a column, if its best candidate lies there."""
        scores = self.scores[j]
        best = _best(scores)
        # Scores that count rows are level while a strong penalty leaves only the intercept.
        if len(set(scores.values())) == 1 and self._error(scores[best]):
            return [i for i in (max(scores) + 2, max(scores) + 4) if i in _I_RANGE]
        for way in (2, -2):
            if best + way not in scores and self._better(scores[best], scores[best - way]):
                if self._is_hopeless([scores[best - back * way] for back in (2, 1, 0)]):
                    break
                return [i for i in (best + way, best + 2 * way) if i in _I_RANGE]
        return []

    def _is_hopeless(self, run: list[float]) -> bool:
        """Whether three rising scores would stay far below the best, if their gains went on
        shrinking at the same rate. A kernel that is too narrow gains a little for ever."""
        first, last = run[1] - run[0], run[2] - run[1]
        if not (last < first < math.inf):
            return False
        limit = run[2] + last**2 / (first - last)
        return self._better(max(map(self._top, self.scores)), limit, _LOSS)

    def _step_to(self, targets: list[float], start: float) -> None:
        i = _best(self.scores[start])
        # Along the ridge, doubling gamma about halves C. The centres stay even.
        # A narrower kernel starts at a moderate C at least, or a new pattern would stay hidden.
        least, most = _I_RANGE[2], _I_RANGE[-3]
        centres = {
            j: min(most, max(2 if j > start + 1 else least, int(i - j + start + 1) // 2 * 2))
            for j in targets
        }
        self.columns({j: centre for j, centre in centres.items() if j in _J_RANGE})

    def gammas(self, centre: int) -> None:
        """Search gamma in steps of four, then of two."""
        self.columns({0: centre})
        self._step_to([-2, 2], 0)
        j: float = -2
        while j - 2 in _J_RANGE and self._better(self._top(j), self._top(j + 2)):
            self._step_to([j - 2], j)
            j -= 2
        j = 2
        while j + 2 in _J_RANGE and not self._better(
            max(map(self._top, self.scores)), self._top(j), _LOSS
        ):
            self._step_to([j + 2], j)
            j += 2
        best = max(self.scores, key=self._top)
        self._step_to([best - 1, best + 1], best)

    def refine(self) -> None:
        """Try the half steps of the penalty around the best candidate."""
        if not self.fixed:
            j = max(self.scores, key=self._top)
            i = _best(self.scores[j])
            self.scores = self.evaluate({j: [i - 1, i + 1]})

    def halve_gamma_step(self) -> None:
        """On a sharp peak, try the gamma half way from the best to its better neighbour."""
        j = max(self.scores, key=self._top)
        if j - 1 in self.scores and j + 1 in self.scores:
            worse, better = sorted((j - 1, j + 1), key=self._top)
            if self._better(self._top(j), self._top(worse), _LOSS):
                i = _best(self.scores[j])
                self.evaluate({(j + better) / 2: self.fixed or [i - 1, i, i + 1]})
