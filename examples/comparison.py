"""A Gaussian SVM against k-nearest neighbours and linear logistic regression."""

import matplotlib.pyplot as plt
from sklearn.datasets import make_moons
from sklearn.neighbors import KNeighborsClassifier

from klr_fast import KLR, KernelSVC
from klr_fast.plot import plot_decision_regions

X, y = make_moons(200, noise=0.2, random_state=0)
X_test, y_test = make_moons(1000, noise=0.2, random_state=1)
models = {
    "Gaussian SVM": KernelSVC(gamma=2),
    "5 nearest neighbours": KNeighborsClassifier(),
    "linear logistic regression": KLR("linear"),
}
figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
for ax, (name, model) in zip(axes, models.items(), strict=True):
    print(f"{name}: test accuracy {model.fit(X, y).score(X_test, y_test):.3f}")
    plot_decision_regions(model, X, y, ax=ax).set_title(name)
figure.savefig("comparison.png", dpi=80)
