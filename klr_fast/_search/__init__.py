"""Tuning the penalty and gamma by cross-validation."""
