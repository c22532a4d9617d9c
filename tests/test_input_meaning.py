"""Input whose meaning a plain conversion to floats would lose: gaps, names and tiny units."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.metrics import pairwise
from subjects import (
    answers,
    build,
    every_classifier,
    every_estimator,
    every_function,
    noisy_classes,
)

from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelRidgeCV, kernel_matmul

X, y = noisy_classes(d=4)
FRAME = pd.DataFrame(X, columns=[*"abcd"])
DATES = (100 * X).astype(int).astype("datetime64[D]")
DATES[7, 1] = np.datetime64("NaT")
MASKED = np.ma.masked_equal(np.where(np.isnat(DATES), -9999, X), -9999)
GAPS = {
    "dates": (DATES, "NaT"),
    "durations": (DATES - np.datetime64("1970-01-01"), "NaT"),
    "pandas dates": (pd.DataFrame(DATES), "NaT"),
    "polars dates": (pl.DataFrame(DATES), "NaT|NaN"),
    "list of dates": (list(DATES), "NaT"),
    "list of masked rows": (list(MASKED), "masked"),
}
each_gap = pytest.mark.parametrize(("rows", "cause"), GAPS.values(), ids=GAPS)


@every_estimator
@each_gap
def test_gaps_are_never_taken_for_numbers(name, rows, cause):
    for call in (
        lambda: build(name).fit(rows, y),
        lambda: build(name).fit(X, y).predict(rows),
        lambda: build(name, n_components=rows).fit(X, y),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


@every_function
@each_gap
def test_the_functions_refuse_gaps(function, rows, cause):
    with pytest.raises(ValueError, match=cause):
        function(X, rows)


def test_gaps_in_the_other_arguments():
    masked_y = np.ma.masked_equal(y, 1)
    for call, cause in [
        (lambda: kernel_matmul(X, X, DATES), "NaT"),
        (lambda: KLR().fit(X, DATES[:, 1].astype("datetime64[Y]")), "NaT"),
        (lambda: KLR().fit(X, y, X_val=X, y_val=masked_y), "masked"),
        (lambda: KernelRidge().fit(X, y, X_val=X, y_val=masked_y), "masked"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.parametrize("name", ["KernelLogisticRegression", "KernelSVC", "KernelRidge"])
@pytest.mark.parametrize(("rows", "cause"), [(MASKED, "masked"), (DATES, "NaT")])
def test_gaps_in_dask_arrays(name, rows, cause):
    model, lazy = build(name, n_components=9), da.from_array(rows, (25, 2))
    with pytest.raises(ValueError, match=cause):
        model.fit(lazy, y)
    with pytest.raises(ValueError, match=cause):
        model.fit(X, y).predict(lazy).compute()
    spoiled = np.ma.masked_equal(y, 2)
    for targets, weight in [(da.from_array(spoiled), None), (y, da.from_array(spoiled))]:
        with pytest.raises(ValueError, match="masked"):
            model.fit(da.from_array(X, 25), targets, weight)


@every_estimator
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_landmarks_are_matched_by_name(name, convert):
    frame, reordered = convert(FRAME), convert(FRAME[[*"dcab"]][:20])
    got, expected = (build(name, n_components=L).fit(frame, y) for L in (reordered, X[:20]))
    np.testing.assert_array_equal(got.X_fit_, X[:20])
    np.testing.assert_allclose(answers(got, frame), answers(expected, frame), atol=1e-9)
    with pytest.raises(ValueError, match="n_components has the names"):
        build(name, n_components=convert(FRAME.rename(columns={"a": "z"}))).fit(frame, y)


@every_estimator
def test_a_gamma_for_each_feature_is_matched_by_name(name):
    gamma = pd.Series([0.4, 0.3, 0.1, 0.2], [*"dcab"])
    assert build(name, gamma=gamma).fit(FRAME, y).gamma_.tolist() == [0.1, 0.2, 0.3, 0.4]
    with pytest.raises(ValueError, match="gamma has the names"):
        build(name, gamma=gamma.rename({"a": "z"})).fit(FRAME, y)


def test_an_alpha_for_each_target_is_matched_by_name():
    Y = FRAME[["a", "b"]] ** 2
    got, expected = (KernelRidge(a).fit(X, Y) for a in (pd.Series({"b": 99, "a": 1}), [1, 99]))
    np.testing.assert_array_equal(got.coef_, expected.coef_)


@every_function
def test_the_functions_match_two_frames_by_name(function):
    np.testing.assert_allclose(function(FRAME, FRAME[[*"dcab"]]), function(X, X), atol=1e-12)


@every_estimator
def test_kernel_params_are_applied_or_refused(name):
    shape = {"degree": 2, "coef0": 0.5}
    got, expected = (build(name, kernel="poly", **p) for p in ({"kernel_params": shape}, shape))
    np.testing.assert_array_equal(answers(got.fit(X, y), X), answers(expected.fit(X, y), X))
    for kernel, rows in [("rbf", X), ("linear", X), ("precomputed", X @ X.T)]:
        with pytest.raises(ValueError, match="bogus"):
            build(name, kernel=kernel, kernel_params={"bogus": 1}).fit(rows, y)
    for kernel in ("rbf", pairwise.laplacian_kernel):
        model = build(name, kernel=kernel, kernel_params={"gamma": 5})
        if name.endswith("CV"):
            with pytest.raises(ValueError, match="gammas"):
                model.fit(X, y)
        else:
            assert model.fit(X, y).gamma_ == 5


@every_estimator
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_tiny_features_give_the_same_model_or_name_the_range(name, form):
    expected = answers(build(name).fit(X, y), X)
    for unit in (1e-145, 1e145):
        got = answers(build(name).fit(form(X * unit), y), form(X * unit))
        np.testing.assert_allclose(got, expected, atol=1e-5)
    for unit in (1e-155, 1e-170, 1e-315):
        with pytest.raises(ValueError, match="range from 1e-150"):
            build(name).fit(form(X * unit), y)


@pytest.mark.parametrize("search", [KernelLogisticRegressionCV, KernelRidgeCV])
@pytest.mark.slow
def test_a_search_finds_the_scale_of_tiny_features_or_names_the_range(search):
    expected = search(cv=2).fit(X, y).best_score_
    assert search(cv=2).fit(X * 1e-120, y).best_score_ == pytest.approx(expected, abs=1e-3)
    for kernel, unit in [("rbf", 1e-170), ("laplacian", 1e-170), ("linear", 1e-30)]:
        with pytest.raises(ValueError, match="range from"):
            search(kernel=kernel).fit(X * unit, y)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("unit", [1e-155, 1e-170, np.array([1e-200, 1e-190])], ids=str)
def test_tiny_targets(fit_intercept, unit):
    Y, model = X[:, :2] ** 2, KernelRidge(kernel="rbf", fit_intercept=fit_intercept)
    expected = model.fit(X, Y).predict(X)
    assert abs(model.fit(X, Y * unit).predict(X) / unit - expected).max() < 1e-4 * Y.std()


@every_classifier
@pytest.mark.parametrize("labels", [["0", "1", "2"], ["0.5", "1", "x"], [0.0, 1.0, 2.0]])
def test_class_weight_is_looked_up_by_the_labels_themselves(name, labels):
    named = build(name, class_weight={labels[0]: 1, labels[1]: 5}).fit(X, np.array(labels)[y])
    coded = build(name, class_weight={1: 5}).fit(X, y)
    assert named.class_weight_.tolist() == [1, 5, 1]
    np.testing.assert_array_equal(answers(named, X), answers(coded, X))


@every_classifier
def test_an_integer_key_serves_for_the_text_of_its_digits(name):
    assert build(name, class_weight={1: 5}).fit(X, y.astype(str)).class_weight_.tolist() == [
        1,
        5,
        1,
    ]


@every_estimator
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("unit", [1e-16, 1e-170, 1e160])
def test_the_cosine_kernel_has_no_units(name, form, unit):
    got, expected = (
        answers(build(name, kernel="cosine").fit(rows, y), rows) for rows in (form(X * unit), X)
    )
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["KernelLogisticRegression", "KernelRidge"])
def test_coefficients_can_be_assigned_or_written_into(name):
    rows = np.linspace(0, 1, 25_000)[:, None]  # few of these get a coefficient
    model = build(name).fit(rows, rows[:, 0] > 0.4)
    scores = model.decision_function if name != "KernelRidge" else model.predict
    before = scores(rows[::999]) - model.intercept_
    model.intercept_ = 0
    model.intercept_ += 1
    model.dual_coef_ = 2 * model.dual_coef_
    np.testing.assert_allclose(scores(rows[::999]), 2 * before + 1, atol=1e-6)
    model.dual_coef_[:] = 0
    assert (scores(rows[::999]) == 1).all()
