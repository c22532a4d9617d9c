"""scikit-learn's own checks, at default parameters and with no expected failures."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import klr_fast

NAMES = [
    "KernelLogisticRegression",
    "KernelSVC",
    "KernelRidge",
    "KernelLogisticRegressionCV",
    "KernelRidgeCV",
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_check_estimator(name):
    results = check_estimator(getattr(klr_fast, name)(), on_fail=None)
    failed = {r["check_name"]: repr(r["exception"]) for r in results if r["status"] == "failed"}
    assert len(results) > 50
    assert not failed, "\n".join(f"{check}: {error}" for check, error in failed.items())
