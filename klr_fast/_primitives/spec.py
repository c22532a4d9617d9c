"""How a kernel is described to the primitives."""

from typing import Literal, NamedTuple

Reduction = Literal["dot", "sqeuclidean", "manhattan", "sobolev"]
Formula = Literal["identity", "exponential", "polynomial", "matern_1", "matern_3", "matern_5"]
Operation = Literal["assign", "add", "multiply"]


class Spec(NamedTuple):
    """A kernel as a reduction of two rows to one number, and a formula applied to that."""

    reduction: Reduction
    formula: Formula
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 1
    #: Exponentials of less than this are zero.
    cutoff: float = -float("inf")
