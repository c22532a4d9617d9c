from collections.abc import Sequence

from klr_fast._primitives.spec import Operation, Spec
from klr_fast._typing import Array

def openmp_version() -> int: ...
def max_threads() -> int: ...
def n_processors() -> int: ...
def prepare_team(setters: Array, mask: Array, first: int, n_threads: int) -> None: ...
def gram(spec: Spec, X: Array, Y: Array, out: Array, n_parts: int, n_threads: int) -> None: ...
def finish(spec: Spec, reduced: Array, out: Array, n_parts: int, n_threads: int) -> None: ...
def combine(
    operation: Operation, weight: float, values: Array, out: Array, n_parts: int, n_threads: int
) -> None: ...
def mirror(K: Array, n_parts: int, n_threads: int) -> None: ...
def kernel_products(
    spec: Spec, X: Array, Y: Array, U: Array | None, V: Array | None, n_parts: int, n_threads: int
) -> tuple[Array, Array]: ...
def products(
    first: Array,
    panels: Sequence[Array],
    U: Array | None,
    V: Array | None,
    n_parts: int,
    n_threads: int,
) -> tuple[Array, Array]: ...
def loss_gradient(
    loss: str,
    first: Array,
    panels: Sequence[Array],
    W: Array,
    intercept: Array,
    targets: Array,
    weight: Array,
    n_parts: int,
    n_threads: int,
) -> tuple[float, float, Array]: ...
def residuals(
    loss: str,
    scores: Array,
    intercept: Array,
    targets: Array,
    weight: Array,
    n_parts: int,
    n_threads: int,
) -> tuple[float, float, Array]: ...
def transform(
    new: Array, panels: Sequence[Array], M: Array, n_parts: int, n_threads: int
) -> Array: ...
def curvature(
    panel: Array,
    panels: Sequence[Array],
    rows: Array,
    weight: Array,
    starts: Array,
    first: int,
    size: int,
    n_parts: int,
    n_threads: int,
) -> tuple[Array, Array]: ...
def factorize(factors: Array, border: Array, n_parts: int, n_threads: int) -> bool: ...
def substitute(
    factors: Array, x: Array, transposed: bool, n_parts: int, n_threads: int
) -> None: ...
