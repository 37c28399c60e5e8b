"""Copying CPU tensors: guarded ones in the background, the rest at once."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashckpt._native import Copy
from flashckpt.capture.devices import HOST
from flashckpt.capture.guard import Guardable, Guards, lazy_clones_work
from flashckpt.capture.layout import Layout, Rows
from flashckpt.capture.sources import Sources
from flashckpt.memory.slots import Slot

_SMALLEST_GUARDED = 128 << 10  # copying less than this is quicker than guarding it
_SMALLEST_DEFERRED = 2 << 20
_LARGEST_STASH = 32 << 20
MOST_THREADS = 12  # more would only queue for the memory bus


def copy_table(rows: Rows, sources: Sources, slot_address: int) -> NDArray[np.int64]:
    """Rows as source address, destination address and size."""
    table = rows[:, 1:].copy()
    table[:, 0] += sources.address_array[rows[:, 0]]
    table[:, 1] += slot_address
    return table


class HostMover:
    def __init__(
        self,
        tensors: list[Tensor],
        sources: Sources,
        layout: Layout,
        slot: Slot,
        guardable: Guardable | None,
        cores: int,
    ) -> None:
        self._slot = slot
        self._cores = min(cores, MOST_THREADS)
        self._background_threads = max(1, min(cores - torch.get_num_threads(), MOST_THREADS))
        self._stash: NDArray[np.uint8] | None = None
        self._guards: Guards | None = None
        rows = layout.rows[HOST]
        is_guarded = np.zeros(len(tensors), dtype=bool)
        if guardable and rows[:, 3].sum() >= _SMALLEST_DEFERRED and lazy_clones_work(torch.device("cpu")):
            self._guards = Guards(tensors, sources, guardable, self._worth_guarding(rows))
            is_guarded[self._guards.positions] = True
        is_late = is_guarded[rows[:, 0]]
        now = copy_table(np.concatenate([rows[~is_late], layout.sample_rows[HOST]]), sources, slot.address)
        later = copy_table(rows[is_late], sources, slot.address)
        self.deferred_bytes = int(later[:, 2].sum())
        if not slot.ready.done() and now[:, 2].sum() <= _LARGEST_STASH:
            later = np.concatenate([later, self._stash_away(now)])
        else:
            slot.require()
        Copy(now).run(self._cores)
        self._later = Copy(later)

    def _worth_guarding(self, rows: Rows) -> list[int]:
        is_small = rows[:, 3] < _SMALLEST_GUARDED
        would_wait_for_slot = not self._slot.ready.done() and rows[is_small, 3].sum() > _LARGEST_STASH // 2
        return list(dict.fromkeys((rows if would_wait_for_slot else rows[~is_small])[:, 0].tolist()))

    def _stash_away(self, table: NDArray[np.int64]) -> NDArray[np.int64]:
        """Point `table` at private memory, so as not to wait for the slot. Returns the onward copies."""
        self._stash = np.empty(table[:, 2].sum(), dtype=np.uint8)
        onward = table.copy()
        onward[:, 0] = table[:, 1] = self._stash.ctypes.data + np.cumsum(table[:, 2]) - table[:, 2]
        return onward

    def complete(self) -> None:
        self._later.run(self._background_threads)
        self._stash = None
        if self._guards:
            self._guards.drop_clones()

    def hurry(self) -> None:
        if self._slot.hurry():
            self._later.run(max(1, self._cores - self._background_threads))

    def fence(self) -> None:
        if self._guards:
            self.hurry()
            self._guards.lift()
