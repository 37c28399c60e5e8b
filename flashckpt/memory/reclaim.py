"""What dead launches have left in shared memory, and the one way to take it from them."""

import logging
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from flashckpt.memory.folder import NO_SLOT, Entry, LaunchFolder, allocated
from flashckpt.memory.lifecycle import Action, Verdict, Worth
from flashckpt.memory.locks import FileLock
from flashckpt.memory.space import tmpfs_free

log = logging.getLogger("flashckpt")

_ROOM_FOR_RECORDS = 1 << 20


class Leftover(NamedTuple):
    folder: LaunchFolder
    entry: Entry | None
    """None for a slot that holds nothing."""
    verdict: Verdict
    slots: list[Path]

    @property
    def size(self) -> int:
        return sum(map(allocated, self.slots))

    @property
    def label(self) -> str:
        destination = self.folder.destination()
        if not self.entry or not destination:
            return "spare memory"
        return f"step {self.entry.step} of {destination.url}" if destination.url else "a file of async_save"

    def free(self, *, force: bool = False) -> bool:
        """False if a saver or a reader is using it. With `force` it goes once they let go of it."""
        with ExitStack() as locks:
            for slot in self.slots:
                with suppress(FileNotFoundError):
                    if not locks.enter_context(FileLock(slot)).acquire() and not force:
                        return False
            if self.entry:
                self.folder.withdraw(self.entry.slots, self.entry.attempt)
            for slot in self.slots:
                slot.unlink(missing_ok=True)
        return True

    def move(self, slot: Path, new_path: Path) -> bool:
        """Hand one of its slots, with the memory in it, to a live launch."""
        with suppress(FileNotFoundError), FileLock(slot) as lock:
            if lock.acquire():
                self.folder.withdraw([slot.stem])
                slot.rename(new_path)
                return True
        return False


def leftovers(folders: Iterable[LaunchFolder]) -> list[Leftover]:
    """Of those that are dead. What is worth least comes first, and of equals the oldest."""
    found = []
    for folder in filter(LaunchFolder.is_dead, folders):
        spare = set(folder.files(".slot"))
        for entry, verdict in folder.verdicts():
            slots = [folder.slot_path(slot) for slot in entry.slots if slot != NO_SLOT]
            found.append(Leftover(folder, entry, verdict, slots))
            spare -= set(slots)
        found += [Leftover(folder, None, Verdict(Action.FREE, Worth.NOTHING), [slot]) for slot in spare]
    return sorted(found, key=lambda one: (one.verdict.worth, [one.entry.attempt] if one.entry else []))


def remove_if_empty(folder: LaunchFolder) -> None:
    if folder.is_dead() and not folder.entries() and not folder.files(".slot"):
        shutil.rmtree(folder.path, ignore_errors=True)


def reclaim(folders: Iterable[LaunchFolder], up_to: Worth) -> None:
    folders = list(folders)
    for leftover in leftovers(folders):
        if leftover.verdict.worth <= up_to:
            leftover.free()
    for folder in folders:
        remove_if_empty(folder)


def make_room_for_records(root: Path) -> None:
    """A launch cannot even begin in a full tmpfs."""
    for leftover in leftovers(LaunchFolder.all(root)) if tmpfs_free(root) < _ROOM_FOR_RECORDS else ():
        if leftover.verdict.worth <= Worth.QUICK_RESTART and tmpfs_free(root) < _ROOM_FOR_RECORDS:
            leftover.free()
