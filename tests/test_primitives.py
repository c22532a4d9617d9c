"""Every primitive against its plain formula, on every backend that this processor can run."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import reference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from klr_fast import _primitives as primitives
from klr_fast._primitives import Spec
from klr_fast._primitives.threads import Team

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
# Sizes on both sides of the row groups, vector strips and tiles, and of the switch to BLAS.
ROW_COUNTS = [1, 2, 3, 4, 5, 7, 15, 17, 31, 32, 33, 63, 64, 65, 100, 255, 256, 257, 290, 515]
WIDTHS = [1, 2, 3, 7, 8, 9, 16, 31, 32, 33, 63, 64, 65, 75]
KERNELS = {
    "rbf": ("sqeuclidean", "exponential", {}),
    "laplacian": ("manhattan", "exponential", {}),
    "matern-0.5": ("sqeuclidean", "matern_1", {"nu": 0.5}),
    "matern-1.5": ("sqeuclidean", "matern_3", {"nu": 1.5}),
    "matern-2.5": ("sqeuclidean", "matern_5", {"nu": 2.5}),
    "linear": ("dot", "identity", {}),
    "poly": ("dot", "polynomial", {}),
    "sobolev": ("sobolev", "identity", {}),
}
LOSSES = ["logistic", "softmax", "squared_hinge", "squared_error"]


@pytest.fixture(scope="module", autouse=True, params=primitives.available_backends())
def backend(request):
    with mock.patch.object(primitives, "backend", primitives.load_backend(request.param)):
        yield


@dataclass
class Case:
    """Seeded sizes and values, a dtype, and a team that is forced on work however small."""

    rng: np.random.Generator
    dtype: type
    team: Team

    def call(self, function, *arguments):
        with mock.patch.object(primitives, "_team", lambda _: self.team), primitives.own_cores():
            return function(*arguments)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def frozen(self, values, dtype=None):
        """A read-only copy that ends with its allocation, and may start at any byte."""
        dtype, offset = np.dtype(dtype or self.dtype), self.pick([0, 0, 8, 24, 3])
        memory = np.empty(offset + values.size * dtype.itemsize, np.uint8)
        array = np.ndarray(values.shape, dtype, memory, offset)
        array[...] = values
        array.flags.writeable = False
        return array

    def coefficients(self, *shape):
        """Values exact in the dtype, held in either dtype and in any layout."""
        values = self.rng.normal(size=shape).astype(self.dtype).astype(self.pick([self.dtype, "d"]))
        strided = np.repeat(values, 2, axis=1)[:, ::2]
        return self.pick([values, np.asfortranarray(values), strided, values[::-1, ::-1]])

    def panels(self, n):
        widths = [self.pick([0, 0, *WIDTHS]) for _ in range(self.pick([1, 2, 3]))]
        panels = [self.frozen(self.rng.normal(size=(n, width))) for width in widths]
        return panels, np.hstack(panels, dtype=float)

    def sides(self, n, m):
        k = self.pick([1, 1, 2, 3, 5, 6, 8, 9, 10, 17, 26, 35])
        U, V = self.coefficients(k, n), self.coefficients(k, m)
        return self.pick([(U, V), (U, None), (None, V)])

    @property
    def eps(self):
        return float(np.finfo(self.dtype).eps)


@st.composite
def cases(draw):
    n_parts = draw(st.sampled_from([1, 2, 3, 7]))
    team = Team(n_parts, draw(st.integers(1, min(n_parts, 3))))
    dtype = draw(st.sampled_from([np.float64, np.float32]))
    return Case(np.random.default_rng(draw(st.integers(0, 2**32))), dtype, team)


def assert_within(actual, expected, allowed):
    assert np.shape(actual) == np.shape(expected)
    excess = np.abs(actual - expected) - allowed
    assert np.all(excess <= 0), f"off by {np.max(excess):.3g} more than rounding allows"


def assert_products(results, U, V, M, error):
    """Check U @ M and V @ M.T, where each entry of M may be off by `error`."""
    for result, side, matrix, slack in zip(
        results, (U, V), (M, M.T), (error, error.T), strict=True
    ):
        if side is None:
            assert result.size == 0
        else:
            assert result.dtype == np.float64
            assert_within(result, side @ matrix, abs(side) @ slack)


def kernel_case(case, name):
    """Draw a spec and rows. Return them, their kernel matrix, and the rounding allowed in it."""
    reduction, formula, options = KERNELS[name]
    n, m, d = case.pick(ROW_COUNTS), case.pick(ROW_COUNTS), case.pick(WIDTHS)
    d = d if n * m * d < 1e6 else case.pick([1, 2, 3, 9])
    stationary = reduction in ("sqeuclidean", "manhattan")
    scale = case.pick([1e-12, 1, 1, 1e12] if stationary else [1e-6, 1, 1e6])
    offset = case.pick([0, 0, 3, 1e4]) if stationary else 0
    rows = (case.rng.normal(size=(n + m, d)) + offset) * scale
    if name == "sobolev":
        rows = np.clip(case.rng.uniform(-0.1, 1.1, size=rows.shape), 0, 1)
    rows[-1] = rows[0]
    X, Y = case.frozen(rows[:n]), case.frozen(rows[n:])
    gamma = case.pick([1e-3, 0.5, 0.5, 30]) / d / scale ** (1 if name == "laplacian" else 2)
    degree, coef0 = case.pick([0, 1, 2, 5]), case.pick([0.0, 1.0])
    spec = Spec(reduction, formula, gamma, coef0, degree)
    K = reference.kernel(name.split("-")[0], X, Y, gamma, degree, coef0, **options)
    if stationary:
        # Expanded squared distances may lose 4 bits in float32 and 10 in float64.
        return (
            spec,
            X,
            Y,
            K,
            np.full(K.shape, case.eps * (64 if case.dtype is np.float32 else 4096)),
        )
    size = reference.kernel(name, abs(X), abs(Y), gamma, degree, coef0)
    return spec, X, Y, K, case.eps * (16 + 2 * d) * size


@pytest.mark.parametrize("name", KERNELS)
@settings(SEEDED, max_examples=20)
@given(case=cases())
def test_gram_and_kernel_products(name, case):
    spec, X, Y, K, error = kernel_case(case, name)
    margin = case.pick([0, 1, 5])
    canvas = np.full((len(X) + 2, len(Y) + 2 * margin), -7, case.dtype)
    out = canvas[1:-1, margin : margin + len(Y)]
    case.call(primitives.gram, spec, X, Y, out)
    assert_within(out, K, error)
    out[:] = -7
    assert (canvas == -7).all()

    U, V = case.sides(*K.shape)
    results = case.call(primitives.kernel_products, spec, X, Y, U, V)
    assert_products(results, U, V, K, error + 16 * case.eps * abs(K))


@settings(SEEDED, max_examples=16)
@given(case=cases())
@pytest.mark.slow
def test_rows_whose_entries_mostly_have_a_usual_value(case):
    n, m, d = case.pick([700, 1301, 4500]), case.pick([300, 515, 801]), case.pick([45, 108, 300])
    case.team = case.pick([Team(1, 1), Team(2, 2)])
    unusual = case.rng.random((n + m, d)) < case.pick([0.0, 0.02, 0.1])
    # Full rows between those that are sampled overflow the room for compressed rows.
    unusual[1 : n // 70], unusual[n // 3] = True, False
    unusual[: n : case.pick([7, n])] = True
    rows = case.rng.normal(size=d) * case.pick([0, 1, 1e4]) + unusual * case.rng.normal(
        size=(n + m, d)
    )
    rows[-1], rows[-2] = rows[1], rows[2] + 1e-3
    X, Y = case.frozen(rows[:n]), case.frozen(rows[n:])
    spec = Spec("sqeuclidean", "exponential", case.pick([1, 30]) / d)
    K = np.exp(-spec.gamma * cdist(X, Y, "sqeuclidean"))
    error = np.full(K.shape, case.eps * (64 if case.dtype is np.float32 else 4096))
    if primitives.backend_name() != "numpy":  # which leaves rows near the origin as they cancel
        out = np.empty((n, m), case.dtype)
        case.call(primitives.gram, spec, X, Y, out)
        assert out[1, -1] == 1
        assert_within(out, K, error)
    U, V = case.sides(n, m)
    results = case.call(primitives.kernel_products, spec, X, Y, U, V)
    assert_products(results, U, V, K, error + 16 * case.eps * K)


@SEEDED
@given(case=cases(), name=st.sampled_from(list(KERNELS)[:5]))
def test_distances_that_overflow_give_zero_and_equal_rows_one(case, name):
    n, d = case.pick(ROW_COUNTS[:15]), case.pick(WIDTHS)
    X = case.frozen(case.rng.uniform(-1, 1, size=(n, d)) * float(np.finfo(case.dtype).max))
    K = np.empty((n, n), case.dtype)
    case.call(primitives.gram, Spec(*KERNELS[name][:2]), X, X, K)
    np.testing.assert_array_equal(K, np.eye(n))


@SEEDED
@given(case=cases(), name=st.sampled_from([name for name in KERNELS if name != "sobolev"]))
def test_finish(case, name):
    reduction, formula, options = KERNELS[name]
    shape = case.pick(ROW_COUNTS[:12]), case.pick(ROW_COUNTS)
    reduced = case.frozen(10 ** case.rng.uniform(-9, 4, shape) * (case.rng.random(shape) > 0.1))
    out = np.empty(shape, case.dtype)
    case.call(primitives.finish, Spec(reduction, formula, 0.5, 1.0, 3), reduced, out)

    # One-feature rows whose reduction with the anchor is `reduced`.
    x = reduced.reshape(-1, 1).astype(float) ** (0.5 if reduction == "sqeuclidean" else 1)
    anchor = [[reduction == "dot"]]
    K = reference.kernel(name.split("-")[0], x, anchor, 0.5, 3, 1.0, **options).reshape(shape)
    # The error is relative, grows with the exponent, and ends where values are flushed to zero.
    exponent = abs(np.log(K + 1e-320))
    flushed = 1e6 * float(np.finfo(case.dtype).tiny)
    assert_within(out, K, 4 * case.eps * (2 + exponent) * K + flushed)


@SEEDED
@given(case=cases())
def test_cutoff_drops_only_what_is_below_it(case):
    reduced = case.frozen(case.rng.uniform(0, 40, (3, case.pick(ROW_COUNTS))))
    out = np.empty_like(reduced)
    case.call(primitives.finish, Spec("sqeuclidean", "exponential", cutoff=-20.0), reduced, out)
    K = np.exp(-reduced.astype(float))
    assert_within(out, K, np.where(reduced > 20, 1, 0) * K + 4 * case.eps * K)


@SEEDED
@given(case=cases())
def test_mirror(case):
    K = case.rng.normal(size=(case.pick(ROW_COUNTS),) * 2).astype(case.dtype)
    expected = np.tril(K) + np.tril(K, -1).T
    case.call(primitives.mirror, K)
    np.testing.assert_array_equal(K, expected)


@SEEDED
@given(case=cases())
def test_products(case):
    panels, L = case.panels(case.pick(ROW_COUNTS))
    U, V = case.sides(*L.shape)
    results = case.call(primitives.products, panels, U, V)
    assert_products(results, U, V, L, 16 * case.eps * abs(L))


def draw_targets(case, loss, n):
    k = 1 if loss == "logistic" else case.pick([2, 3, 11] if loss == "softmax" else [1, 3, 11])
    labels = case.rng.integers(max(k, 2), size=n)
    targets = (labels == (np.arange(k)[:, None] if k > 1 else [[1]])).astype(float)
    if loss == "squared_error":
        targets = case.rng.normal(size=(k, n))
    weight = case.rng.choice([0, 1e-8, 1, 2.5, 1e6], n)
    return labels, case.frozen(targets, float), case.frozen(weight, float)


def plain_loss(loss, scores, labels, targets):
    """Each row's loss, and minus its derivatives."""
    if loss == "squared_error":
        return ((targets - scores) ** 2).sum(axis=0) / 2, targets - scores
    values, derivatives, _ = reference.losses(loss, scores.T, labels)
    return values, -derivatives.T


def plain_correct(scores, labels):
    return labels == (scores[0] > 0 if len(scores) == 1 else scores.argmax(axis=0))


@pytest.mark.parametrize("loss", LOSSES)
@SEEDED
@given(case=cases(), scale=st.sampled_from([1, 1e-8, 30, 1e3, 1e100]))
def test_residuals(loss, case, scale):
    labels, targets, weight = draw_targets(case, loss, case.pick(ROW_COUNTS))
    scores = scale * case.rng.normal(size=targets.shape)
    intercept = scale * case.rng.normal(size=(len(scores), 2))[:, 0]
    value, correct, residual = case.call(
        primitives.residuals, loss, scores, intercept, targets, weight
    )
    scores += intercept[:, None]
    values, expected = plain_loss(loss, scores, labels, targets)
    assert_within(value, values @ weight, 1e-14 * (1 + values) @ weight)
    assert_within(residual, expected, 1e-14 * (1 + abs(expected)))
    if loss != "squared_error":
        assert correct == pytest.approx(plain_correct(scores, labels) @ weight, rel=1e-13)


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
@SEEDED
@given(case=cases(), margin=st.floats(0, 59))
def test_tiny_losses_keep_their_digits(loss, case, margin):
    k = 1 if loss == "logistic" else 2
    own = np.eye(k)[:, :1].copy()
    value, _, residual = case.call(
        primitives.residuals, loss, margin * own, np.zeros(k), own, np.ones(1)
    )
    np.testing.assert_allclose(value, np.log1p(np.exp(-margin)), rtol=1e-14)
    np.testing.assert_allclose(abs(residual), 1 / (1 + np.exp(margin)), rtol=1e-14)


@pytest.mark.parametrize("loss", LOSSES)
@SEEDED
@given(case=cases(), scale=st.sampled_from([2.0**-3, 2.0**-30, 2.0**10, 2.0**30]))
def test_loss_gradient(loss, case, scale):
    panels, L = case.panels(case.pick(ROW_COUNTS))
    labels, targets, weight = draw_targets(case, loss, len(L))
    design = np.column_stack([np.ones(len(L)), L])
    coef = scale * case.coefficients(len(targets), design.shape[1]).astype(float)
    value, correct, negative = case.call(
        primitives.loss_gradient, loss, panels, coef, targets, weight
    )

    scores = coef @ design.T
    values, residual = plain_loss(loss, scores, labels, targets)
    # Scores round in the panels' dtype; no second derivative of these losses exceeds 2.
    blur = 8 * case.eps * (abs(coef) @ abs(design).T).max(axis=0)
    slack = blur * (abs(residual) + blur).sum(axis=0) + 1e-14 * (1 + values)
    assert_within(value, values @ weight, slack @ weight)
    slack = 2 * blur + 16 * case.eps * abs(residual) + 1e-15
    assert_within(negative, (residual * weight) @ design, (slack * weight) @ abs(design))
    if loss != "squared_error":
        ranked = np.sort(scores if len(scores) > 1 else [scores[0], 0 * scores[0]], axis=0)
        unsure = ranked[-1] - ranked[-2] <= 2 * blur
        assert_within(correct, plain_correct(scores, labels) @ weight, (unsure + 1e-14) @ weight)


@SEEDED
@given(case=cases())
def test_transform(case):
    panels, L = case.panels(case.pick(ROW_COUNTS))
    panels, L = case.pick([(panels, L), (panels, L), ([], L[:, :0])])
    new = case.rng.normal(size=(len(L), case.pick(WIDTHS))).astype(case.dtype)
    both = np.hstack([L, new])
    M = case.coefficients(both.shape[1], new.shape[1])
    norms = case.call(primitives.transform, panels, new, M)
    assert_within(new, both @ M, 16 * case.eps * abs(both) @ abs(M))
    np.testing.assert_allclose(norms, (new.astype(float) ** 2).sum(axis=1), rtol=16 * case.eps)


@SEEDED
@given(case=cases())
def test_curvature(case):
    panels, L = case.panels(case.pick(ROW_COUNTS))
    counts = [case.pick([0, 0, *ROW_COUNTS]) for _ in range(case.pick([1, 2, 5]))]
    starts = np.cumsum([0, *counts], dtype=np.intp)
    rows = case.rng.integers(len(L), size=starts[-1], dtype=np.intp)
    weight = case.rng.choice([0, 1e-12, 0.25, 1e9], len(rows))
    size = int(case.rng.integers(1, L.shape[1] + 2))
    first = case.pick([0, size // 2, size - 1, size])
    blocks, diagonals = case.call(primitives.curvature, panels, rows, weight, starts, first, size)

    design = np.column_stack([np.ones(len(L)), L])
    assert len(blocks) == len(diagonals) == len(counts)
    for c, count in enumerate(counts):
        A, w = design[rows[starts[c] : starts[c + 1]]], weight[starts[c] : starts[c + 1]]
        H, slack = (A.T * w) @ A, case.eps * (8 + count / 4) * (abs(A.T) * w) @ abs(A)
        block = np.s_[first:size, :size]
        assert_within(np.tril(blocks[c], first), np.tril(H[block], first), slack[block])
        assert_within(diagonals[c], np.diag(H), np.diag(slack))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_block_without_rows_adds_nothing(dtype):
    panels, none = [np.empty((0, 3), dtype)], np.empty(0, np.intp)
    sums = [
        *primitives.loss_gradient("softmax", panels, np.ones((2, 4)), np.empty((2, 0)), 1.0 * none),
        *primitives.products(panels, np.empty((2, 0)), np.ones((2, 3))),
        *primitives.curvature(panels, none, 1.0 * none, np.zeros(3, np.intp), 0, 4),
    ]
    assert [np.shape(total) for total in sums] == [
        (),
        (),
        (2, 4),
        (2, 3),
        (2, 0),
        (2, 4, 4),
        (2, 4),
    ]
    assert not any(np.any(total) for total in sums)


def positive_definite(case, k, size):
    A = case.rng.normal(size=(k, size, size))
    return (np.eye(size) + A @ A.transpose(0, 2, 1) / size) * case.pick([1e-12, 1, 1e12])


@SEEDED
@given(case=cases())
def test_factorize_in_two_steps(case):
    k, size = case.pick([1, 2, 5]), case.pick(WIDTHS)
    H, room = positive_definite(case, k, size), size + case.pick([0, 3])
    factors = np.zeros((k, room, room), case.dtype)
    split = int(case.rng.integers(size))
    for first, last in [(0, split), (split, size)]:
        if last:
            border = case.frozen(np.tril(H)[:, first:last, :last])
            assert case.call(primitives.factorize, factors, border)
    expected = np.linalg.cholesky(H)
    assert_within(np.tril(factors[:, :size, :size]), expected, 32 * case.eps * expected.max())
    assert not factors[:, size:].any()
    assert not factors[:, :, size:].any()


@SEEDED
@given(case=cases())
def test_factorize_reports_one_indefinite_matrix(case):
    k, size = case.pick([1, 2, 5]), case.pick(WIDTHS)
    H, i = positive_definite(case, k, size), case.rng.integers(size)
    H[case.rng.integers(k), i, i] *= -1
    assert not case.call(primitives.factorize, np.zeros(H.shape, case.dtype), case.frozen(H))


@SEEDED
@given(case=cases(), transposed=st.booleans(), shared=st.booleans())
def test_substitute(case, transposed, shared):
    k, size = case.pick([1, 2, 5]), case.pick(WIDTHS)
    F = np.linalg.cholesky(positive_definite(case, 1 if shared else k, size + case.pick([0, 3])))
    factors = case.frozen(F + np.triu(np.full(F.shape, np.nan), 1))
    x = case.rng.normal(size=(k, size)).astype(case.dtype)
    corner = F[:, :size, :size].transpose((0, 2, 1) if transposed else (0, 1, 2))
    expected = np.linalg.solve(corner, x[:, :, None])[:, :, 0]
    case.call(primitives.substitute, factors, x, transposed)
    assert_within(x, expected, 32 * case.eps * abs(expected).max())


@SEEDED
@given(case=cases())
def test_sums_depend_on_the_parts_and_not_on_the_threads(case):
    panels, L = case.panels(515)
    _, targets, weight = draw_targets(case, "softmax", len(L))
    coef = case.rng.normal(size=(len(targets), 1 + L.shape[1]))
    arguments = "softmax", panels, coef, targets, weight
    threaded = case.call(primitives.loss_gradient, *arguments)
    case.team = Team(case.team.n_parts, 1)
    np.testing.assert_equal(case.call(primitives.loss_gradient, *arguments), threaded)


@pytest.mark.parametrize(
    ("shape", "boundary"), [((0, 3), 1), ((5, 3), 4), ((129, 131), 64), ((1025, 513), 2**21)]
)
def test_aligned_empty(shape, boundary):
    array = primitives.aligned_empty(shape, np.dtype(np.float32))
    assert (array.shape, array.dtype, array.flags.carray) == (shape, np.float32, True)
    assert array.ctypes.data % boundary == 0
    owner = array if array.base is None else array.base
    assert owner.nbytes <= primitives.allocated_bytes(array.nbytes)
