"""Compile the primitives once per instruction set. The metadata is in pyproject.toml."""

import sysconfig

from Cython.Build import cythonize
from setuptools import Extension, setup

# Never -march=native, which ties a wheel to one machine, nor -ffast-math, which reorders sums and
# switches subnormal numbers off for the whole process.
COMMON = [
    "-O3",
    "-g0",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-wrapv",
    "-fopenmp",
    "-fdisable-tree-cunrolli",
]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mprefer-vector-width=512"]

variants: dict[str, list[str]] = {"baseline": []}
if sysconfig.get_platform().endswith(("x86_64", "amd64")):
    variants |= {"avx2": AVX2, "avx512": AVX512}

extensions = [Extension("klr_fast._primitives._cpu", ["src_cython/_cpu.pyx"])] + [
    Extension(
        f"klr_fast._primitives._{name}",
        [f"src_cython/_{name}.pyx"],
        extra_compile_args=COMMON + flags,
        extra_link_args=["-fopenmp"],
    )
    for name, flags in variants.items()
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "initializedcheck": False,
            "cdivision": True,
        },
    ),
    options={"build_ext": {"parallel": 2}},
)
