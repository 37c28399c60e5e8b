"""How much shared memory can be had, and what to do when it is too little."""

import math
import os
from pathlib import Path

from flashckpt.cgroup import memory_headroom
from flashckpt.errors import SharedMemoryError, sized


def tmpfs_free(folder: Path) -> float:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize if status.f_blocks else math.inf  # no blocks: no limit


def free_bytes(folder: Path) -> float:
    return min(tmpfs_free(folder), memory_headroom())


def shortage(root: Path, needed: int) -> tuple[str, str]:
    """The tighter limit, and how to raise it."""
    free, headroom = tmpfs_free(root), memory_headroom()
    if headroom < free:
        return f"only {sized(headroom)} of memory is left", "Raise the container's memory limit."
    gibibytes = math.ceil(1.5 * needed / 2**30)
    return (
        f"{root.parent} has {sized(free)} free",
        f"Give it {gibibytes} GiB: `docker run --shm-size={gibibytes}g`; in Kubernetes, an emptyDir with "
        "`medium: Memory` at /dev/shm; or set FLASHCKPT_MEMORY_DIR to a larger tmpfs.",
    )


def beyond_margin(folder: Path, snapshot_size: int) -> float:
    """Bytes that can be taken for comfort. The rest is left to DataLoaders and to training itself."""
    status = os.statvfs(folder)
    return min(tmpfs_free(folder) - status.f_blocks * status.f_frsize / 4, memory_headroom() - snapshot_size)


def out_of_space(folder: Path, slot_size: int, local_ranks: int, holders: str = "") -> SharedMemoryError:
    needed = 2 * slot_size * local_ranks
    cause, remedy = shortage(folder.parent, needed)
    return SharedMemoryError(
        f"too little shared memory: this node needs {sized(needed)} for two snapshots, but {cause}. "
        f"{holders}{remedy}"
    )
