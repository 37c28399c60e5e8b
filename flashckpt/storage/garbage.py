"""Finding what dead attempts left in a directory. Committed steps are never garbage."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from flashckpt.errors import DamagedError
from flashckpt.format.files import LaunchMarker, StepFile, stored_part_path
from flashckpt.format.schema import Attempt
from flashckpt.storage import catalog
from flashckpt.storage.commit import is_whole, pool, read_receipts
from flashckpt.storage.keeper import delete_files
from flashckpt.storage.store import Stat, Store
from flashckpt.threads import each

Reason = Literal["replaced", "never committed", "spare copy", "unfinished upload", "old launch marker"]


class Item(NamedTuple):
    file: StepFile | LaunchMarker
    reason: Reason
    size: int


class Garbage:
    """Another node's saver may still be at work, so all but replaced files must have lain for `min_age`.

    `busy` are the launches that are known to be alive, or to have snapshots that await storing.
    """

    def __init__(self, store: Store, min_age: float, busy: Collection[str] = ()) -> None:
        self.items: list[Item] = []
        self.too_young = 0
        """Files that would be garbage if they were older."""
        self._store = store
        self._cutoff = time.time() - min_age
        self._busy = busy
        markers = catalog.markers(store)  # first: a launch's marker is older than its files
        # Outside a step's folder, names do not tell which step a file belongs to.
        files = [file for file in catalog.all_files(store) if file.folder]
        self._current = {commit.step: commit for commit in catalog.current_commits(files)}
        self.newest = max((commit.attempt for commit in self._current.values()), default=None)
        attempts: dict[tuple[Attempt, int], list[StepFile]] = defaultdict(list)
        for file in files:
            attempts[file.attempt, file.step].append(file)
        for (attempt, step), of_attempt in attempts.items():
            self._consider_attempt(attempt, step, of_attempt)
        for upload, begun in catalog.open_uploads(store).items():
            self._add_if_old([upload], "unfinished upload", upload.attempt.launch, [Stat(0, begun)])
        self._consider_markers(markers, set(files) - {item.file for item in self.items})

    def _consider_attempt(self, attempt: Attempt, step: int, files: list[StepFile]) -> None:
        commit = self._current.get(step)
        if commit and attempt < commit.attempt:
            # If the later commit cannot be read, this one is what a restore falls back on.
            if self._needed_by([commit]) is not None:
                sized = zip(files, self._stats(files), strict=True)
                self.items += [Item(file, "replaced", stat.size) for file, stat in sized]
        elif commit and attempt == commit.attempt:
            self._consider_committed(files)
        elif not self._lacks_only_its_manifest(attempt, files):
            self._add_if_old(files, "never committed", attempt.launch)

    def _consider_committed(self, files: list[StepFile]) -> None:
        spare = [file for file in files if file.role in ("receipt", "temporary")]
        parts = [file for file in files if file.role == "part"]
        # Reading thousands of manifests is slow, and only a part that was written twice can be spare.
        is_doubled = any(count > 1 for count in Counter(file.name.split(".")[2] for file in parts).values())
        if is_doubled and (needed := self._needed_by(catalog.commits(files))) is not None:
            spare += [file for file in parts if file.path not in needed]
        self._add_if_old(spare, "spare copy", files[0].attempt.launch)

    def _needed_by(self, commits: list[StepFile]) -> set[str] | None:
        with suppress(DamagedError):
            return {
                stored_part_path(commit.folder, commit.attempt, stored)
                for commit in commits
                for stored in catalog.read_manifest(self._store, commit).files
            }
        return None

    def _lacks_only_its_manifest(self, attempt: Attempt, files: list[StepFile]) -> bool:
        """The next restore commits such an attempt."""
        if self.newest and attempt < self.newest:
            return False
        return bool(receipts := read_receipts(self._store, files, attempt)) and is_whole(pool(receipts))

    def _consider_markers(self, markers: list[LaunchMarker], staying: set[StepFile]) -> None:
        """Those from the newest commit's on order the history, and vouch for snapshots in memory."""
        in_use = {(file.attempt.generation, file.attempt.launch) for file in staying}
        for marker in markers:
            if self.newest and marker.generation < self.newest.generation and marker[:2] not in in_use:
                self._add_if_old([marker], "old launch marker", marker.launch)

    def _add_if_old(
        self,
        files: Sequence[StepFile | LaunchMarker],
        reason: Reason,
        launch: str,
        stats: Sequence[Stat] = (),
    ) -> None:
        stats = stats or self._stats(files)
        if launch in self._busy or any(stat.changed > self._cutoff for stat in stats):
            self.too_young += len(files)
        else:
            self.items += [Item(file, reason, stat.size) for file, stat in zip(files, stats, strict=True)]

    def _stats(self, files: Sequence[StepFile | LaunchMarker]) -> list[Stat]:
        found = each(self._store.stat, [file.path for file in files], self._store.readers)
        return [stat or Stat(0, time.time()) for stat in found]  # gone: someone is at work here

    def delete(self) -> None:
        uploads = [item.file for item in self.items if item.reason == "unfinished upload"]
        self._store.abort_uploads(upload.path for upload in uploads)
        files = [item.file for item in self.items if item.reason != "unfinished upload"]
        delete_files(self._store, [file for file in files if isinstance(file, StepFile)])
        self._store.delete(file.path for file in files if isinstance(file, LaunchMarker))
