"""The option --quick, for the minute between an edit and a commit."""

from collections import defaultdict

# Cases of one test that a quick run keeps.
_MOST_CASES = 2


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help=f"leave out the tests marked slow, and all but {_MOST_CASES} cases of each other one",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--quick"):
        return
    cases = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0]].append(item)
    # Cases from the first to the last cover the values of the outer parameters.
    kept = {
        group[(len(group) - 1) * i // (_MOST_CASES - 1)]
        for group in cases.values()
        for i in range(_MOST_CASES)
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
