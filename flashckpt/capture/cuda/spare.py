"""Device memory that a save may borrow without ever making training run out of it.

A buffer is handed back to torch's allocator as soon as its copies are queued. If training needs the
memory, the allocator waits for those copies and takes it, as it would any other cached block.
"""

from contextlib import suppress
from functools import cache

import torch
from torch import UntypedStorage

from flashckpt.capture.cuda.driver import Device

# NCCL, libraries and other processes allocate past torch, and cannot take a cached block back.
_SMALLEST_MARGIN = 1 << 30
_MARGIN_DIVISOR = 16
_GRAIN = 32 << 20


class Spare:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._cached = 0
        self._releases = 0

    def room(self, wanted: int) -> int:
        """How large a buffer may be."""
        index = self._device.index
        if torch.cuda.get_allocator_backend() != "native":
            return 0
        statistics = torch.cuda.memory_stats_as_nested_dict(index)
        if self._releases != statistics["num_device_free"]:
            self._cached, self._releases = 0, statistics["num_device_free"]
        if wanted <= self._cached:
            return self._cached
        free, total = torch.cuda.mem_get_info(index)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
        unused = min(free, allowed - statistics["reserved_bytes"]["all"]["current"])
        margin = max(_SMALLEST_MARGIN, total // _MARGIN_DIVISOR)
        return max(self._cached, min(unused - margin, wanted + _GRAIN) // _GRAIN * _GRAIN)

    def borrow(self, size: int) -> UntypedStorage | None:
        """A buffer for use on the device's private stream, unless another process has just taken the room."""
        with torch.cuda.stream(self._device.stream), suppress(torch.OutOfMemoryError):
            # Unlike torch.empty, a storage is not filled when algorithms are deterministic.
            storage = UntypedStorage(size, device=torch.device("cuda", self._device.index))
            self._cached = size
            return storage
        return None


spare_of = cache(Spare)
