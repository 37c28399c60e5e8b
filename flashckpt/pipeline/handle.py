"""What `save` returns, and what `on_commit` is given."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from flashckpt.capture.capturer import Capture
from flashckpt.errors import UsageError
from flashckpt.signals import wait_for

T = TypeVar("T")


class HelpedFuture(Future[T]):
    """A thread that waits for this has a core to spare, so it helps, unless it has a timeout to keep."""

    def __init__(self, capture: Capture | None) -> None:
        super().__init__()
        self._process = os.getpid()
        self._hurry: Callable[[], None] | None = capture.hurry if capture else None
        self.set_running_or_notify_cancel()  # a save cannot be cancelled
        self.add_done_callback(_forget)

    def result(self, timeout: float | None = None) -> T:
        if timeout is None and os.getpid() == self._process and (hurry := self._hurry):
            hurry()
        self._wait(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    def _wait(self, timeout: float | None) -> None:
        if os.getpid() != self._process and not self.done():
            raise UsageError("a forked child cannot wait for its parent's save")
        if not wait_for([self], timeout):
            raise TimeoutError


def _forget(future: Any) -> None:
    future._hurry = None  # a handle that is kept must not keep its slot mapped


class SaveHandle:
    """The progress of one save."""

    def __init__(self, step: int, capture: Capture | None) -> None:
        self.step = step
        self.deferred_bytes = capture.deferred_bytes if capture else 0
        """How much was left to copy in the background when `save` returned."""
        self.stall_seconds = 0.0
        """How long `save` took."""
        self.staged: Future[None] = HelpedFuture(capture)
        """Done when this rank's share is in shared memory."""
        self.persisted: Future[bool] = HelpedFuture(capture)
        """True once the whole step is committed, False for a memory-only save."""


@dataclass(frozen=True)
class Committed:
    """What `on_commit` is given."""

    step: int
    path: str
    """The step's folder, which `flashckpt.read` takes."""
    metrics: dict[str, float | None]


OnCommit = Callable[[Committed], object] | None
