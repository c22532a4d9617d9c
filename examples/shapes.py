"""Moons, circles and blobs, with scikit-learn's own kernel function as the kernel."""

import matplotlib.pyplot as plt
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics.pairwise import rbf_kernel

from klr_fast import KLR
from klr_fast.plot import plot_decision_regions

problems = {
    "moons": (make_moons(200, noise=0.1, random_state=0), 1.8),
    "circles": (make_circles(200, noise=0.05, random_state=0), 1.8),
    "blobs": (make_blobs(200, centers=2, cluster_std=3, random_state=42), 2.45),
}
figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
for ax, (name, ((X, y), gamma)) in zip(axes, problems.items(), strict=True):
    model = KLR(rbf_kernel, gamma=gamma).fit(X, y)
    print(f"{name}: training accuracy {model.score(X, y):.3f}")
    plot_decision_regions(model, X, y, ax=ax).set_title(f"{name}, gamma={gamma}")
figure.savefig("shapes.png", dpi=80)
