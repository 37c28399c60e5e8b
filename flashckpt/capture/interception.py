"""Seeing the few methods of torch that get past a guard. Each is wrapped once a guard needs that."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any


@cache
def call_before(owner: type, name: str, before: Callable[..., None]) -> None:
    """From now on, `before` gets the method's arguments first."""
    method = getattr(owner, name)

    @wraps(method)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        before(*args, *kwargs.values())
        return method(*args, **kwargs)

    setattr(owner, name, intercepted)
