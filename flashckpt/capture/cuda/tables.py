"""Arithmetic on tables of copies. A row is a source, a destination and a size."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Table = NDArray[np.int64]

PIECE = 512 << 10
"""The most that one block of the kernel copies."""
ALIGNMENT = 128
SHORTEST_TRANSFER = 256 << 10
"""Starting a transfer on a copy engine takes as long as moving this much with the kernel."""


def pinned(table: Table) -> torch.Tensor:
    """A copy that kernels can read."""
    return torch.from_numpy(np.ascontiguousarray(table)).pin_memory()


def cut(table: Table, unit: int = PIECE) -> Table:
    """Split rows wherever their destination crosses a multiple of `unit`, and drop the empty ones."""
    table = table[table[:, 2] > 0]
    first, ends = table[:, 1] // unit, table[:, 1] + table[:, 2]
    counts = (ends - 1) // unit - first + 1
    row = np.repeat(np.arange(len(table)), counts)
    cell = (first - (np.cumsum(counts) - counts))[row] + np.arange(len(row))
    low, high = np.maximum(cell * unit, table[row, 1]), np.minimum((cell + 1) * unit, ends[row])
    return np.stack([table[row, 0] + (low - table[row, 1]), low, high - low], axis=1)


def clip(table: Table, low: int, high: int) -> Table:
    """Shorten each row to its sources from `low` up to `high`. Some may become empty."""
    starts = np.maximum(table[:, 0], low)
    sizes = np.maximum(0, np.minimum(table[:, 0] + table[:, 2], high) - starts)
    return np.stack([starts, table[:, 1] + (starts - table[:, 0]), sizes], axis=1)


def paced(table: Table, longest: int) -> list[list[int]]:
    """Transfers, with empty rows between them as pauses. Each costs `save` a call, so there are few."""
    unit = min(longest, 1 << max(24, (int(table[:, 2].sum()) // 64).bit_length()))
    rows, unbroken = [], 0
    for row in cut(table, unit).tolist():
        if unbroken + row[2] > unit // 2 and unbroken:
            rows.append([0, 0, 0])
            unbroken = 0
        rows.append(row)
        unbroken += row[2]
    return rows


def packed(addresses: Table, sizes: Table) -> Table:
    """Offsets in a buffer for spans of these sizes, each aligned as its address is."""
    skews = addresses % ALIGNMENT
    rooms = -(-(skews + sizes) // ALIGNMENT) * ALIGNMENT
    return np.cumsum(rooms) - rooms + skews


class Route(NamedTuple):
    """How copies reach a slot. Offsets stand for addresses in the slot and in the staging buffer."""

    gather: Table
    """From tensors to the staging buffer."""
    onward: Table
    """From there to the slot, in long runs."""
    direct: Table
    """From tensors to the slot."""
    staging_size: int


def route(table: Table, room: int) -> Route:
    """Send as much of `table` as fits through a staging buffer of `room` bytes."""
    pieces = cut(table[np.argsort(table[:, 1])])
    sources, places, sizes = pieces.T
    # A run has no gaps, since the host and other devices write between this one's tensors.
    starts_run = np.diff(places, prepend=-1) != np.roll(sizes, 1)
    starts_run[:1] = True
    run = np.cumsum(starts_run) - 1
    run_places, run_sizes = places[starts_run], np.add.reduceat(sizes, np.flatnonzero(starts_run))
    is_long = run_sizes >= SHORTEST_TRANSFER
    run_offsets = packed(run_places * is_long, run_sizes * is_long)
    offsets = places + (run_offsets - run_places)[run]
    is_staged = is_long[run] & (offsets + sizes <= room)
    end = int((offsets + sizes)[is_staged].max(initial=0))
    onward = np.stack([run_offsets, run_places, np.minimum(run_sizes, end - run_offsets)], axis=1)
    gather = np.stack([sources, offsets, sizes], axis=1)
    return Route(gather[is_staged], onward[is_long & (run_offsets < end)], pieces[~is_staged], end)
