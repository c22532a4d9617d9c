"""A user's kernel function gets the rows as they were given."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from subjects import answers, build, every_estimator, noisy_classes

from klr_fast import KLR, KernelRidge, kernel_matmul, pairwise_kernels

rng = np.random.default_rng(0)
N = 36
y = np.arange(N) % 2
WORDS = ["".join(rng.choice([*"abc", *"de"[label] * 3], rng.integers(3, 9))) for label in y]
TABLE = np.cov(rng.normal(size=(9, 30)))


def shared_letters(a, b):
    return sum(a.count(letter) * b.count(letter) for letter in "abcde")


def tanimoto(a, b):
    return (1 + (a & b).sum()) / (1 + (a | b).sum())


def looked_up(a, b):
    return TABLE[a[0], b[0]]


def with_gaps(a, b):
    return np.nansum(a * b)


def by_column(a, b):
    return shared_letters(a["word"], b["word"]) + a["size"] * b["size"]


def shared_items(a, b):
    return len({*a} & {*b})


def by_trace(a, b):
    return (a * b).sum()


COLUMNS = {"word": WORDS, "size": rng.normal(size=N)}
#: Rows, and a function of two of them that fails on a float array.
CASES = {
    "booleans": (rng.uniform(size=(N, 12)) < 0.3 + 0.3 * y[:, None], tanimoto),
    "boolean frame": (pd.DataFrame(rng.uniform(size=(N, 12)) < 0.5), tanimoto),
    "packed bits": (rng.integers(2**63, size=(N, 2), dtype=np.uint64) * 2 + 1, shared_items),
    "ids": (rng.integers(9, size=(N, 1), dtype=np.int64), looked_up),
    "narrow ids": (rng.integers(9, size=(N, 1), dtype=np.int8), looked_up),
    "list of ids": (rng.integers(9, size=(N, 1)).tolist(), looked_up),
    "gaps": (np.where(rng.uniform(size=(N, 3)) < 0.2, np.nan, rng.normal(size=(N, 3))), with_gaps),
    "list of text": (WORDS, shared_letters),
    "array of text": (np.array(WORDS), shared_letters),
    "series of text": (pd.Series(WORDS, index=np.arange(N)[::-1]), shared_letters),
    "pandas": (pd.DataFrame(COLUMNS), by_column),
    "polars": (pl.DataFrame(COLUMNS), by_column),
    "ragged": ([list(map(ord, word)) for word in WORDS], shared_items),
    "sets": ([set(word) for word in WORDS], shared_items),
    "three dimensions": (rng.normal(size=(N, 2, 3)), by_trace),
}


def rows_of(block):
    if isinstance(block, pl.DataFrame):
        return block.rows(named=True)
    if isinstance(block, pd.DataFrame):
        return block.to_dict("records") if "word" in block else block.to_numpy()
    return list(block)


class Blocks:
    """The function of two blocks that goes with a function of two rows."""

    def __init__(self, pair):
        self.pair = pair

    def __call__(self, A, B):
        return np.array([[self.pair(a, b) for b in rows_of(B)] for a in rows_of(A)], float)


@every_estimator
@pytest.mark.parametrize("case", CASES)
def test_a_function_gives_the_model_of_its_matrix(name, case):
    X, pair = CASES[case]
    K, weight = Blocks(pair)(X, X), np.arange(N) % 3
    model = build(name, kernel=pair if "Ridge" in name else Blocks(pair)).fit(X, y, weight)
    plain = build(name, kernel="precomputed").fit(K, y, weight)
    model = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(answers(model, X), answers(plain, K), atol=1e-5)
    np.testing.assert_allclose(answers(model, X[:1]), answers(plain, K[:1]), atol=1e-5)
    assert getattr(model, "best_score_", 0) == pytest.approx(getattr(plain, "best_score_", 0), 1e-3)


@pytest.mark.parametrize("case", CASES)
def test_the_public_functions_pass_rows_as_given(case):
    X, pair = CASES[case]
    K = Blocks(pair)(X, X)
    np.testing.assert_allclose(pairwise_kernels(X, metric=pair), K)
    np.testing.assert_allclose(pairwise_kernels(X[:5], X, pair, n_jobs=2), K[:5])
    np.testing.assert_allclose(kernel_matmul(X[:5], X, y, Blocks(pair)), K[:5] @ y, atol=1e-12)


@pytest.mark.parametrize("case", ["booleans", "ids", "list of text", "pandas", "ragged"])
@pytest.mark.parametrize("n_components", [None, 4])
def test_blocks_keep_their_container_and_type(case, n_components):
    (X, pair), seen = CASES[case], set()

    def watched(A, B):
        seen.update((type(block), getattr(block, "dtype", None)) for block in (A, B))
        return Blocks(pair)(A, B)

    model = KLR(watched, n_components=n_components, warm_start=True).fit(X, y).fit(X, y)
    model.predict(X)
    assert seen == {(type(X), getattr(X, "dtype", None))}
    held, given = rows_of(model.X_fit_), rows_of(X)
    assert all(np.all(row == given[i]) for row, i in zip(held, model.support_, strict=True))


def test_changing_the_objects_later_does_not_change_the_model():
    X = [set(word) for word in WORDS]
    model = KLR(Blocks(shared_items)).fit(X, y)
    before = model.predict_proba([{"a", "d"}])
    for row in X:
        row.clear()
    np.testing.assert_array_equal(model.predict_proba([{"a", "d"}]), before)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("dtype", "unit"), [(np.uint8, 1), (np.int32, 999), (np.uint32, 999)])
def test_products_of_narrow_integers_do_not_wrap_round(form, dtype, unit):
    X = dtype(unit * np.clip(60 * noisy_classes(N)[0] + 99, 0, 255))
    got, expected = (
        KLR(lambda A, B: A @ B.T / (100 * unit) ** 2).fit(form(rows), y).predict_proba(form(X))
        for rows in (X, X * 1.0)
    )
    np.testing.assert_allclose(got, expected, atol=1e-9)


def test_what_a_function_cannot_take():
    function = Blocks(shared_letters)
    for X, cause in [
        ("abc", "list"),
        (iter(WORDS), "list"),
        ([], "0 samples"),
        (WORDS[1:], "incon"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            KLR(function).fit(X, y)
    model = KLR(lambda A, B: A @ B.T).fit(np.eye(N), y)
    for X, cause in [(np.inf, "infinity"), (np.nan, "X has NaN")]:
        with pytest.raises(ValueError, match=cause):
            model.predict(np.full((1, N), X))
    with pytest.raises(ValueError, match="table of numbers"):
        model.predict([[1], [1, 2]])
    with pytest.raises(ValueError, match="n_components must be a number"):
        KLR(function, n_components=WORDS[:3]).fit(WORDS, y)
    with pytest.raises(ValueError, match="two rows to one number"):
        KernelRidge(kernel=np.multiply).fit(CASES["booleans"][0], y)
    with pytest.raises(ValueError, match="feature names"):
        frame = CASES["pandas"][0]
        KLR(Blocks(by_column)).fit(frame, y).predict(frame[["size", "word"]])
