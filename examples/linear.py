"""With the linear kernel, the model is ordinary logistic or softmax regression."""

import matplotlib.pyplot as plt
from example_data import fruit
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

from klr_fast import KLR
from klr_fast.plot import plot_probability

iris = load_iris(as_frame=True)
problems = {"logistic": fruit(), "softmax": (iris.data.iloc[:, :2], iris.target_names[iris.target])}
figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, (name, (X, y)) in zip(axes, problems.items(), strict=True):
    model = KLR("linear", C=1).fit(X, y)
    theirs = LogisticRegression(C=1, solver="newton-cg", tol=1e-10).fit(X, y)
    print(f"{name}: coef_ {model.coef_.round(4).tolist()}, intercept_ {model.intercept_.round(2)}")
    print(f"  coef_ is within {abs(model.coef_ - theirs.coef_).max():.0e} of LogisticRegression's")
    plot_probability(model, X, y, ax=ax).set_title(name)
figure.savefig("linear.png", dpi=80)
