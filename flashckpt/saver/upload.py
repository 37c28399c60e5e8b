"""Moving parts from slots to storage, and committing them. Every step can be repeated by a successor."""

from contextlib import suppress
from functools import partial

import msgspec

from flashckpt.errors import CheckpointError, SharedMemoryError, StorageError
from flashckpt.format.checksums import block_checksums
from flashckpt.format.files import part_path, step_folder, stored_part_path
from flashckpt.format.schema import Attempt, Manifest, StoredPart, encode_json
from flashckpt.memory.launch import HeldSnapshot, LaunchFolder
from flashckpt.memory.root import write_atomically
from flashckpt.saver.meter import GaveWay, Meter
from flashckpt.storage import catalog
from flashckpt.storage.commit import is_whole, new_writer, write_record
from flashckpt.storage.keeper import Keeper
from flashckpt.storage.retention import Retention
from flashckpt.storage.store import Store
from flashckpt.threads import each, in_background

_UNLIMITED = "unlimited"


class DirectoryGoneError(CheckpointError):
    """The directory is not the one that the launch started in."""


def lift_upload_limit(folder: LaunchFolder) -> None:
    """The node is about to go, so the checkpoint matters more than the training traffic."""
    with suppress(FileNotFoundError):
        (folder.path / _UNLIMITED).touch(0o600)


class _Journal(msgspec.Struct):
    written: list[StoredPart] = []
    unfinished: list[str] = []
    """Paths that nobody has been told of, so they are safe to delete."""


class Uploader:
    def __init__(self, store: Store, folder: LaunchFolder, retention: Retention) -> None:
        self.store = store
        self.meter = Meter()
        self._folder = folder
        self._keeper = Keeper(store, retention)
        self._has_committed = False
        store.prepare_to_write()
        store.throttle.is_lifted = lambda: (folder.path / _UNLIMITED).exists() or not folder.live_trainers()

    def check_directory(self, held: HeldSnapshot) -> None:
        if not self.store.exists(held.marker.path):
            raise DirectoryGoneError(
                f"step {held.snapshot.step} cannot be stored: {self.store.url} was deleted, emptied or "
                "unmounted after the run started. Mount it again, or restart the run."
            )

    def write_parts(self, held: HeldSnapshot, part_ids: list[str]) -> list[StoredPart]:
        """Make these parts durable. Returns all that this node has written of the attempt."""
        self.check_directory(held)
        snapshot = held.snapshot
        journal = self._read_journal(snapshot.attempt)
        self.store.delete(journal.unfinished)
        with suppress(StorageError):
            self.store.abort_uploads(journal.unfinished)
        writer, folder = new_writer(), step_folder(snapshot.step)
        # Another saver's retention, or gc, may have taken what an earlier try wrote.
        kept = [
            one
            for one in journal.written
            if self.store.exists(stored_part_path(folder, snapshot.attempt, one))
        ]
        done = {stored.part.id for stored in kept}
        paths = {id_: part_path(folder, snapshot.attempt, writer, id_) for id_ in part_ids if id_ not in done}
        self._write_journal(snapshot.attempt, _Journal(kept, list(paths.values())))
        try:
            written = kept + self._transfer(held, paths, writer)
        except (StorageError, GaveWay):
            with suppress(StorageError), self.store.briefly():
                self.store.delete(paths.values())
                self.store.remove_if_empty(folder)
            raise
        self._write_journal(snapshot.attempt, _Journal(written))
        return written

    def _transfer(self, held: HeldSnapshot, paths: dict[str, str], writer: str) -> list[StoredPart]:
        parts = held.descriptions
        self.meter.begin_upload(sum(len(held.parts[id_]) for id_ in paths))

        def write(id_: str) -> StoredPart:
            with self.meter.part(len(data := held.parts[id_])):
                checksums = in_background("checksum", partial(block_checksums, data, parts[id_].block))
                self.store.write(paths[id_], data)
            return StoredPart(parts[id_], writer, checksums.result())

        return each(write, paths, self.store.writers)

    def commit(self, held: HeldSnapshot, manifest: Manifest) -> str | None:
        """Commit a step that the trainers asked for. Returns a warning, if tidying up failed."""
        snapshot = held.snapshot
        if not is_whole(manifest):
            raise SharedMemoryError(
                f"parts of step {snapshot.step} left shared memory before they were stored"
            )
        self.check_directory(held)
        committed = catalog.commits(catalog.step_files(self.store, snapshot.step))
        if not any(commit.attempt == snapshot.attempt and commit.role == "manifest" for commit in committed):
            write_record(self.store, manifest, "manifest")
        return self.after_commit(held)

    def after_commit(self, held: HeldSnapshot) -> str | None:
        self._folder.mark_stored(held.snapshot.attempt)
        try:
            self._keeper.tidy(held.snapshot.step)
        except StorageError as error:
            return f"step {held.snapshot.step} is committed, but older files remain: {error}"
        finally:
            self._abort_lost_uploads(held.snapshot.attempt)
        return None

    def _abort_lost_uploads(self, committed: Attempt) -> None:
        """Drop what lost nodes had begun. A saver that is only slow starts its file again."""
        if not self._has_committed or self._folder.is_abandoned():
            self._has_committed = True
            with suppress(StorageError), self.store.briefly():  # the credentials need not allow this
                lost = [file.path for file in catalog.open_uploads(self.store) if file.attempt <= committed]
                self.store.abort_uploads(lost)

    def _read_journal(self, attempt: Attempt) -> _Journal:
        try:
            return msgspec.json.decode(self._folder.note_path(attempt, "journal").read_bytes(), type=_Journal)
        except FileNotFoundError:
            return _Journal()

    def _write_journal(self, attempt: Attempt, journal: _Journal) -> None:
        write_atomically(self._folder.note_path(attempt, "journal"), encode_json(journal))
