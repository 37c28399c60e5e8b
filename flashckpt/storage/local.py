"""Local disks and mounted file systems."""

import errno
import fcntl
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from flashckpt.errors import StorageError
from flashckpt.format.files import TEMPORARY_SUFFIX
from flashckpt.format.parts import PAGE
from flashckpt.storage.store import Stat, Store, too_large

_WRITE_SIZE = 32 << 20
_DIRECT_FROM = 1 << 20  # smaller files gain nothing from bypassing the page cache
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_REMEDIES = {
    errno.ENOSPC: "Free some space, or set keep_last.",
    errno.EDQUOT: "Raise the quota, or set keep_last.",
    errno.EROFS: "Choose a writable directory; flashckpt.read() needs no write access.",
    errno.EACCES: "Fix its permissions, or choose another directory.",
    errno.ENOENT: "Was the directory deleted or unmounted?",
}


@contextmanager
def _explained(action: str, path: str, *, may_be_missing: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if may_be_missing and isinstance(error, FileNotFoundError):
            raise
        remedy = _REMEDIES.get(error.errno or 0, "Check the path and the file system.")
        raise StorageError(f"cannot {action} {path}: {error.strerror}. {remedy}") from error


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)  # NFS and blobfuse report failed writes here


@contextmanager
def _direct_io(fd: int) -> Iterator[None]:
    """Bypass the page cache. If that is refused, leave the block early: the caller carries on without."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    with _if_supported():
        yield
    fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def _bypass_cache(fd: int) -> None:
    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_DIRECT)


def sync_folder(path: str) -> None:
    with _opened(path, os.O_RDONLY | os.O_DIRECTORY) as fd, _if_supported():
        os.fsync(fd)


def _write_durably(path: str, data: memoryview, pace: Callable[[int], None] = lambda size: None) -> None:
    """Write a new file once, in order. A failure leaves no file."""
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(path))
    try:
        with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            done = 0

            def write(chunk: memoryview) -> int:
                count = os.write(fd, chunk)
                pace(count)
                return count

            if len(data) >= _DIRECT_FROM:
                with _direct_io(fd):
                    _bypass_cache(fd)
                    whole_pages = data[: len(data) // PAGE * PAGE]
                    while done < len(whole_pages):
                        done += write(whole_pages[done : done + _WRITE_SIZE])
            while done < len(data):
                done += write(data[done : done + _WRITE_SIZE])
            os.fsync(fd)
    except OSError:
        with suppress(OSError):
            os.unlink(path)
        raise


class LocalStore(Store):
    read_size = 4 << 20
    readers = 8
    writers = 4

    def create(self) -> None:
        with _explained("create the directory", self.url):
            created = []
            folder = self.url
            while not os.path.exists(folder):
                created.append(folder := os.path.dirname(folder))
            os.makedirs(self.url, exist_ok=True)
            for parent in created:
                sync_folder(parent)

    def names(self, folder: str = "") -> list[str]:
        path = self.locate(folder)
        with _explained("list", path):
            try:
                return os.listdir(path)
            except FileNotFoundError:
                return []
            except NotADirectoryError:
                if folder:  # someone else's file, named like one of our folders
                    return []
                raise

    def names_in_folders(self, prefix: str) -> dict[str, list[str]]:
        return {folder: self.names(folder) for folder in self.names() if folder.startswith(prefix)}

    def stat(self, path: str) -> Stat | None:
        with _explained("look up", self.locate(path)), suppress(FileNotFoundError):
            status = os.stat(self.locate(path))
            return Stat(status.st_size, max(status.st_mtime, status.st_ctime))  # a copy can keep its mtime
        return None

    def read(self, path: str, most: int = sys.maxsize) -> bytes:
        path = self.locate(path)
        with _explained("read", path, may_be_missing=True), open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > most:
                raise too_large(path, most)
            return file.read()

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        path = self.locate(path)
        with _explained("read", path, may_be_missing=True), _opened(path, os.O_RDONLY) as fd:
            done = 0
            with _direct_io(fd):
                _bypass_cache(fd)
                done = os.preadv(fd, [buffer[: len(buffer) // PAGE * PAGE]], start)
            while done < len(buffer) and (count := os.preadv(fd, [buffer[done:]], start + done)):
                done += count
            return done

    def write(self, path: str, data: memoryview) -> None:
        path = self.locate(path)
        with _explained("write", path):
            _write_durably(path, data, self.throttle.wait_to_send)
            self._sync_name(path)

    def publish(self, path: str, data: bytes) -> None:
        path = self.locate(path)
        temporary = path + TEMPORARY_SUFFIX
        with _explained("write", path):
            _write_durably(temporary, memoryview(data))
            try:
                os.rename(temporary, path)
            except OSError as error:
                with suppress(OSError):
                    os.unlink(temporary)
                if error.errno in (*_UNSUPPORTED, errno.EPERM):
                    # Stores with no rename, such as Mountpoint, show a file only once it is whole.
                    _write_durably(path, memoryview(data))
                elif not os.path.exists(path):  # NFS can report failure after succeeding
                    raise
            self._sync_name(path)

    def _sync_name(self, path: str) -> None:
        for folder in dict.fromkeys([os.path.dirname(path), self.url]):
            sync_folder(folder)

    def delete(self, paths: Iterable[str]) -> None:
        folders = set()
        for path in map(self.locate, paths):
            with _explained("delete", path), suppress(FileNotFoundError):
                os.unlink(path)
                folders.add(os.path.dirname(path))
        for folder in folders:
            with _explained("sync", folder), suppress(FileNotFoundError):
                sync_folder(folder)

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.locate(folder))
