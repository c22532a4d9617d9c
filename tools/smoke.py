"""Check that an installed klr_fast is complete, and fits real data on the expected code path."""

import argparse
from importlib.resources import files

from sklearn.datasets import load_digits

import klr_fast

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="the instruction set that must be chosen")
    parser.add_argument("--serial", action="store_true", help="expect a build without OpenMP")
    expected = parser.parse_args()

    info = klr_fast.build_info()
    print(info)
    assert info["backend"] == (expected.backend or info["available_backends"][0]) != "numpy"
    assert info["openmp"] != expected.serial
    assert info["openmp"] or info["threads"] == 1
    for name in ("py.typed", f"_primitives/_{info['backend']}.pyi"):
        assert files("klr_fast").joinpath(name).is_file(), f"{name} is missing"

    X, y = load_digits(return_X_y=True)
    model = klr_fast.KernelLogisticRegression(C=100).fit(X[:900:2], y[:900:2])
    accuracy = model.score(X[1:900:2], y[1:900:2])
    print(f"Accuracy on held-out digits: {accuracy:.4f}")
    assert accuracy > 0.95
