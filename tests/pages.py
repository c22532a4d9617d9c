"""Reading the Markdown pages, and the estimators that they describe."""

import warnings
from pathlib import Path

import pytest
from sklearn.datasets import load_iris

ROOT = Path(__file__).parents[1]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def section(page, title):
    """The text under a second-level heading."""
    return read(page).split(f"\n## {title}\n")[1].split("\n## ")[0]


def tables(text):
    """Each table as a list of rows, which map its column titles to cells without code marks."""
    found = []
    for block in text.split("\n\n"):
        if block.lstrip().startswith("|"):
            titles, _, *rows = (
                [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]]
                for line in block.strip().splitlines()
            )
            found.append([dict(zip(titles, row, strict=True)) for row in rows])
    return found


def fitted_attributes(model):
    """Fit to a frame, with the linear kernel where there is a choice, so that all of them exist."""
    pytest.importorskip("pandas")
    if "kernel" in model.get_params():
        model.set_params(kernel="linear")
    with warnings.catch_warnings():
        if type(model).__module__.startswith("sklearn"):
            warnings.simplefilter("ignore")
        model.fit(*load_iris(return_X_y=True, as_frame=True))
        public = (name for name in dir(model) if name.endswith("_") and not name.startswith("_"))
        return {name for name in public if hasattr(model, name)}
