"""Options, and the one way in which everything is timed and scored."""

import ctypes
import gc
import platform
import signal
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
from sklearn.metrics import log_loss

from benchmarks import data, results, summary
from benchmarks.baselines import OURS

RECORDS = []


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add large data and the slow peers")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # The headlines first, and last what times nothing, so that a run that is cut short loses least.
    items.sort(
        key=lambda item: (item.originalname == "test_automatic", item.path.stem != "test_tasks")
    )


def pytest_report_header():
    if data.source() == "generated":
        return (
            "KLR_FAST_DATA is not set and OpenML is out of reach: using generated and bundled data"
        )
    return f"data: {data.source()}"


def pytest_terminal_summary(terminalreporter):
    if RECORDS:
        found = results.by_case(RECORDS)
        terminalreporter.write_line(results.table(found, list(found)))
        terminalreporter.write_line(summary.table(found))


def reset_peak_memory():
    """Return a function that gives the growth of the peak resident size in MB, with glibc."""
    reset = Path("/proc/self/clear_refs")
    if not reset.exists() or platform.libc_ver()[0] != "glibc":
        return lambda: None
    ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse, unseen, what earlier cases freed
    reset.write_text("5")
    before = psutil.Process().memory_info().rss

    def growth():
        peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        return max(0, int(peak) * 1024 - before) / 1e6

    return growth


@contextmanager
def signal_delays():
    """Collect the seconds between ticks of a 50 ms timer, which Python hears as it does Ctrl-C."""
    delays, last = [], time.perf_counter()

    def tick(*_):
        nonlocal last
        delays.append(time.perf_counter() - last)
        last += delays[-1]

    previous = signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        yield delays
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        tick()


def quality(model, task):
    if task.y.dtype.kind == "f":
        return {"rmse": float(np.sqrt(np.mean((model.predict(task.X_test) - task.y_test) ** 2)))}
    if not hasattr(model, "predict_proba"):
        return {"accuracy": float(np.mean(model.predict(task.X_test) == task.y_test))}
    proba, known = model.predict_proba(task.X_test), np.isin(task.y_test, model.classes_)
    return {
        "accuracy": float(np.mean(model.classes_[proba.argmax(axis=1)] == task.y_test)),
        "log_loss": float(log_loss(task.y_test[known], proba[known], labels=model.classes_)),
    }


@pytest.fixture
def measure(benchmark):
    """Time `work`: the median after a warm-up, or a single run if `once`.

    With a `task`, the work returns a model, which is scored off the clock. Returns the work's
    result and the record, to which more can be added.
    """

    def run(case, who, work, task=None, once=False):
        gc.collect()
        time.sleep(0.3)  # the last contender's idle threads still spin
        peak, rounds = reset_peak_memory(), 1
        if not once:
            start = time.perf_counter()
            work()
            rounds = int(np.clip(0.5 / (time.perf_counter() - start), 3, 300))
        benchmark.group = case
        listen = once and who.startswith(OURS) and hasattr(signal, "setitimer")
        with signal_delays() if listen else nullcontext([]) as delays:
            result = benchmark.pedantic(work, rounds=rounds)
        record = benchmark.extra_info
        record["ctrl_c"] = max(delays, default=None)
        record.update(case=case, who=who, seconds=benchmark.stats["median"], peak_mb=peak())
        record.update(quality(result, task) if task else {})
        RECORDS.append(record)
        return result, record

    yield run
    results.save(RECORDS, data.source())  # after every case, since a long run may be cut short


@pytest.fixture
def seconds_of():
    """Look up a time that this run has measured."""

    def look_up(case, who):
        found = results.by_case(RECORDS).get(case, {})
        return found[who]["seconds"] if who in found else pytest.skip(f"needs {who} on {case}")

    return look_up
