"""The speed-ups that the project aims for, and what a run made of them."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks.baselines import OURS, SVMS, TEXTBOOK, TWIN
from benchmarks.results import Results, markdown

PROBABILISTIC = ("calibrated", "Nystroem")


class Target(NamedTuple):
    work: str
    against: str
    #: How the cases' names start, and the peers' names. The fastest peer of each case counts.
    cases: str
    peers: tuple[str, ...]
    goal: float
    summary: Callable[[list[float]], float] = min
    ours: str = OURS
    #: Cases that take us less time than this do not count.
    least_seconds: float = 0


def _fit_targets(work: str, cases: str) -> list[Target]:
    mean, worst = f"{work}, geometric mean", f"{work}, worst task"
    return [
        Target(mean, "the faster SVC", cases, SVMS, 3, geometric_mean),
        Target(worst, "the faster SVC", cases, SVMS, 1),
        Target(mean, "the fastest with probabilities", cases, PROBABILISTIC, 8, geometric_mean),
        Target(worst, "the fastest with probabilities", cases, PROBABILISTIC, 2),
        Target(mean, "our solver on NumPy", cases, (TWIN,), 4, geometric_mean),
    ]


SKLEARN, GRID_SVC, GRID_OURS = "scikit-learn", "GridSearchCV(SVC)", "GridSearchCV(klr_fast)"

TARGETS = [
    *_fit_targets("Fit, six tasks", "fit: "),
    *_fit_targets("Fit, further tasks", "further: "),
    Target(
        "Fit with AVX2, geometric mean",
        "the faster SVC",
        "fit: ",
        SVMS,
        3,
        geometric_mean,
        "AVX2 build",
    ),
    Target(
        "Fit with the baseline build, worst task",
        "our solver on NumPy",
        "fit: ",
        (TWIN,),
        1,
        min,
        "baseline build",
    ),
    Target(
        "Two threads, worst fit over 0.5 s",
        "one thread",
        "threads: ",
        ("one thread",),
        1.7,
        least_seconds=0.5,
    ),
    Target(
        "`predict_proba`, geometric mean",
        "the faster SVC's `predict`",
        "predict: ",
        SVMS,
        2,
        geometric_mean,
    ),
    Target("One row predicted, worst task", "`SVC`", "one row: ", ("SVC",), 1),
    Target("Fit, 200 moons", "`SVC`", "small: ", ("SVC",), 0.5),
    Target("Fit, 200 moons", "textbook NumPy", "small: ", (TEXTBOOK,), 20),
    Target("`rbf_kernel`, 2 features", SKLEARN, "gram: rbf, 2 f", (SKLEARN,), 6),
    Target("`rbf_kernel`, 16 features", SKLEARN, "gram: rbf, 16 f", (SKLEARN,), 4),
    Target("`rbf_kernel`, 784 features", SKLEARN, "gram: rbf, 784 f", (SKLEARN,), 1.5),
    Target("Polynomial Gram matrix", SKLEARN, "gram: poly", (SKLEARN,), 3),
    Target("Laplacian Gram matrix", SKLEARN, "gram: laplacian", (SKLEARN,), 3),
    Target("Matern Gram matrix, worst nu", SKLEARN, "gram: matern", (SKLEARN,), 3),
    Target("Linear Gram matrix", SKLEARN, "gram: linear", (SKLEARN,), 1),
    Target("`kernel_matmul`, worst case", "blocked NumPy", "matmul: ", (TWIN,), 3),
    Target(
        "`KernelSVC`, geometric mean",
        "the faster SVC",
        "fit: ",
        SVMS,
        1.5,
        geometric_mean,
        "KernelSVC",
    ),
    Target(
        "`kernel_matmul` with the baseline build, worst case",
        "blocked NumPy",
        "matmul: ",
        (TWIN,),
        1,
        min,
        "baseline build",
    ),
    Target("`KernelRidge`", SKLEARN, "ridge: ", (SKLEARN,), 5),
    Target("`KernelRidge`", "himalaya", "ridge: ", ("himalaya",), 2),
    Target("Linear kernel", "`LogisticRegression`", "linear: ", ("LogisticRegression",), 1),
    Target("60,000 MNIST digits", "intelex SVC", "exact: mnist, 60,000", SVMS, 2),
    Target("covtype, 74,369 rows", "intelex SVC", "exact: covtype_subset, 74,369", SVMS, 1),
    Target("1,000,000 moons", "`SVC` on 50,000", "exact: moons, 1,000,000", SVMS, 1),
    Target("1,000 landmarks, worst task", "Nystroem", "landmarks: ", ("Nystroem",), 5),
    Target(
        "5,000,000 rows in 2 GB", "one `kernel_matmul`", "memmap: 5,000,000", ("one kernel",), 0.01
    ),
    Target("6 x 6 search, worst task", f"`{GRID_SVC}`", "search: ", (GRID_SVC,), 10),
    Target("6 x 6 search, worst task", f"`{GRID_OURS}`", "search: ", (GRID_OURS,), 3),
    Target(
        "`KernelRidgeCV`", "`GridSearchCV(KernelRidge)`", "ridge search: ", ("GridSearchCV",), 10
    ),
]


def ratios(results: Results, target: Target) -> dict[str, tuple[float, bool]]:
    """Return each case's speed-up, and whether a time-out makes it a lower bound."""
    found = {}
    for case, records in results.items():
        peers = [record for who, record in records.items() if who.startswith(target.peers)]
        if case.startswith(target.cases) and peers and target.ours in records:
            best = min(peers, key=lambda record: record["seconds"])
            ratio = best["seconds"] / records[target.ours]["seconds"]
            if records[target.ours]["seconds"] >= target.least_seconds:
                found[case] = ratio, bool(best.get("timed_out"))
    return found


def _quality(results: Results) -> list[list[str]]:
    """The goals that a fast but worse model would miss."""
    rows = []

    def add(work: str, against: str, goal: str, values: list[float], limit: float) -> None:
        if values:
            verdict = "met" if max(values) <= limit else "**missed**"
            rows.append([work, against, goal, f"{max(values):+.1%}", verdict])

    def ours(cases: str | tuple[str, ...]) -> list[dict[str, Any]]:
        return [
            found for case, found in results.items() if case.startswith(cases) and OURS in found
        ]

    kinds = {"fit: ": "six tasks", "further: ": "further tasks", "landmarks: ": "1,000 landmarks"}
    for cases, name in kinds.items():
        excesses = [
            found[OURS]["log_loss"] / min(peers, key=lambda peer: peer["seconds"])["log_loss"] - 1
            for found in ours(cases)
            if (peers := [r for who, r in found.items() if who.startswith(PROBABILISTIC)])
        ]
        add(f"Log-loss, {name}, worst", "the fastest with probabilities", "+0%", excesses, 5e-4)
    excesses = [found[OURS]["excess"] for found in ours("automatic: ") if "excess" in found[OURS]]
    work = f"Log-loss of the automatic search, worst of {len(excesses)} tasks"
    add(work, "a wide grid's best", "+2%", excesses, 0.02)
    for found in ours("exact: mnist, 60,000"):
        accuracy = found[OURS]["accuracy"]
        verdict = "met" if accuracy >= 0.98 else "**missed**"
        rows.append(["Accuracy on 60,000 MNIST digits", "", "0.98", f"{accuracy:.4f}", verdict])
    long = ours(("exact: ", "landmarks: ", "memmap: ", "dask: ", "search: ", "ridge search: "))
    if delays := [r["ctrl_c"] for found in long for r in found.values() if r.get("ctrl_c")]:
        verdict = "met" if max(delays) <= 1 else "**missed**"
        rows.append(["Ctrl-C heard, worst long fit", "", "1 s", f"{max(delays):.2f} s", verdict])
    return rows


def table(results: Results) -> str:
    rows = []
    for target in TARGETS:
        if found := ratios(results, target):
            value = target.summary([ratio for ratio, _ in found.values()])
            shown = f"{'over ' if (value, True) in found.values() else ''}{value:.3g}x"
            verdict = "met" if value >= target.goal else "**missed**"
            rows.append([target.work, target.against, f"{target.goal:g}x", shown, verdict])
    return markdown(["Work", "Against", "Goal", "Measured", ""], rows + _quality(results))
