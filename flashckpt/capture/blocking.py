"""Copying with torch, on the current stream and before `save` returns: for what no mover takes."""

import numpy as np
import torch
from torch import Tensor

from flashckpt._native import Copy
from flashckpt.capture.layout import Layout, Rows, rows_of
from flashckpt.capture.sources import Sources
from flashckpt.format.parts import Box
from flashckpt.memory.slot import Slot

_LARGEST_BATCHED = 128 << 10
_BATCH = 1 << 20  # the device needs about this much memory for it


def copy_the_rest(
    tensors: list[Tensor], sources: Sources, layout: Layout, slot: Slot, taken: set[int]
) -> None:
    """`taken` are the devices that have a mover."""
    for box, first_row, at in layout.irregular:
        if sources.devices[box.tensor] not in taken:
            slot.require()
            copy_irregular(tensors[box.tensor], box, first_row, at, slot)
    for device in layout.rows.keys() - taken:
        _copy_rows(tensors, np.concatenate([layout.rows[device], layout.sample_rows[device]]), slot)


def copy_irregular(tensor: Tensor, box: Box, first_row: int, at: int, slot: Slot) -> None:
    _in_slot(slot, at, box.size).view(tensor.dtype).view(box.shape).copy_(rows_of(tensor, box, first_row))


def _in_slot(slot: Slot, at: int, size: int) -> Tensor:
    return torch.frombuffer(slot.view[at : at + size], dtype=torch.uint8)


def _copy_rows(tensors: list[Tensor], rows: Rows, slot: Slot) -> None:
    """Each copy waits for the device, so small ones are joined there first."""
    slot.require()
    data = {position: _bytes_of(tensors[position]) for position in set(rows[:, 0].tolist())}
    is_small = rows[:, 3] <= _LARGEST_BATCHED
    for position, start, at, size in rows[~is_small].tolist():
        _in_slot(slot, at, size).copy_(data[position][start : start + size])
    small = rows[is_small]
    for batch in np.split(small, np.flatnonzero(np.diff(small[:, 3].cumsum() // _BATCH)) + 1):
        if pieces := [data[position][start : start + size] for position, start, _, size in batch.tolist()]:
            joined, sizes = torch.cat(pieces).cpu(), batch[:, 3]
            starts = joined.data_ptr() + sizes.cumsum() - sizes
            Copy(np.stack([starts, slot.address + batch[:, 2], sizes], axis=1)).run(1)


def _bytes_of(tensor: Tensor) -> Tensor:
    """From its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8)
