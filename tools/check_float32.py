"""Measure in float64 what the constants of the float32 audit bound, on seeded random problems.

Run it from the repository's root as `python -m tools.check_float32`. Beside each constant it prints
the worst value seen and the share of the constant's room that this takes, and it exits with 1 if a
share is above 1.
"""

import argparse
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
from scipy.linalg import solve_triangular

from klr_fast import KernelLogisticRegression, KernelSVC
from klr_fast._solver import accuracy
from klr_fast._solver.problem import Expansion
from klr_fast._solver.routes.exact import audit, driver, fit
from klr_fast._solver.routes.exact.growth import ExactState
from klr_fast._solver.routes.exact.workspace import Workspace
from klr_fast._typing import Array

# Imported by name, since the tests have no annotations for mypy to check.
reference = importlib.import_module("tests.reference")

#: The error that a probability may have at tol=1e-6.
PROMISE = 1e-3


@dataclass(frozen=True)
class Problem:
    estimator: Any
    X: Array
    y: Array
    weight: Array
    X_new: Array

    def kernel(self, rows: Array) -> Array:
        own = self.estimator
        return reference.large_kernel(own.kernel, rows, self.X, own.gamma, **own.kernel_params)


def draw(seed: int) -> Problem:
    """Draw a problem. Most are smooth, with noisy labels and a large C, as float32 likes least."""
    rng = np.random.default_rng(seed)

    def between(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    n, d = int(between(2000, 2200)), int(rng.choice([2, 2, 3, 3, 3, 3, 4, 4, 5, 10]))
    n_classes = int(rng.choice([2, 2, 2, 2, 3, 3, 4]))
    shape = (n + 1000, d)
    X = rng.standard_t(6, shape) if rng.random() < 0.3 else rng.normal(size=shape)
    signal = np.sin(X @ rng.normal(size=(d, n_classes)) / d**0.5)
    y = (signal + between(0.3, 3) * rng.gumbel(size=signal.shape)).argmax(axis=1)[:n]
    y[:n_classes] = range(n_classes)
    weights = [np.ones(n), rng.lognormal(size=n), np.where(rng.random(n) < 0.01, 30.0, 1.0)]
    weight = weights[rng.choice(3, p=[0.5, 0.25, 0.25])]
    weight /= weight.mean()
    kernels = [("rbf", {}), ("matern", {"nu": 2.5}), ("matern", {"nu": 1.5}), ("laplacian", {})]
    kernel, params = kernels[rng.choice(4, p=[0.86, 0.08, 0.04, 0.02])]
    # The solver does not try float32 on a row whose weight times C is above 3,000.
    C, gamma = min(between(15, 200), 2900 / weight.max()), between(0.3, 3) / d
    estimator: Any = KernelLogisticRegression(C=C)
    if rng.random() < 0.1:
        estimator = KernelSVC(C=C / 10, tol=rng.choice([1e-3, 1e-6]))
    estimator.set_params(kernel=kernel, kernel_params=params, gamma=gamma)
    return Problem(estimator, X[:n], y, weight, X[n:])


@dataclass(frozen=True)
class Finding:
    """A model that was finished in float32, whether or not the audit then accepted it.

    A is its coefficients, and G its dual point.
    """

    seed: int
    tol: float
    #: Half the squared norm of the function (A - G) @ K: as the solver saw it, in float64, and from
    #: a float32 product. Then the first two again, for its part in the span of the pivots.
    solver_gap: float
    true_gap: float
    product_gap: float
    solver_pivot_gap: float
    true_pivot_gap: float
    #: The precision times |A - G|^2, and the precision times |G| over the least pivot.
    unit: float
    pivot_unit: float
    #: The move that the stopping rule permits, and the largest norm of a row of G.
    small_move: float
    norm: float
    #: How far the rounding of the scores moved a probability. It is 0 for the squared hinge.
    rounding_error: float
    #: How far the objective and a probability are from the optimum's, if that was sought. The
    #: second is 0 for the squared hinge.
    excess: float | None
    error: float | None
    #: The model's objective and its whole duality gap, both in float64.
    objective: float
    whole_gap: float
    #: The objective and the gap that the audit returned, or None if it refused the model.
    verdict: tuple[float, float] | None

    @property
    def needed_gap(self) -> float:
        """What the audit must allow for. The solver's gap may belong to an earlier dual point,
        which can be better than G, so `true_gap` counts only up to the excess."""
        return self.true_gap if self.excess is None else min(self.true_gap, self.excess)


def compare(problem: Problem, loss: str, K: Array, A: Array, b: Array) -> tuple[float, float]:
    """Return a model's excess over the reference's optimum, and its worst probability error."""
    terms = problem.y, problem.estimator.C, problem.weight
    best = reference.newton_cg(K, *terms, loss=loss, start=(A.T, b))
    excess = reference.objective(K, A.T, b, *terms, loss) - best.objective
    if loss != "log":
        return excess, 0.0
    rows = np.vstack([K, problem.kernel(problem.X_new)])
    return excess, np.abs(reference.probabilities(rows @ A.T + b) - best.proba(rows)).max()


def examine(
    seed: int,
    problem: Problem,
    work: Workspace,
    state: ExactState,
    total_weight: float,
    model: Expansion,
    scores: Array,
) -> Finding:
    """Audit a model, and measure in float64 what the audit has estimated."""
    verdict, basis = audit.audit(work, state, total_weight, model, scores), state.basis
    K, G = problem.kernel(problem.X), state.point.C * basis.dual_point()
    A = np.zeros(G.shape)
    A[:, model.support] = model.coef
    D, pivots = A - G, basis.positions
    true_scores, DK = A @ K, D @ K
    true_gap = float(np.vdot(D, DK)) / 2
    factor = np.linalg.cholesky(K[np.ix_(pivots, pivots)])
    product = work.matrix.times(D.astype(work.dtype), lambda _: None)

    logistic = state.loss.probabilistic
    loss = "log" if logistic else "squared_hinge"
    both = [values.T + model.intercept for values in (true_scores, scores)]
    true_loss, seen_loss = (
        problem.estimator.C * problem.weight @ reference.losses(loss, values, problem.y)[0]
        for values in both
    )
    moved = reference.probabilities(both[0]) - reference.probabilities(both[1])
    # The optimum takes most of the time, so it is sought where rounding hid a part of the gap, and
    # for a sample of the other models.
    sought = true_gap > state.gap or (logistic and seed % 10 == 0)
    excess, error = compare(problem, loss, K, A, model.intercept) if sought else (None, None)
    return Finding(
        seed=seed,
        tol=state.settings.tol,
        solver_gap=state.gap,
        true_gap=true_gap,
        product_gap=abs(float(np.vdot(D, product))) / 2,
        solver_pivot_gap=np.square(state.point.gradient[:, 1 : 1 + len(pivots)]).sum() / 2,
        true_pivot_gap=np.square(solve_triangular(factor, DK[:, pivots].T, lower=True)).sum() / 2,
        unit=basis.noise * float(np.vdot(D, D)),
        pivot_unit=basis.noise * float(np.linalg.norm(G)) / basis.factor.diagonal().min(),
        small_move=state.settings.small_move,
        norm=np.linalg.norm(G, axis=1).max(),
        rounding_error=logistic * np.abs(moved).max(),
        excess=excess,
        error=error,
        objective=true_loss + np.vdot(A, true_scores) / 2,
        # G is the loss's slope at the rounded scores, so the loss adds what lies above its tangent.
        whole_gap=true_gap + true_loss - seen_loss + np.vdot(G, true_scores - scores),
        verdict=verdict,
    )


class _Finished(Exception):
    """Ends a fit that has nothing more to show of float32."""


def measure(seed: int) -> Finding | None:
    """Fit a problem up to its audit. Returns None if the solver leaves float32 before that."""
    problem, findings = draw(seed), []

    def instead_of_audit(*arguments: Any) -> None:
        findings.append(examine(seed, problem, *arguments))
        raise _Finished

    def only_float32(kernel: Any, X: Array, dtype: np.dtype, *rest: Any) -> Workspace:
        if dtype != np.float32:
            raise _Finished
        return Workspace(kernel, X, dtype, *rest)

    with (
        mock.patch.object(fit, "audit", instead_of_audit),
        mock.patch.object(driver, "Workspace", only_float32),
        suppress(_Finished),
    ):
        problem.estimator.fit(problem.X, problem.y, problem.weight)
    return findings[0] if findings else None


@dataclass(frozen=True)
class Reading:
    """What one fit shows of a constant, which must be at least the value if it is an `allowance`,
    and otherwise at most the value."""

    name: str
    constant: float
    value: float
    seed: int
    allowance: bool = True

    @property
    def share(self) -> float:
        return self.value / self.constant if self.allowance else self.constant / self.value


def readings(found: Finding) -> Iterator[Reading]:
    """Set what was measured in one fit beside the constants that bear on it."""

    def reading(name: str, value: float, allowance: bool = True) -> Reading:
        constant = getattr(accuracy if name == "FLOAT32_NORM" else audit, name)
        return Reading(name, constant, value, found.seed, allowance)

    missed = max(0, found.needed_gap - audit._WIDENING * found.solver_gap)
    in_pivots = np.clip(found.true_pivot_gap - audit._WIDENING * found.solver_pivot_gap, 0, missed)
    ceiling = audit._CEILING * found.unit + (audit._MAGNIFIED * found.pivot_unit) ** 2
    yield reading("_CEILING", (missed - in_pivots) / found.unit)
    yield reading("_MAGNIFIED", in_pivots**0.5 / found.pivot_unit)
    yield reading("_WIDENING", max(0, found.needed_gap - ceiling) / found.solver_gap)
    yield reading("_PRODUCT_UNITS", abs(found.product_gap - found.true_gap) / found.unit)
    if found.error and found.error > PROMISE / 4 and found.true_gap > found.solver_gap:
        # Few fits break the promise, so those that come near it are scaled to where they would. A
        # gap grows with the square of the error.
        to_promise = (PROMISE / found.error / found.small_move) ** 2
        yield reading("_HARMLESS", found.true_gap * to_promise, allowance=False)
        trusted = audit._CEILING * found.unit * to_promise / audit._HARMLESS
        yield reading("_TRUSTED", trusted, allowance=False)
    if found.rounding_error:
        yield reading("FLOAT32_NORM", found.norm * PROMISE / found.rounding_error, allowance=False)
    if found.verdict is not None:
        objective, gap = found.verdict
        off = abs(objective - found.objective) / (found.tol * found.objective)
        yield Reading("accepted: objective's error / tol", 1, off, found.seed)
        excess = found.whole_gap if found.excess is None else found.excess
        yield Reading("accepted: excess / dual_gap_", 1, excess / gap, found.seed)
        if found.error:
            yield Reading("accepted: probability error", PROMISE, found.error, found.seed)


def worst(findings: Sequence[Finding]) -> dict[str, tuple[Reading, int]]:
    """Return each constant's reading with the largest share, and its number of readings."""
    groups: dict[str, list[Reading]] = {}
    for found in findings:
        for reading in readings(found):
            groups.setdefault(reading.name, []).append(reading)
    return {
        name: (max(group, key=lambda reading: reading.share), len(group))
        for name, group in sorted(groups.items())
    }


def report(findings: Sequence[Finding]) -> bool:
    """Print the worst readings, and return whether there are any and every constant holds."""
    n_accepted = sum(found.verdict is not None for found in findings)
    print(f"{len(findings)} fits reached the audit, which accepted {n_accepted}.")
    print(f"{'':34}{'constant':>9}{'worst':>10}{'share':>7}{'seed':>6}{'fits':>6}")
    rows = worst(findings).values()
    for row, count in rows:
        numbers = f"{row.constant:9g}{row.value:10.4g}{row.share:7.2f}{row.seed:6}{count:6}"
        print(f"{row.name:34}{numbers}{'' if row.share <= 1 else '  EXCEEDED'}")
    return bool(rows) and all(row.share <= 1 for row, _ in rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=750, help="the number of problems")
    options = parser.parse_args(arguments)
    seeds = range(options.first, options.first + options.count)
    return 0 if report([found for seed in seeds if (found := measure(seed))]) else 1


if __name__ == "__main__":
    sys.exit(main())
