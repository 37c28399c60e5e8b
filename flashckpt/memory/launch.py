"""One launch's folder in shared memory. It holds all that a saver needs to carry on.

settings.json             where the snapshots go
RANK.lease                locked for as long as that trainer lives
NAME.slot                 parts, byte for byte as they will be stored
ATTEMPT.NAME.published    that slot holds these parts of this attempt
ATTEMPT.stored            storage has this attempt, or a later one
ATTEMPT.journal           what the saver has written of it
NUMBER.NAME.ticket        that slot holds a file of `async_save` that is still to be written
unlimited                 the job is stopping, so uploads ignore their bandwidth cap
"""

import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from flashckpt.format.checksums import content_id
from flashckpt.format.files import LaunchMarker
from flashckpt.format.schema import Attempt, Part, Snapshot, encode_json
from flashckpt.format.snapshots import merge
from flashckpt.memory.locks import FileLock, is_locked
from flashckpt.memory.mapping import map_memory
from flashckpt.memory.root import write_atomically

LAYOUT_VERSION = 1
"""Part of every folder's name, so that releases that lay memory out differently ignore each other."""


class Published(msgspec.Struct):
    marker: LaunchMarker
    node: int
    shared: bool
    """Whether all nodes see one directory."""
    slot: str
    parts: list[tuple[Part, int]]
    """Each part with its offset in the slot."""
    snapshot: Snapshot


class HeldSnapshot:
    """What this node holds of one attempt. Its slots are not reused until this is closed."""

    def __init__(self, first: Published, snapshot: Snapshot) -> None:
        self.marker = first.marker
        self.node = first.node
        self.shared = first.shared
        self.snapshot = snapshot
        self.parts: dict[str, memoryview] = {}
        self.descriptions: dict[str, Part] = {}
        """Of `parts`. The snapshot may lack those of replicas."""
        self.pins: list[FileLock] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.parts.clear()
        for pin in self.pins:
            pin.close()


def _job_prefix(url: str) -> str:
    return f"v{LAYOUT_VERSION}-{content_id(os.fsencode(url))[:16]}"


class LaunchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.launch = path.name.rpartition("-")[2]
        self.settings_path = path / "settings.json"

    @classmethod
    def of(cls, root: Path, url: str, launch: str) -> Self:
        return cls(root / f"{_job_prefix(url)}-{launch}")

    @classmethod
    def all(cls, root: Path, url: str | None = None) -> list[Self]:
        """The launches that write to `url`, or every launch."""
        prefix = _job_prefix(url) if url else f"v{LAYOUT_VERSION}"
        return [cls(path) for path in sorted(root.glob(f"{prefix}-*"))]

    def files(self, suffix: str) -> list[Path]:
        return [self.path / name for name in self._names() if name.endswith(suffix)]

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    def live_trainers(self) -> int:
        return sum(is_locked(lease, shared=True) for lease in self.files(".lease"))

    def is_abandoned(self) -> bool:
        # The settings appear after the first lease, so a folder without them is still being set up.
        return self.settings_path.exists() and not self.live_trainers()

    def publish(self, published: Published) -> Path:
        path = self.path / f"{published.snapshot.attempt}.{published.slot}.published"
        write_atomically(path, encode_json(published))
        return path

    def attempts(self) -> dict[Attempt, list[Path]]:
        """The published files of each attempt, newest first."""
        found = defaultdict(list)
        for path in self.files(".published"):
            generation, launch, sequence = path.name.split(".")[0].split("-")
            found[Attempt(int(generation), launch, int(sequence))].append(path)
        return dict(sorted(found.items(), reverse=True))

    def _slot_of(self, published: Path) -> Path:
        return self.path / f"{published.name.split('.')[1]}.slot"

    def hold(self, attempt: Attempt) -> HeldSnapshot | None:
        """Pin and map an attempt's slots. None if it is gone."""
        found = []
        for path in self.attempts().get(attempt, []):
            with suppress(FileNotFoundError):
                pin = FileLock(self._slot_of(path))
                pin.acquire(shared=True, wait=True)
                # Read only once pinned: the owner withdraws this file before it overwrites the slot.
                found.append((pin, msgspec.json.decode(path.read_bytes(), type=Published)))
        if not found:
            return None
        held = HeldSnapshot(found[0][1], merge(published.snapshot for _, published in found))
        for pin, published in found:
            held.pins.append(pin)
            view = map_memory(os.fstat(pin.fd).st_size, pin.fd, writable=False)
            held.parts |= {part.id: view[at : at + part.size] for part, at in published.parts}
            held.descriptions |= {part.id: part for part, _ in published.parts}
        return held

    def peek(self, attempt: Attempt) -> Snapshot | None:
        """An attempt's description, without pinning it."""
        found = []
        for path in self.attempts().get(attempt, []):
            with suppress(FileNotFoundError):
                found.append(msgspec.json.decode(path.read_bytes(), type=Published).snapshot)
        return merge(found) if found else None

    def note_path(self, attempt: Attempt, kind: str) -> Path:
        return self.path / f"{attempt}.{kind}"

    def mark_stored(self, attempt: Attempt) -> None:
        with suppress(FileNotFoundError):
            self.note_path(attempt, "stored").touch(0o600)

    def is_stored(self, attempt: Attempt) -> bool:
        return self.note_path(attempt, "stored").exists()

    def withdraw(self, published: Path) -> None:
        """Unpublish one slot, and drop the notes on its attempt along with the attempt's last slot."""
        published.unlink(missing_ok=True)
        prefix = published.name.partition(".")[0] + "."
        related = [name for name in self._names() if name.startswith(prefix)]
        if not any(name.endswith(".published") for name in related):
            for name in related:
                (self.path / name).unlink(missing_ok=True)

    def is_pinned(self, attempt: Attempt) -> bool:
        return any(is_locked(self._slot_of(path), shared=False) for path in self.attempts().get(attempt, []))

    def discard(self, attempt: Attempt) -> None:
        """Free an attempt of dead trainers. Whoever has it mapped can finish reading."""
        for published in self.attempts().get(attempt, []):
            self.withdraw(published)
            self._slot_of(published).unlink(missing_ok=True)

    def drop_unpublished(self) -> None:
        """Free dead trainers' spare slots, and the whole folder once it holds no snapshot."""
        in_use = {self._slot_of(path) for path in self.files(".published") + self.files(".ticket")}
        if not in_use:
            shutil.rmtree(self.path, ignore_errors=True)
        for slot in set(self.files(".slot")) - in_use:
            slot.unlink(missing_ok=True)

    def size(self) -> int:
        total = 0
        for slot in self.files(".slot"):
            with suppress(FileNotFoundError):
                total += slot.stat().st_size
        return total
