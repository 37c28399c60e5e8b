"""Copying CPU tensors: guarded ones in the background, the rest at once."""

import threading

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from flashckpt._native import Copy
from flashckpt.capture.blocking import copy_irregular
from flashckpt.capture.devices import HOST
from flashckpt.capture.guard import Guardable, Guards
from flashckpt.capture.layout import Layout, Rows
from flashckpt.capture.sources import Sources
from flashckpt.memory.slot import Slot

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
        irregular = [item for item in layout.irregular if sources.devices[item[0].tensor] == HOST]
        is_guarded = np.zeros(len(tensors), dtype=bool)
        if guardable and layout.size >= _SMALLEST_DEFERRED:
            wanted = self._worth_guarding(rows) + [box.tensor for box, _, _ in irregular]
            self._guards = Guards(tensors, sources, guardable, wanted)
            is_guarded[list(self._guards.clones)] = True
        self._irregular = [item for item in irregular if is_guarded[item[0].tensor]]
        self._rearranging = threading.Lock()
        for box, first_row, at in irregular:
            if not is_guarded[box.tensor]:
                slot.require()
                copy_irregular(tensors[box.tensor], box, first_row, at, slot)
        is_late = is_guarded[rows[:, 0]]
        now = copy_table(np.concatenate([rows[~is_late], layout.sample_rows[HOST]]), sources, slot.address)
        later = copy_table(rows[is_late], sources, slot.address)
        self.deferred_bytes = int(later[:, 2].sum()) + sum(box.size for box, _, _ in self._irregular)
        if not slot.ready.done() and now[:, 2].sum() <= _LARGEST_STASH:
            later = np.concatenate([later, self._stash_away(now)])
        else:
            slot.require()
        Copy(now).run(self._cores)
        self._later = Copy(later)

    def _worth_guarding(self, rows: Rows) -> list[int]:
        is_small = rows[:, 3] < _SMALLEST_GUARDED
        would_wait_for_slot = not self._slot.ready.done() and rows[is_small, 3].sum() > _LARGEST_STASH // 2
        return list((rows if would_wait_for_slot else rows[~is_small])[:, 0].tolist())

    def _stash_away(self, table: NDArray[np.int64]) -> NDArray[np.int64]:
        """Point `table` at private memory, so as not to wait for the slot. Returns the onward copies."""
        self._stash = np.empty(table[:, 2].sum(), dtype=np.uint8)
        onward = table.copy()
        onward[:, 0] = table[:, 1] = self._stash.ctypes.data + np.cumsum(table[:, 2]) - table[:, 2]
        return onward

    def _copy_deferred(self, threads: int) -> None:
        self._later.run(threads)
        with self._rearranging:
            while self._guards and self._irregular:
                box, first_row, at = self._irregular[-1]
                copy_irregular(self._guards.clones[box.tensor], box, first_row, at, self._slot)
                self._irregular.pop()

    def complete(self) -> None:
        self._copy_deferred(self._background_threads)
        self._stash = None
        if self._guards:
            self._guards.drop_clones()

    def hurry(self) -> None:
        if self._slot.hurry():
            self._copy_deferred(max(1, self._cores - self._background_threads))

    def fence(self, writer: Optimizer | None) -> bool:
        return not self._guards or self._guards.lift(writer, self.hurry)
