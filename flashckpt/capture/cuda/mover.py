"""Copying CUDA tensors on a private stream, after the work already queued and with no wait on the host.

Each byte is guarded in the cheapest way that is sure:
staged:  duplicated in spare device memory before training goes on, and sent to the slot from there
watched: sent from where it lies, while any use of its tensor would wait for that
direct:  written to the slot before the device goes on
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flashckpt.capture.cuda.bounce import Bounce
from flashckpt.capture.cuda.driver import PIN_CHUNK, Device
from flashckpt.capture.cuda.spare import spare_of
from flashckpt.capture.cuda.tables import ALIGNMENT, Table, cut, paced, route
from flashckpt.capture.cuda.watch import Watch, watchable
from flashckpt.capture.host import MOST_THREADS, copy_table
from flashckpt.capture.layout import Layout, rows_of
from flashckpt.capture.sources import Sources
from flashckpt.errors import UsageError
from flashckpt.memory.slot import Slot
from flashckpt.state.walk import Flat

_SMALLEST_WATCHED = 1 << 20


def _pinned(table: Table) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(table)).pin_memory()


class _Program:
    """Tables for one choice of guards. They serve any slot and any staging buffer."""

    def __init__(self, table: Table, watched: Table, room: int) -> None:
        gather, onward, direct, self.staging_size = route(table, room)
        self.gather, self.direct = _pinned(gather), _pinned(direct)
        self.onward, self.watched = paced(onward, PIN_CHUNK), paced(watched, PIN_CHUNK)
        self.deferred_bytes = int(onward[:, 2].sum() + watched[:, 2].sum())


class CudaSources:
    """One device's share of a state, for as long as its tensors stay where they are."""

    def __init__(self, device: Device, sources: Sources, layout: Layout) -> None:
        self.device = device
        rows = np.concatenate([layout.rows[device.index], layout.sample_rows[device.index]])
        self.table = copy_table(rows, sources, 0)
        self.size = int(rows[:, 3].sum()) + 2 * ALIGNMENT * len(rows)
        """Enough to stage it all."""
        self.irregular = [
            item for item in layout.irregular if sources.devices[item[0].tensor] == device.index
        ]
        self._positions, self._is_large = rows[:, 0], rows[:, 3] >= _SMALLEST_WATCHED
        self.large: list[int] = np.unique(self._positions[self._is_large]).tolist()
        self._last: tuple[Any, _Program] | None = None

    def program(self, room: int, watched: list[int]) -> _Program:
        choice = (min(room, self.size), watched)
        if not self._last or self._last[0] != choice:
            is_watched = self._is_large & np.isin(self._positions, watched)
            self._last = (choice, _Program(self.table[~is_watched], self.table[is_watched], room))
        return self._last[1]


class CudaMover:
    def __init__(self, flat: Flat, sources: CudaSources, slot: Slot, cores: int, *, deferred: bool) -> None:
        self.deferred_bytes = 0
        self._device = device = sources.device
        self._watch: Watch | None = None
        is_pinned = slot.pin(device.pin)
        with device.lock, device.entered():
            if torch.cuda.is_current_stream_capturing():
                raise UsageError("save cannot be part of a CUDA graph. Call it between replays.")
            device.stream.wait_stream(torch.cuda.current_stream(device.index))
            try:
                self._copy_irregular(flat.tensors, sources, slot)
                if is_pinned:
                    self._queue(flat, sources, slot, deferred)
                else:
                    table = sources.table + np.array([0, slot.address, 0])
                    Bounce(device).download(table, min(cores, MOST_THREADS))
                self._done = device.mark()
            except BaseException:
                device.stream.synchronize()  # the slot is about to be given up
                raise
            if not (deferred and is_pinned):
                self._done.synchronize()

    def _copy_irregular(self, tensors: list[Tensor], sources: CudaSources, slot: Slot) -> None:
        for box, first_row, at in sources.irregular:
            with torch.cuda.stream(self._device.stream):
                dense = rows_of(tensors[box.tensor], box, first_row).clone(
                    memory_format=torch.contiguous_format
                )
                rows = cut(np.array([[dense.data_ptr(), at, box.size]]), PIN_CHUNK)
                self._device.transfer(rows.tolist(), 0, slot.address)
                del dense  # so that the next takes its place

    def _queue(self, flat: Flat, sources: CudaSources, slot: Slot, deferred: bool) -> None:
        device, spare = self._device, spare_of(self._device)
        room = spare.room(sources.size) if deferred else 0
        watched = watchable(flat, sources.large) if deferred and room < sources.size else []
        program, staging = sources.program(room, watched), None
        if program.staging_size and (staging := spare.borrow(room)) is None:
            program = sources.program(0, watched)
        self._program = program  # the device reads its tables until the copy ends
        self.deferred_bytes = program.deferred_bytes
        buffer = 0 if staging is None else staging.data_ptr()
        device.copy_rows(program.gather.data_ptr(), len(program.gather), 0, buffer)
        device.copy_rows(program.direct.data_ptr(), len(program.direct), 0, slot.address)
        device.hold_streams(device.mark())
        if watched:
            device.transfer(program.watched, 0, slot.address)
            self._watched_are_read = device.mark()
            self._watch = Watch(flat, watched, self._hold_for_watched)
        device.transfer(program.onward, buffer, slot.address)

    def _hold_for_watched(self) -> None:
        with self._device.entered():
            if self._watched_are_read.query():
                return
            if torch.cuda.is_current_stream_capturing():
                self._watched_are_read.synchronize()  # a graph cannot wait for work outside it
            else:
                self._device.hold_streams(self._watched_are_read)

    def complete(self) -> None:
        with self._device.entered():
            if self._watch:
                self._watched_are_read.synchronize()
                self.fence()
            self._done.synchronize()
        if self._watch and self._watch.was_bypassed:
            raise UsageError(
                "optimizer state was given to set_ or assigned to .data while it was being copied, so "
                "the copy may have changed. Do that before save, or pass capture='eager'."
            )

    def hurry(self) -> None:
        """The device needs no help."""

    def fence(self) -> None:
        if self._watch:
            self._watch.end()
