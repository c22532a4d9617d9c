"""The estimators: they validate, wire a kernel and a loss to the solver, and store the result."""
