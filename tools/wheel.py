"""Build the sdist and, from it, a wheel into dist/; then try the wheel where no compiler is."""

import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from tools.environment import ROOT, SMOKE, Environment, run

DIST = ROOT / "dist"


def build(folder: Path) -> Path:
    run(sys.executable, "-m", "build", "--outdir", folder)
    [sdist], [wheel] = folder.glob("*.tar.gz"), folder.glob("*.whl")
    if sys.platform == "linux":
        run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", folder / "whole", wheel)
        [wheel] = folder.glob("whole/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            bundled = [name for name in archive.namelist() if name.startswith("klr_fast.libs/")]
        assert any("omp" in name for name in bundled), "The wheel holds no OpenMP runtime."
    DIST.mkdir(exist_ok=True)
    shutil.copy(sdist, DIST)
    return Path(shutil.copy(wheel, DIST))


def check(wheel: Path, folder: Path) -> None:
    clean = Environment.create(folder)
    no_compiler = {"PATH": str(clean.programs), "CC": "false"}
    clean.install("--only-binary", ":all:", wheel, **no_compiler)
    clean.python(SMOKE, **no_compiler)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        built = build(Path(temporary, "built"))
        check(built, Path(temporary))
    print(f"Built and checked {built}")
