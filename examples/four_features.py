"""A model of four features, seen two at a time with the others held."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_iris

from klr_fast import KLR
from klr_fast.plot import plot_decision_regions, plot_probability

iris = load_iris(as_frame=True)
X, y = iris.data, iris.target_names[iris.target]
model = KLR().fit(X, y)
print(f"training accuracy {model.score(X, y):.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
plot_decision_regions(
    model,
    X,
    y,
    features=("petal length (cm)", "petal width (cm)"),
    held={"sepal length (cm)": 6, "sepal width (cm)": 3},
    ax=left,
).set_title("sepals held at 6 x 3 cm")
plot_probability(model, X, y, features=(0, 2), ax=right).set_title("widths held at their medians")
figure.savefig("four_features.png", dpi=80)
