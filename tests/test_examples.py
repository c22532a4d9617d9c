"""The example scripts run, print results and save the pictures that their page shows."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if path.stem != "example_data")


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.slow
def test_example_runs_without_real_data(script, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("KLR_FAST_DATA", raising=False)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    plt.close("all")
    assert re.search(r"\d\.\d", capsys.readouterr().out)
    page, pictures = (EXAMPLES / "README.md").read_text(), list(tmp_path.iterdir())
    assert pictures and f"({script})" in page
    for path in pictures:
        assert f"(../docs/images/{path.name})" in page
        with Image.open(path) as new, Image.open(EXAMPLES / "../docs/images" / path.name) as shown:
            assert new.size == shown.size
            assert len(new.convert("RGB").getcolors(2**24)) > 100
