"""Plain formulas and two Newton solvers, which share no code with klr_fast."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lapack, solve_triangular
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial.distance import cdist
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


def large_kernel(name, X, Y, gamma=1.0, nu=1.5):
    """A stationary kernel as `kernel` gives it, quickly enough for thousands of rows."""
    X, Y = np.asarray(X, float), np.asarray(Y, float)
    distances = gamma * cdist(X, Y, "cityblock" if name == "laplacian" else "sqeuclidean")
    if name != "matern":
        return np.exp(-distances)
    t = np.sqrt(4 * nu * distances)
    return {0.5: 1, 1.5: 1 + t, 2.5: 1 + t + t * t / 3}[nu] * np.exp(-t)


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


def _newton_step(F, penalty, H, gradient, centred):
    """Solve for a step in the coefficients of the features F by conjugate gradients.

    The preconditioner is each score's own Hessian in the leading features, and its diagonal in the
    others. It affects only the speed.
    """
    shape, lead = gradient.shape, F[:, :200]
    curvatures = np.einsum("icc->ic", H)
    ridge = np.diag(penalty[:200, 0] + 1e-9 * (1 + curvatures.max()))
    roots = (lead * np.sqrt(h)[:, None] for h in curvatures.T)
    factors = [cho_factor(root.T @ root + ridge) for root in roots]
    diagonal = 1 + np.outer(np.einsum("ij,ij->j", F, F), curvatures.mean(axis=0))

    def centre(V):
        return V - centred * V.mean(axis=1, keepdims=True)

    def hessian(v):
        V = v.reshape(shape)
        return (np.einsum("iab,ib->ai", H, F @ V) @ F).T + penalty * V

    def precondition(v):
        V = centre(v.reshape(shape))
        out = V / diagonal
        out[:200] = np.transpose([cho_solve(f, V[:200, c]) for c, f in enumerate(factors)])
        return centre(out)

    A, M = (LinearOperator((gradient.size,) * 2, f, dtype=float) for f in (hessian, precondition))
    return cg(A, -centre(gradient).ravel(), rtol=1e-2, maxiter=200, M=M)[0].reshape(shape)


def newton_cg(K, labels, C, weight=None, fit_intercept=True, loss="log", start=None):
    """Solve the problem of `newton` for thousands of rows, as a linear model on a factor of K.

    The answer is certified by its duality gap on K itself, so it owes nothing to the factor, nor to
    the coefficients and intercept at which it may `start`.
    """
    n, n_classes = len(labels), int(labels.max()) + 1
    k = 1 if n_classes == 2 else n_classes
    weight = np.ones(n) if weight is None else weight
    triangle, order, rank, _ = lapack.dpstrf(K, tol=1e-13 * K.max(), lower=True)
    triangle, order = np.tril(triangle[:, :rank]), order - 1
    F = np.full((n, 1 + rank), float(fit_intercept))
    F[order, 1:] = triangle
    penalty = np.append(not fit_intercept, np.ones(rank))[:, None]
    W = np.zeros((1 + rank, k)) if start is None else np.vstack([start[1], F[:, 1:].T @ start[0]])
    # Softmax ignores what all scores share, so the optimum has none of it.
    centred = loss == "log" and k > 1
    W -= centred * W.mean(axis=1, keepdims=True)

    def evaluate(W):
        values, first, second = losses(loss, F @ W, labels)
        value = C * weight @ values + (penalty * W**2).sum() / 2
        return value, -C * weight[:, None] * first, C * weight[:, None, None] * second

    best, dual, H = evaluate(W)
    for _ in range(50):
        gradient = penalty * W - F.T @ dual
        if np.linalg.norm(gradient) < 1e-5:
            break
        step = _newton_step(F, penalty, H, gradient, centred)
        while (trial := evaluate(W + step))[0] > best * (1 + 1e-14):
            step /= 2
        W, (best, dual, H) = W + step, trial
    # Where the factor ends short of K's rank, the optimum's coefficients are the dual point's.
    coef = dual.copy()
    coef[order[:rank]] += solve_triangular(triangle[:rank].T, gradient[1:])
    excess = coef + C * weight[:, None] * losses(loss, K @ coef + W[0], labels)[1]
    gap = np.vdot(excess, K @ excess) / 2
    if not (np.linalg.norm(gradient) < 1e-5 and gap < 1e-9):
        raise RuntimeError("The reference did not converge.")
    return Optimum(coef, W[0], objective(K, coef, W[0], labels, C, weight, loss))
