"""Addresses for tensors that are dense but not row-major, such as channels-last ones.

Each gets a range of logical addresses, at which its bytes seem to lie in row-major order. So tables treat it
as any other tensor, and only the kernel translates. native/kernels.cu has the same layout.
"""

import math
import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from flashckpt.capture.cuda.tables import Table, pinned

LOGICAL = 1 << 62
"""No real address is this high."""
OFFSET_BITS = 40
_MOST_DIMENSIONS = 6


@lru_cache(4096)
def _dimensions(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Their number, then each one's size and stride from the innermost. None if the kernel cannot copy it."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if merged and stride == math.prod(merged[-1]):
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        elif size != 1:
            merged.append((size, stride))
    covered = 1
    for size, stride in sorted(merged, key=lambda dimension: dimension[1]):
        if stride != covered:  # it has gaps, or overlaps itself
            return None
        covered *= size
    if len(merged) > _MOST_DIMENSIONS or covered >= 1 << 32:
        return None
    padding = [(1, 0)] * (_MOST_DIMENSIONS - len(merged))
    return (len(merged), *(number for dimension in merged + padding for number in dimension))


class Permutations:
    """Add every tensor before the first kernel is launched, and keep this until the last has ended."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, ...]] = []
        self._pinned: Tensor | None = None
        self._lock = threading.Lock()

    def add(
        self, address: int, element_size: int, shape: Sequence[int], strides: Sequence[int]
    ) -> int | None:
        """The logical address of the tensor, or None if torch must copy it."""
        assert self._pinned is None
        if not (dimensions := _dimensions(tuple(shape), tuple(strides))):
            return None
        self._entries.append((address, element_size, *dimensions))
        return LOGICAL | (len(self._entries) - 1) << OFFSET_BITS

    def table(self) -> Table:
        return np.array(self._entries, dtype=np.int64)

    def address(self) -> int:
        """Of the table, for the kernel."""
        if not self._entries:
            return 0
        with self._lock:
            if self._pinned is None:
                self._pinned = pinned(self.table())
            return self._pinned.data_ptr()
