"""Imports point one way, as CONTRIBUTING.md's table of the code says."""

import ast
import inspect
import re

import pytest
from pages import ROOT, read, section, tables

import klr_fast

PACKAGE = ROOT / "klr_fast"
SOLVER = ["solve", "routes", "descent", "basis", "plan", "problem", "accuracy", "tuning"]


def imports(path):
    """The dotted names that a file imports from the package, without the package's own."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "klr_fast":
            yield from ([*node.module.split(".")[1:], alias.name] for alias in node.names)


def assert_downwards(ranks, prefix):
    depth, n_checked = len(prefix), 0
    for path in PACKAGE.joinpath(*prefix).rglob("*.py"):
        own = path.relative_to(PACKAGE).with_suffix("").parts[depth]
        for name in imports(path):
            if own in ranks and name[:depth] == prefix and name[depth] in ranks:
                assert ranks[name[depth]] >= ranks[own], f"{path} imports {'.'.join(name)}"
                n_checked += 1
    assert n_checked > 50


def test_each_place_imports_only_from_those_below_it():
    rows = tables(section("CONTRIBUTING.md", "The code"))[0]
    places = [re.findall(r"(\w+)(?:/|\.py)", row["Place in klr_fast/"]) for row in rows]
    assert_downwards({name: rank for rank, names in enumerate(places) for name in names}, [])
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert folders <= {name for names in places for name in names}


def test_the_solvers_folders_import_one_way():
    assert_downwards({name: rank for rank, name in enumerate(SOLVER)}, ["_solver"])


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/method.md"])
def test_the_files_that_the_map_names_exist(page):
    names = re.findall(r"`([\w/]+\.(?:py|pyi|pxi))`", read(page))
    files = [
        path
        for folder in ("klr_fast", "src_cython", "tests")
        for path in (ROOT / folder).rglob("*")
    ]
    assert names
    for name in names:
        assert any(path.as_posix().endswith(f"/{name}") for path in files), name


@pytest.mark.parametrize("name", [name for name in klr_fast.__all__ if name[0].isupper()])
def test_the_source_of_each_class_can_be_shown(name):
    cls = getattr(klr_fast, name)
    assert f"class {cls.__name__}(" in inspect.getsource(cls)
