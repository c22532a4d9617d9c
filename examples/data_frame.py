"""A data frame with a bool, an age and a salary. The RBF kernel needs them on one scale."""

import matplotlib.pyplot as plt
from example_data import adverts
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from klr_fast import KLR
from klr_fast.plot import plot_probability

X_train, X_test, y_train, y_test = adverts()
models = {
    "linear, unscaled": KLR("linear", C=1),
    "RBF, scaled": make_pipeline(StandardScaler(), KLR()),
}
figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, (name, model) in zip(axes, models.items(), strict=True):
    print(f"{name}: test accuracy {model.fit(X_train, y_train).score(X_test, y_test):.2f}")
    plot_probability(
        model,
        X_test,
        y_test,
        features=("Age", "EstimatedSalary"),
        held={"Male": False},
        class_names=["no purchase", "purchase"],
        ax=ax,
    ).set_title(name)
figure.savefig("data_frame.png", dpi=80)
