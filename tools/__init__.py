"""Scripts for trying, building and checking klr_fast; they are not part of the package."""
