"""Filling one device's tensors from host memory, on its private stream."""

import logging
import mmap
import threading
import time
from contextlib import ExitStack

import numpy as np
from torch import Tensor

from flashckpt.capture.cuda.bounce import Bounce
from flashckpt.capture.cuda.driver import Device, DriverError, Way
from flashckpt.capture.cuda.permutations import LOGICAL, Permutations
from flashckpt.capture.cuda.tables import SHORTEST_TRANSFER, Table, clip
from flashckpt.format.parts import round_up

log = logging.getLogger("flashckpt")

# In bytes a second. On an H100's host, pinning and copying ran at 34e9 with huge pages and 9e9 without, and
# bounce buffers at about 3e9 a thread, up to 22e9.
_BOUNCE_SPEED_PER_THREAD, _BEST_BOUNCE_SPEED = 3e9, 16e9
_ENOUGH_TO_JUDGE = 512 << 20

# Each uploader's pinned parts stay mapped until they are unpinned, even if Ctrl-C makes that never.
# Otherwise the driver would take memory that is mapped there later for the old pages.
_mapped: dict["Uploader", list[memoryview]] = {}


class Uploader:
    """Call `close` once the device is idle."""

    def __init__(self, device: Device) -> None:
        self.permutations = Permutations()
        self._device = device
        self._bounce = Bounce(device, self.permutations)
        self._pins = ExitStack()

    def address_of_permuted(self, tensor: Tensor) -> int | None:
        if Way.PERMUTING not in self._device.ways:
            return None
        return self.permutations.add(tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride())

    def copy(self, table: Table, threads: int) -> None:
        """Any thread may. On return the sources may be reused."""
        self._bounce.upload(table, threads)

    def copy_snapshot(self, parts: list[tuple[memoryview, Table]], threads: int) -> None:
        """Copy from parts that stay as they are until `close`. Each is pinned while the last is in flight."""
        rest, pinned_bytes, started = [], 0, time.perf_counter()
        is_worth_pinning = Way.PINNED_SNAPSHOT in self._device.ways
        bounce_speed = min(threads * _BOUNCE_SPEED_PER_THREAD, _BEST_BOUNCE_SPEED)
        for part, table in parts:
            try:
                rest.append(self.copy_pinned(part, table) if is_worth_pinning else table)
            except DriverError as error:
                log.warning("restore goes on through pinned buffers: %s", error)
                rest.append(table)
                is_worth_pinning = False
            pinned_bytes += table[:, 2].sum() - rest[-1][:, 2].sum()
            bounced_by_now = bounce_speed * (time.perf_counter() - started)
            if _ENOUGH_TO_JUDGE <= pinned_bytes < bounced_by_now:
                is_worth_pinning = False
        self.copy(np.concatenate(rest), threads)

    def copy_pinned(self, part: memoryview, table: Table) -> Table:
        """Pin the pages that long rows read, and queue those rows on a copy engine. Returns the rest."""
        is_long = (table[:, 2] >= SHORTEST_TRANSFER) & (table[:, 1] < LOGICAL)
        if not len(long := table[is_long]):
            return table
        # Whole pages only, since a page shared with the next part could not be pinned again.
        low = round_up(int(long[:, 0].min()), mmap.PAGESIZE)
        high = int((long[:, 0] + long[:, 2]).max()) // mmap.PAGESIZE * mmap.PAGESIZE
        if 2 * long[:, 2].sum() < high - low:
            return table
        _mapped.setdefault(self, []).append(part[:])
        self._pins.callback(self._device.pin(low, high - low, writable=False))
        with self._device.entered():
            self._device.copy_to_device(clip(long, low, high).tolist())
        return np.concatenate([table[~is_long], clip(long, 0, low), clip(long, high, LOGICAL)])

    def unpin(self) -> None:
        self._pins.close()
        _mapped.pop(self, None)

    def close(self) -> None:
        """Unpinning takes nearly as long as the copy did, so the restore does not wait for it."""
        if self in _mapped:
            # Not a daemon, or the driver could shut down under it.
            threading.Thread(target=self.unpin, name="flashckpt-unpin", daemon=False).start()
