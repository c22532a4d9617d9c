"""Compile the primitives once per instruction set. The metadata is in pyproject.toml.

KLR_FAST_SANITIZE=1 adds bounds checks and the address and undefined-behaviour sanitizers.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

SANITIZE = os.environ.get("KLR_FAST_SANITIZE") == "1"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": SANITIZE,
    "initializedcheck": SANITIZE,
    "nonecheck": SANITIZE,
    "wraparound": False,
    "cdivision": True,
}

# Never -march=native, which ties a wheel to one machine, nor -ffast-math, which reorders sums and
# switches subnormal numbers off for the whole process.
GNU = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv", "-ffp-contract=fast"]
OPTIMIZE = {
    # These keep short, fixed loops in vector registers. Otherwise gcc unrolls them before it can
    # vectorise them, fuses them into loops that stay scalar, or turns them into calls of memset.
    "gcc": [
        *GNU,
        "-fdisable-tree-cunrolli",
        "-fno-loop-unroll-and-jam",
        "-fno-tree-loop-distribute-patterns",
    ],
    "clang": GNU,
    "msvc": ["/O2", "/fp:precise", "/fp:contract"],
}
# src_cython/_cpu.pyx must ask the processor for everything that these flags allow.
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mprefer-vector-width=512"]
GNU_VECTORS = {"_avx2": AVX2, "_avx512": AVX512}
MSVC_VECTORS = {"_avx2": ["/arch:AVX2"], "_avx512": ["/arch:AVX512"]}

OPENMP_PROGRAM = """
#include <omp.h>
int main(void) { return _OPENMP < omp_get_max_threads(); }
"""
NO_OPENMP = (
    "The compiler has no working OpenMP, so klr_fast will run on one thread. Install libomp "
    "(Debian: libomp-dev; macOS: see docs/platforms.md) and build again."
)


class BuildPrimitives(build_ext):
    """Choose the flags by asking the compiler, so that CC may name any, or a cross-compiler."""

    extensions: list[Extension]

    def links(self, program: str, compile_flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(program)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_executable(
                    objects, "probe", folder, extra_postargs=link_flags + self.user_link_flags()
                )
            except (CompileError, LinkError):
                return False
        return True

    def user_link_flags(self) -> list[str]:
        # setuptools passes LDFLAGS when it links a module, but not when it links a program.
        return os.environ.get("LDFLAGS", "").split()

    def holds(self, condition: str) -> bool:
        """Evaluate a preprocessor condition. A no shows in the log as a compiler error."""
        check = f"#if !({condition})\n#error Only a probe: the answer is no\n#endif\n"
        return self.links(check + "int main(void) { return 0; }\n", [], [])

    def family(self) -> str:
        if self.compiler.compiler_type == "msvc":
            return "msvc"
        return "gcc" if self.holds("!defined(__clang__)") else "clang"

    def openmp_flags(self, family: str) -> tuple[list[str], list[str]]:
        """Return the flags for compiling and for linking."""
        choices = [(["/openmp"], []) if family == "msvc" else (["-fopenmp"], ["-fopenmp"])]
        if sys.platform == "darwin":
            # Apple's driver refuses -fopenmp, but the compiler behind it understands it.
            choices.append((["-Xpreprocessor", "-fopenmp"], ["-lomp"]))
        for flags in choices:
            if self.links(OPENMP_PROGRAM, *flags):
                return flags
        warnings.warn(NO_OPENMP, stacklevel=1)
        return [], []

    def build_extensions(self) -> None:
        family = self.family()
        vectors = MSVC_VECTORS if family == "msvc" else GNU_VECTORS
        compile_flags, link_flags = self.openmp_flags(family)
        compile_flags = OPTIMIZE[family] + compile_flags
        if SANITIZE:
            compile_flags += [*SANITIZERS, "-O1", "-g1", "-fno-omit-frame-pointer"]
            link_flags += SANITIZERS
        # A universal macOS build fails this too, as its ARM half cannot take the x86 flags.
        x86 = self.holds("defined(__x86_64__) || defined(_M_X64)")
        if not x86:
            self.extensions = [e for e in self.extensions if short_name(e) not in vectors]

        translated = cythonize(
            self.extensions,
            build_dir="build/cython-checked" if SANITIZE else "build/cython",
            compiler_directives=DIRECTIVES,
        )
        for extension, in_c in zip(self.extensions, translated, strict=True):
            extension.sources = in_c.sources
            extension.define_macros = [("KLR_X86", str(int(x86)))]
            extension.extra_compile_args = compile_flags + vectors.get(short_name(extension), [])
            extension.extra_link_args = link_flags
        super().build_extensions()


def short_name(extension: Extension) -> str:
    return extension.name.rpartition(".")[2]


setup(
    ext_modules=[
        Extension(f"klr_fast._primitives.{name}", [f"src_cython/{name}.pyx"])
        for name in ("_avx512", "_avx2", "_baseline", "_cpu")
    ],
    cmdclass={"build_ext": BuildPrimitives},
    # Object files are never reused: setuptools would not notice a change of compiler or flags.
    options={"build_ext": {"parallel": os.cpu_count(), "force": True}},
)
