"""The choices that are made before a fit starts."""
