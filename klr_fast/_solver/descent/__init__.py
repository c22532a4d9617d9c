"""Minimising the objective within a basis."""
