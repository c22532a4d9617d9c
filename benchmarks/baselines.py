"""What klr_fast is compared with."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pytest
from scipy.optimize import OptimizeResult, minimize
from scipy.special import expit, logsumexp, softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from klr_fast import _primitives as primitives

OURS, TWIN, TEXTBOOK = "klr_fast", "NumPy primitives", "textbook NumPy"
LIMITED = f"{OURS}, max_memory=2GB"
SVMS = ("SVC", "intelex SVC")
#: How the names start of the peers that give probabilities.
PROBABILISTIC = ("calibrated", "Nystroem")
SKLEARN, GRID_SVC, GRID_OURS = "scikit-learn", "GridSearchCV(SVC)", "GridSearchCV(klr_fast)"


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run on one implementation of the primitives, as KLR_FAST_BACKEND would."""
    if name not in primitives.available_backends():
        pytest.skip(f"this processor cannot run {name}")
    usual, primitives.backend = primitives.backend, primitives.load_backend(name)
    try:
        yield
    finally:
        primitives.backend = usual


def svm(who: str, C: float = 10) -> Any:
    kind = SVC if who == "SVC" else pytest.importorskip("sklearnex.svm").SVC
    return kind(C=min(C, 10), cache_size=2000)


def calibrated(who: str, C: float) -> Any:
    return CalibratedClassifierCV(svm(who, C), ensemble=False, method="temperature")


def nystroem(gamma: float, C: float, solver: str) -> Any:
    return make_pipeline(
        Nystroem(gamma=gamma, n_components=1000, random_state=0),
        LogisticRegression(C=C, solver=solver, max_iter=5000),
    )


class Textbook:
    """A stored Gram matrix, and L-BFGS on its raw coefficients, for `n_steps` or `seconds`."""

    def __init__(self, C: float, gamma: float, seconds: float, n_steps: int = 10**9) -> None:
        self.C, self.gamma, self.seconds, self.n_steps = C, gamma, seconds, n_steps
        #: If a list, it receives the coefficients after each step.
        self.path: list[np.ndarray] | None = None

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        deadline = time.perf_counter() + self.seconds
        K, self.X, self.classes_ = rbf_kernel(X, gamma=self.gamma), X, np.unique(y)
        k = 1 if len(self.classes_) == 2 else len(self.classes_)
        Y = (y[:, None] == self.classes_[-k:]).astype(float)

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            A, b = x[:-k].reshape(-1, k), x[-k:]
            f = K @ A
            z = f + b
            norm = np.logaddexp(0, z) if k == 1 else logsumexp(z, axis=1, keepdims=True)
            slope = self.C * (np.exp(z - norm) - Y)
            value = self.C * (norm.sum() - np.vdot(Y, z)) + np.vdot(A, f) / 2
            return value, np.append(K @ (slope + A), slope.sum(axis=0))

        def watch(intermediate_result: OptimizeResult) -> None:
            if self.path is not None:
                self.path.append(intermediate_result.x.reshape(-1, k).copy())
            if time.perf_counter() > deadline:
                raise StopIteration

        options = {"maxiter": self.n_steps, "maxfun": 10**9, "ftol": 0, "gtol": 0}
        start = np.zeros(Y.size + k)
        end = minimize(
            objective, start, jac=True, method="L-BFGS-B", callback=watch, options=options
        )
        self.coef, self.timed_out = end.x.reshape(-1, k), time.perf_counter() > deadline
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        z = rbf_kernel(X, self.X, gamma=self.gamma) @ self.coef[:-1] + self.coef[-1]
        return np.hstack([expit(-z), expit(z)]) if z.shape[1] == 1 else softmax(z, axis=1)

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]
