"""Exact kernel logistic regression, ridge and SVM for scikit-learn, on compiled kernels."""

from klr_fast import kernels
from klr_fast._estimators.classifiers import KernelLogisticRegression, KernelSVC
from klr_fast._estimators.ridge import KernelRidge
from klr_fast._info import __version__, build_info
from klr_fast._pairwise import kernel_matmul, pairwise_kernels, rbf_kernel
from klr_fast._search.estimators import KernelLogisticRegressionCV, KernelRidgeCV

KLR = KernelLogisticRegression

__all__ = [
    "KLR",
    "KernelLogisticRegression",
    "KernelLogisticRegressionCV",
    "KernelRidge",
    "KernelRidgeCV",
    "KernelSVC",
    "__version__",
    "build_info",
    "kernel_matmul",
    "kernels",
    "pairwise_kernels",
    "rbf_kernel",
]

# Pickles name these by their public place, so that the private modules are free to move.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
