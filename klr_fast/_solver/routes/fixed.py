"""The routes whose basis is fixed beforehand: landmarks, or the linear kernel's features."""

from collections.abc import Iterator

from klr_fast._kernels.base import FLOAT64
from klr_fast._rows import block as blocks
from klr_fast._solver import tuning
from klr_fast._solver.basis.basis import Basis, FixedBasis
from klr_fast._solver.basis.features import feature_basis
from klr_fast._solver.basis.landmarks import landmark_basis
from klr_fast._solver.descent.state import State
from klr_fast._solver.plan.plan import Plan
from klr_fast._solver.problem import Observer, Problem, Progress, Result
from klr_fast._typing import Array


def fixed_basis(problem: Problem, plan: Plan, observer: Observer) -> FixedBasis:
    if plan.landmarks is None:
        return feature_basis(problem, plan.precisions[FLOAT64])
    return landmark_basis(problem, plan.landmarks, plan.precisions[FLOAT64], observer)


def _repays_a_sample(state: State[Basis]) -> bool:
    """Whether a sample still has 15 rows a function, and the loss needs several Newton steps."""
    basis = state.basis
    many = basis.n_rows >= max(15 * tuning.STRIDE * basis.size, 50_000)
    return many and basis.scores_determine_model and not state.loss.quadratic


def _start_on_a_sample(problem: Problem, state: State[Basis], C: float) -> Array:
    """Take the first steps, which are long and rough, on a sample of the rows."""
    whole = state.basis
    rows = whole.rows.map(blocks.strided, tuning.STRIDE)
    basis = Basis(rows, whole.n_rows // tuning.STRIDE, whole.size, whole.inverse_factor)
    basis.entry_cost = whole.entry_cost
    sample = State(problem, basis, state.max_hessian, Observer(), Progress(), state.export)
    sample.move_to(sample.point.coef, C * tuning.STRIDE)
    sample.minimise(1e-3)
    return sample.point.coef


def solve_fixed(problem: Problem, plan: Plan, observer: Observer) -> Iterator[Result]:
    """Yield the result at each C, starting from the one before."""
    fixed, memory = fixed_basis(problem, plan, observer), plan.precisions[FLOAT64]
    state = State(problem, fixed.basis, memory.max_hessian, observer, Progress(), fixed.export)
    first, start = problem.stages[0][0], state.point.coef
    if problem.guess is None and _repays_a_sample(state):
        start = _start_on_a_sample(problem, state, first)
    state.move_to(start, first)
    if problem.guess is not None:
        state.try_start(fixed.project(problem.guess))
    for C, wanted in problem.stages:
        state.set_C(C)
        state.converge(polish=state.is_tiny)
        if wanted:
            point = state.point
            yield Result(
                fixed.export(point.coef),
                point.objective,
                state.gap,
                point.loss,
                state.status,
                state.progress,
                plan.route,
                memory.planned_bytes,
                shift=fixed.shift,
            )
            state.progress = Progress()
