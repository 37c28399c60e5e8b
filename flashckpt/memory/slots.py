"""One rank's slots: reserved ahead of need, and reused only when nobody needs what they hold."""

import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flashckpt.errors import SharedMemoryError
from flashckpt.format.parts import round_up
from flashckpt.memory.launch import LaunchFolder, Published
from flashckpt.memory.mapping import HUGE_PAGE
from flashckpt.memory.reclaim import reclaim
from flashckpt.memory.slot import Pinner, Slot
from flashckpt.memory.space import free_bytes, out_of_space

log = logging.getLogger("flashckpt")

# One for the newest step, one for the save in progress, one for an upload.
MOST_SLOTS = 3
_PIN_POLL_SECONDS = 0.05  # another process's unpinning wakes nobody here


class PooledSlot(Slot):
    def __init__(self, folder: LaunchFolder, size: int, *rest: Any) -> None:
        self.name = secrets.token_hex(6)
        self.holds = 0
        self._folder = folder
        self._published: Path | None = None
        super().__init__(folder.path / f"{self.name}.slot", size, *rest)

    def publish(self, published: Published) -> None:
        if self.file.is_deleted():
            raise SharedMemoryError(
                f"{self.path} was deleted during the save. If systemd did that, set RemoveIPC=no."
            )
        self._published = self._folder.publish(published)

    def withdraw(self) -> bool:
        """Unpublish the slot so that it can be overwritten. False while a reader has it pinned."""
        if self._published:
            if not self.file.acquire():
                return False
            self._folder.withdraw(self._published)
            self._published = None
            self.file.release()
        return True

    def discard(self, *, keep_published: bool = False) -> None:
        self.close()
        if not (keep_published and self._published):
            if self._published:
                self._folder.withdraw(self._published)
            self.path.unlink(missing_ok=True)


class SlotPool:
    def __init__(self, folder: LaunchFolder, local_ranks: int) -> None:
        self.pinner: Pinner | None = None
        self._folder = folder
        self._local_ranks = local_ranks
        self._slots: list[PooledSlot] = []
        self._changed = threading.Condition()

    def prepare(self, size: int) -> None:
        """Start reserving what the next save will need, if it fits."""
        with self._changed, suppress(SharedMemoryError, FileNotFoundError):
            while len(self._slots) < 2 or all(slot.holds for slot in self._slots):
                if not self._add(size):
                    return

    def acquire(self, size: int, why_busy: Callable[[], str]) -> PooledSlot:
        """A slot to overwrite, with one hold on it. Waits while all are needed."""
        with self._changed:
            waited = False
            while not (slot := self._reuse(size) or self._add(size)):
                cause = why_busy()  # it raises if waiting has become hopeless
                if not waited:
                    log.warning("save is waiting for a free slot: %s", cause)
                waited = True
                self._changed.wait(_PIN_POLL_SECONDS)
            slot.holds = 1
            return slot

    def hold(self, slot: Any) -> None:
        with self._changed:
            slot.holds += 1

    def release(self, slot: Any) -> None:
        with self._changed:
            slot.holds -= 1
            self._changed.notify_all()

    def close(self, *, keep_published: bool) -> None:
        with self._changed:
            for slot in self._slots:  # all first, since each waits for those before it
                slot.cancel()
            while self._slots:
                self._slots.pop().discard(keep_published=keep_published)

    def _reuse(self, size: int) -> PooledSlot | None:
        for slot in sorted(self._slots, key=lambda slot: not slot.ready.done()):
            if slot.holds == 0 and slot.withdraw():
                if slot.is_usable() and size <= slot.size <= 2 * size + 16 * HUGE_PAGE:
                    return slot
                self._slots.remove(slot)
                slot.discard()
        return None

    def _add(self, size: int) -> PooledSlot | None:
        """A new slot, or None if waiting will bring one."""
        if len(self._slots) == MOST_SLOTS:
            return None
        # A state that has grown once will probably grow again.
        outgrown = any(slot.size < size for slot in self._slots)
        size = round_up(max(1, size + outgrown * size // 32), HUGE_PAGE)
        if not self._fits(size):
            flushing = reclaim(LaunchFolder.all(self._folder.path.parent))
            if not self._fits(size):
                if flushing or len(self._slots) > 1:
                    return None
                raise out_of_space(self._folder.path, size, self._local_ranks)
        earlier = [slot.ready for slot in self._slots]
        self._slots.append(PooledSlot(self._folder, size, self._local_ranks, self.pinner, earlier))
        return self._slots[-1]

    def _fits(self, size: int) -> bool:
        promised = sum(slot.unreserved() for slot in self._slots if not slot.ready.done())
        free = free_bytes(self._folder.path)
        # The first slot is useless without a second. The third is a luxury that must not starve other ranks.
        wanted = (2 * size, size, 2 * size * self._local_ranks - size)[len(self._slots)]
        return wanted <= free - promised
