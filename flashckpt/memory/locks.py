"""File locks, which the kernel releases when their holder dies."""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from flashckpt.memory.root import open_private

_open_locks: weakref.WeakSet["FileLock"] = weakref.WeakSet()


class FileLock:
    """An open file that can be locked. Forked children do not inherit it, so they never outlive its lock."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.fd = open_private(path, os.O_RDWR | (os.O_CREAT if create else 0))
        self._close = weakref.finalize(self, os.close, self.fd)
        self._close.atexit = False
        _open_locks.add(self)

    def acquire(self, *, shared: bool = False, wait: bool = False) -> bool:
        try:
            fcntl.flock(
                self.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
            )
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self.fd, fcntl.LOCK_UN)

    def is_deleted(self) -> bool:
        return os.fstat(self.fd).st_nlink == 0

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_locked(path: Path, *, shared: bool) -> bool:
    """Whether a lock of this kind on `path` would have to wait."""
    try:
        with FileLock(path) as lock:
            return not lock.acquire(shared=shared)
    except FileNotFoundError:
        return False


@contextmanager
def node_lock(root: Path) -> Iterator[None]:
    """Held for a moment by whoever divides the node's memory, or takes a directory, among its jobs."""
    with FileLock(root / "node.lock", create=True) as lock:
        lock.acquire(wait=True)
        yield


def _close_inherited() -> None:
    for lock in list(_open_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited)
