"""The solver's interface: plan a problem, and send it down the route that the plan has chosen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from klr_fast._solver.plan.plan import make_plan, make_shared_plan
from klr_fast._solver.problem import Observer, Problem, Result
from klr_fast._solver.routes.direct import solve_direct
from klr_fast._solver.routes.exact.driver import solve_exact
from klr_fast._solver.routes.exact.workspace import Distances
from klr_fast._solver.routes.fixed import solve_fixed


def solve(problem: Problem, observer: Observer) -> Iterator[Result]:
    """Yield the result at each of the problem's values of C."""
    *others, last = problem.Cs
    if others and last == math.inf:  # only the last takes the direct route
        yield from solve(replace(problem, Cs=others), observer)
        problem = replace(problem, Cs=[last])
    problem = problem.on_kernel_rows()
    plan = make_plan(problem)
    if plan.route == "exact":
        yield from (result for _, result in solve_exact([problem], plan, observer))
    elif plan.route == "direct":
        yield solve_direct(problem, plan, observer)
    else:
        yield from solve_fixed(problem, plan, observer)


def solve_together(
    problems: Sequence[Problem], distances: Distances | None
) -> Iterator[tuple[int, Result]]:
    """Solve exact problems that differ only in their weights, such as the folds of a search.

    They share each product with the kernel matrix, and every result has the scores of all rows.
    Results come with their problem's number, and each problem's in the order of its values of C.
    If other gammas will follow, `distances` keeps what they can share.
    """
    problems = [problem.on_kernel_rows() for problem in problems]
    plan = make_shared_plan(problems, distances is not None)
    return solve_exact(problems, plan, Observer(), distances)
