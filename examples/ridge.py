"""Kernel ridge regression, tuned by cross-validation, with the RBF and Sobolev kernels."""

import matplotlib.pyplot as plt
import numpy as np
from example_data import motorcycle
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split

from klr_fast import KernelRidgeCV
from klr_fast.plot import plot_cv_results, plot_regression

# The Sobolev kernel takes features in [0, 1], as these times are.
X_train, X_test, y_train, y_test = train_test_split(*motorcycle(), test_size=0.2, random_state=42)
alphas = np.logspace(-4, 1, 11)
rbf = KernelRidgeCV(alphas, gammas=np.logspace(0, 3, 13), fit_intercept=False).fit(X_train, y_train)
sobolev = KernelRidgeCV(alphas, kernel="sobolev", fit_intercept=False).fit(X_train, y_train)
for model in (rbf, sobolev):
    print(f"{model.kernel}: test RMSE {root_mean_squared_error(y_test, model.predict(X_test)):.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
plot_regression(rbf, X_train, y_train, label="RBF", ax=left)
plot_regression(sobolev, X_train, label="Sobolev", ax=left)
plot_cv_results(rbf, ax=right)
figure.savefig("ridge.png", dpi=80)
