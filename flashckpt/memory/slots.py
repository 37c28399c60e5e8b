"""One rank's slots: reserved ahead of need, and reused only when nobody needs what they hold."""

import logging
import os
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from flashckpt._native import Reservation
from flashckpt.cgroup import cores_per_rank
from flashckpt.errors import SharedMemoryError
from flashckpt.format.parts import round_up
from flashckpt.memory.launch import LaunchFolder, Published
from flashckpt.memory.locks import FileLock
from flashckpt.memory.mapping import HUGE_PAGE, address_of, map_memory
from flashckpt.memory.reclaim import reclaim
from flashckpt.memory.space import free_bytes, out_of_space
from flashckpt.threads import in_background

log = logging.getLogger("flashckpt")

# One for the newest step, one for the save in progress, one for an upload.
MOST_SLOTS = 3
_MOST_RESERVING_THREADS = 8
_PIN_POLL_SECONDS = 0.05  # another process's unpinning wakes nobody here

Pinner = Callable[[int, int], Callable[[], None] | None]
"""Registers (address, size) with a device. Returns what undoes that, or None if it is refused."""


class Slot:
    """A mapped file. Touching it before `ready` is done could end in SIGBUS."""

    def __init__(
        self,
        folder: LaunchFolder,
        size: int,
        local_ranks: int,
        pinner: Pinner | None,
        after: list[Future[None]],
    ) -> None:
        """Its memory is reserved once `after` are done, since those slots are needed sooner."""
        self.name = secrets.token_hex(6)
        self.size = size
        self.holds = 0
        self._folder = folder
        self._path = folder.path / f"{self.name}.slot"
        self._published: Path | None = None
        self._unpin: Callable[[], None] | None = None
        self._pin_was_tried = pinner is not None
        self.file = FileLock(self._path, create=True)
        os.ftruncate(self.file.fd, size)
        self.view = map_memory(size, self.file.fd)
        self.address = address_of(self.view)
        self._reservation = Reservation(self.file.fd, self.address, size)
        # Half of the cores are left to training, until that has to wait for the slot.
        self._threads = max(1, min(_MOST_RESERVING_THREADS, cores_per_rank(local_ranks) // 2))
        self.ready = in_background("reserve", lambda: self._reserve(local_ranks, pinner, after))

    def _reserve(self, local_ranks: int, pinner: Pinner | None, after: list[Future[None]]) -> None:
        wait(after)
        if self._reservation.run(self._threads):
            os.ftruncate(self.file.fd, 0)
            raise out_of_space(self._folder.path, self.size, local_ranks)
        if pinner:
            self._unpin = pinner(self.address, self.size)

    def hurry(self) -> bool:
        """Help to reserve the slot, and wait for that. Returns whether it is ready."""
        if not self.ready.done():
            self._reservation.run(self._threads)
        return not self.ready.exception()

    def require(self) -> None:
        """As `hurry`, but a slot that cannot be had is an error."""
        self.hurry()
        self.ready.result()

    def cancel(self) -> None:
        """Reserve no more of a slot that is about to be closed."""
        self._reservation.cancel()

    def pin(self, pinner: Pinner) -> bool:
        """Wait until the slot is ready. Returns whether a device can write to it."""
        self.require()
        if not self._pin_was_tried:  # it was reserved before the state moved to a device
            self._pin_was_tried = True
            self._unpin = pinner(self.address, self.size)
        return self._unpin is not None

    def unreserved(self) -> int:
        return max(0, self.size - os.fstat(self.file.fd).st_blocks * 512)

    def is_usable(self) -> bool:
        return not (self.file.is_deleted() or (self.ready.done() and self.ready.exception()))

    def publish(self, published: Published) -> None:
        if self.file.is_deleted():
            raise SharedMemoryError(
                f"{self._path} was deleted during the save. If systemd did that, set RemoveIPC=no."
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

    def close(self, *, keep_published: bool = False) -> None:
        self.cancel()
        wait([self.ready])
        if self._unpin:
            self._unpin()
        if not (keep_published and self._published):
            if self._published:
                self._folder.withdraw(self._published)
            self._path.unlink(missing_ok=True)
        self.file.close()
        del self.view


class SlotPool:
    def __init__(self, folder: LaunchFolder, local_ranks: int) -> None:
        self.pinner: Pinner | None = None
        self._folder = folder
        self._local_ranks = local_ranks
        self._slots: list[Slot] = []
        self._changed = threading.Condition()

    def prepare(self, size: int) -> None:
        """Start reserving what the next save will need, if it fits."""
        with self._changed, suppress(SharedMemoryError, FileNotFoundError):
            while len(self._slots) < 2 or all(slot.holds for slot in self._slots):
                if not self._add(size):
                    return

    def acquire(self, size: int, why_busy: Callable[[], str]) -> Slot:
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

    def hold(self, slot: Slot) -> None:
        with self._changed:
            slot.holds += 1

    def release(self, slot: Slot) -> None:
        with self._changed:
            slot.holds -= 1
            self._changed.notify_all()

    def close(self, *, keep_published: bool) -> None:
        with self._changed:
            for slot in self._slots:  # all first, since each waits for those before it
                slot.cancel()
            while self._slots:
                self._slots.pop().close(keep_published=keep_published)

    def _reuse(self, size: int) -> Slot | None:
        for slot in sorted(self._slots, key=lambda slot: not slot.ready.done()):
            if slot.holds == 0 and slot.withdraw():
                if slot.is_usable() and size <= slot.size <= 2 * size + 16 * HUGE_PAGE:
                    return slot
                self._slots.remove(slot)
                slot.close()
        return None

    def _add(self, size: int) -> Slot | None:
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
        self._slots.append(Slot(self._folder, size, self._local_ranks, self.pinner, earlier))
        return self._slots[-1]

    def _fits(self, size: int) -> bool:
        promised = sum(slot.unreserved() for slot in self._slots if not slot.ready.done())
        free = free_bytes(self._folder.path)
        # The first slot is useless without a second. The third is a luxury that must not starve other ranks.
        wanted = (2 * size, size, 2 * size * self._local_ranks - size)[len(self._slots)]
        return wanted <= free - promised
