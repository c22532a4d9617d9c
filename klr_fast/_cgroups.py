"""Where Linux keeps the limits of this process: its control groups, and their parents."""

import os
import re
from pathlib import Path, PurePosixPath


def read(file: Path) -> str:
    """Return a file's text, or "" if it cannot be read, as a limit that is not set has no file."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""


def _unescape(path: str) -> str:
    """The list of mounts writes spaces and backslashes as octal codes."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _mounts(controllers: str, root: Path) -> list[tuple[str, str]]:
    """List where a hierarchy is mounted, each place with the group that is at its top."""
    found = []
    for line in read(root / "proc/self/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or not system:
            continue
        if controllers:
            matches = system[0] == "cgroup" and controllers.split(",")[0] in system[-1].split(",")
        else:
            matches = system[0] == "cgroup2"
        if matches:
            found.append((_unescape(mount[4]), _unescape(mount[3])))
    usual = [controllers, *controllers.split(",")]
    return found or [(f"/sys/fs/cgroup/{name}", "/") for name in usual]


def folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """List the folders of this process's groups for a controller such as "cpu" or "memory".

    Each group is followed by its parents, since their limits bind it too. Versions 1 and 2 are both
    covered, and the names of a folder's files tell which it is. Other systems give an empty list.
    """
    found: list[Path] = []
    for line in read(root / "proc/self/cgroup").splitlines():
        # Version 1 has a line for each set of controllers, and version 2 has one that names none.
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath("/", name)
        for place, top in _mounts(controllers, root):
            # A container may be told the host's name for its group, yet see only that group.
            inside = group.is_relative_to(top) and ".." not in group.parts
            path = group.relative_to(top) if inside else PurePosixPath()
            found += [root / place.lstrip("/") / part for part in (path, *path.parents)]
    return [folder for folder in dict.fromkeys(found) if os.path.isdir(folder)]
