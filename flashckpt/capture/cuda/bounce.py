"""Copies between a device and host memory that is not pinned, through a few buffers that are."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from flashckpt._native import Copy
from flashckpt.capture.cuda.driver import Device
from flashckpt.capture.cuda.permutations import Permutations
from flashckpt.capture.cuda.tables import ALIGNMENT, PIECE, Table, cut, packed
from flashckpt.threads import each

_BUFFER = 8 << 20
_MOST_IN_FLIGHT = 4  # beyond the one that each thread is filling
_WINDOWS_PER_THREAD = 4  # with less to do, a thread does not earn back the time to pin its buffer
_ROW = 24
_WINDOW = _BUFFER - 2 * PIECE  # a window's last piece may overhang


class _Buffer:
    """Data, followed by the kernel's table for it."""

    def __init__(self) -> None:
        self._memory = torch.empty(_BUFFER // 8, dtype=torch.int64, device="cpu", pin_memory=True)
        self.address = self._memory.data_ptr()
        self.idle = torch.cuda.Event()

    def launch(self, device: Device, table: Table, permutations: Permutations) -> None:
        self._memory.numpy()[-table.size :] = table.reshape(-1)
        device.copy_rows(self.address + _BUFFER - table.nbytes, len(table), (0, 0), permutations.address())
        self.idle.record(device.stream)


def windows(table: Table, device_column: int) -> Iterator[tuple[Table, Table]]:
    """Pieces of `table` that fit in one buffer with their rows, and their offsets in it."""
    pieces = cut(table)
    offsets = packed(pieces[:, device_column], pieces[:, 2])
    numbers = (offsets + _ROW * np.arange(len(pieces))) // _WINDOW
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(pieces)], strict=False):
        yield pieces[start:end], offsets[start:end] - offsets[start] // ALIGNMENT * ALIGNMENT


class Bounce:
    """Any number of threads may use it at once. Keep it until the device has finished."""

    def __init__(self, device: Device, permutations: Permutations) -> None:
        self._device = device
        self._permutations = permutations
        self._launched: deque[_Buffer] = deque()
        self._lock = threading.Lock()

    def upload(self, table: Table, threads: int) -> None:
        """On return the sources may be reused. The device's private stream does the rest."""

        def move(buffer: _Buffer, inward: Table, onward: Table) -> None:
            Copy(inward).run(1)
            buffer.launch(self._device, onward, self._permutations)

        self._each_window(move, list(windows(table, 1)), threads)

    def download(self, table: Table, threads: int) -> None:
        def move(buffer: _Buffer, inward: Table, onward: Table) -> None:
            buffer.launch(self._device, inward, self._permutations)
            buffer.idle.synchronize()
            Copy(onward).run(1)

        self._each_window(move, list(windows(table, 0)), threads)

    def _each_window(
        self, move: Callable[[_Buffer, Table, Table], None], work: list[tuple[Table, Table]], threads: int
    ) -> None:
        def run(window: tuple[Table, Table]) -> None:
            pieces, offsets = window
            with self._device.entered(), self._buffer() as buffer:
                move(buffer, *_legs(pieces, offsets + buffer.address))

        each(run, work, min(threads, len(work) // _WINDOWS_PER_THREAD))

    @contextmanager
    def _buffer(self) -> Iterator[_Buffer]:
        with self._lock:
            count = len(self._launched)
            reuses = count >= _MOST_IN_FLIGHT or (count and self._launched[0].idle.query())
            oldest = self._launched.popleft() if reuses else None
        buffer = oldest or _Buffer()
        try:
            buffer.idle.synchronize()
            yield buffer
        finally:
            self._launched.append(buffer)


def _legs(table: Table, stops: Table) -> tuple[Table, Table]:
    inward, onward = table.copy(), table.copy()
    inward[:, 1] = onward[:, 0] = stops
    return inward, onward
