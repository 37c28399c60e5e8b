"""One process's file saves, on the engine that `Checkpointer` uses: capture, a slot, and the saver."""

import logging
import secrets
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from flashckpt.capture.capturer import Capture, Capturer
from flashckpt.capture.fence import fence
from flashckpt.capture.layout import Layout, Split
from flashckpt.cgroup import cores_per_rank
from flashckpt.errors import CheckpointError, Failure, SharedMemoryError, listed
from flashckpt.format.schema import encode_json
from flashckpt.integrations.torchfile import others
from flashckpt.integrations.torchfile.pickling import Pickled
from flashckpt.memory.launch import LaunchFolder
from flashckpt.memory.lease import Lease
from flashckpt.memory.root import memory_root
from flashckpt.memory.slots import SlotPool
from flashckpt.saver.client import SaverClient
from flashckpt.saver.outputs import Options, make_temporary
from flashckpt.saver.protocol import Fulfil, Settings
from flashckpt.saver.tickets import FILES, Spans, Ticket, last_written, version_of
from flashckpt.saver.torchzip import PICKLE, storage_member
from flashckpt.saving.launch import current_umask
from flashckpt.state.kinds import Declared
from flashckpt.storage.retention import Retention
from flashckpt.storage.store import is_local
from flashckpt.threads import SerialWorker

log = logging.getLogger("flashckpt")

_SMALL = 16 << 20


class Pending(NamedTuple):
    ticket: Ticket
    capture: Capture | None
    done: Future[None]

    def finish(self, timeout: float | None = None) -> None:
        if self.capture and timeout is None:
            self.capture.hurry()
        self.done.result(timeout)


class _Lane(NamedTuple):
    """Files of about one size share slots, so that saving large and small in turn reserves nothing."""

    capturer: Capturer
    slots: SlotPool


def _spans(layout: Layout, count: int) -> dict[str, Spans]:
    by_name: dict[str, list[tuple[int, int, int]]] = {}
    for placed in layout.parts:
        for box in placed.layout.boxes:
            by_name.setdefault(box.name, []).append((box.source, (placed.at or 0) + box.start, box.size))
    names = (layout.outline.aliases.get(str(key), str(key)) for key in range(count))
    return {
        storage_member(key): [span[1:] for span in sorted(by_name[name])] for key, name in enumerate(names)
    }


class Engine:
    def __init__(self, options: Options, *, needs_access: bool) -> None:
        self.pending: deque[Pending] = deque()
        self.newest_written: list[str] = []
        self.failed: deque[Pending] = deque()
        """Those whose errors no `async_save` or `wait` has raised yet."""
        self._options = options
        self._folder = LaunchFolder.of(memory_root(), FILES, secrets.token_hex(6))
        settings = encode_json(Settings(FILES, Retention(), current_umask(), needs_access))
        self._lease = Lease(self._folder, 0, settings)
        self._saver = SaverClient(self._folder, partial(others.access, options, needed=needs_access))
        self._copier, self._writer = SerialWorker("copy"), SerialWorker("write")
        self._lanes: dict[int, _Lane] = {}
        self._number = self._last_save = 0

    def unsettled(self) -> list[Pending]:
        """Saves whose files must not be used yet: they may still hold the last checkpoint."""
        pending = list(self.pending)  # first, since a save moves from here to there
        return [*self.failed.copy(), *pending]

    def save(self, pickled: Pickled, locations: list[str]) -> Future[None]:
        self._lease.renew_if_removed()
        found = {path: version_of(path) for path in filter(is_local, locations)}
        lane = self._lane(len(pickled.data) + sum(tensor.nbytes for tensor in pickled.storages))
        plan = lane.capturer.plan(dict(enumerate(pickled.storages)))
        lane.slots.pinner = lane.capturer.pinner
        size = plan.layout.size + len(pickled.data)
        slot = lane.slots.acquire(
            size, lambda: "storage is behind, and earlier files are still being written"
        )
        try:
            capture = lane.capturer.start(plan, slot)
        except BaseException:
            lane.slots.release(slot)
            raise
        self._last_save = self._number = self._number + 1
        ticket = Ticket(self._number, locations, slot.name, found=found)
        data, count = pickled.data, len(pickled.storages)

        def stage() -> None:
            capture.complete()
            slot.view[capture.layout.size : size] = data
            ticket.members = {PICKLE: [(capture.layout.size, len(data))], **_spans(capture.layout, count)}
            others.settle_dead(locations, self._options, superseded=True)
            for path in filter(is_local, locations):
                ticket.temporaries[path] = make_temporary(path)
            ticket.post(self._folder)
            lane.slots.prepare(size)

        return self._submit(ticket, capture, self._copier.submit(stage), lane.slots)

    def remove(self, location: str) -> None:
        """Delete a file once the last save is written, and not if that fails."""
        self._lease.renew_if_removed()
        self._number += 1
        ticket = Ticket(self._number, [location], remove_after=self._last_save)
        self._submit(ticket, None, self._copier.submit(partial(ticket.post, self._folder)), None)

    def close(self) -> None:
        for pending in list(self.pending):
            with suppress(CheckpointError):
                pending.finish()
        fence()
        self._copier.stop()
        self._writer.stop()
        self._saver.close()
        for lane in self._lanes.values():
            lane.slots.close(keep_published=False)
        self._lease.give_up(cleanly=True)
        self._folder.drop_unpublished()

    def _lane(self, size: int) -> _Lane:
        if (order := max(size, _SMALL).bit_length()) not in self._lanes:
            capturer = Capturer(Declared(), Split(), cores_per_rank(1), deferred=True)
            self._lanes[order] = _Lane(capturer, SlotPool(self._folder, 1))
        return self._lanes[order]

    def _submit(
        self, ticket: Ticket, capture: Capture | None, staged: Future[None], slots: SlotPool | None
    ) -> Future[None]:
        self.pending.append(pending := Pending(ticket, capture, Future()))
        pending.done.set_running_or_notify_cancel()
        try:
            others.announce(self._folder, ticket)
        finally:
            self._writer.submit(partial(self._write, pending, staged, slots))
        return pending.done

    def _write(self, pending: Pending, staged: Future[None], slots: SlotPool | None) -> None:
        ticket, error = pending.ticket, None
        is_save = ticket.remove_after is None
        try:
            staged.result()
            self._saver.call(Fulfil(ticket.name))
            if is_save:
                if last_written(self._folder) < ticket.number:
                    raise SharedMemoryError(f"{self._folder.path} was deleted during the save")
                self.newest_written = ticket.locations
        except Exception as cause:
            ticket.withdraw(self._folder)
            error = Failure.of(cause).error(
                f"{listed(ticket.locations)} was not {'saved' if is_save else 'deleted'}: "
            )
            log.error("%s", error)
            self.failed.append(pending._replace(capture=None))
        others.retract(self._folder, ticket)
        if slots and pending.capture:
            slots.release(pending.capture.slot)
        self.pending.popleft()
        pending.done.set_exception(error) if error else pending.done.set_result(None)
