"""What a user gains and loses: the cases of a run, condensed."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.baselines import GRID_OURS, GRID_SVC, LIMITED, OURS, PROBABILISTIC, SKLEARN, SVMS
from benchmarks.results import Record, Results, markdown, ratio

#: Our record and a peer's, from one case.
Pair = tuple[Record, Record]


class Comparison(NamedTuple):
    """One row of the summary."""

    work: str
    against: str
    #: How the names of the cases start, and those of the peers. A case's fastest peer counts.
    cases: str | tuple[str, ...]
    peers: tuple[str, ...]
    ours: str = OURS
    in_readme: bool = False


_SVC, _PROBA = "The faster `SVC`", "The fastest peer with probabilities"
_SIX, _SEVEN = "Fit, six tasks of 3,680 to 20,000 rows", "Fit, seven further tasks"
_LARGE = "exact: mnist, 60,000", "exact: covtype_subset, 74,369"
COMPARISONS = [
    Comparison(_SIX, _SVC, "fit: ", SVMS, in_readme=True),
    Comparison(_SIX, _PROBA, "fit: ", PROBABILISTIC, in_readme=True),
    Comparison(_SEVEN, _SVC, "further: ", SVMS, in_readme=True),
    Comparison(_SEVEN, _PROBA, "further: ", PROBABILISTIC, in_readme=True),
    Comparison("Fit, 200 rows", "`SVC`", "small: ", ("SVC",), in_readme=True),
    Comparison("Fit, 60,000 and 74,369 rows", "Intel's `SVC`", _LARGE, SVMS),
    Comparison(
        "Fit on 1,000 landmarks, 74,369 and 196,045 rows",
        "`Nystroem` and `LogisticRegression`",
        "landmarks: ",
        ("Nystroem",),
    ),
    Comparison("Fit, linear kernel", "`LogisticRegression`", "linear: ", ("LogisticRegression",)),
    Comparison("`KernelSVC`, the six tasks", _SVC, "fit: ", SVMS, ours="KernelSVC"),
    Comparison("`KernelRidge`, 8,000 rows", "scikit-learn's", "ridge: ", (SKLEARN,)),
    Comparison("`KernelRidge`, 8,000 rows", "himalaya's", "ridge: ", ("himalaya",)),
    Comparison("Predict the test rows, the six tasks", _SVC, "predict: ", SVMS),
    Comparison("Predict one row, the six tasks", "`SVC`", "one row: ", ("SVC",)),
    Comparison("Search a 6 x 6 grid", f"`{GRID_SVC}`", "search: ", (GRID_SVC,)),
    Comparison("Search a 6 x 6 grid", f"`{GRID_OURS}`", "search: ", (GRID_OURS,)),
    Comparison(
        "Search a 6 x 6 grid for ridge",
        "`GridSearchCV(KernelRidge)`",
        "ridge search: ",
        ("GridSearchCV",),
    ),
    Comparison("Kernel matrices, 8,000 rows", "scikit-learn's", "gram: ", (SKLEARN,)),
]


def fastest(records: dict[str, Record], names: tuple[str, ...]) -> Record | None:
    """The fastest of a case's contenders whose names start with one of these."""
    found = [record for who, record in records.items() if who.startswith(names)]
    return min(found, key=lambda record: record["seconds"], default=None)


def _pairs(results: Results, comparison: Comparison) -> list[Pair]:
    return [
        (records[comparison.ours], peer)
        for case, records in results.items()
        if case.startswith(comparison.cases) and comparison.ours in records
        if (peer := fastest(records, comparison.peers))
    ]


def _values(pairs: list[Pair], key: str) -> list[tuple[float, float]]:
    """Ours and the peer's for every case, or nothing if any is missing."""
    values = [(ours.get(key), peer.get(key)) for ours, peer in pairs]
    return [] if any(None in pair for pair in values) else values


def _span(values: list[float], layout: str) -> str:
    return " to ".join(dict.fromkeys(layout.format(end(values)) for end in (min, max)))


def _speed(pairs: list[Pair]) -> str:
    ratios = [ratio(peer, ours) for ours, peer in pairs]
    over = "over " if any(peer.get("timed_out") for _, peer in pairs) else ""
    # A mean of two cases would say less than the two themselves.
    if len(ratios) <= 2:
        return f"{over}**{_span(ratios, '{:.3g}x')}**"
    return f"{over}**{geometric_mean(ratios):.3g}x** ({_span(ratios, '{:.3g}x')})"


def _quality(pairs: list[Pair]) -> str:
    notes = []
    if accuracies := _values(pairs, "accuracy"):
        points = [100 * (ours - peer) for ours, peer in accuracies]
        notes.append(f"accuracy {_span(points, '{:+.2f}')} points")
    if losses := _values(pairs, "log_loss"):
        ours, peer = max(losses, key=lambda pair: pair[0] / pair[1])
        lower = f"log-loss lower on {sum(a < b for a, b in losses)} of {len(losses)}"
        if all(f"{a:.4f}" == f"{b:.4f}" for a, b in losses):
            notes.append("the same log-loss")
        else:
            notes.append(lower + f", at worst {ours:.4f} against {peer:.4f}" * (ours > peer))
    if errors := _values(pairs, "rmse"):
        changes = [ours / peer - 1 for ours, peer in errors]
        same = max(map(abs, changes)) < 5e-4
        notes.append("the same RMSE" if same else f"RMSE {_span(changes, '{:+.1%}')}")
    return "; ".join(notes)


def _memory(pairs: list[Pair]) -> str:
    sizes = _values(pairs, "peak_mb")
    # The resident size does not resolve less than a megabyte.
    if not sizes or min(map(min, sizes)) < 1:
        return ""
    return _span([ours / peer for ours, peer in sizes], "{:.2g}x")


def table(results: Results, comparisons: Iterable[Comparison] = COMPARISONS) -> str:
    rows = [
        [comparison.work, comparison.against, _speed(pairs), _quality(pairs), _memory(pairs)]
        for comparison in comparisons
        if (pairs := _pairs(results, comparison))
    ]
    return markdown(["Work", "Against", "Speed-up", "Quality", "Memory used"], rows)


# Contenders that are klr_fast too, or that do other work.
_NO_PEERS = (OURS, "AVX2", "baseline", "NumPy", "KernelSVC", "one ")
# What it takes to beat us, as benchmarks.md.in states. Each test takes a peer's value and ours.
_BEATS = {
    "Faster": ("seconds", lambda peer, ours: peer < ours),
    "Higher accuracy": ("accuracy", lambda peer, ours: peer > ours + 0.002),
    "Lower log-loss": ("log_loss", lambda peer, ours: peer < 0.99 * ours),
    "Less memory": ("peak_mb", lambda peer, ours: peer < ours - 50),
}


def _winners(ours: Record, peers: list[Record]) -> list[str]:
    """For each measure, the name of the best peer that beats us."""
    names = []
    for key, beats in _BEATS.values():
        better = [
            peer
            for peer in peers
            if None not in (peer.get(key), ours.get(key)) and beats(peer[key], ours[key])
        ]
        best = max(better, key=lambda peer: abs(peer[key] - ours[key]), default=None)
        names.append(best["who"] if best else "")
    return names


def losses(results: Results) -> str:
    """List every case in which a peer beat us."""
    rows = []
    for case, records in results.items():
        peers = [
            record
            for who, record in records.items()
            if not who.startswith(_NO_PEERS) and not record.get("timed_out")
        ]
        for who in (OURS, LIMITED, "KernelSVC"):
            if who in records and any(names := _winners(records[who], peers)):
                rows.append([case, who, *names])
    return markdown(["Case", "Ours", *_BEATS], rows)
