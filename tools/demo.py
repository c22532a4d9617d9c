"""Fit the data sets that come with scikit-learn, beside its SVC."""

import statistics
import time
from typing import Any

from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

from klr_fast import KernelLogisticRegression, build_info

C = 100
MODELS = {
    "KernelLogisticRegression": KernelLogisticRegression(C=C),
    "SVC": SVC(C=C),
    "SVC, calibrated": CalibratedClassifierCV(SVC(C=C), ensemble=False),
}


def fit_seconds(model: Any, *data: Any) -> float:
    """The median of five fits, after one that warms up."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        model.fit(*data)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def compare(title: str, X: Any, y: Any) -> None:
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
    scaler = MinMaxScaler().fit(X_train)
    X_train, X_test = scaler.transform(X_train), scaler.transform(X_test)
    print(f"\n{title}: {len(X_train)} training rows, {X.shape[1]} features, {len(set(y))} classes")
    print(f"{'':26}{'accuracy':>10}{'log-loss':>10}{'fit, ms':>10}")
    for name, model in MODELS.items():
        seconds = fit_seconds(model, X_train, y_train)
        loss = "-"
        if hasattr(model, "predict_proba"):
            loss = f"{log_loss(y_test, model.predict_proba(X_test)):.4f}"
        print(f"{name:26}{model.score(X_test, y_test):10.4f}{loss:>10}{1e3 * seconds:10.1f}")


if __name__ == "__main__":
    info = build_info()
    print(f"RBF kernel, C={C}; instruction set: {info['backend']}, threads: {info['threads']}")
    print("Scores are on held-out rows. SVC gives probabilities only once it is calibrated.")
    compare("Handwritten digits", *load_digits(return_X_y=True))
    compare("Breast cancer", *load_breast_cancer(return_X_y=True))
