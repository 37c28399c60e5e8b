"""Which saves go to storage. One rank's wish is enough, so the ranks need not agree."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from flashckpt.arguments import optional_amount, optional_count
from flashckpt.errors import UsageError, listed
from flashckpt.storage.retention import Retention, Scores, score_of

log = logging.getLogger("flashckpt")


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float | None]:
    try:
        numbers: dict[str, float | None] = {name: float(value) for name, value in (metrics or {}).items()}
        if all(name.isprintable() for name in numbers):
            return numbers
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    raise UsageError(f"metrics must be a dict from names to numbers, not {metrics!r}")


class Schedule:
    def __init__(
        self,
        persist_every: int | None,
        persist_seconds: float | None = None,
        retention: Retention = Retention(),  # noqa: B008
    ) -> None:
        self._seconds = optional_amount("persist_seconds", persist_seconds, "seconds")
        self._every = optional_count("persist_every", persist_every) or (None if self._seconds else 1)
        self._retention = retention
        self._last_step: int | None = None
        self._last_time = time.monotonic()
        self._scores: Scores = {}
        self._has_warned = False

    def begin(self, rank: int, stored: Scores) -> None:
        self._scores = dict(stored)
        if rank:  # clocks drift apart, and each rank's would ask for a save of its own
            self._seconds = None

    def resume_from(self, step: int | None) -> None:
        self._last_step = step

    def should_persist(
        self, step: int, asked: bool | None, metrics: Mapping[str, float | None] | None = None
    ) -> bool:
        is_due = self._is_due(step)
        if asked is not False:  # a save held back by hand leaves the next one due
            self._last_step = step
        if persist := self._is_best(step, metrics or {}) or (is_due if asked is None else bool(asked)):
            self._last_time = time.monotonic()
        return persist

    def _is_due(self, step: int) -> bool:
        """The first save at or past each multiple of `persist_every`, or after `persist_seconds`."""
        if self._seconds and time.monotonic() - self._last_time >= self._seconds:
            return True
        every = self._every
        return every is not None and (step % every == 0 or step // every > (self._last_step or 0) // every)

    def _is_best(self, step: int, metrics: Mapping[str, float | None]) -> bool:
        if not (metric := self._retention.best_metric):
            return False
        if metrics and metric not in metrics and not self._scores and not self._has_warned:
            self._has_warned = True
            log.warning("no step has had best_metric %r yet; step %d has %s", metric, step, listed(metrics))
        # After going back, the steps ahead may be replaced, so theirs is no mark to beat.
        self._scores = {earlier: score for earlier, score in self._scores.items() if earlier < step}
        if (score := score_of(metrics, metric)) is not None:
            self._scores[step] = score
        self._scores = {best: self._scores[best] for best in self._retention.best(self._scores)}
        return step in self._scores
