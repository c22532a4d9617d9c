"""scikit-learn's own tests of ridge, SVC and logistic regression, run against our classes.

Each case passes, does not apply, or shows a difference that docs/migrating.md has a row for. The
lists below were recorded for one version. With any other, whose tests may have been added, renamed
or changed, a failure is only reported, and the floors on the number of passes are what must hold.
"""

import importlib.util
import re
from functools import cache

import pytest
import sklearn
from pages import section, tables
from suites import MODULES, SOLVERS, NotApplicable, Suite

RECORDED = "1.9.1"
IS_RECORDED = sklearn.__version__ == RECORDED
#: The fewest passes in each suite: with the recorded version, and with any other.
FLOORS = {"ridge": (9, 7), "svm": (10, 7), "logistic": (33, 22)}

NOT_APPLICABLE = {
    "It needs their private attributes or functions.": [
        "test_tweak_params",
        "test_gamma_scale",
        "test_svc_raises_error_internal_representation",
        "test_consistency_path",
        "test_logistic_cv_multinomial_score",
        "test_logreg_predict_proba_multinomial",
        "test_get_default_scorer",
    ],
    "It tests one of their deprecation warnings.": [
        "test_probability_raises_futurewarning",
        "test_svc_nusvc_probA_probB_deprecated",
        "test_penalty_deprecated",
        "test_logisticregressioncv_warns_with_use_legacy_attributes",
        "test_l1_ratio_None_deprecated",
        "test_logisticregression_warns_with_n_jobs",
        "test_lr_scoring_warns",
    ],
    # With one solver, those that compare solvers would pass and show nothing.
    SOLVERS: [
        "test_check_solver_option",
        "test_liblinear_dual_random_state",
        "test_logistic_regression_solvers",
        "test_saga_vs_liblinear",
        "test_logisticregression_liblinear_sample_weight",
        "test_liblinear_with_large_values",
        "test_liblinear_multiclass_raises",
        "test_newton_cholesky_fallback_to_lbfgs",
        "test_logistic_regression_callback_support_warning",
    ],
}

SVC = "SVC to KernelSVC"
LOGISTIC = "LogisticRegression to KernelLogisticRegression"
CV = "LogisticRegressionCV to KernelLogisticRegressionCV"
OTHER = "Other differences"
NEGATIVE, WORDS = "Negative values", "Regex pattern did not match"

#: For a row of the page, given by its section and its first cell: the tests that show the
#: difference, each with a pattern for its error, so that no other failure can hide behind it.
DIFFERENCES = {
    (SVC, "C"): {
        "test_weight": "Arrays are not almost equal",
        "test_svm_with_infinite_C": "large finite C",
        "test_negative_weights_svc_leave_two_labels-sample_weight1-SVC": "Not equal to tolerance",
    },
    (SVC, "probability"): {"test_hasattr_predict_proba": "^AssertionError"},
    (SVC, "decision_function_shape"): {
        "test_decision_function": "argument 'decision_function_shape'",
        "test_decision_function_shape": "argument 'decision_function_shape'",
        "test_svc_invalid_break_ties_param": "argument 'decision_function_shape'",
    },
    (SVC, "break_ties"): {"test_svc_ovr_tie_breaking": "argument 'break_ties'"},
    (SVC, "dual_coef_"): {
        "test_libsvm_parameters": "Arrays are not equal",
        "test_precomputed": "Arrays are not equal",
        "test_svc_clone_with_callable_kernel": "shapes .* mismatch",
    },
    (SVC, "n_iter_"): {"test_n_iter_libsvm": "^AssertionError"},
    (LOGISTIC, "C"): {
        "test_c_inf_no_warning": "large finite C",
        "test_logistic_regression_solvers_multiclass_unpenalized": "large finite C",
    },
    (LOGISTIC, "penalty"): {"test_penalty_none": "argument 'penalty'"},
    (LOGISTIC, "coef_"): {"test_dtype_match": "^AssertionError"},
    (LOGISTIC, "n_iter_"): {"test_n_iter": "no attribute 'shape'"},
    (CV, "refit"): {
        "test_logistic_cv_refit_false_non_elasticnet": "argument 'refit'",
        "test_LogisticRegressionCV_no_refit": "argument 'refit'",
    },
    (CV, "Cs_"): {
        "test_logistic_cv": "no attribute 'Cs_'",
        "test_LogisticRegressionCV_on_folds": "no attribute 'Cs_'",
    },
    (CV, "scores_"): {
        "test_logistic_regression_sample_weights-lbfgs-cv": "no attribute 'scores_'",
        "test_lr_cv_scores_differ_when_sample_weight_is_requested": "no attribute 'scores_'",
        "test_lr_cv_scores_without_enabling_metadata_routing": "no attribute 'scores_'",
    },
    (CV, "coefs_paths_"): {
        "test_multinomial_cv_iris": "no attribute 'coefs_paths_'",
        "test_logistic_cv_folds_with_classes_missing": "no attribute 'coefs_paths_'",
    },
    (OTHER, "Negative weights"): {
        "test_negative_sample_weights_mask_all_samples-sample_weight1-SVC": NEGATIVE,
        "test_negative_weights_svc_leave_just_one_label": NEGATIVE,
        "test_negative_weights_svc_leave_two_labels-sample_weight0-SVC": NEGATIVE,
        "test_negative_weight_equal_coeffs-sample_weight0-SVC": NEGATIVE,
    },
    (OTHER, "Sparse input"): {
        "test_bad_input": "DID NOT RAISE",
        "test_sparse_precomputed": "DID NOT RAISE",
    },
    # Their string kernel is right only when both blocks are the same rows.
    (OTHER, "Calls of a kernel function"): {
        "test_custom_kernel_not_array_input": "Not equal to tolerance|^IndexError|semi-definite",
    },
    (OTHER, "Messages"): {
        "test_negative_sample_weights_mask_all_samples-sample_weight0-SVC": WORDS,
        "test_svc_nonfinite_params": WORDS,
        "test_unfitted": WORDS,
        "test_libsvm_convergence_warnings": "ConvergenceWarning.*max_iter",
        "test_max_iter": "ConvergenceWarning.*max_iter",
    },
    (OTHER, "Writing into coef_"): {"test_immutable_coef_property": "broadcast"},
    (OTHER, "sparsify, densify"): {"test_sparsify": "no attribute 'sparsify'"},
    (OTHER, "set_callbacks"): {
        "test_logistic_regression_callback_support": "no attribute 'set_callbacks'",
        "test_logistic_regression_callback_fitted_estimator": "no attribute 'set_callbacks'",
    },
    (OTHER, "Metadata for a search"): {
        "test_passing_params_without_enabling_metadata_routing": "argument 'extra_param'",
    },
}

#: These set a low max_iter and leave its warning alone. In any other, that warning is an error.
MAY_STOP_EARLY = {"test_consistent_decision_function"}

REASONS = {name: reason for reason, names in NOT_APPLICABLE.items() for name in names}
KNOWN = {key: (row, error) for row, tests in DIFFERENCES.items() for key, error in tests.items()}


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


if not all(map(is_installed, MODULES.values())):
    pytest.skip("this scikit-learn was installed without its tests", allow_module_level=True)

ALL_CASES = [case for name in MODULES for case in Suite(name).cases()]
CASES = [case for case in ALL_CASES if not (REASONS.get(case.name) or case.reason_to_leave_out())]


def keys(case):
    """The names that the lists may know a case by: its own, and its test's."""
    return f"{case.name}-{case.label}", case.name


@cache
def outcome(case):
    return case.run(case.name in MAY_STOP_EARLY)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_their_case(case):
    error = outcome(case)
    if isinstance(error, NotApplicable):
        pytest.skip(str(error))
    row, pattern = next((KNOWN[key] for key in keys(case) if key in KNOWN), (None, None))
    if error is None:
        assert not (row and IS_RECORDED), f"It passes now. Update DIFFERENCES and the row {row}."
    elif row and re.search(pattern, f"{type(error).__name__}: {error}", re.DOTALL):
        pytest.xfail(": ".join(row))
    elif IS_RECORDED:
        raise error
    else:
        pytest.xfail(f"not recorded for scikit-learn {sklearn.__version__}: {error!r:.100}")


@pytest.mark.parametrize("suite", MODULES)
@pytest.mark.slow
def test_enough_cases_pass(suite):
    n_passed = sum(outcome(case) is None for case in CASES if case.suite.name == suite)
    assert n_passed >= FLOORS[suite][0 if IS_RECORDED else 1]


@pytest.mark.parametrize(("title", "subject"), DIFFERENCES)
def test_every_difference_has_its_row(title, subject):
    rows = [row for table in tables(section("docs/migrating.md", title)) for row in table]
    assert subject in [next(iter(row.values())) for row in rows]


@pytest.mark.skipif(not IS_RECORDED, reason=f"the lists are those of scikit-learn {RECORDED}")
@pytest.mark.slow
def test_the_lists_name_only_tests_that_exist():
    assert REASONS.keys() <= {case.name for case in ALL_CASES}
    applicable = [case for case in CASES if not isinstance(outcome(case), NotApplicable)]
    assert KNOWN.keys() | MAY_STOP_EARLY <= {key for case in applicable for key in keys(case)}
