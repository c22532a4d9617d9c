"""The stored format of an estimator."""

import copy
from typing import Any, Self

from sklearn.base import BaseEstimator

#: The version of what a pickle holds. Raise it with any change to that, and migrate older states
#: in `__setstate__`.
FORMAT_VERSION = 1


class Stored(BaseEstimator):
    """An estimator whose pickles carry a format version, and whose fits replace it whole."""

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_format_version": FORMAT_VERSION}
        # The state holds nothing of scikit-learn's, so a change of its version is no cause to warn.
        state.pop("_sklearn_version", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_format_version", None)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"This model is stored in format {version}, but this klr_fast reads format "
                f"{FORMAT_VERSION}. Upgrade klr_fast."
            )
        self.__dict__.update(state)

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments, given its `locals()`."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _blank(self) -> Self:
        """A copy without the results of any fit. Fitting that leaves this one usable meanwhile."""
        blank = copy.copy(self)
        for name in vars(self):
            if name.endswith("_") and not name.startswith("__"):
                delattr(blank, name)
        return blank
