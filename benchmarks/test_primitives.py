"""The kernel functions against scikit-learn's, and each primitive against its NumPy twin."""

import timeit
from functools import cache

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

import klr_fast
from benchmarks.baselines import OURS, SKLEARN, TWIN, backend
from klr_fast import _primitives as primitives

BUILDS = {OURS: None, "AVX2 build": "avx2", "baseline build": "baseline", TWIN: "numpy"}
KERNELS = [("rbf", 2, {}), ("rbf", 16, {}), ("rbf", 784, {}), ("linear", 16, {}), ("poly", 16, {})]
KERNELS += [("laplacian", 16, {}), *(("matern", 16, {"nu": nu}) for nu in (0.5, 1.5, 2.5))]


def rows(n, d, dtype=np.float64):
    return np.random.default_rng(0).standard_normal((n, d)).astype(dtype)


def build(who):
    return backend(BUILDS[who] or primitives.backend_name())


@pytest.mark.parametrize("who", [OURS, SKLEARN])
@pytest.mark.parametrize(("name", "d", "params"), KERNELS)
def test_gram(measure, name, d, params, who):
    X = rows(8000, d)
    module = klr_fast if who == OURS else pairwise

    def work():
        if name == "matern" and who == SKLEARN:
            return Matern(np.sqrt(d / 2), **params)(X)[0, 0]
        return module.pairwise_kernels(X, metric=name, **params)[0, 0]

    measure(
        f"gram: {name}, {d} features" + "".join(f", nu={v}" for v in params.values()), who, work
    )


@pytest.mark.parametrize("who", [OURS, TWIN])
def test_sobolev_gram(measure, who):
    X = np.random.default_rng(0).random((4000, 16))
    with build(who):
        case = "gram: sobolev, 16 features, 4,000 rows"
        measure(case, who, lambda: klr_fast.pairwise_kernels(X, metric="sobolev")[0, 0])


@pytest.mark.parametrize("who", BUILDS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [2, 16])
def test_kernel_matmul(measure, d, dtype, who):
    X, v = rows(20_000, d, dtype), rows(20_000, 1, dtype)
    with build(who):
        measure(f"matmul: {d} features, {dtype}", who, lambda: klr_fast.kernel_matmul(X, X, v))


@cache
def peaks():
    """This machine's float32 operations a second in a matrix product, and its bytes read."""
    A, B = rows(3000, 3000, np.float32), np.ones((20_000, 5_000), np.float32)
    product = min(timeit.repeat(lambda: A @ A[::-1].copy(), number=1, repeat=4))
    read = min(timeit.repeat(lambda: B @ B[0], number=1, repeat=6))
    return 2 * len(A) ** 3 / product, B.nbytes / read


def workloads():
    """By name: a float32 call, its operations (20 for an exp), and the bytes that it must move."""
    n, r, k = 40_000, 512, 10
    X, wide, spec = (
        rows(n, 16, "f4"),
        rows(4000, 784, "f4"),
        primitives.Spec("sqeuclidean", "exponential", 1 / 16),
    )
    L = [primitives.aligned_empty((n, 128), np.dtype("f4")) for _ in range(4)]
    for panel in L:
        panel[:] = rows(n, 128) / 30
    K, new, M = np.ones((4000, 4000), "f4"), L[0].copy(), rows(r + 128, 128) / 30
    distances, far = K.copy(), spec._replace(gamma=1 / 784)
    coef, scores, weight = rows(k, 1 + r), rows(k, n), np.ones(n)
    Y = np.eye(k)[np.arange(n) % k].T.copy()
    sample = np.arange(n // 2), weight[: n // 2], np.arange(k + 1) * (n // 2 // k)
    H, x = np.tile(np.eye(r, dtype="f4"), (k, 1, 1)), rows(k, r, "f4")
    factors, size, U = H.copy(), 4 * n * r, scores[:1, :10_000]
    p = primitives
    return {
        "gram, 16 features": (lambda: p.gram(spec, X[:4000], X[:4000], K), 52 * K.size, K.nbytes),
        "gram, 784 features": (lambda: p.gram(far, wide, wide, K), 1588 * K.size, K.nbytes),
        "finish": (lambda: p.finish(spec, distances, K), 20 * K.size, 2 * K.nbytes),
        "mirror": (lambda: p.mirror(K), 0, K.nbytes),
        "kernel_products": (lambda: p.kernel_products(spec, X[:10_000], X[:10_000], U, U), 56e8, 0),
        "products": (lambda: p.products(L, scores[:1], coef[:1, 1:]), size, size),
        "loss_gradient, binary": (
            lambda: p.loss_gradient("logistic", L, coef[:1], Y[:1], weight),
            size,
            size,
        ),
        "loss_gradient, 10 classes": (
            lambda: p.loss_gradient("softmax", L, coef, Y, weight),
            k * size,
            size,
        ),
        "residuals": (
            lambda: p.residuals("softmax", scores, coef[:, 0], Y, weight),
            60 * Y.size,
            0,
        ),
        "transform": (lambda: p.transform(L, new, M), 2 * n * M.size, size),
        "curvature": (lambda: p.curvature(L, *sample, 0, r), n // 2 * r * r, size / 2),
        "factorize": (lambda: p.factorize(factors, H), k * r**3 / 3, 0),
        "substitute": (lambda: p.substitute(factors, x, False), k * r * r, H.nbytes / 2),
    }


@pytest.mark.parametrize("who", [OURS, TWIN])
@pytest.mark.parametrize("name", [
    "gram, 16 features", "gram, 784 features", "finish", "mirror", "kernel_products", "products",
    "loss_gradient, binary", "loss_gradient, 10 classes", "residuals", "transform", "curvature",
    "factorize", "substitute",
])  # fmt: skip
def test_primitive(measure, name, who):
    (work, operations, n_bytes), (compute, memory) = workloads()[name], peaks()
    with build(who), primitives.own_cores():
        _, record = measure(f"primitive: {name}", who, work)
    share = max(operations / compute, n_bytes / memory) / record["seconds"]
    record.update(peak_share=share, peak_mb=None, peaks=peaks())
