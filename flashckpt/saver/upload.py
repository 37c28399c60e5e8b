"""Moving a step's parts from slots to storage, and committing them. A successor can repeat all of it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from flashckpt.errors import OvertakenError, StateError, StorageError
from flashckpt.format.checksums import block_checksums
from flashckpt.format.files import Marker, new_write_id, part_path, step_folder
from flashckpt.format.schema import Attempt, Manifest, StoredPart
from flashckpt.format.snapshots import Census, has_all_ranks
from flashckpt.memory.folder import Entry, HeldStep, LaunchFolder
from flashckpt.memory.lifecycle import State
from flashckpt.storage import catalog
from flashckpt.storage.commit import CommitResult, commit
from flashckpt.storage.history import History, check_directory
from flashckpt.storage.retention import Pruner, Retention
from flashckpt.storage.store import Store
from flashckpt.threads import each, in_background

# Marks. Nobody has been told of the files of a try that is still `_WRITING`, so they are safe to delete.
_WRITING, _WRITTEN = "writing", "written"
_URGENT = "urgent"


class Interrupted(Exception):
    """The task ended early, for a newer one."""


class Progress:
    """How far a writer's task is, and where it can safely be interrupted."""

    def __init__(self, report: Callable[[int, int], None] = lambda done, total: None) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._stop_waiting = threading.Event()
        self._stop_writing = False
        self._done = self._total = 0

    def interrupt(self, *, writes: bool) -> None:
        self._stop_writing |= writes
        self._stop_waiting.set()

    def pause(self, seconds: float) -> None:
        if self._stop_waiting.wait(seconds):
            raise Interrupted

    def begin_upload(self, size: int) -> None:
        self._done, self._total = 0, size
        self._report(0, size)

    @contextmanager
    def part(self, size: int) -> Iterator[None]:
        """Around the writing of each part, in any thread."""
        # Past half way, finishing is the quickest way to have something recent in storage.
        if self._stop_writing and 2 * self._done < self._total:
            raise Interrupted
        yield
        with self._lock:
            self._done += size
            self._report(self._done, self._total)


def lift_upload_limit(folder: LaunchFolder) -> None:
    """The node is about to go, so the checkpoint matters more than the training traffic."""
    folder.mark(None, _URGENT)


def own_share(held: HeldStep) -> list[str]:
    """The parts that this node writes: all it has, unless the ranks have met over a shared directory."""
    if not (held.shared and has_all_ranks(held.snapshot)):
        return list(held.parts)
    writers = Census(held.snapshot).writers()
    return [part_id for part_id in held.parts if writers.get(part_id) == held.node]


class Uploader:
    def __init__(self, store: Store, folder: LaunchFolder, marker: Marker, retention: Retention) -> None:
        self.store = store
        self.folder = folder
        self.progress = Progress()
        self._marker = marker
        self._pruner = Pruner(store, retention)
        self._has_committed = False
        store.prepare_to_write()
        store.throttle.is_lifted = lambda: (
            folder.mark_path(None, _URGENT).exists() or not folder.live_trainers()
        )

    def check_directory(self) -> None:
        check_directory(self.store, self._marker)

    def write_parts(self, held: HeldStep, part_ids: list[str]) -> list[StoredPart]:
        """Make these parts durable. Returns all that this node has written of the attempt."""
        self.check_directory()
        attempt, write_id = held.snapshot.attempt, new_write_id()
        written = self._resume(held)
        new = [part_id for part_id in part_ids if part_id not in written]
        self.folder.mark(attempt, _WRITING, write_id)
        self.progress.begin_upload(sum(held.parts[part_id].size for part_id in new))

        def write(part_id: str) -> StoredPart:
            part, data = held.parts[part_id], held.data[part_id]
            checksums = in_background("checksum", partial(block_checksums, data, part.block))
            try:
                if part_id not in written:
                    with self.progress.part(part.size):
                        self.store.write(self._path(held, write_id, part_id), data)
            finally:
                checksums.exception()  # the slot must outlive it
            return StoredPart(part, written.get(part_id, write_id), checksums.result())

        try:
            stored = each(write, [*new, *written], self.store.writers)
        except (StorageError, Interrupted):
            with suppress(StorageError), self.store.briefly():
                self.store.delete(self._path(held, write_id, part_id) for part_id in new)
                self.store.remove_if_empty(step_folder(held.snapshot.step))
                self.folder.unmark(attempt, _WRITING, write_id)
            raise
        self.folder.unmark(attempt, _WRITING, write_id)
        self.folder.mark(attempt, _WRITTEN, write_id)
        return stored

    def _path(self, held: HeldStep, write_id: str, part_id: str) -> str:
        return part_path(step_folder(held.snapshot.step), held.snapshot.attempt, write_id, part_id)

    def _resume(self, held: HeldStep) -> dict[str, str]:
        """Delete what earlier tries left unfinished. Returns the write id of each part that they finished."""
        attempt = held.snapshot.attempt
        marks = entry.marks if (entry := self.folder.entry(attempt)) else {}
        for write_id in marks.get(_WRITING, ()):
            self.store.delete(paths := [self._path(held, write_id, part_id) for part_id in held.parts])
            with suppress(StorageError):
                self.store.abort_uploads(paths)
            self.folder.unmark(attempt, _WRITING, write_id)
        if _WRITTEN not in marks:
            return {}
        # Another saver's retention, or gc, may have taken some.
        present = {file.path for file in catalog.step_files(self.store, held.snapshot.step)}
        return {
            part_id: write_id
            for write_id in marks[_WRITTEN]
            for part_id in held.parts
            if self._path(held, write_id, part_id) in present
        }

    def commit(
        self, entry: Entry, held: HeldStep, manifest: Manifest, *, is_regular: bool
    ) -> CommitResult | None:
        """Commit the step if it is whole, and mark what came of that."""
        self.check_directory()
        try:
            is_agreed = entry.state is not State.COPIED
            done = commit(self.store, manifest, held.claim, is_regular=is_regular, is_agreed=is_agreed)
        except (StateError, OvertakenError) as error:
            self.folder.mark(
                entry.attempt, State.REFUSED if isinstance(error, StateError) else State.ABANDONED
            )
            raise
        if done:
            self.folder.mark(entry.attempt, State.STORED, done.name)
        return done

    def tidy(self, entry: Entry, history: History) -> str | None:
        """After a commit. Returns a warning if that failed."""
        try:
            self._pruner.prune(entry.attempt, entry.step, history)
        except StorageError as error:
            return f"step {entry.step} is committed, but older files remain: {error}"
        finally:
            self._abort_lost_uploads(entry.attempt)
        return None

    def _abort_lost_uploads(self, committed: Attempt) -> None:
        """Drop what lost nodes had begun. A saver that is only slow starts its file again."""
        if not self._has_committed or self.folder.is_dead():
            self._has_committed = True
            with suppress(StorageError), self.store.briefly():  # the credentials need not allow this
                lost = [file.path for file in catalog.open_uploads(self.store) if file.attempt <= committed]
                self.store.abort_uploads(lost)
