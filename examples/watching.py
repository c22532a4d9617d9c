"""Watching a fit: a progress bar, training curves, contours, an animation and a warm start."""

import matplotlib.pyplot as plt
from example_data import penguins

from klr_fast import KLR
from klr_fast.plot import animate_fit, plot_history, plot_probability

X_train, X_test, y_train, y_test = penguins()
model = KLR(gamma=0.1, warm_start=True, verbose=1)
model.fit(X_train, y_train, X_val=X_test, y_val=y_test)
print(f"test accuracy {model.score(X_test, y_test):.3f} after {model.n_iter_} iterations")

figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
plot_history(model, "loss", ax=axes[0])
plot_history(model, "accuracy", ax=axes[1])
plot_probability(model, X_test, y_test, target="Chinstrap", ax=axes[2])
figure.savefig("watching.png", dpi=80)

animate_fit(KLR(gamma=0.1), X_train, y_train, "watching.gif", target="Chinstrap", max_frames=8)

model.set_params(C=12).fit(X_train, y_train)
print(f"a warm start at C=12 took {model.n_iter_} iterations")
