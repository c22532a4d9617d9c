"""The report of the benchmarks: its arithmetic, and the pages that it writes."""

import pytest
from pages import read, section, tables

from benchmarks import report, results, summary
from klr_fast import __version__


def record(case, who, seconds, **more):
    return {"case": case, "who": who, "seconds": seconds, "peak_mb": 100, **more}


RECORDS = [
    record("fit: a", "klr_fast", 1, accuracy=0.9, log_loss=0.2),
    record("fit: a", "SVC", 0.5, accuracy=0.91, peak_mb=10),
    record("fit: a", "intelex SVC", 0.8, accuracy=0.92),
    record("fit: a", "calibrated SVC", 3, accuracy=0.9, log_loss=0.1),
    record("fit: b", "klr_fast", 2, accuracy=0.8, log_loss=0.3),
    record("fit: b", "SVC", 40, accuracy=0.8),
    record("fit: b", "intelex SVC", 8, accuracy=0.78, peak_mb=200),
    record("fit: b", "calibrated SVC", 10, accuracy=0.8, log_loss=0.4),
    record("fit: c", "klr_fast", 0.01, accuracy=0.7, log_loss=0.5),
    record("fit: c", "SVC", 0.04, accuracy=0.7),
    record("search: a", "klr_fast", 1),
    record("search: a", "GridSearchCV(SVC)", 10, timed_out=True, peak_mb=None),
]
RUN = results.by_case(RECORDS)


def rows(text):
    (table,) = tables(text)
    return [list(row.values()) for row in table]


@pytest.mark.parametrize("page", ["README.md", "docs/benchmarks.md", "docs/large-data.md"])
def test_a_page_is_its_template_with_the_published_figures(page):
    written = report.render(*results.read_published(results.PUBLISHED))[page]
    assert read(page) == written, "edit the template, and run `python -m benchmarks.report`"


def test_the_readme_has_the_figures_of_the_benchmarks_page():
    speed, page = section("README.md", "Speed"), "docs/benchmarks.md"
    headline, whole = rows(speed), rows(section(page, "What you gain and lose"))
    assert headline and all(row in whole for row in headline)
    (measured,) = (line for line in speed.splitlines() if line.startswith("Measured with"))
    assert measured in read(page)


def test_the_summary_compares_with_the_fastest_peer_of_each_case():
    assert [row[2:] for row in rows(summary.table(RUN))] == [
        ["**2x** (0.5x to 4x)", "accuracy -1.00 to +2.00 points", "0.5x to 10x"],
        [
            "**3x to 5x**",
            "accuracy +0.00 points; log-loss lower on 1 of 2, at worst 0.2000 against 0.1000",
            "1x",
        ],
        ["over **10x**", "", ""],
    ]


def test_the_losses_name_the_best_peer_by_each_measure():
    assert rows(summary.losses(RUN)) == [
        ["fit: a", "klr_fast", "SVC", "intelex SVC", "calibrated SVC", "SVC"]
    ]


def test_a_saved_run_becomes_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    monkeypatch.setattr(results, "_THIS_RUN", tmp_path / "run-1.json")
    results.save(RECORDS, "generated")
    found, run = results.load()
    path = tmp_path / "published.json"
    results.write_published(found, report.describe(run, found, "an abacus"), path)
    pages = report.render(*results.read_published(path))
    for page in ("README.md", "docs/benchmarks.md"):
        for fact in (f"klr_fast {__version__}", "an abacus", "stand-ins", "**2x** (0.5x to 4x)"):
            assert fact in pages[page]
    assert "|  | intelex SVC | 8 s | 4x | 200 | 0.7800 |  |" in pages["docs/benchmarks.md"]
    assert "Not run." in pages["docs/large-data.md"]


def test_the_charts_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import charts

    published, _ = results.read_published(results.PUBLISHED)
    for chart in (charts.headline, charts.scaling):
        chart(published, tmp_path / f"{chart.__name__}.png")
    assert len(list(tmp_path.glob("*.png"))) == 2
