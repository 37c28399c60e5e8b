"""Handing a part's bytes, as they arrive, to the tensors that want them."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashckpt.errors import DamagedError
from flashckpt.format.schema import Part
from flashckpt.memory.mapping import address_of
from flashckpt.storage.reading import Ranges
from flashckpt.threads import each

Carrier = Callable[[NDArray[np.int64], int], None]
"""Runs a table of copies from host memory to one device's, on some number of threads."""


class Detour:
    """Stored rows that torch must slice, cast or move. Those that arrive in pieces get a buffer."""

    def __init__(
        self, start: int, dtype: torch.dtype, shape: tuple[int, ...], cut: tuple[slice, ...], target: Tensor
    ):
        self.start = start
        self.size = self._lacking = math.prod(shape) * dtype.itemsize
        self._form = (dtype, shape, cut)
        self._target = target
        self._buffer: Tensor | None = None
        self._lock = threading.Lock()

    def deliver(self, start: int, data: memoryview) -> None:
        low, high = max(start, self.start), min(start + len(data), self.start + self.size)
        if high - low == self.size:
            return self._fill(torch.frombuffer(data[low - start : high - start], dtype=torch.uint8))
        with self._lock:
            if self._buffer is None:
                self._buffer = torch.empty(self.size, dtype=torch.uint8, device="cpu")
            self._buffer.numpy().data[low - self.start : high - self.start] = data[low - start : high - start]
            self._lacking -= high - low
            if not self._lacking:
                self._fill(self._buffer)
                self._buffer = None

    def _fill(self, stored: Tensor) -> None:
        dtype, shape, cut = self._form
        source, target = stored.view(dtype).view(shape)[cut], self._target
        unexpanded = tuple(slice(1) if stride == 0 else slice(None) for stride in target.stride())
        with torch.inference_mode(target.is_inference()):
            target[unexpanded].copy_(source[unexpanded])


class Needs:
    """What is wanted of one part."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.direct: dict[Carrier, list[int]] = defaultdict(list)
        """For each device: triples of an offset in the part, an address and a size."""
        self.detours: list[Detour] = []

    @cached_property
    def _tables(self) -> dict[Carrier, NDArray[np.int64]]:
        return {carry: np.array(rows, dtype=np.int64).reshape(-1, 3) for carry, rows in self.direct.items()}

    @cached_property
    def _spans(self) -> NDArray[np.int64]:
        """The start and end of each direct copy, then of each detour."""
        detours = np.array([(detour.start, detour.size) for detour in self.detours], dtype=np.int64)
        direct = [table[:, ::2] for table in self._tables.values()]
        return np.concatenate([*direct, detours.reshape(-1, 2)]).cumsum(axis=1)

    def check(self) -> None:
        if self._spans[:, 1].max() > self.part.size:
            raise DamagedError(f"the manifest places a tensor outside part {self.part.id}")

    def ranges(self) -> Ranges:
        block = self.part.block
        merged: list[list[int]] = []
        for first, last in sorted(set(map(tuple, ((self._spans - [0, 1]) // block).tolist()))):
            if merged and first <= merged[-1][1] + 1:
                merged[-1][1] = max(last, merged[-1][1])
            else:
                merged.append([first, last])
        if len(merged) == 1 and merged[0][0] * block <= self.part.size // 16:
            merged[0][0] = 0  # for so little more, the header is checked too
        return tuple((first * block, min(self.part.size, (last + 1) * block)) for first, last in merged)

    def deliver(self, start: int, data: memoryview, threads: int = 1) -> None:
        """Hand on the part's bytes from `start`. Any thread may, but each byte only once."""
        low, high = np.maximum(self._spans[:, 0], start), np.minimum(self._spans[:, 1], start + len(data))
        sizes, count = np.maximum(0, high - low), 0
        for carry, table in self._tables.items():
            own = slice(count, count := count + len(table))
            sources = low[own] + (address_of(data) - start)
            carry(np.stack([sources, table[:, 1] + (low[own] - table[:, 0]), sizes[own]], axis=1), threads)
        reached = [self.detours[number] for number in np.flatnonzero(sizes[count:])]
        each(lambda detour: detour.deliver(start, data), reached, max(1, threads // torch.get_num_threads()))
