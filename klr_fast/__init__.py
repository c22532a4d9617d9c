"""Exact kernel logistic regression, ridge and SVM for scikit-learn, on compiled kernels."""

from klr_fast import kernels
from klr_fast._info import __version__, build_info
from klr_fast.classification import KernelLogisticRegression, KernelSVC
from klr_fast.pairwise import kernel_matmul, pairwise_kernels, rbf_kernel
from klr_fast.regression import KernelRidge
from klr_fast.search import KernelLogisticRegressionCV, KernelRidgeCV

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
