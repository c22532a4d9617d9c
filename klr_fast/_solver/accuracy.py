"""The constants on which the result's accuracy rests. Those of the float32 audit are in its file.

Each is derived in its comment, or names a test that exercises it.
"""

# The stopping rule.

#: A score is off by at most sqrt(2 gap K(x, x)), and a probability by a quarter of that. So a gap
#: of this times tol, over the largest K(x, x), bounds every probability's error by sqrt(tol).
GAP_PER_TOL = 8
#: Predictions count as settled once they move less than this times sqrt(tol), which is under a
#: third of the promise (test_probabilities_and_gap). A fit that is only scored, by a mean over many
#: rows, may move ten times as much (test_every_cell_agrees_with_grid_search).
SETTLED_MOVE, SETTLED_MOVE_FOR_SCORING = 0.3, 3
#: A probability near 0 or 1 hides a change of score that new rows nearby would show. So a change of
#: score counts as a move of this share of it: a third of the logistic function's steepest slope
#: (test_new_rows_when_training_probabilities_are_saturated).
SCORE_SHARE = 1 / 12
#: The gap's goal follows the objective only up to this much for each row, since a large C inflates
#: the objective but not the error that a probability may have (test_probabilities_and_gap).
OBJECTIVE_PER_ROW = 20
#: Up to this many basis values a fit goes on to rounding error, which is then nearly free.
#: scikit-learn's checks compare weights with repeated rows to 1e-7 (test_check_estimator).
POLISHED_ENTRIES = 4000
#: If the Hessian outside the pivots has a smaller trace than this, ridge takes the dual point as
#: its coefficients there. Their relative error is at most that trace
#: (test_several_targets_with_weights).
NO_CURVATURE = 1e-3

# Rounding errors in the basis.

#: The least residual diagonal that may become a pivot, by item size. It is well above its own
#: rounding error, which is about the precision times the root of the rank
#: (test_noisy_labels_under_a_smooth_kernel).
LEAST_PIVOT = {4: 3e-4, 8: 1e-13}
#: A pivot far smaller than its rivals magnifies their rounding errors. Candidates stay above this
#: share of the largest among all rows, and pivots above this share of the largest candidate, which
#: bounds the condition number of a batch's factor by 100.
LEAST_PIVOT_SHARE = 1e-4
#: A unit is the kernel's relative error times its largest diagonal. A direction whose squared norm
#: is below the first number of units is negligible beside that error, and is not added. One below
#: the second is mostly cancellation, and has its errors projected out (tools/check_float32.py).
LEAST_DIRECTION_UNITS, CLEANED_UNITS = 10, 1e4
#: Units of rounding that the residual diagonal may hide, by item size. float32 errors grow with the
#: root of the rank. The float64 bound is loose enough for half a unit, and more would force passes
#: on very large fits (test_smooth_problem).
HIDDEN_UNITS = {4: 10, 8: 0.5}
#: New rows may have this many times the training rows' largest residual diagonal
#: (test_new_rows_far_from_a_tight_cloud).
NEW_ROW_RESIDUAL = 1e4
#: The largest error in a kernel's values, as a share of its diagonal, that is treated as rounding.
#: Pivots stay ten times above the error, so a larger one would leave too few of them
#: (test_a_slightly_indefinite_matrix_gets_the_shift_that_the_warning_states).
MOST_NOISE = 1e-3
#: Larger errors than this are not float64's own, so a shift of the diagonal may cure a stall
#: (test_ridge_solves_for_the_matrix_given).
FOREIGN_NOISE = 1e-9
#: A refinement that has not converged is kept only if its gap is below this share of the objective
#: (test_a_refinement_that_diverges_is_taken_back).
REFINED_SHARE = 1e-4
#: The share of ridge's penalty that must be left after a shift of the diagonal is taken from it.
#: The weights grow by its inverse, so this costs under two digits.
LEAST_PENALTY_LEFT = 0.02
#: A column this many times the others' spread leaves them half of an inner product's 16 digits
#: (test_linear_kernel_beside_an_unscaled_column).
UNEVEN_COLUMNS = 1e4
#: The preconditioner of a ridge search loses digits as C times the kernel's trace grows. This
#: leaves it half of them.
MOST_CONDITION = 1e8

# Leaving float32.

#: Rounding moves the scores in proportion to the norm of the dual point. In the worst fit of
#: tools/check_float32.py, a probability would have been off by 1e-3 at a norm of 4,800.
FLOAT32_NORM = 4000
#: The share of the permitted gap that a float32 fit keeps back. The audit widens the gap by a
#: fifth, and adds its other terms to that.
FLOAT32_RESERVE = 0.3
