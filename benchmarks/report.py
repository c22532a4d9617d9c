"""Write the pages with figures from benchmarks/published.json: python -m benchmarks.report."""

import argparse
import re
from importlib.metadata import distributions
from pathlib import Path
from string import Template
from typing import Any

import psutil

from benchmarks import summary
from benchmarks.baselines import OURS
from benchmarks.results import (
    PUBLISHED,
    Results,
    duration,
    load,
    markdown,
    read_published,
    table,
    write_published,
)

ROOT = Path(__file__).parents[1]
_SOURCES = {
    "KLR_FAST_DATA": "real data",
    "OpenML": "real data from OpenML",
    "generated": "**generated stand-ins for the real data**",
}
_README_PART = re.compile(
    r"(?<=<!-- Written from benchmarks/speed.md.in; edit that. -->\n).*(?=<!-- End of the written)",
    re.DOTALL,
)


def describe(run: dict[str, Any], results: Results, processor: str) -> dict[str, Any]:
    """Say what a run on this machine measured, and on what."""
    build = run["build"]
    versions = build["versions"] | {
        d.name: d.version for d in distributions() if d.name in ("scikit-learn-intelex", "himalaya")
    }
    version = versions.pop("klr_fast")
    blas = sorted({"{internal_api} {version} ({architecture})".format(**b) for b in build["blas"]})
    peaks = (r["peaks"] for records in results.values() for r in records.values() if "peaks" in r)
    return {
        "version": version,
        "commit": run.get("commit"),
        "processor": processor,
        "threads": build["threads"],
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "backend": build["backend"],
        "libraries": ", ".join([*blas, *map(" ".join, versions.items())]),
        "source": run["source"],
        "peaks": next(peaks, None),
    }


def _measured(about: dict[str, Any]) -> str:
    commit = f" (commit {about['commit']})" if about["commit"] else ""
    return (
        f"Measured with klr_fast {about['version']}{commit} on {about['processor']}, with "
        f"{about['threads']} threads, the {about['backend']} build and {_SOURCES[about['source']]}."
    )


def _machine(about: dict[str, Any]) -> str:
    text = f"The machine had {about['memory_gib']} GiB of memory, and ran {about['libraries']}."
    if about["peaks"]:
        compute, memory = (peak / 1e9 for peak in about["peaks"])
        text += f" Its measured peaks were {compute:.0f} GFLOP/s in float32 and {memory:.0f} GB/s."
    return f"{text} {about.get('note', '')}"


def _automatic(results: Results) -> str:
    rows = [
        [
            case.partition(": ")[2],
            duration(r),
            f"{r['candidates']}",
            f"{r['log_loss']:.4f}",
            f"{r['excess']:+.1%} ± {r['excess_error']:.1%}",
        ]
        for case, records in results.items()
        if "excess" in (r := records.get(OURS, {}))
    ]
    return markdown(["Task", "Time", "Candidates", "Test log-loss", "Above the grid's best"], rows)


def _estimate(results: Results, n_threads: int) -> str:
    """Extrapolate the largest memory-mapped fit to a cluster."""
    cases = [case for case in results if case.startswith("memmap: 5,000,000")]
    if not cases:
        return "Not run."
    core_seconds = 20 * results[cases[0]][OURS]["seconds"] * n_threads
    # 1,000 chunks, each with a task in some 100 steps, at a millisecond of the scheduler's.
    rows = [[f"{n}", f"{(core_seconds / n + 100) / 60:.0f} min"] for n in (8, 64, 256)]
    return (
        f"Twenty times the 5,000,000-row fit above is {core_seconds:,.0f} core-seconds, on 11 GB "
        "of rows. Adding 100 s of scheduling for 1,000 chunks:\n\n"
        + markdown(["Cores", "Estimated time"], rows)
    )


def render(results: Results, about: dict[str, Any]) -> dict[str, str]:
    """Return the text of each page that has figures, by its path in the checkout."""
    fields = {
        "measured": _measured(about),
        "machine": _machine(about),
        "summary": summary.table(results),
        "headline": summary.table(results, (c for c in summary.COMPARISONS if c.in_readme)),
        "losses": summary.losses(results),
        "estimate": _estimate(results, about["threads"]),
        "automatic": _automatic(results),
    }

    def fill(name: str) -> str:
        template = Template((ROOT / "benchmarks" / f"{name}.in").read_text(encoding="utf-8"))
        # Any other field is the table of the cases that it names.
        for field in set(template.get_identifiers()) - set(fields):
            cases = [case for case in results if case.startswith(field.replace("_", " ") + ": ")]
            fields[field] = table(results, cases) if cases else "Not run."
        return template.substitute({field: text.rstrip() for field, text in fields.items()})

    pages = {
        f"docs/{name}": f"<!-- Written from benchmarks/{name}.in; edit that. -->\n{fill(name)}"
        for name in ("benchmarks.md", "large-data.md")
    }
    before, after = _README_PART.split((ROOT / "README.md").read_text(encoding="utf-8"))
    return pages | {"README.md": before + fill("speed.md") + after}


def write() -> None:
    for path, text in render(*read_published(PUBLISHED)).items():
        (ROOT / path).write_text(text, encoding="utf-8")


def publish() -> None:
    """Make this checkout's saved runs the published ones, and write the pages and charts."""
    # Only this step needs the `bench` extra.
    from pytest_benchmark.plugin import get_cpu_info

    from benchmarks import charts

    results, run = load()
    processor = get_cpu_info().get("brand_raw", "an unknown processor")
    write_published(results, describe(run, results, processor), PUBLISHED)
    write()
    charts.headline(results, ROOT / "docs/images/headline.png")
    if any(case.startswith("scaling: ") for case in results):
        charts.scaling(results, ROOT / "docs/images/scaling.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publish", action="store_true", help="first publish the saved runs")
    if parser.parse_args().publish:
        publish()
    else:
        write()
