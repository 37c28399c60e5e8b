"""A save after `save` has returned. Three threads take it in turn, so that each waits only for its own cause.

copy:    fill and publish the slot; needs nobody else
agree:   exchange records and replicas with the other ranks; from here on the step can be restored
commit:  have the savers write it
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from flashckpt.capture.capturer import Capture
from flashckpt.capture.record import seal
from flashckpt.cluster.channel import FOREVER, Lane
from flashckpt.errors import CheckpointError, Failure, WaitTimeoutError
from flashckpt.format.files import LaunchMarker
from flashckpt.format.schema import Snapshot, StoredPart
from flashckpt.memory.launch import Published
from flashckpt.memory.slots import SlotPool
from flashckpt.saver.client import SaverClient
from flashckpt.saver.protocol import Commit, Write
from flashckpt.saving.agreement import Agreement
from flashckpt.saving.handle import SaveHandle
from flashckpt.saving.launch import Launch
from flashckpt.saving.replication import Replication
from flashckpt.threads import SerialWorker

log = logging.getLogger("flashckpt")


@dataclass
class Save:
    handle: SaveHandle
    capture: Capture
    values: dict[str, Any]
    marker: LaunchMarker
    snapshot: Snapshot
    """At first with no records, then with this rank's, then with all."""
    published: Published = field(init=False)
    is_committed: bool = False


class Pipeline:
    def __init__(
        self,
        launch: Launch,
        slots: SlotPool,
        replication: Replication,
        saver: SaverClient,
        on_first: Callable[[Save], None],
        on_commit: Callable[[Snapshot], object],
    ) -> None:
        self.newest: Save | None = None
        """The last save that is staged on all ranks."""
        self._launch = launch
        self._slots = slots
        self._replication = replication
        self._saver = saver
        self._on_first = on_first
        self._on_commit = on_commit
        self._agreement = Agreement(launch.channel, launch.topology)
        self._copier, self._agreer, self._committer = map(SerialWorker, ("copy", "agree", "commit"))
        self._failures: deque[CheckpointError] = deque()
        self._uploading: deque[int] = deque()
        self._last_capture: Capture | None = None

    def submit(self, save: Save) -> None:
        self._last_capture = save.capture
        copied = self._copier.submit(partial(self._copy, save))
        self._agreer.submit(partial(self._agree, save, copied))

    def prepare(self, slot_size: int) -> None:
        """Start reserving memory for the first save."""
        self._copier.submit(partial(self._slots.prepare, slot_size))

    def raise_failure(self) -> None:
        """Raise what has failed in the background since the last call."""
        if self._failures:
            first = self._failures.popleft()
            while self._failures:
                first.add_note(f"Also: {self._failures.popleft()}")
            raise first

    def raise_if_cut_off(self) -> None:
        if self._launch.channel.is_broken:
            self.raise_failure()
            self._launch.channel.check()

    def why_no_slot(self) -> str:
        self.raise_if_cut_off()
        return self.why_busy()

    def why_busy(self) -> str:
        for step in list(self._uploading)[:1]:
            return f"storage is behind, and step {step} is still being written"
        return "an earlier save is not yet staged on every rank, or a dead job's memory is being flushed"

    def wait_agreed(self, timeout: float | None = None) -> None:
        """Afterwards the calling thread may use the channel."""
        self._drain(self._agreer, timeout)

    def wait_committed(self, timeout: float | None = None) -> None:
        started = time.monotonic()
        self.wait_agreed(timeout)
        self._drain(self._committer, timeout and max(0, timeout - (time.monotonic() - started)))

    def persist_newest(self) -> None:
        """Collective, once nothing is under way."""
        if self.newest and not self.newest.is_committed:
            self._upload(self.newest)
            self.wait_committed()

    def finish_copy(self) -> None:
        self._drain(self._copier, None)

    def close(self) -> None:
        """Call once the channel and the saver's connection are closed, so that nothing can block."""
        for worker in (self._copier, self._agreer, self._committer):
            worker.stop()
        self.newest = self._last_capture = None

    def _drain(self, worker: SerialWorker, timeout: float | None) -> None:
        idle = worker.submit(lambda: None)
        if self._last_capture and timeout is None:
            self._last_capture.hurry()
        if wait([idle], timeout).not_done:
            raise WaitTimeoutError(f"the saves are not done yet: {self.why_busy()}")

    def _copy(self, save: Save) -> None:
        capture: Any = save.capture
        topology = self._launch.topology
        try:
            capture.complete()
            sealed = seal(capture.layout, capture.slot.view, save.values, topology.rank, topology.node)
            save.snapshot = replace(save.snapshot, records=[sealed.record], blobs=sealed.blobs)
            save.published = Published(
                save.marker, topology.node, topology.shared, capture.slot.name, sealed.parts, save.snapshot
            )
            capture.slot.publish(save.published)
        except Exception as error:
            self._fail(save, error, "staged")
            raise
        save.handle.staged.set_result(None)

    def _agree(self, save: Save, copied: Future[None]) -> None:
        slot: Any = save.capture.slot
        layout = save.capture.layout
        failure = copied.exception()
        try:
            own = failure if isinstance(failure, Exception) else save.snapshot
            save.snapshot = self._agreement.reach(save.handle.step, own, layout, slot.view)
            if save.snapshot.world > 1:
                self._replication.spread(save.snapshot, save.published, slot.view, self.why_busy)
                slot.publish(replace(save.published, snapshot=save.snapshot))
        except Exception as error:
            if not failure:
                self._fail(save, error, "staged on all ranks")
            # If contact was lost, other nodes may have moved on to this step: it must stay.
            if failure or not self._launch.channel.is_broken:
                self._release(save)
            return
        previous, self.newest = self.newest, save
        if save.snapshot.persist:
            self._upload(save)
        if previous:
            self._release(previous)
        if not save.snapshot.persist:
            save.handle.persisted.set_result(False)
        if not previous:
            self._on_first(save)
        self._free_predecessors(save)
        self._slots.prepare(layout.size)
        self._replication.prepare(save.snapshot.attempt)

    def _release(self, save: Save) -> None:
        self._replication.release(save.snapshot.attempt)
        self._slots.release(save.capture.slot)

    def _upload(self, save: Save) -> None:
        self._slots.hold(save.capture.slot)
        self._replication.hold(save.snapshot.attempt)
        self._uploading.append(save.handle.step)
        self._committer.submit(partial(self._commit, save))

    def _commit(self, save: Save) -> None:
        try:
            self._write_and_commit(save.snapshot)
        except Exception as error:
            self._fail(save, error, "persisted")
        else:
            save.is_committed = True
            if not save.handle.persisted.done():
                save.handle.persisted.set_result(True)
        finally:
            self._uploading.popleft()
            self._release(save)
        self._free_predecessors(save)
        if save.is_committed:
            try:
                self._on_commit(save.snapshot)
            except Exception as error:
                self._fail(save, error, "handled by on_commit, though it is committed")

    def _write_and_commit(self, snapshot: Snapshot) -> None:
        topology, attempt = self._launch.topology, snapshot.attempt
        everywhere = partial(self._launch.channel.everywhere, lane=Lane.COMMITS, timeout=FOREVER)
        own: list[StoredPart] = []

        def write() -> list[StoredPart]:
            if topology.leads_node:
                own.extend(self._saver.call(Write(attempt, topology.shared)).files)
            return own if topology.shared else []

        receipts = everywhere(f"writing step {snapshot.step}", write, list[StoredPart])
        files = [stored for receipt, _ in receipts for stored in receipt] if topology.shared else own

        def commit() -> bool:
            return topology.leads_directory and bool(self._saver.call(Commit(attempt, files)))

        everywhere(f"committing step {snapshot.step}", commit, bool)
        if topology.leads_node:
            self._launch.folder.mark_stored(attempt)
        self._saver.announce_commit(attempt.generation, snapshot.step)

    def _free_predecessors(self, save: Save) -> None:
        self._launch.free_predecessors(save.snapshot.attempt, committed=save.is_committed)

    def _fail(self, save: Save, cause: Exception, stage: str) -> None:
        rank = self._launch.topology.rank
        error = Failure.of(cause).error(f"step {save.handle.step} was not {stage} (rank {rank}): ")
        error.__cause__ = cause
        log.error("%s", error)
        self._failures.append(error)
        futures: tuple[Future[Any], ...] = (save.handle.staged, save.handle.persisted)
        for future in futures:
            if not future.done():
                future.set_exception(error)
