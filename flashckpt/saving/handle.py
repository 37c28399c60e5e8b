"""What `save` returns."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class _HelpedFuture(Future[T]):
    """A thread that waits for this has a core to spare, so it helps, unless it has a timeout to keep."""

    def __init__(self, hurry: Callable[[], None]) -> None:
        super().__init__()
        self._hurry: Callable[[], None] | None = hurry
        self.set_running_or_notify_cancel()  # a save cannot be cancelled
        self.add_done_callback(_forget)

    def result(self, timeout: float | None = None) -> T:
        if timeout is None and (hurry := self._hurry):
            hurry()
        return super().result(timeout)


def _forget(future: Any) -> None:
    future._hurry = None  # a handle that is kept must not keep its slot mapped


class SaveHandle:
    """The progress of one save."""

    def __init__(self, step: int, deferred_bytes: int, hurry: Callable[[], None]) -> None:
        self.step = step
        self.deferred_bytes = deferred_bytes
        """How much was left to copy in the background when `save` returned."""
        self.stall_seconds = 0.0
        """How long `save` took."""
        self.staged: Future[None] = _HelpedFuture(hurry)
        """Done when this rank's share is in shared memory."""
        self.persisted: Future[bool] = _HelpedFuture(hurry)
        """True once the whole step is committed, False for a memory-only save."""
