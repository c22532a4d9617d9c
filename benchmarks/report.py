"""Write the pages with figures from the saved runs: python -m benchmarks.report."""

from importlib.metadata import distributions
from pathlib import Path
from string import Template
from typing import Any

import psutil
from pytest_benchmark.plugin import get_cpu_info

from benchmarks import charts, targets
from benchmarks.baselines import LIMITED, OURS, SVMS, TWIN
from benchmarks.results import Results, duration, load, markdown, table

DOCS = Path(__file__).parents[1] / "docs"
_SOURCES = {
    "KLR_FAST_DATA": "real data",
    "OpenML": "real data from OpenML",
    "generated": "**generated stand-ins for the real data**",
}
# Contenders that are klr_fast too, or that do other work.
_NO_RIVALS = ("AVX2", "baseline", "KernelSVC", "one ", OURS)
_VARIANTS = {
    "KernelSVC": SVMS,
    "AVX2 build": (*SVMS, TWIN),
    "baseline build": (TWIN,),
    LIMITED: SVMS,
}


def _losses(results: Results) -> str:
    """List what beat us, by the margins that benchmarks.md.in states."""
    rows = []
    for case, records in results.items():
        ours, notes, sizes = records.get(OURS), [], {}
        for who, peer in records.items():
            if ours is None or who.startswith(_NO_RIVALS) or peer.get("timed_out"):
                continue
            if peer["seconds"] < ours["seconds"]:
                notes.append(f"{who} takes {duration(peer)} against {duration(ours)}")
            if peer["peak_mb"] is not None and (ours["peak_mb"] or 0) > peer["peak_mb"] + 50:
                sizes[who] = peer["peak_mb"]
            if peer.get("accuracy", 0) > ours.get("accuracy", 1) + 0.002:
                notes.append(
                    f"{who} has accuracy {peer['accuracy']:.3f} against {ours['accuracy']:.3f}"
                )
            if peer.get("log_loss", 1e9) < 0.99 * ours.get("log_loss", 0):
                notes.append(
                    f"{who} has log-loss {peer['log_loss']:.4f} against {ours['log_loss']:.4f}"
                )
        if sizes:
            size, who = min((size, who) for who, size in sizes.items())
            notes.append(f"{who} needs {size:,.0f} MB against {records[OURS]['peak_mb']:,.0f}")
        for variant, rivals in _VARIANTS.items():
            mine = records.get(variant)
            notes += [
                f"{who} takes {duration(records[who])} against {duration(mine)} for our {variant}"
                for who in rivals
                if mine and who in records and records[who]["seconds"] < mine["seconds"]
            ]
        if notes:
            rows.append([case, "; ".join(notes)])
    return markdown(["Case", "What beats us"], rows)


def _machine(run: dict[str, Any], results: Results) -> str:
    build, cpu = run["build"], get_cpu_info().get("brand_raw", "unknown processor")
    peers = {
        d.name: d.version for d in distributions() if d.name in ("scikit-learn-intelex", "himalaya")
    }
    versions = ", ".join(f"{name} {number}" for name, number in (build["versions"] | peers).items())
    blas = ", ".join(
        sorted({"{internal_api} {version} ({architecture})".format(**b) for b in build["blas"]})
    )
    text = (
        f"{cpu}, {build['threads']} threads, {psutil.virtual_memory().total / 2**30:.0f} GiB; the "
        f"{build['backend']} build; {blas}; {versions}; {_SOURCES[run['source']]}."
    )
    peaks = [r["peaks"] for records in results.values() for r in records.values() if "peaks" in r]
    if peaks:
        compute, memory = (peak / 1e9 for peak in peaks[0])
        text += f" Measured peaks: {compute:.0f} GFLOP/s in float32, {memory:.0f} GB/s."
    return text


def _automatic(results: Results) -> str:
    rows = [
        [
            case.partition(": ")[2],
            duration(r),
            f"{r['cells']}",
            f"{r['log_loss']:.4f}",
            f"{r['excess']:+.1%} ± {r['excess_error']:.1%}",
        ]
        for case, records in results.items()
        if "excess" in (r := records.get(OURS, {}))
    ]
    return markdown(["Task", "Time", "Cells tried", "Test log-loss", "Above the grid's best"], rows)


def _estimate(results: Results, run: dict[str, Any]) -> str:
    """Extrapolate the largest memory-mapped fit to a cluster."""
    cases = [case for case in results if case.startswith("memmap: 5,000,000")]
    if not cases:
        return "Not run."
    core_seconds = 20 * results[cases[0]][OURS]["seconds"] * run["build"]["threads"]
    # 1,000 chunks, each with a task in some 100 steps, at a millisecond of the scheduler's.
    rows = [[f"{n}", f"{(core_seconds / n + 100) / 60:.0f} min"] for n in (8, 64, 256)]
    return (
        f"Twenty times the 5,000,000-row fit above is {core_seconds:,.0f} core-seconds, on 11 GB "
        "of rows. Adding 100 s of scheduling for 1,000 chunks:\n\n"
        + markdown(["Cores", "Estimated time"], rows)
    )


def write() -> None:
    results, run = load()
    fields = {
        "machine": _machine(run, results),
        "targets": targets.table(results),
        "losses": _losses(results),
        "estimate": _estimate(results, run),
        "automatic": _automatic(results),
    }
    for page in ("benchmarks.md", "large-data.md"):
        template = Template((Path(__file__).parent / f"{page}.in").read_text())
        for name in set(template.get_identifiers()) - set(fields):
            cases = [case for case in results if case.startswith(name.replace("_", " ") + ": ")]
            fields[name] = table(results, cases) if cases else "Not run."
        text = template.substitute({name: field.rstrip() for name, field in fields.items()})
        (DOCS / page).write_text(f"<!-- Written from benchmarks/{page}.in; edit that. -->\n{text}")
    charts.headline(results, DOCS / "images" / "headline.png")
    if any(case.startswith("scaling: ") for case in results):
        charts.scaling(results, DOCS / "images" / "scaling.png")


if __name__ == "__main__":
    write()
