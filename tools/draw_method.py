"""Draw docs/images/method.png: the shapes that an exact fit works with, and its gap as it runs."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from sklearn.datasets import make_classification

from klr_fast import KernelLogisticRegression
from tools.environment import ROOT

GREY, BLUE, ORANGE = "#d9d9d9", "#4c78a8", "#f58518"


def draw_shapes(ax: Axes) -> None:
    for left, width, colour in [(0, 10, GREY), (14, 1.8, BLUE), (15.8, 0.5, ORANGE)]:
        ax.add_patch(Rectangle((left, 0), width, 10, color=colour))
    ax.text(5, 5, "K, n x n\n\nread once in each pass", ha="center", va="center")
    ax.text(15.1, 10.4, "L, n x r: read in\neach L-BFGS step", ha="center", va="bottom")
    ax.text(15.6, -0.5, "pivots", color=BLUE, ha="right", va="top")
    ax.text(15.9, -0.5, "directions", color=ORANGE, ha="left", va="top")
    for height, start, end, label in [(6.5, 13.8, 10.2, "G"), (3.5, 10.2, 13.8, "G @ K")]:
        ax.annotate("", (end, height), (start, height), arrowprops={"arrowstyle": "->"})
        ax.text(12, height + 0.3, label, ha="center")
    ax.set(xlim=(-0.5, 19.5), ylim=(-1.5, 12.5), aspect="equal")
    ax.axis("off")


def draw_fit(ax: Axes) -> None:
    X, y = make_classification(5000, 20, n_informative=10, random_state=0)
    model = KernelLogisticRegression(tol=1e-7).fit(X, y)
    least = KernelLogisticRegression(tol=1e-12).fit(X, y).objective_
    steps, history = 1 + np.arange(model.n_iter_), model.history_
    ax.semilogy(steps, history["objective"] / least - 1, ".-", color=BLUE, label="true excess")
    ax.semilogy(steps, history["gap"] / least, "o", color=ORANGE, label="duality gap, by a pass")
    ax.axhline(model.tol, color="grey", linestyle=":", label="tol")
    ax.set(xlabel="L-BFGS step", ylabel="share of the objective", title="A fit on 5,000 rows")
    ax.legend(frameon=False)


if __name__ == "__main__":
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    draw_shapes(left)
    draw_fit(right)
    figure.savefig(ROOT / "docs/images/method.png", dpi=90)
