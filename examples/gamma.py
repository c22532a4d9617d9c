"""What gamma does: a large one memorises each point, and a small one draws a smooth boundary."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_circles

from klr_fast import KLR
from klr_fast.plot import plot_probability

problems = {
    "ten points": (np.random.default_rng(0).uniform(0, 30, (10, 2)), np.arange(10) % 2),
    "noisy circles": make_circles(200, noise=0.8, random_state=0),
}
figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
for row, (name, (X, y)) in zip(axes, problems.items(), strict=True):
    for ax, gamma in zip(row, [100, 0.05], strict=True):
        model = KLR(gamma=gamma).fit(X, y)
        print(f"{name}, gamma={gamma}: training accuracy {model.score(X, y):.3f}")
        plot_probability(model, X, y, ax=ax).set_title(f"{name}, gamma={gamma}")
figure.savefig("gamma.png", dpi=80)
