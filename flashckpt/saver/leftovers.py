"""What dead jobs left in this node's shared memory, and which of it is still worth having."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from flashckpt.errors import CheckpointError
from flashckpt.format.schema import Attempt
from flashckpt.memory.launch import HeldSnapshot, LaunchFolder
from flashckpt.memory.reclaim import reclaim
from flashckpt.saver.protocol import Settings
from flashckpt.storage import catalog
from flashckpt.storage.backends import open_store
from flashckpt.storage.store import Store, is_local

NOT_STORED = "not stored"


class Leftover(NamedTuple):
    folder: LaunchFolder
    attempt: Attempt
    directory: str
    step: int
    size: int
    reason: str
    """Why it can go, or `NOT_STORED`."""


def busy_launches(root: Path, url: str) -> set[str]:
    """The launches on this node that may yet commit something."""
    return {
        folder.launch
        for folder in LaunchFolder.all(root, url)
        if not folder.is_abandoned() or not all(map(folder.is_stored, folder.attempts()))
    }


def find_leftovers(root: Path, store: Store | None, min_age: float) -> list[Leftover]:
    """Those of one directory, or of all. Only that one's store is contacted, if it is not local."""
    found = []
    for folder in LaunchFolder.all(root, store.url if store else None):
        for attempt in folder.attempts() if folder.is_abandoned() else ():
            with suppress(FileNotFoundError):  # another process has just freed it
                url = msgspec.json.decode(folder.settings_path.read_bytes(), type=Settings).url
                if held := folder.hold(attempt):
                    with held:
                        its_store = store or (open_store(url) if is_local(url) else None)
                        reason = "stored" if folder.is_stored(attempt) else _verdict(held, its_store, min_age)
                        size = sum(map(len, held.parts.values()))
                    found.append(Leftover(folder, attempt, url, held.snapshot.step, size, reason))
    return found


def _verdict(held: HeldSnapshot, store: Store | None, min_age: float) -> str:
    snapshot = held.snapshot
    if not store or snapshot.time > time.time() - min_age:  # an unmounted directory looks deleted
        return NOT_STORED
    with suppress(CheckpointError):
        if not store.exists(held.marker.path):
            return "directory deleted"
        commits = catalog.commits(catalog.recent_files(store, catalog.markers(store)))
        if commits and commits[0].attempt >= snapshot.attempt:
            return "superseded"
    return NOT_STORED


def free_leftovers(root: Path, url: str | None, leftovers: list[Leftover]) -> None:
    going = {(one.folder.path, one.attempt) for one in leftovers if one.reason != NOT_STORED}
    reclaim(LaunchFolder.all(root, url), lambda folder, attempt: (folder.path, attempt) in going)
