"""The plots show what the model says, under the user's own names."""

import pickle
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.collections import PathCollection
from matplotlib.colors import rgb_to_hsv, to_rgb
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import sparse
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris, make_blobs, make_moons
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from klr_fast import KLR, KernelLogisticRegressionCV, KernelRidge, KernelRidgeCV, KernelSVC
from klr_fast.plot import (
    animate_fit,
    plot_cv_results,
    plot_decision_regions,
    plot_history,
    plot_probability,
    plot_regression,
)

# Some deprecations within matplotlib 3.8 are UserWarnings too.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "default::DeprecationWarning")

MOONS = make_moons(80, noise=0.2, random_state=0)
IRIS = load_iris(return_X_y=True)
AWKWARD = ["_hidden", r"$\nope{$ to $5", r"a\$b\n"]


@pytest.fixture
def ax():
    figure = Figure(layout="constrained")
    FigureCanvasAgg(figure)
    return figure.subplots()


@pytest.fixture
def drawn_text(monkeypatch):
    """The strings that reach the renderer as plain text."""
    strings, draw_text = set(), RendererAgg.draw_text

    def spy(self, gc, x, y, s, prop, angle, ismath=False, mtext=None):
        if not ismath:
            strings.add(s)
        draw_text(self, gc, x, y, s, prop, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", spy)
    return strings


def cells(ax):
    """The centres of the mesh's cells, and their values."""
    corners, values = np.asarray(ax.collections[0].get_coordinates()), ax.collections[0].get_array()
    return ((corners[1:, 1:] + corners[:-1, :-1]) / 2).reshape(-1, 2), np.asarray(values).ravel()


def dots(ax):
    return [artist for artist in ax.collections if isinstance(artist, PathCollection)]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def colours_at(ax, points):
    """The rendered colours at these data coordinates."""
    ax.get_legend().set_visible(False)
    ax.figure.canvas.draw()
    across, up = ax.transData.transform(points).astype(int).T
    return np.asarray(ax.figure.canvas.buffer_rgba())[-1 - up, across, :3] / 255


def hue(colour):
    return rgb_to_hsv(np.asarray(colour)[..., :3])[..., 0]


@pytest.mark.slow
def test_matplotlib_is_an_extra():
    code = (
        "import sys, klr_fast; assert 'matplotlib' not in sys.modules; "
        "sys.modules['matplotlib'] = None; import klr_fast.plot"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install matplotlib" in result.stderr.splitlines()[-1]


def test_a_new_figure_is_made_only_without_ax(ax):
    plt.switch_backend("agg")
    X, y = MOONS
    model, ridge = KLR().fit(X, y), KernelRidgeCV([1, 2], gammas=[1]).fit(X, y)
    for plot, arguments in [
        (plot_decision_regions, (model, X)),
        (plot_probability, (model, X)),
        (plot_regression, (ridge, X)),
        (plot_history, (model,)),
        (plot_cv_results, (ridge,)),
    ]:
        plt.close("all")
        assert plot(*arguments, ax=ax) is ax and not plt.get_fignums()
        assert plot(*arguments).figure is plt.gcf()
    plt.close("all")


@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist, pd.DataFrame, sparse.csr_array])
@pytest.mark.parametrize("plain", [KLR, KernelSVC, KNeighborsClassifier])
def test_regions_are_predictions_with_the_other_features_held(plain, kind, ax):
    X, y = IRIS
    model = plain().fit(kind(X), y)
    plot_decision_regions(model, kind(X), y, features=(-1, 2), held={0: 5}, resolution=25, ax=ax)
    centres, shown = cells(ax)
    rows = np.array([[5, np.median(X[:, 1]), up, across] for across, up in centres])
    assert_array_equal(shown, model.predict(kind(rows)))
    assert (ax.get_xlabel(), ax.get_ylabel()) == (
        ("3", "2") if kind is pd.DataFrame else ("x3", "x2")
    )
    for label, points in enumerate(dots(ax)):
        assert_array_equal(points.get_offsets(), X[y == label][:, [3, 2]])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("held", [{}, {"town": "b", "member": False}])
def test_pipeline_on_a_frame_with_text_bools_and_gaps(frame, held, ax):
    rng = np.random.default_rng(0)
    town, member = rng.choice(["a", "b"], 90, p=[0.7, 0.3]), rng.random(90) < 0.7
    age, pay, size = rng.integers(18, 60, 90), rng.normal(size=90), rng.normal(size=90)
    y = np.where(age / 10 + pay + size + (town == "b") - member > 3.5, "yes", "no")
    pay[0] = size[1] = np.nan
    X = frame({"town": town, "age": age, "member": member, "pay": pay, "size": size})
    encode = make_column_transformer((OneHotEncoder(), [0, 2]), remainder=SimpleImputer())
    model = make_pipeline(encode, StandardScaler(), KLR()).fit(X, y)
    plot_decision_regions(model, X, y, features=("pay", "age"), held=held, resolution=20, ax=ax)
    centres, shown = cells(ax)
    rest = {"town": "a", "member": True, "size": np.nanmedian(size)} | held
    rows = {name: [value] * 400 for name, value in rest.items()}
    rows = frame(rows | {"pay": centres[:, 0], "age": centres[:, 1]})[list(X.columns)]
    assert_array_equal(model.classes_[shown], model.predict(rows))
    assert set(shown) == {0, 1}
    assert (ax.get_xlabel(), ax.get_ylabel(), legend(ax)) == ("pay", "age", ["no", "yes"])


@pytest.mark.parametrize("plot", [plot_decision_regions, plot_probability])
def test_regions_have_the_hue_of_their_class(plot, ax):
    centres = np.array([[-4, 0], [4, 0], [0, 6]])
    X, y = make_blobs(60, centers=centres, random_state=0)
    model = KLR().fit(X, np.array(["c", "a", "b"])[y])
    plot(model, X, resolution=40, ax=ax)
    assert legend(ax) == ["a", "b", "c"] and not any(len(d.get_offsets()) for d in dots(ax))
    keys = [handle.get_facecolor()[0] for handle in ax.get_legend().legend_handles]
    assert_allclose(hue(colours_at(ax, centres[[1, 2, 0]])), hue(keys), atol=0.01)


@pytest.mark.parametrize("plot", [plot_decision_regions, plot_probability])
def test_26_classes_can_be_told_apart(plot, ax):
    letters = np.array(list("ABCDEFGHIJKLMNOPQRSTUVWXYZ"))
    centres = [divmod(i, 6) for i in range(26)]
    X, y = make_blobs(130, centers=centres, cluster_std=0.1, random_state=0)
    model = KLR(gamma=1).fit(X, letters[y])
    plot(model, X, letters[y], resolution=60, ax=ax).figure.canvas.draw()
    looks = {(d.get_facecolor().tobytes(), d.get_paths()[0].vertices.tobytes()) for d in dots(ax)}
    assert len(looks) == 26 and legend(ax) == letters.tolist()
    named_at = [text.get_position() for text in ax.texts]
    assert [text.get_text() for text in ax.texts] == model.predict(named_at).tolist() == legend(ax)
    box = ax.get_legend().get_window_extent()
    assert ax.figure.bbox.contains(*box.min) and ax.figure.bbox.contains(*box.max)
    assert not any(box.overlaps(axes.bbox) for axes in ax.figure.axes)


@pytest.mark.parametrize(("n_classes", "target", "column"), [(2, None, 1), (2, 0, 0), (3, 2, 2)])
def test_contours_follow_the_probability(n_classes, target, column, ax):
    X, y = make_blobs(90, centers=n_classes, cluster_std=1.5, random_state=0)
    model = KLR(C=1).fit(X, y)
    plot_probability(model, X, y, target=target, resolution=100, ax=ax)
    bands, half = ax.collections[:2]
    assert_allclose(model.predict_proba(half.get_paths()[0].vertices)[:, column], 0.5, atol=0.01)
    for low, path in zip(bands.levels, bands.get_paths(), strict=False):
        if len(path.vertices):
            assert abs(model.predict_proba(path.vertices)[:, column] - low - 0.05).max() < 0.06
    assert ax.figure.axes[1].get_ylabel() == f"probability of {column}"
    assert hue(bands.cmap(1.0)) == pytest.approx(hue(dots(ax)[column].get_facecolor()[0]))


@pytest.mark.parametrize("kernel", ["sobolev", "chi2"])
def test_margins_stay_within_the_kernels_domain(kernel, ax):
    X, y = (MOONS[0] - MOONS[0].min(axis=0)) / np.ptp(MOONS[0], axis=0), MOONS[1]
    plot_decision_regions(KLR(kernel).fit(X, y), X, y, resolution=20, ax=ax)
    assert_allclose([cells(ax)[0].min(), cells(ax)[0].max()], [0, 1], atol=1e-12)
    assert ax.get_xlim()[0] < 0 and ax.get_xlim()[1] > 1


@pytest.mark.parametrize("plot", [plot_decision_regions, plot_probability])
def test_given_limits_a_constant_feature_and_one_region(plot, ax):
    X, y = MOONS[0] * [1, 0] + [0, 7], MOONS[1]
    plot(KLR("linear").fit(X, y), X, y, limits=((5, 6), None), resolution=10, ax=ax)
    assert ax.get_xlim() == (5, 6) and ax.get_ylim() == (6.5, 7.5)


def test_wide_rows_are_predicted_in_blocks(ax):
    class Watched(KLR):
        def predict(self, X):
            sizes.append(X.size)
            return super().predict(X)

    X, sizes = np.hstack([MOONS[0], np.zeros((80, 998))]), []
    model = Watched("linear").fit(X, MOONS[1])
    centres, shown = cells(plot_decision_regions(model, X, resolution=50, ax=ax))
    assert sum(sizes) == 2500 * 1000 and max(sizes) < 10**6
    assert_array_equal(shown, centres @ model.coef_[0, :2] + model.intercept_ > 0)


@pytest.mark.parametrize("plot", [plot_decision_regions, plot_probability])
@pytest.mark.parametrize("n_classes", [2, 9])
def test_class_and_feature_names_are_drawn_literally(plot, n_classes, ax, drawn_text):
    X, y = make_blobs(45, centers=n_classes, random_state=0)
    X = pd.DataFrame(X, columns=[f"{name} across" for name in AWKWARD[1:]])
    y = np.array([f"{AWKWARD[i % 3]}{i}" for i in y])
    plot(KLR().fit(X, y), X, y, resolution=20, ax=ax).figure.canvas.draw()
    assert {*y, *X.columns} <= drawn_text and legend(ax) == sorted(set(y))


def test_names_can_be_given(ax):
    names = {"feature_names": list("abcd"), "class_names": AWKWARD, "features": ("d", "b")}
    plot_probability(KLR().fit(*IRIS), *IRIS, colorbar=False, resolution=9, ax=ax, **names)
    assert (ax.get_xlabel(), ax.get_ylabel(), legend(ax)) == ("d", "b", AWKWARD)
    assert ax.figure.axes == [ax]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": (0, 4)}, "no feature 4"),
        ({"features": ("petal", 1)}, "no feature 'petal'"),
        ({"features": (0, 1, 2)}, "two indices or names"),
        ({"features": "ab"}, "two indices or names"),
        ({"features": (3, -1)}, "one axis or held"),
        ({"held": {0: 1}}, "one axis or held"),
        ({"feature_names": ["a"]}, "4 features"),
        ({"class_names": ["a"]}, "a name for each"),
        ({"limits": (0, 1)}, r"\(low, high\)"),
        ({"limits": ((1, 0), None)}, r"\(low, high\)"),
        ({"resolution": 1}, "resolution"),
        ({"target": 7}, "7 is not among the classes"),
        ({"y": IRIS[1] + 1}, "3 is not among the classes"),
        ({"y": IRIS[1][:9]}, "150 rows"),
        ({"X": np.full((3, 4), "text")}, "not numeric"),
        ({"X": np.full((3, 4), np.nan)}, "no finite value"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_drawn(options, message, ax):
    with pytest.raises(ValueError, match=message):
        plot_probability(KLR().fit(*IRIS), **{"X": IRIS[0], **options}, ax=ax)
    assert not ax.has_data()


def test_unsuitable_estimators(ax):
    X, y = MOONS
    for error, message, plot, arguments in [
        (NotFittedError, "not fitted", plot_decision_regions, (KLR(), X)),
        (NotFittedError, "not fitted", plot_history, (KLR(),)),
        (TypeError, "plot_regression", plot_decision_regions, (KernelRidge().fit(X, y), X)),
        (TypeError, "needs a regressor", plot_regression, (KLR().fit(X, y), X)),
        (TypeError, "no probabilities", plot_probability, (KernelSVC().fit(X, y), X)),
        (TypeError, "cv_results_", plot_cv_results, (KLR().fit(X, y),)),
        (ValueError, "precomputed", plot_probability, (KLR("precomputed").fit(X @ X.T, y), X)),
        (ValueError, "metric must be", plot_history, (KernelRidge().fit(X, y), "accuracy")),
        (ValueError, "2 targets", plot_regression, (KernelRidge().fit(X, y), X, X)),
    ]:
        with pytest.raises(error, match=message):
            plot(*arguments, ax=ax)


def test_regression_curves_share_axes_and_legend(ax, drawn_text):
    X, y = pd.DataFrame(IRIS[0][:, :3], columns=AWKWARD), pd.Series(IRIS[0][:, 3], name="$y$")
    models = [KernelRidge(kernel=kernel).fit(X, y) for kernel in ("rbf", "linear")]
    options = {"feature": AWKWARD[1], "held": {2: 4}, "ax": ax}
    plot_regression(models[0], X, y, label="_first", **options)
    plot_regression(models[1], X, label="$^$", **options).figure.canvas.draw()
    for model, line in zip(models, ax.lines, strict=True):
        rows = [[X["_hidden"].median(), value, 4] for value in line.get_xdata()]
        assert_allclose(line.get_ydata(), model.predict(pd.DataFrame(rows, columns=AWKWARD)))
    assert_array_equal(dots(ax)[0].get_offsets(), IRIS[0][:, [1, 3]])
    assert legend(ax) == ["_first", "$^$"] and {*legend(ax), AWKWARD[1], "$y$"} <= drawn_text
    assert len({to_rgb(key.get_color()) for key in ax.get_legend().legend_handles}) == 2


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_regression_of_several_targets(frame, ax):
    X = np.linspace(0, 1, 30)[:, None]
    y = frame({"up": X[:, 0], "down": -X[:, 0]})
    plot_regression(KernelRidge(1e-8).fit(X, y), X, y, limits=(0, 2), resolution=3, ax=ax)
    assert_allclose([line.get_ydata() for line in ax.lines], [[0, 1, 2], [0, -1, -2]], atol=1e-6)
    assert legend(ax) == ["up", "down"]


@pytest.mark.parametrize("against", ["iteration", "time"])
@pytest.mark.parametrize("metric", ["loss", "accuracy", "objective", "gap"])
def test_history(metric, against, ax):
    X, y = MOONS
    model = KLR().fit(X[:60], y[:60], X_val=X[60:], y_val=y[60:])
    plot_history(model, metric, against=against, ax=ax).figure.canvas.draw()
    history = model.history_
    along = history["time"] if against == "time" else 1 + np.arange(model.n_iter_)
    columns = [metric] if metric in history else [f"train_{metric}", f"val_{metric}"]
    for column, line in zip(columns, ax.lines, strict=True):
        known = history[column] > 0
        assert_array_equal(line.get_data(), [along[known], history[column][known]])
    assert ax.get_yscale() == ("log" if metric == "gap" else "linear")


def test_history_inside_a_search_over_a_pipeline(ax):
    search = GridSearchCV(make_pipeline(StandardScaler(), KernelRidge()), {}, cv=2).fit(*MOONS)
    (line,) = plot_history(search, ax=ax).lines
    assert_array_equal(line.get_ydata(), search.best_estimator_[-1].history_["train_loss"])


@pytest.mark.parametrize("metric", ["loss", "gap"])
def test_history_of_a_fit_with_nothing_to_do(metric, ax):
    model = KernelRidge(kernel="rbf").fit(MOONS[0], np.zeros(80))
    plot_history(model, metric, ax=ax).figure.canvas.draw()
    assert not np.any(ax.lines[0].get_ydata())


def tick_at(axis, position):
    ticks = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True)
    return {place: label.get_text() for place, label in ticks}[position]


@pytest.mark.parametrize(
    "search",
    [
        KernelLogisticRegressionCV(cv=2),
        KernelLogisticRegressionCV(Cs=[10, 0.1, 1], gammas=[10, "scale", 2], cv=2),
        KernelRidgeCV(cv=2),
        GridSearchCV(KLR(), {"C": [1, 10], "gamma": ["scale", 1]}, cv=2),
    ],
)
@pytest.mark.slow
def test_score_surface(search, ax):
    plot_cv_results(search.fit(*MOONS), ax=ax).figure.canvas.draw()
    results, surface = search.cv_results_, ax.images[0].get_array()
    penalty = ax.get_ylabel()
    rows = sorted({cell[penalty] for cell in results["params"]})
    gammas = {cell["gamma"] for cell in results["params"]}
    columns = [*sorted(gammas - {"scale"}), *gammas & {"scale"}]
    assert surface.count() == len(results["params"])
    for cell, score in zip(results["params"], results["mean_test_score"], strict=True):
        assert surface[rows.index(cell[penalty]), columns.index(cell["gamma"])] == score
    ((across, up),) = ax.lines[0].get_xydata().astype(int)
    assert search.best_params_ == {penalty: rows[up], "gamma": columns[across]}
    assert float(tick_at(ax.yaxis, up)) == pytest.approx(rows[up], rel=5e-3)
    assert ("scale" in gammas) == (ax.get_xticklabels()[-1].get_text() == "scale")


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"kernel": "linear"}, "C"),
        ({"Cs": [10, 1, 100], "gammas": ["scale"]}, "C"),
        ({"Cs": [1], "gammas": [3, 1]}, "gamma"),
        ({"Cs": [1], "gammas": [1]}, "C"),
    ],
)
def test_score_curve_of_one_parameter(options, name, ax):
    search = KernelLogisticRegressionCV(cv=2, **options)
    curve, star = plot_cv_results(make_pipeline(StandardScaler(), search).fit(*MOONS), ax=ax).lines
    order = np.argsort(search.cv_results_[f"param_{name}"])
    assert_array_equal(curve.get_ydata(), search.cv_results_["mean_test_score"][order])
    ((across, up),) = star.get_xydata()
    assert up == search.best_score_ and ax.get_xlabel() == name
    assert float(tick_at(ax.xaxis, across)) == pytest.approx(search.best_params_[name], rel=5e-3)


def test_hopeless_and_missing_scores_leave_the_colours_to_the_good_cells(ax):
    def score(model, X, y):
        return {1: np.nan, 2: -1e9}.get(model.C * model.gamma, model.C * model.gamma)

    search = KernelLogisticRegressionCV(Cs=[1, 3, 5], gammas=[1, 2], cv=2, scoring=score)
    (image,) = plot_cv_results(search.fit(*MOONS), ax=ax).images
    assert image.get_array().count() == 5 and image.get_clim() == (0, 10)


def test_searches_that_one_picture_cannot_show(ax):
    grid = {"C": [1, 2], "gamma": [1, 2], "fit_intercept": [True, False]}
    with pytest.raises(ValueError, match="one or two parameters"):
        plot_cv_results(GridSearchCV(KLR(), grid, cv=2).fit(*MOONS), ax=ax)
    search = GridSearchCV(KLR(), {"C": [1]}, cv=2, scoring=["f1", "recall"], refit="f1")
    with pytest.raises(ValueError, match="single score"):
        plot_cv_results(search.fit(*MOONS), ax=ax)


@pytest.mark.parametrize("plain", [KLR, KernelSVC, KernelRidge])
@pytest.mark.slow
def test_animation_leaves_the_estimator_alone(plain, tmp_path):
    plt.close("all")
    model = plain(kernel="rbf", warm_start=True).fit(*IRIS)
    before, path = pickle.dumps(model), tmp_path / "fit.gif"
    fitted = animate_fit(model, *MOONS, path, max_frames=3, fps=10, dpi=40, resolution=20)
    assert pickle.dumps(model) == before and not plt.get_fignums()
    assert_allclose(fitted.predict(MOONS[0]), plain(kernel="rbf").fit(*MOONS).predict(MOONS[0]))
    with Image.open(path) as gif:
        assert (gif.n_frames, gif.size) == (min(3, fitted.n_iter_), (220, 168))
        assert gif.info["duration"] == (100 if gif.n_frames > 1 else 1500)


@pytest.mark.parametrize("routing", [False, True])
def test_animation_of_a_pipeline_runs_from_first_to_last_iteration(routing, tmp_path):
    X, y = pd.DataFrame(MOONS[0] * [1, 1000], columns=["a", "b"]), MOONS[1]
    weight, seen = 1 + y, {}

    def plot(model, X, y, ax):
        seen[model[-1].n_iter_] = model.predict_proba(X)

    with config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(StandardScaler(), KLR(C=1000))
        animate_fit(
            pipeline,
            X,
            y,
            tmp_path / "a.gif",
            sample_weight=weight,
            plot=plot,
            max_frames=4,
            dpi=40,
        )
    assert not hasattr(pipeline[0], "mean_")
    scaled, steps = StandardScaler().fit_transform(X), []
    final = KLR(C=1000).fit(scaled, y, weight, callback=steps.append)
    assert len(seen) == 4 and (min(seen), max(seen)) == (1, final.n_iter_)
    for n_iter, proba in seen.items():
        assert_allclose(proba, [*steps[:-1], final][n_iter - 1].predict_proba(scaled))


def test_animation_of_a_fit_with_nothing_to_do(tmp_path):
    animate_fit(KernelRidge(kernel="rbf"), MOONS[0], np.zeros(80), tmp_path / "a.gif", dpi=40)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 1


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "end in .gif", {"path": "fit.mp4"}),
        (FileNotFoundError, "does not exist", {"path": "nowhere/fit.gif"}),
        (ValueError, "max_frames", {"max_frames": 1}),
        (ValueError, "fps", {"fps": 0}),
        (ValueError, "no feature 5", {"features": (0, 5)}),
        (TypeError, "best_estimator_", {"estimator": KernelLogisticRegressionCV()}),
    ],
)
def test_bad_animation_arguments_leave_no_file(error, message, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        animate_fit(**{"estimator": KLR(), "path": "a.gif", **options}, X=MOONS[0], y=MOONS[1])
    assert not list(tmp_path.iterdir())
