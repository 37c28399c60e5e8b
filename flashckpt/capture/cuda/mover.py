"""Copying CUDA tensors on a private stream, after the work already queued and with no wait on the host.

Each byte is guarded in the cheapest way that is sure:
staged:  duplicated in spare device memory before training goes on, and sent to the slot from there
watched: sent from where it lies, while any use of its tensor would wait for that
direct:  written to the slot before the device goes on
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from flashckpt.capture.blocking import copy_irregular
from flashckpt.capture.cuda.bounce import Bounce
from flashckpt.capture.cuda.driver import Device, Way
from flashckpt.capture.cuda.opening import pin_slot
from flashckpt.capture.cuda.permutations import Permutations
from flashckpt.capture.cuda.program import Program
from flashckpt.capture.cuda.spare import spare_of
from flashckpt.capture.cuda.tables import ALIGNMENT, Table, cut
from flashckpt.capture.cuda.watch import Watch, watchable
from flashckpt.capture.host import MOST_THREADS, copy_table
from flashckpt.capture.layout import Layout, rows_of
from flashckpt.capture.sources import Sources
from flashckpt.errors import UsageError
from flashckpt.format.parts import Box
from flashckpt.memory.slot import PIN_CHUNK, Slot
from flashckpt.state.walk import Flat

_SMALLEST_WATCHED = 1 << 20


class CudaSources:
    """The part of a state that is on one device, for as long as its tensors stay where they are."""

    def __init__(self, device: Device, sources: Sources, layout: Layout) -> None:
        self.device = device
        self.permutations = Permutations()
        self.irregular: list[tuple[Box, int, int]] = []
        """What torch must rearrange, one by one."""
        rows = np.concatenate([layout.rows[device.index], layout.sample_rows[device.index]])
        self._plain, self._permuted = copy_table(rows, sources, 0), self._sort_irregular(sources, layout)
        self.table = np.concatenate([self._plain, self._permuted])
        self.size = int(self.table[:, 2].sum()) + 2 * ALIGNMENT * len(self.table)
        """Enough to stage it all."""
        self._positions, self._is_large = rows[:, 0], rows[:, 3] >= _SMALLEST_WATCHED
        self.large: list[int] = np.unique(self._positions[self._is_large]).tolist()
        self._last: tuple[Any, Program] | None = None

    def _sort_irregular(self, sources: Sources, layout: Layout) -> Table:
        """Returns rows for those that the kernel can rearrange."""
        rows: list[int] = []
        for box, first_row, at in layout.irregular:
            if sources.devices[box.tensor] == self.device.index:
                if logical := self._logical_address(sources, box.tensor):
                    rows += (logical + box.source, at, box.size)
                else:
                    self.irregular.append((box, first_row, at))
        return np.array(rows, dtype=np.int64).reshape(-1, 3)

    def _logical_address(self, sources: Sources, position: int) -> int | None:
        strides, is_conj, is_neg = sources.irregular[position]
        if is_conj or is_neg or Way.PERMUTING not in self.device.ways:
            return None
        element_size, shape = sources.dtypes[position].itemsize, sources.shapes[position]
        return self.permutations.add(sources.addresses[position], element_size, shape, strides)

    def program(self, room: int, watched: list[int]) -> Program:
        choice = (min(room, self.size), watched)
        if not self._last or self._last[0] != choice:
            is_watched = self._is_large & np.isin(self._positions, watched)
            unwatched = np.concatenate([self._plain[~is_watched], self._permuted])
            self._last = (
                choice,
                Program(self.device, unwatched, self._plain[is_watched], room, self.permutations),
            )
        return self._last[1]


class CudaMover:
    def __init__(self, flat: Flat, sources: CudaSources, slot: Slot, cores: int, *, deferred: bool) -> None:
        self.deferred_bytes = 0
        self._device = device = sources.device
        self._watch: Watch | None = None
        is_pinned = slot.pin(partial(pin_slot, device.index)) and Way.PINNED_SLOT in device.ways
        with device.lock, device.entered():
            if torch.cuda.is_current_stream_capturing():
                raise UsageError("save cannot be part of a CUDA graph. Call it between replays.")
            device.stream.wait_stream(torch.cuda.current_stream(device.index))
            try:
                if is_pinned:
                    self._queue_irregular(flat.tensors, sources, slot)
                    self._queue(flat, sources, slot, deferred)
                else:
                    self._copy_unpinned(flat.tensors, sources, slot, cores)
                self._done = device.mark()
            except BaseException:
                device.stream.synchronize()  # the slot is about to be given up
                raise
            if not deferred:
                self._done.synchronize()

    def _copy_unpinned(self, tensors: list[Tensor], sources: CudaSources, slot: Slot, cores: int) -> None:
        for box, first_row, at in sources.irregular:
            copy_irregular(tensors[box.tensor], box, first_row, at, slot)
        table = sources.table + np.array([0, slot.address, 0])
        Bounce(self._device, sources.permutations).download(table, min(cores, MOST_THREADS))

    def _queue_irregular(self, tensors: list[Tensor], sources: CudaSources, slot: Slot) -> None:
        for box, first_row, at in sources.irregular:
            with torch.cuda.stream(self._device.stream):
                dense = rows_of(tensors[box.tensor], box, first_row).clone(
                    memory_format=torch.contiguous_format
                )
                rows = cut(np.array([[dense.data_ptr(), at, box.size]]), PIN_CHUNK)
                self._device.copy_to_host(rows.tolist(), 0, slot.address)
                del dense  # so that the next takes its place

    def _queue(self, flat: Flat, sources: CudaSources, slot: Slot, deferred: bool) -> None:
        device, spare = self._device, spare_of(self._device)
        room = spare.room(sources.size) if deferred and Way.STAGING in device.ways else 0
        watched = watchable(flat, sources.large) if deferred and room < sources.size else []
        program, staging = sources.program(room, watched), None
        if program.staging_size and (staging := spare.borrow(room)) is None:
            program = sources.program(0, watched)
        self._program = program
        self.deferred_bytes = program.deferred_bytes
        buffer = 0 if staging is None else staging.data_ptr()
        program.read_unwatched(buffer, slot.address)
        if deferred:
            device.hold_streams(device.mark())
        if watched:
            program.send_watched(slot.address)
            self._watched_are_read = device.mark()
            self._watch = Watch(flat, watched, self._hold_for_watched)
        program.send_staged(buffer, slot.address)

    def _hold_for_watched(self) -> None:
        with self._device.entered():
            if not self._watched_are_read.query():
                self._device.hold_streams(self._watched_are_read)

    def complete(self) -> None:
        with self._device.entered():
            self._done.synchronize()
        self.fence(None)
        if self._watch and self._watch.was_bypassed:
            raise UsageError(
                "optimizer state was assigned to another tensor's .data while it was being copied, so "
                "the copy may have changed. Do that before save, or pass capture='eager'."
            )

    def hurry(self) -> None:
        """The device needs no help."""

    def fence(self, writer: Optimizer | None) -> bool:
        """Any thread may end a watch, so it does not matter whose step this is."""
        if self._watch:
            self._watch.end()
        return True
