"""Plain formulas and a dense Newton solver, which share no code with klr_fast."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_softmax, softmax


def kernel(name, X, Y, gamma=1.0, degree=3, coef0=1.0, nu=1.5):
    """A kernel matrix in float64, straight from its definition."""
    x, y = np.asarray(X, float)[:, None, :], np.asarray(Y, float)[None, :, :]
    if name == "rbf":
        return np.exp(-(gamma * (x - y) ** 2).sum(axis=2))
    if name == "laplacian":
        return np.exp(-(gamma * abs(x - y)).sum(axis=2))
    if name == "matern":
        t = np.sqrt(4 * nu * (gamma * (x - y) ** 2).sum(axis=2))
        return {0.5: 1, 1.5: 1 + t, 2.5: 1 + t + t * t / 3}[nu] * np.exp(-t)
    if name == "linear":
        return (x * y).sum(axis=2)
    if name == "poly":
        return (gamma * (x * y).sum(axis=2) + coef0) ** degree
    assert name == "sobolev"
    near, far = abs(x - y) / 2, (x + y) / 2
    return (1 + (near**2 - near + 1 / 6) + (far**2 - far + 1 / 6)).prod(axis=2)


def losses(loss, scores, labels):
    """Each row's loss, its derivatives (n, k) and its second derivatives (n, k, k)."""
    k = scores.shape[1]
    onehot = (labels[:, None] == (np.arange(k) if k > 1 else 1)).astype(float)
    sign = 2 * onehot - 1
    if loss == "squared_hinge":
        slack = np.maximum(0, 1 - sign * scores)
        return (slack**2).sum(axis=1), -2 * sign * slack, 2 * (slack > 0)[:, :, None] * np.eye(k)
    if k == 1:
        margin = sign * scores
        second = (expit(scores) * expit(-scores))[:, :, None]
        return np.logaddexp(0, -margin)[:, 0], -sign * expit(-margin), second
    p = softmax(scores, axis=1)
    second = p[:, :, None] * (np.eye(k) - p[:, None, :])
    return -(log_softmax(scores, axis=1) * onehot).sum(axis=1), p - onehot, second


def objective(K, coef, intercept, labels, C, weight=1.0, loss="log"):
    """The objective of the scores K @ coef + intercept, where coef is (n, k)."""
    f = K @ coef
    return C * (weight * losses(loss, f + intercept, labels)[0]).sum() + (coef * f).sum() / 2


def probabilities(scores):
    return (
        np.hstack([expit(-scores), expit(scores)]) if scores.shape[1] == 1 else softmax(scores, 1)
    )


@dataclass
class Optimum:
    coef: np.ndarray
    intercept: np.ndarray
    objective: float

    def scores(self, K_new):
        return K_new @ self.coef + self.intercept

    def proba(self, K_new):
        return probabilities(self.scores(K_new))


def newton(K, labels, C, weight=None, fit_intercept=True, loss="log"):
    """Solve coef + C s loss'(K coef + b) = 0 and sum(coef) = 0 by damped Newton steps.

    These equations need no inverse of K, so none of its small eigenvalues is dropped.
    """
    n, n_classes = len(labels), int(labels.max()) + 1
    k = 1 if n_classes == 2 else n_classes
    weight = np.ones(n) if weight is None else weight
    coef, b = np.zeros((n, k)), np.zeros(k)
    best, previous = objective(K, coef, b, labels, C, weight, loss), np.inf
    for _ in range(500):
        _, first, second = losses(loss, K @ coef + b, labels)
        H = C * weight[:, None, None] * second
        J = np.zeros((n * k + k, n * k + k))
        J[:-k, :-k] = np.einsum("iab,ij->iajb", H, K).reshape(n * k, -1) + np.eye(n * k)
        right = np.append(-coef - C * weight[:, None] * first, np.zeros(k))
        if fit_intercept:
            J[:-k, -k:], J[-k:, :-k] = H.reshape(n * k, k), np.tile(np.eye(k), n)
            right[-k:] = -coef.sum(axis=0)
            # Softmax leaves the intercepts' sum free, and a hinge with no active row all of one.
            J[-k:, -k:] = -1 if loss == "log" and k > 1 else -1e-14 * np.eye(k)
        else:
            J[-k:, -k:] = np.eye(k)
        step = np.linalg.solve(J, right)
        d_coef, d_b, length = step[:-k].reshape(n, k), step[-k:], 1.0
        rounding = 1e-14 * (best + (abs(coef) * (abs(K) @ abs(coef))).sum())
        while True:
            value = objective(K, coef + length * d_coef, b + length * d_b, labels, C, weight, loss)
            if value <= best + rounding:
                break
            length /= 2
        coef, b, best = coef + length * d_coef, b + length * d_b, value
        move = abs(K @ d_coef + d_b).max()
        if move < 1e-10 or previous <= move < 1e-6:
            return Optimum(coef, b, best)
        previous = move
    raise RuntimeError("The reference did not converge.")
