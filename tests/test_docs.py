"""The pages run, their links lead somewhere, and they and the docstrings match the code."""

import inspect
import re
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pages import ROOT, fitted_attributes, read, section, tables

import klr_fast

PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
PUBLIC = {value.__name__: value for value in vars(klr_fast).values() if callable(value)}
ESTIMATORS = [value for value in PUBLIC.values() if isinstance(value, type)]
FUNCTIONS = [value for value in PUBLIC.values() if value not in ESTIMATORS]
METHODS = ("fit", "predict", "predict_proba", "predict_log_proba", "decision_function")
FENCE = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def program(text):
    """A page's Python blocks, each at its own line numbers."""
    code = ""
    for block in FENCE.finditer(text):
        if block[2] == "python" and not block[1]:
            code += "\n" * (text.count("\n", 0, block.start(3)) - code.count("\n")) + block[3]
    return code


def test_only_unmarked_python_blocks_are_run():
    text = (
        "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n```python\nd\n```"
    )
    assert program(text) == "\na" + "\n" * 10 + "d\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.match("README|docs/", page) and program(read(page))]
)
@pytest.mark.slow
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    script = tmp_path / "page.py"
    script.write_text(program(read(page)), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(path)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r'(?:\]\(|src="|href=")(?!\w+:)([^)"\s]+)', prose):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), link


def documented(item, title):
    """The entries of a docstring's section, as pairs of a name and its type."""
    text = inspect.getdoc(item).partition(f"\n{title}\n{'-' * len(title)}\n")[2].split("\n\n")[0]
    return re.findall(r"^\**(\w+)(?: : (.*))?$", text, re.MULTILINE)


def with_methods(cls):
    return [cls, *(getattr(cls, name) for name in METHODS if hasattr(cls, name))]


@pytest.mark.parametrize(
    "item",
    dict.fromkeys([*FUNCTIONS, *(item for cls in ESTIMATORS for item in with_methods(cls))]),
    ids=lambda item: item.__qualname__,
)
def test_docstrings_list_the_parameters_and_their_defaults(item):
    real = {name: p for name, p in inspect.signature(item).parameters.items() if name != "self"}
    listed = documented(item, "Parameters")
    assert sorted(name for name, _ in listed) == sorted(real)
    for name, kind in listed:
        stated = kind.partition("default=")[2]
        assert (eval(stated) if stated else inspect.Parameter.empty) == real[name].default, name


@pytest.mark.parametrize("cls", ESTIMATORS)
@pytest.mark.slow
def test_docstrings_and_the_api_page_list_the_fitted_attributes(cls):
    real = fitted_attributes(cls())
    assert sorted(name for name, _ in documented(cls, "Attributes")) == sorted(real)
    (rows,) = tables(section("docs/api.md", "Fitted attributes"))
    applies = {"All": True, "Classifiers": hasattr(cls, "decision_function")}
    applies["Searches"] = "cv" in cls().get_params()
    listed = {name for row in rows if applies[row["On"]] for name in row["Attribute"].split(", ")}
    assert listed - {"alpha_" if applies["Classifiers"] else "C_"} == real


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings_have_an_example(name):
    assert ">>> " in inspect.getdoc(PUBLIC[name]).partition("\nExamples\n")[2]


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_the_api_page_has_the_real_defaults(cls):
    (rows,) = tables(section("docs/api.md", "Defaults"))
    stated = {row["Parameter"]: eval(row[cls.__name__]) for row in rows if row[cls.__name__]}
    assert stated == cls().get_params()
    (rows,) = tables(section("docs/api.md", "Parameters"))
    assert stated.keys() <= {name for row in rows for name in row["Parameter"].split(", ")}


@pytest.mark.parametrize("item", [*FUNCTIONS, *(cls.fit for cls in ESTIMATORS)])
def test_the_api_page_has_the_real_signatures(item):
    parameters = inspect.signature(item).parameters.values()
    bare = inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )
    assert f"{item.__name__}{bare}".replace("'", '"') in read("docs/api.md")


def formulas():
    """Each formula of the kernels' page, with the name and the nu that it belongs to."""
    named = tables(read("docs/kernels.md"))[0]
    (matern,) = tables(section("docs/kernels.md", "Matern"))
    yield from (
        (eval(row["Name"]), 0, row["K(x, z)"]) for row in named if "matern" not in row["Name"]
    )
    yield from (("matern", float(row["nu"].split()[0]), row["K(x, z)"]) for row in matern)


@pytest.mark.parametrize(("name", "nu", "formula"), list(formulas()))
def test_the_kernels_page_has_the_real_formulas(name, nu, formula):
    page, (x, z) = read("docs/kernels.md"), np.random.default_rng(0).uniform(size=(2, 3))
    params = {"gamma": 0.7, "degree": 2, "coef0": 0.4, "nu": nu}
    scope = {"x": x, "z": z, "exp": np.exp, "sqrt": np.sqrt, "prod": np.prod, **params}
    scope["B"] = eval("lambda t: " + re.search(r"`B\(t\)` is `(.*?)`", page)[1])
    scope["t"] = eval(re.search(r"`t = (.*?)`", page)[1], scope)
    value = klr_fast.pairwise_kernels([x], [z], name, filter_params=True, **params)
    assert_allclose(value, [[eval(formula, scope)]], rtol=1e-12)
