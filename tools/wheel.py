"""Build the sdist and, from it, a wheel into dist/; then try the wheel where no compiler is."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tools.environment import ROOT, SMOKE, Environment, run

DIST = ROOT / "dist"
MARK = b"\0This copy of the OpenMP runtime is private to klr_fast.\0"


def repair(wheel: Path, destination: Path) -> Path:
    """Add the OpenMP runtime to a Linux wheel, under a name that no other package uses.

    auditwheel names a library by the hash of its bytes, so wheels from one build image share
    whichever copy loads first. That has read its settings by then, and ours would be ignored.
    Bytes after the end of the library change the hash, and the loader never reads them.
    """
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(wheel) as archive:
            [module] = [name for name in archive.namelist() if re.search(r"_baseline.*so$", name)]
            needs = subprocess.check_output(["ldd", archive.extract(module, folder)], text=True)
        for name, path in re.findall(r"(lib[gi]?omp\S*) => (/.*) \(", needs):
            Path(folder, name).write_bytes(Path(path).read_bytes() + MARK)
        search = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        # A build image has auditwheel as a program, outside the Python that builds the wheel.
        installed = importlib.util.find_spec("auditwheel")
        auditwheel = [sys.executable, "-m", "auditwheel"] if installed else ["auditwheel"]
        run(*auditwheel, "repair", "--wheel-dir", destination, wheel, LD_LIBRARY_PATH=search)
    [repaired] = destination.glob("*.whl")
    with zipfile.ZipFile(repaired) as archive:
        bundled = [name for name in archive.namelist() if name.startswith("klr_fast.libs/")]
        private = any(MARK in archive.read(name) for name in bundled)
    assert private, "The wheel holds no OpenMP runtime of its own."
    return repaired


def build(folder: Path) -> Path:
    run(sys.executable, "-m", "build", "--outdir", folder)
    [sdist], [wheel] = folder.glob("*.tar.gz"), folder.glob("*.whl")
    if sys.platform == "linux":
        wheel = repair(wheel, folder / "whole")
    DIST.mkdir(exist_ok=True)
    shutil.copy(sdist, DIST)
    return Path(shutil.copy(wheel, DIST))


def check(wheel: Path, folder: Path) -> None:
    clean = Environment.create(folder)
    no_compiler = {"PATH": str(clean.programs), "CC": "false"}
    clean.install("--only-binary", ":all:", wheel, **no_compiler)
    clean.python(SMOKE, **no_compiler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--repair",
        nargs=2,
        type=Path,
        metavar=("WHEEL", "FOLDER"),
        help="only add the OpenMP runtime to a Linux wheel, and put the result in an empty folder",
    )
    if paths := parser.parse_args().repair:
        repair(*(path.resolve() for path in paths))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            built = build(Path(temporary, "built"))
            check(built, Path(temporary))
        print(f"Built and checked {built}")
