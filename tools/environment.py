"""Throw-away Python environments outside the checkout."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SMOKE = ROOT / "tools" / "smoke.py"

Word = str | Path


def run(*command: Word, cwd: Path = ROOT, **variables: str) -> None:
    """Run a command with extra environment variables, and no way to import the checkout."""
    print("$", *command, flush=True)
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=cwd, env=inherited | variables, check=True)


@dataclass
class Environment:
    folder: Path

    @classmethod
    def create(cls, folder: Path, python: Word = sys.executable) -> "Environment":
        run(python, "-m", "venv", folder / "venv")
        return cls(folder)

    @property
    def programs(self) -> Path:
        return self.folder / "venv" / ("Scripts" if os.name == "nt" else "bin")

    def python(self, *arguments: Word, **variables: str) -> None:
        run(self.programs / "python", *arguments, cwd=self.folder, **variables)

    def install(self, *arguments: Word, **variables: str) -> None:
        quietly = ("--quiet", "--disable-pip-version-check", "--no-compile")
        self.python("-m", "pip", "install", *quietly, *arguments, **variables)
