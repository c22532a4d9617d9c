"""Set up .venv in this checkout, compile what has changed, and run a task in it.

  python run.py demo            fit bundled data, beside scikit-learn's SVC
  python run.py test [ARGS]     run pytest; --quick leaves out the slow tests
  python run.py lint            run ruff, cython-lint and mypy
  python run.py bench [ARGS]    run the benchmarks; --peers adds the optional rivals
  python run.py wheel           build an sdist and a wheel into dist/, and check the wheel
  python run.py platforms CHECK try another compiler, processor or set of versions
  python run.py build           only set up

It needs Python 3.11 or later and a C compiler.
"""

import hashlib
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("klr_fast needs Python 3.11 or later.")

import tomllib

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")


def python(*arguments: str) -> None:
    """Run the environment's Python in the checkout, with the environment's programs on PATH."""
    path = os.pathsep.join([str(PYTHON.parent), *os.get_exec_path()])
    subprocess.run([PYTHON, *arguments], cwd=ROOT, env=os.environ | {"PATH": path}, check=True)


def once(step: str, inputs: object, *arguments: str, force: bool = False) -> None:
    """Run a step of the set-up, unless it last succeeded on the same inputs."""
    stamp = VENV / f"{step}.stamp"
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if force or not stamp.exists() or stamp.read_text() != digest:
        print(f"Setting up: {step}", file=sys.stderr, flush=True)
        stamp.unlink(missing_ok=True)
        python(*arguments)
        stamp.write_text(digest)


def requirements(extra: str) -> list[str]:
    """List an extra's packages, with those of the extras that it includes."""
    packages = []
    for entry in PYPROJECT["project"]["optional-dependencies"][extra]:
        if included := re.fullmatch(r"klr_fast\[(.*)\]", entry):
            packages += [p for name in included[1].split(",") for p in requirements(name)]
        else:
            packages.append(entry)
    return packages


def install(extra: str | None = None) -> None:
    if not (PYTHON.exists() and any(PYTHON.parent.glob("pip*"))):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    packages = PYPROJECT["project"]["dependencies"] + (requirements(extra) if extra else [])
    once(f"{extra or 'core'}-packages", packages, *PIP_INSTALL, *packages)


def build(extra: str | None = None) -> None:
    install(extra)
    sources = [ROOT / "setup.py", *sorted((ROOT / "src_cython").glob("*.p[xy]?"))]
    settings = [
        os.environ.get(name)
        for name in ("CC", "CFLAGS", "CPPFLAGS", "LDFLAGS", "KLR_FAST_SANITIZE")
    ]
    inputs = [ROOT, PYPROJECT["build-system"], settings, [file.read_bytes() for file in sources]]
    missing = not any(
        file.suffix != ".pyi" for file in (ROOT / "klr_fast/_primitives").glob("_baseline.*")
    )
    once("compiled-modules", inputs, *PIP_INSTALL, "--no-deps", "--editable", ".", force=missing)


def demo(*arguments: str) -> None:
    build()
    python("tools/demo.py", *arguments)


def test(*arguments: str) -> None:
    build("test")
    python("-m", "pytest", *arguments)


def lint() -> None:
    install("lint")
    python("-m", "ruff", "check")
    python("-m", "ruff", "format", "--check")
    python("-m", "cython_lint.cython_lint", *map(str, (ROOT / "src_cython").glob("*.p[xy]?")))
    python("-m", "mypy")


def bench(*arguments: str) -> None:
    build("bench")
    if "--peers" in arguments:
        try:
            install("peers")
        except subprocess.CalledProcessError:
            print("The optional peers do not install here.", file=sys.stderr)
    python("-m", "benchmarks", *arguments)


def wheel() -> None:
    install("wheel")
    python("-m", "tools.wheel")


def platforms(*arguments: str) -> None:
    build("test")
    tools = PYPROJECT["build-system"]["requires"]
    once("build-packages", tools, *PIP_INSTALL, *tools)
    python("-m", "tools.platforms", *arguments)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (demo, test, lint, bench, wheel, platforms, build)}
    name, *rest = sys.argv[1:] or [""]
    if name not in tasks or (rest and name in ("lint", "wheel", "build")):
        print(__doc__)
        sys.exit(0 if name in ("-h", "--help") else 2)
    try:
        tasks[name](*rest)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
