"""How hard to press storage: a cap on bandwidth, and a deadline for retries."""

import random
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from flashckpt.arguments import checked_amount, optional_amount

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
_LIFT_POLL_SECONDS = 0.5


class Limits(msgspec.Struct):
    upload_limit: float | None = None
    storage_timeout: float = 600.0

    def __post_init__(self) -> None:
        self.upload_limit = optional_amount("upload_limit", self.upload_limit, "bytes a second")
        self.storage_timeout = checked_amount("storage_timeout", self.storage_timeout, "seconds")


class Throttle:
    """Spaces out the writes of several threads. Idle time earns no credit."""

    def __init__(self, bytes_per_second: float | None) -> None:
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._free_at = 0.0
        self.is_lifted: Callable[[], bool] = lambda: False

    def wait_to_send(self, size: int) -> None:
        if self._rate:
            with self._lock:
                self._free_at = turn = max(self._free_at, time.monotonic()) + size / self._rate
            while (pause := turn - time.monotonic()) > 0 and not self.is_lifted():
                time.sleep(min(pause, _LIFT_POLL_SECONDS))


def pauses() -> Iterator[float]:
    """Capped exponential backoff, with jitter so that nodes do not return in step."""
    jitter = random.SystemRandom()  # the global generator belongs to the training script
    pause = _FIRST_PAUSE_SECONDS
    while True:
        yield pause * jitter.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
