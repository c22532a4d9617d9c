"""Type aliases."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: A dense array or a SciPy CSR matrix, with a row for each sample.
Matrix: TypeAlias = Any
