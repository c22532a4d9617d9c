"""What this installation runs on."""

import platform
from importlib.metadata import version
from typing import Any

from threadpoolctl import threadpool_info

from klr_fast import _primitives as primitives

__version__ = "0.2.0"


def build_info() -> dict[str, Any]:
    """Describe the compiled code in use.

    Returns
    -------
    dict
        ``backend`` is the instruction set in use, and ``available_backends`` those that can run
        here. ``openmp`` says whether the build is threaded, and ``threads`` how many a fit may
        use. ``blas`` lists the BLAS libraries, and ``versions`` those of the packages.

    Examples
    --------
    >>> from klr_fast import build_info
    >>> info = build_info()
    >>> info["backend"] in info["available_backends"]
    True
    """
    packages = {name: version(name) for name in ("numpy", "scipy", "scikit-learn")}
    return {
        "backend": primitives.backend_name(),
        "available_backends": primitives.available_backends(),
        "openmp": bool(primitives.openmp_version()),
        "threads": primitives.n_threads(),
        "blas": [
            {key: pool.get(key) for key in ("internal_api", "version", "architecture")}
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        ],
        "versions": {"klr_fast": __version__, "python": platform.python_version(), **packages},
    }
