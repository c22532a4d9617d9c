"""Solves a `Problem`. Start at `solve.py`; docs/method.md has the mathematics.

- `plan` chooses the route, the precision and what is stored.
- `basis` holds orthonormal functions by their values on the rows.
- `descent` minimises within a basis, and applies the stopping rule.
- `routes` puts those together.

`accuracy.py` has the constants that guard the result, and `tuning.py` those that affect only speed.
"""
