"""Build and test on what an x86-64 Linux machine can imitate. docs/platforms.md has the details."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

from tools.environment import ROOT, SMOKE, Environment, Word, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CORE_TESTS = ["tests/test_primitives.py", "tests/test_build.py"]
NO_OPENMP_COMPILER = """#!/bin/sh
case "$*" in *-fopenmp*) echo "unsupported option -fopenmp" >&2; exit 1;; esac
exec cc "$@"
"""


def output(*command: Word) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def copy_checkout(folder: Path, *without: str) -> None:
    ignore = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "dist", *without)
    shutil.copytree(ROOT, folder, ignore=ignore, dirs_exist_ok=True)


def compile_copy(folder: Path, **variables: str) -> None:
    copy_checkout(folder, "lib.*", "temp.*")
    run(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", cwd=folder, **variables)


def python_in(folder: Path, *arguments: Word, **variables: str) -> None:
    run(sys.executable, *arguments, cwd=folder, PYTHONPATH=str(folder), **variables)


def assert_vectorised(folder: Path, module: str, pattern: str, objdump: str = "objdump") -> None:
    """Look for full-width arithmetic in each version of the hot loops."""
    [library] = folder.glob(f"klr_fast/_primitives/{module}.*.so")
    functions = re.findall(r"<(\S+)>:\n(.*?)\n\n", output(objdump, "-d", library), re.DOTALL)
    for loop in ("apply_formula", "evaluate_loss", "fill_tile|fill_directly|reduce_packed"):
        for dtype in ("",) if loop == "evaluate_loss" else ("fuse_0", "fuse_1"):
            code = "".join(
                text for name, text in functions if re.search(loop, name) and dtype in name
            )
            count = len(re.findall(pattern, code))
            print(f"{module} {loop} {dtype}: {count} vector operations")
            assert count >= 8, "This loop is not vectorised."


def assert_x86_vectorised(folder: Path) -> None:
    assert_vectorised(folder, "_baseline", r"mulp[sd] .*xmm")
    assert_vectorised(folder, "_avx2", r"vfn?madd\d+p[sd] .*ymm")
    assert_vectorised(folder, "_avx512", r"vfn?madd\d+p[sd] .*zmm")


def gcc(folder: Path, options: argparse.Namespace) -> None:
    assert_x86_vectorised(ROOT)


def clang(folder: Path, options: argparse.Namespace) -> None:
    compile_copy(folder, CC="clang")
    assert_x86_vectorised(folder)
    python_in(folder, SMOKE)
    python_in(folder, "-m", "pytest", *options.tests)


def serial(folder: Path, options: argparse.Namespace) -> None:
    compiler = folder / "cc-without-openmp"
    compiler.write_text(NO_OPENMP_COMPILER)
    compiler.chmod(0o755)
    compile_copy(folder, CC=str(compiler))
    warns = "import pytest; pytest.warns(UserWarning, __import__, 'klr_fast')"
    python_in(folder, "-c", warns, OMP_NUM_THREADS="2")
    python_in(folder, SMOKE, "--serial")
    python_in(folder, "-m", "pytest", *options.tests)


def sanitizers(folder: Path, options: argparse.Namespace) -> None:
    compile_copy(folder, CC="gcc", KLR_FAST_SANITIZE="1")
    # Python is not linked to the sanitizer, which must load first and find C++'s exceptions.
    libraries = [output("gcc", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")]
    python_in(
        folder,
        *("-m", "pytest", "--capture=sys", *options.tests),
        LD_PRELOAD=" ".join(map(str.strip, libraries)),
        # Python frees little at exit, and allocates too often to record a long stack each time.
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=2:allocator_may_return_null=1",
    )


def nehalem(folder: Path, options: argparse.Namespace) -> None:
    os.environ.pop("OPENBLAS_CORETYPE", None)  # it would name the real processor's kernels
    run("qemu-x86_64", "-cpu", "Nehalem", sys.executable, SMOKE, "--backend", "baseline")


def aarch64(folder: Path, options: argparse.Namespace) -> None:
    compiler = "aarch64-linux-gnu-gcc"
    suffix = sysconfig.get_config_var("EXT_SUFFIX").replace("x86_64", "aarch64")
    compile_copy(folder, CC=compiler, LDSHARED=f"{compiler} -shared", SETUPTOOLS_EXT_SUFFIX=suffix)
    assert not list(folder.glob("klr_fast/_primitives/_avx*.so"))
    assert_vectorised(folder, "_baseline", r"fml[as]\s+v\d+\.(4s|2d)", "aarch64-linux-gnu-objdump")
    if options.python:
        emulated = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", options.python)
        # Those tests start interpreters and read /proc/cpuinfo, and qemu emulates neither.
        pytest = ["-m", "pytest", "--deselect", "tests/test_build.py", *options.tests]
        for arguments in ([SMOKE], pytest):
            run(*emulated, *arguments, cwd=folder, PYTHONPATH=str(folder))


def git(folder: Path, options: argparse.Namespace, *pins: str) -> None:
    """Install the last commit in a new environment, and run the checkout's tests on it."""
    commit = output("git", "rev-parse", "HEAD").strip()
    clean = Environment.create(folder, options.python or sys.executable)
    clean.install(f"git+{ROOT.as_uri()}@{commit}", *pins)
    clean.python(SMOKE)
    clean.install("klr_fast[test]", *pins)
    copy_checkout(folder / "copy", "klr_fast", "build")
    run(clean.programs / "python", "-m", "pytest", *options.tests, cwd=folder / "copy")


def oldest(folder: Path, options: argparse.Namespace) -> None:
    """pip still compiles against the newest SciPy, so this also tries its BLAS interface."""
    git(folder, options, *(re.sub(r">=(.*)", r"==\1.*", p) for p in PROJECT["dependencies"]))


if __name__ == "__main__":
    checks = (gcc, clang, serial, sanitizers, nehalem, aarch64, git, oldest)
    by_name = {check.__name__: check for check in checks}
    parser = argparse.ArgumentParser(prog="python run.py platforms", description=__doc__)
    parser.add_argument("check", choices=by_name)
    parser.add_argument("--python", help="the interpreter for git, oldest or aarch64")
    parser.add_argument(
        "--tests", nargs=argparse.REMAINDER, default=CORE_TESTS, help="arguments for pytest"
    )
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        by_name[chosen.check](Path(temporary), chosen)
    print(f"Passed: {chosen.check}")
