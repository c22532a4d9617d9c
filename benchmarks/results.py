"""Measurements: keeping them, and laying them out as tables."""

import json
import subprocess
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from klr_fast import build_info

Record = dict[str, Any]
#: Records by case, then by contender.
Results = dict[str, dict[str, Record]]

FOLDER = Path(__file__).parents[1] / ".benchmarks"
#: The run that the docs show.
PUBLISHED = Path(__file__).with_name("published.json")
_THIS_RUN = FOLDER / time.strftime("run-%Y%m%d-%H%M%S.json")
_COLUMNS = {
    "peak_mb": ("Peak MB", "{:,.0f}"),
    "accuracy": ("Accuracy", "{:.4f}"),
    "log_loss": ("Log-loss", "{:.4f}"),
    "rmse": ("RMSE", "{:,.0f}"),
    "error": ("Error", "{:.0e}"),
    "ctrl_c": ("Ctrl-C within", "{:.2f} s"),
    "peak_share": ("Share of peak", "{:.0%}"),
}


def by_case(records: Iterable[Record]) -> Results:
    results: Results = {}
    for record in records:
        results.setdefault(record["case"], {})[record["who"]] = record
    return results


@cache
def _commit() -> str | None:
    """The commit that is checked out, marked if it has been edited; None without git."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=PUBLISHED.parent, capture_output=True, text=True)
    except OSError:
        return None
    return done.stdout.strip() or None


def save(records: list[Record], source: str) -> None:
    FOLDER.mkdir(exist_ok=True)
    run = {"records": records, "source": source, "build": build_info(), "commit": _commit()}
    _THIS_RUN.write_text(json.dumps(run))


def load() -> tuple[Results, dict[str, Any]]:
    """Return each case from its latest run, so that no ratio spans two; and the last run."""
    runs = [json.loads(path.read_text()) for path in sorted(FOLDER.glob("run-*.json"))]
    results: Results = {}
    for run in runs:
        if run["source"] == runs[-1]["source"]:
            results |= by_case(run["records"])
    return results, runs[-1]


def write_published(results: Results, about: dict[str, Any], path: Path) -> None:
    """Write one record to a line, so that a new run makes a readable diff."""
    lines = ",\n".join(json.dumps(r) for records in results.values() for r in records.values())
    path.write_text(f'{{"about": {json.dumps(about, indent=1)},\n"records": [\n{lines}\n]}}\n')


def read_published(path: Path) -> tuple[Results, dict[str, Any]]:
    run = json.loads(path.read_text())
    return by_case(run["records"]), run["about"]


def ratio(record: Record, other: Record) -> float:
    """One record's time over that of another of its case.

    Where times were kept only in rounded form, "ratio" holds a record's time over that of the
    case's first, taken before the rounding.
    """
    if "ratio" in record:
        return record["ratio"] / other.get("ratio", 1)
    return record["seconds"] / other["seconds"]


def duration(record: Record) -> str:
    seconds = record["seconds"]
    text = f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
    return f"over {text}" if record.get("timed_out") else text


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def table(results: Results, cases: list[str]) -> str:
    """One row for each contender; "Ratio" is its time over the first one's."""
    records = [record for case in cases for record in results[case].values()]
    keys = [key for key in _COLUMNS if any(record.get(key) is not None for record in records)]
    rows = []
    for case in cases:
        first = next(iter(results[case].values()))
        for who, record in results[case].items():
            times = "" if record is first else f"{ratio(record, first):.3g}x"
            cells = [
                "" if record.get(key) is None else _COLUMNS[key][1].format(record[key])
                for key in keys
            ]
            name = case.partition(": ")[2] if record is first else ""
            rows.append([name, who, duration(record), times, *cells])
    return markdown(["Case", "", "Time", "Ratio", *(_COLUMNS[key][0] for key in keys)], rows)
