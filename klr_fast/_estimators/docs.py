"""The parts of the estimators' docstrings that they share."""

import inspect
from typing import TypeVar

T = TypeVar("T", bound=type)

_SHARED = {
    "kernel": """kernel : str, kernel object or callable, default=<kernel>
        "rbf", "laplacian", "matern", "linear", "poly" or "sobolev", or an object of
        `klr_fast.kernels`, which are compiled; "cosine", "chi2" or "precomputed"; one of
        scikit-learn's kernel functions, which stands for its name, or of its Gaussian-process
        kernels; or a function of your own.""",
    "gamma": """gamma : float, array-like, "scale", "auto" or None, default=<gamma>
        The kernel's coefficient. "scale" is ``1 / (n_features * X.var())`` with the variance
        weighted by ``sample_weight``; "auto" and None are ``1 / n_features`` (None is 1 for chi2).
        The rbf, laplacian, matern and poly kernels also take one value for each feature. A kernel
        object takes it for those of its parts whose own gamma is None.""",
    "kernel_params": """degree : int, default=3
        Degree of the polynomial kernel.
    coef0 : float, default=<coef0>
        Constant of the polynomial kernel.
    kernel_params : dict, default=None
        Keyword arguments for a function. For a named kernel, any of its parameters, such as
        ``{"nu": 2.5}`` for Matern; they take precedence over those above. A kernel object has
        its own parameters, and takes neither these nor ``degree`` and ``coef0``.
    fit_intercept : bool, default=<fit_intercept>
        Whether to add an unpenalised constant to each score.""",
    "class_weight": """class_weight : dict or "balanced", default=None
        A factor on the weights of each class. "balanced" gives all classes the same total.""",
    "solver": """n_components : int or array-like of shape (n_landmarks, n_features), default=None
        None solves the exact problem. Otherwise the model is restricted to landmarks: at most this
        many, chosen by pivoted Cholesky, or these.
    max_memory : int or str, default=None
        Bytes, or text such as "2GB", that fit and predict may allocate beyond their input and
        result. None is half of the free memory, divided among parallel fits.
    tol : float, default=<tol>
        The largest duality gap to accept, as a share of the objective.
    max_iter : int, default=<max_iter>
        The most L-BFGS steps to take, for each value of the penalty; -1 sets no limit.
    random_state : int, RandomState or None, default=0
        Seeds the choice of pivots. An exact fit depends on it only within its tolerance.
    verbose : int, default=0
        If positive, show a progress bar.""",
    "warm_start": """warm_start : bool, default=False
        Whether to start from the previous fit. The optimum is the same either way.""",
    "fitted": """X_fit_ : {ndarray, sparse array} of shape (n_centres, n_features)
        The points at which the model's kernel columns are centred: training rows, or landmarks.
        For a precomputed kernel, one column with their positions among the training rows. An exact
        linear classifier may hold the rows of ``coef_`` here instead.
    support_ : ndarray of shape (n_centres,) or (0,)
        The centres' positions among the training rows; empty if they are not training rows.
    gamma_ : float, ndarray, dict or None
        The gamma used, if the kernel has one. For a sum, product or multiple, a dict of its parts'
        gammas, with the keys of its ``set_params``.
    n_iter_ : int
        L-BFGS steps taken; with an alpha for each target, the most that any of them took.
    fit_info_ : dict
        What the fit did: its "status", "route", "precision", "kernel_products", "planned_memory"
        in bytes, and the "diagonal_shift" that an inexact kernel matrix needed.
    objective_ : float
        The objective's value at the model.
    dual_gap_ : float
        A bound on how far ``objective_`` is above its minimum.
    history_ : dict of ndarray of shape (n_iter_,)
        By iteration: "objective", "gap" (NaN where not computed), "time" in seconds, the mean
        "train_loss" and, for classifiers, "train_accuracy"; with ``X_val``, the same for "val".
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all text.""",
    "classifier_fitted": """classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    class_weight_ : ndarray of shape (n_classes,)
        The factors that ``class_weight`` gave.
    dual_coef_ : ndarray of shape (n_scores, n_centres)
        The scores are ``K(X, X_fit_) @ dual_coef_.T + intercept_``; two classes have one score.
    intercept_ : ndarray of shape (n_scores,)
        The scores' constants.
    coef_ : ndarray of shape (n_scores, n_features)
        The features' weights, for the linear kernel only.""",
    "ridge_fitted": """dual_coef_ : ndarray of shape (n_centres,) or (n_centres, n_targets)
        Predictions are ``K(X, X_fit_) @ dual_coef_ + intercept_``. An exact fit has a centre for
        each training row.
    intercept_ : float or ndarray of shape (n_targets,)
        Zero unless ``fit_intercept`` is set.
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The features' weights, for the linear kernel only.""",
    "search": """gammas : array-like or None, default=None
        Values of gamma, which may include "scale". None searches for the range. A kernel object
        takes them for those of its parts whose own gamma is None.
    cv : int, splitter or iterable, default=None
        As in ``GridSearchCV``; None is five folds, stratified for a classifier.
    scoring : str or callable, default=None
        As in ``GridSearchCV``; None is negative log-loss for a classifier, else R^2.
    n_jobs : int, default=None
        joblib workers. One process already uses every core, and shares the most work.""",
    "search_fitted": """best_params_ : dict
        The parameters chosen.
    best_score_ : float
        Their mean score on the held-out folds. Higher is better.
    best_index_ : int
        Their position in ``cv_results_``.
    best_estimator_ : estimator
        The plain estimator, refitted with them. The attributes below are its own.
    cv_results_ : dict
        Every candidate tried, with the keys of ``GridSearchCV``.
    n_splits_ : int
        The number of folds.""",
}


def with_shared_docs(cls: T) -> T:
    """Fill in the {names} in a class's docstring, with the <defaults> of its constructor."""
    if cls.__doc__:
        # From Python 3.13 the compiler strips a docstring's indentation.
        stripped = "\n    Parameters\n" not in cls.__doc__
        for name, text in _SHARED.items():
            text = text.replace("\n    ", "\n") if stripped else text
            cls.__doc__ = cls.__doc__.replace(f"{{{name}}}", text)
        for name, parameter in inspect.signature(cls).parameters.items():
            default = repr(parameter.default).replace("'", '"')
            cls.__doc__ = cls.__doc__.replace(f"<{name}>", default)
    return cls
