"""The constants that steer speed. No value of theirs can make a result wrong.

Costs are multiply-adds at the rate of a matrix product.
"""

# The route and the precision.

#: With more features than rows and than this, the linear kernel's matrix is the smaller problem.
WIDE_FEATURES = 1000
#: Wide sparse data takes the kernel matrix up to this many rows, since that copes with any C.
FEW_SPARSE_ROWS = 2000
#: Sparse input with more features than this is never made dense, not even a block at a time.
NARROW_FEATURES = 128
#: Up to this many rows, ridge gives every row its coefficient, as scikit-learn does.
DENSE_ROWS = 20_000
#: Smaller problems are too quick for float32 to matter.
FLOAT32_ROWS = 2000
#: Outside this range of C times the largest weight, or below this tol, the audit would nearly
#: always refuse a float32 model.
FLOAT32_C, FLOAT32_TOL = (1e-6, 3000), 5e-7
#: A float32 gap that rises by this factor shows that rounding errors are steering the fit.
DIVERGENCE = 20
#: The most fits that share their passes. More would add memory, and gain nothing further.
MOST_FITS_IN_STEP = 10

# The descent.

#: L-BFGS-B steps in a round, after which the preconditioner is made anew.
ROUND = 10
#: The preconditioner is stale once the loss has changed by this factor, or a prediction has moved
#: this far. Any factor from 1.5 to 2.5 is about as fast.
STALE_LOSS, STALE_MOVE = 2, 0.15
#: A sound preconditioner shrinks the excess far below this share in a round. Otherwise its sample
#: doubles, up to this factor, at which it is as good as all rows.
SLOW_ROUND, MOST_SAMPLE_FACTOR = 0.03, 16
#: The most sweeps' worth of work for the preconditioner's dense block; and the work up to which
#: its sample is made larger than it must be.
MOST_SWEEPS, USUAL_SWEEPS = 40.0, 3.0
#: Work on the preconditioner that is not worth saving.
LEAST_WORK = 3e7
#: Sampled rows for each function. Fewer leave the estimated Hessian's spectrum too wide.
ROWS_PER_FUNCTION = 3
#: A loss with a kink is solved from at most this C upwards, a factor of ten at a time.
EASY_KINK = 100
#: A long fit in a fixed basis starts on every 13th row: a prime, since labels often come in cycles.
STRIDE = 13

# The exact route.

#: Pivots in a batch: wide enough for BLAS, while the serial choice among them stays cheap.
BATCH = 128
#: Up to this many rows, all are candidates for pivots at once.
FEW_ROWS = 320
#: A descent shrinks the excess within the basis at least this far. Less would cost passes.
REDUCTION = 0.01
#: The most descents before the first pass: enough to bring a fit from zero near its optimum.
FIRST_DESCENTS = 4
#: Only below this mean residual diagonal is the bound on the gap tight enough to spare a pass.
SMOOTH_RESIDUAL = 0.01
#: The least number of recent passes from which their rate is judged.
RECENT_PASSES = 5
#: The interpreter's share of a pass and its descent: about a millisecond.
PASS_OVERHEAD = 2e8
#: Sweeps that go with a pass: four iterations, and as much again to update scores and basis.
SWEEPS_PER_PASS = 8
#: More pivots must promise to cut the remaining work to this share, as the cost model is no finer.
WORTHWHILE = 0.9
#: A ridge search takes conjugate gradients on this many rows. With fewer there is little to gain,
#: and with more only the growing basis can do without passes.
GRID_ROWS = range(500, 30_000)
#: A ridge fit that needs more steps than this lacks pivots, which the growing basis would add.
MOST_GRID_STEPS = 400
