"""Writing the snapshots of `async_save` as torch files. A successor can repeat all of it."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from flashckpt.errors import CheckpointError, DirectoryMissingError, SharedMemoryError
from flashckpt.format.schema import Attempt
from flashckpt.memory.descriptions import RemovalDescription, StepDescription, Target, TorchFileDescription
from flashckpt.memory.folder import SUPERSEDED, Entry, LaunchFolder
from flashckpt.memory.lifecycle import Action, Obstacle, State
from flashckpt.saver.protocol import Reply
from flashckpt.storage.local import LocalStore
from flashckpt.storage.store import Content, Store, split_location
from flashckpt.storage.torchzip import SIGNATURE, Member, write_archive

_FILLED = "filled"
"""Marks a target whose temporary file is about to be renamed, and so may rightly be gone."""


def version_of(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    return None


def targets_of(folder: LaunchFolder, entry: Entry) -> list[Target]:
    described = (one for one in folder.descriptions(entry) if not isinstance(one, StepDescription))
    return [target for one in described for target in one.targets]


def give_up(folder: LaunchFolder, attempt: Attempt, targets: list[Target]) -> None:
    """This save will never be written, and no removal that waits for it is made."""
    folder.mark(attempt, State.REFUSED)
    for target in targets:
        if target.temporary:
            with suppress(CheckpointError):
                LocalStore(split_location(target.location)[0]).delete([target.temporary])


def _was_written_since(target: Target) -> bool:
    """torch.save opens its file in C++, where nothing can make it wait for an earlier `async_save`."""
    if (now := version_of(target.location)) is None or now == target.found:
        return False
    with suppress(OSError), open(target.location, "rb") as file:
        file.seek(max(0, now[0] - len(SIGNATURE)))
        return file.read(len(SIGNATURE)) != SIGNATURE
    return False


class TorchFiles:
    def __init__(self, folder: LaunchFolder, store_at: Callable[[str], Store]) -> None:
        self._folder = folder
        self._store_at = store_at
        self._warning: str | None = None

    def write(self, attempt: Attempt) -> Reply:
        if not (entry := self._folder.entry(attempt)):
            raise SharedMemoryError(f"the snapshot in {self._folder.path} was deleted before it was written")
        if entry.state is not State.STORED:  # a flush may have come first
            self._store(entry)
        return Reply(warning=self._warning)

    def flush(self) -> Reply:
        """In the order of the calls. One that fails holds up only a removal that depends on it."""
        failed: list[Entry] = []
        errors = []
        is_dead = self._folder.is_dead()
        for entry, verdict in self._folder.verdicts()[::-1]:
            try:
                if verdict.action is Action.STORE and self._store(entry, is_dead=is_dead):
                    self._give_up_replaced(failed, entry)
            except CheckpointError as error:
                is_missing = isinstance(error, DirectoryMissingError)
                self._folder.set_obstacle(entry.attempt, Obstacle.MISSING if is_missing else Obstacle.FAILING)
                failed.append(entry)
                errors.append(error)
        if errors:
            raise errors[0]
        return Reply(warning=self._warning)

    def _give_up_replaced(self, failed: list[Entry], later: Entry) -> None:
        """Trying these again would put an older file over a newer."""
        locations = {target.location for target in targets_of(self._folder, later)} if failed else set()
        for entry in failed:
            targets = targets_of(self._folder, entry)
            if not locations.isdisjoint(target.location for target in targets):
                give_up(self._folder, entry.attempt, targets)

    def _store(self, entry: Entry, *, is_dead: bool = False) -> bool:
        if not (held := self._folder.hold(entry)):
            raise SharedMemoryError(f"the snapshot in {self._folder.path} was deleted before it was written")
        with held:
            description, slot = held.slots[0]
            if isinstance(description, RemovalDescription):
                is_done = self._remove(entry, description)
            else:
                assert isinstance(description, TorchFileDescription)
                if is_done := description.members is not None:
                    self._write_archive(entry, description, slot)
                elif is_dead:
                    self._folder.mark(entry.attempt, State.REFUSED)
        if is_done:
            self._folder.mark(entry.attempt, State.STORED)
            self._folder.mark(entry.attempt, SUPERSEDED)  # nothing is restored from a file's slot
        return is_done

    def _remove(self, entry: Entry, removal: RemovalDescription) -> bool:
        if removal.after:
            if self._folder.mark_path(removal.after, State.REFUSED).exists():
                return True
            if (save := self._folder.entry(removal.after)) and save.state is not State.STORED:
                self._folder.set_obstacle(entry.attempt, save.obstacle)
                return False
        for target in removal.targets:
            folder, name = split_location(target.location)
            self._store_at(folder).delete([name])
        return True

    def _write_archive(self, entry: Entry, description: TorchFileDescription, slot: memoryview) -> None:
        members = [
            Member(name, sum(size for _, size in spans), [slot[at : at + size] for at, size in spans])
            for name, spans in (description.members or {}).items()
        ]
        size = sum(member.size + 256 for member in members)
        content = Content(size, lambda sink: write_archive(sink, members))
        for number, target in enumerate(description.targets):
            folder, name = split_location(target.location)
            if not isinstance(store := self._store_at(folder), LocalStore):
                store.replace(name, content)
            elif target.temporary and store.exists(target.temporary):
                store.replace(
                    name, content, target.temporary, partial(self._final_name, entry, number, target)
                )
            elif str(number) not in entry.marks.get(_FILLED, ()) or not store.exists(name):
                raise DirectoryMissingError(
                    f"the folder of {target.location} was deleted, emptied or unmounted"
                )

    def _final_name(self, entry: Entry, number: int, target: Target) -> str:
        self._folder.mark(entry.attempt, _FILLED, str(number))
        location = target.location
        if _was_written_since(target):
            location += ".overtaken"
            self._warning = (
                f"{target.location} was written by other means after async_save, whose file is {location}"
            )
        return split_location(location)[1]
