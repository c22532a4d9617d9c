"""Calling a user's kernel function, scorer or callback from within a computation."""

from collections.abc import Callable
from typing import Any

from klr_fast._primitives import callers_limits


class _CarriedStop(RuntimeError):
    """A StopIteration on its way out, which SciPy's optimiser and any loop would swallow."""


def call_user(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function with the thread limits that its author has set."""
    try:
        with callers_limits():
            return function(*args, **kwargs)
    except StopIteration as stop:
        raise _CarriedStop(f"{function!r} raised StopIteration.") from stop


class UserErrors:
    """A context that hands the caller the very exception that `call_user` met."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, _CarriedStop) and isinstance(error.__cause__, StopIteration):
            raise error.__cause__ from None
