"""Handwritten digits: a search over C and gamma, and the confusion matrix of its choice."""

import matplotlib.pyplot as plt
from example_data import digits
from sklearn.metrics import ConfusionMatrixDisplay

from klr_fast import KernelLogisticRegressionCV
from klr_fast.plot import plot_cv_results

X_train, X_test, y_train, y_test = digits()
search = KernelLogisticRegressionCV(
    Cs=[0.1, 0.5, 1, 5, 10, 50], gammas=[0.001, 0.005, 0.01, 0.05, 0.1, 0.5], cv=5, verbose=1
).fit(X_train, y_train)
print(f"{search.best_params_}: test accuracy {search.score(X_test, y_test):.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
plot_cv_results(search, ax=left)
ConfusionMatrixDisplay.from_estimator(search, X_test, y_test, colorbar=False, ax=right)
figure.savefig("digits.png", dpi=80)
