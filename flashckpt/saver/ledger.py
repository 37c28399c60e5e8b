"""What a saver knows of one launch's progress."""

import logging
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from flashckpt.format.schema import Attempt
from flashckpt.format.snapshots import has_all_ranks
from flashckpt.memory.launch import LaunchFolder
from flashckpt.saver.protocol import Commit, Reply, Settings, Task
from flashckpt.saver.status import LaunchStatus

log = logging.getLogger("flashckpt.saver")


class Staged(NamedTuple):
    attempt: Attempt
    step: int
    persist: bool
    is_whole: bool


class Ledger:
    def __init__(self, folder: LaunchFolder, settings: Settings) -> None:
        self._last_error: str | None = None
        self._lock = threading.Lock()
        self._folder = folder
        self._settings = settings
        self._whole: dict[Attempt, Staged] = {}  # these never change, and are slow to parse with many ranks
        self._persisted: tuple[int, int] | None = None
        self._committed_at = time.monotonic()
        self._upload = (0, 0)
        self._commits = self._errors = self._written = 0

    def staged(self) -> list[Staged]:
        """Newest first."""
        found = list(self._read_staged())
        self._whole = {staged.attempt: staged for staged in found if staged.is_whole}
        return found

    def _read_staged(self) -> Iterator[Staged]:
        for attempt in self._folder.attempts():
            if known := self._whole.get(attempt):
                yield known
            elif snapshot := self._folder.peek(attempt):
                yield Staged(attempt, snapshot.step, snapshot.persist, has_all_ranks(snapshot))

    def newest_whole(self) -> Attempt | None:
        return next((staged.attempt for staged in self.staged() if staged.is_whole), None)

    def at_risk(self) -> list[int]:
        """The steps that storage is owed: the newest whole one, and all that were bound for it."""
        whole = [staged for staged in self.staged() if staged.is_whole or self._is_stored(staged)]
        owed = [staged for staged in whole if staged is whole[0] or staged.persist]
        unmarked = [staged for staged in owed if not self._is_stored(staged)]
        present = self._folder.attempts()  # a snapshot that has just been freed has lost its mark too
        return [staged.step for staged in unmarked if staged.attempt in present]

    def _is_stored(self, staged: Staged) -> bool:
        return self._folder.is_stored(staged.attempt)

    def note_commit(self, generation: int, step: int) -> None:
        """Every local rank reports each commit, and not all in the same order."""
        with self._lock:
            if self._persisted and (generation, step) <= self._persisted:
                return
            self._commits += 1
            self._persisted, self._committed_at = (generation, step), time.monotonic()
        log.info("%s: step %d is committed", self._settings.url, step)

    def note_outcome(self, task: Task, reply: Reply) -> None:
        if reply.gave_way:
            return
        attempt = task.attempt if isinstance(task, Commit) else next(iter(self._folder.attempts()), None)
        if attempt and reply.persisted_step is not None:
            self.note_commit(attempt.generation, reply.persisted_step)
        self._last_error = reply.failure.message if reply.failure else reply.warning
        if self._last_error:
            self._errors += 1
            log.error("%s: %s", self._settings.url, self._last_error)

    def note_news(self, news: Reply) -> None:
        if news.logged:
            self._last_error = news.logged
            log.warning("%s: %s", self._settings.url, news.logged)
        if news.progress:
            if (added := news.progress[0] - self._upload[0]) > 0:
                self._written += added
                self._last_error = None
            self._upload = news.progress

    def status(self) -> LaunchStatus:
        staged, (done, total) = self.staged(), self._upload
        at_risk = bool(self.at_risk() or self._folder.files(".ticket"))
        newest = staged[0].step if staged else None
        stored = (each.step for each in staged if self._is_stored(each))  # all that a successor knows
        persisted = self._persisted[1] if self._persisted else next(stored, None)
        return LaunchStatus(
            directory=self._settings.url,
            launch=self._folder.launch,
            run=self._settings.run,
            trainers=self._folder.live_trainers(),
            staged_step=newest,
            persisted_step=persisted,
            lag_steps=None if newest is None or persisted is None else max(0, newest - persisted),
            lag_seconds=round(time.monotonic() - self._committed_at, 3) if at_risk else 0.0,
            uploaded_bytes=done,
            upload_bytes=total,
            memory_bytes=self._folder.size(),
            durable=not at_risk,
            commits=self._commits,
            errors=self._errors,
            written_bytes=self._written,
            last_error=self._last_error,
        )
