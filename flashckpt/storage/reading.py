"""Reading ranges of stored parts, checked block by block."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from flashckpt.errors import DamagedError
from flashckpt.format.checksums import block_checksums
from flashckpt.format.schema import StoredPart
from flashckpt.memory.mapping import map_memory
from flashckpt.storage.store import Store
from flashckpt.threads import each

Ranges = tuple[tuple[int, int], ...]
"""Starts and ends in a part, on block boundaries."""


class Read(NamedTuple):
    path: str
    stored: StoredPart
    start: int
    size: int


def windows(ranges: Ranges, size: int) -> Iterator[tuple[int, int]]:
    """Cut ranges into starts and sizes of at most `size`, which is a multiple of every block size."""
    for start, end in ranges:
        yield from ((at, min(size, end - at)) for at in range(start, end, size))


def read_verified(store: Store, read: Read, buffer: memoryview) -> memoryview:
    data = buffer[: read.size]
    location = store.locate(read.path)
    try:
        count = store.read_into(read.path, read.start, data)
    except FileNotFoundError:
        raise DamagedError(f"{location} is missing") from None
    if count < read.size:
        raise DamagedError(f"{location} is truncated: it should have {read.stored.part.size} bytes")
    block = read.stored.part.block
    if not read.stored.checksums.startswith(block_checksums(data, block), read.start // block * 8):
        raise DamagedError(
            f"{location} is damaged: bytes {read.start}-{read.start + count} fail their checksum"
        )
    return data


def read_all(
    store: Store, reads: Iterable[Read], consume: Callable[[Read, memoryview], None]
) -> dict[str, str]:
    """Pass each good read to `consume`, from several threads. Returns what is wrong with each bad file."""
    reads = list(reads)
    damage: dict[str, str] = {}
    largest = max((read.size for read in reads), default=0)
    own = threading.local()

    def work(read: Read) -> None:
        if not hasattr(own, "buffer"):
            own.buffer = map_memory(largest)
        if read.path not in damage:
            try:
                consume(read, read_verified(store, read, own.buffer))
            except DamagedError as error:
                damage[read.path] = str(error)

    each(work, reads, store.readers)
    return damage
