"""Single files at a path or a URL, which appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from flashckpt.errors import CheckpointError, Failure, StorageError
from flashckpt.saver.torchzip import Sink
from flashckpt.storage.local import sync_folder
from flashckpt.storage.redaction import redacted
from flashckpt.storage.store import is_local

Options = dict[str, Any] | None

_WRITE_BEHIND = 32 << 20


@contextmanager
def explained(action: str, location: str, options: Options = None) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # the cloud SDKs' errors share no base
        cause = (isinstance(error, OSError) and error.strerror) or Failure.of(error).message
        message = f"cannot {action} {location}: {cause}"
        if is_local(location):
            raise StorageError(message) from error
        raise StorageError(redacted(message, options or {})) from None


def remote(url: str, options: Options) -> tuple[Any, str]:
    """A file system that caches nothing, and the path in it."""
    import fsspec

    return fsspec.url_to_fs(url, **{**(options or {}), "use_listings_cache": False})


def make_temporary(path: str) -> str:
    """An empty file beside `path`."""
    temporary = os.path.join(os.path.dirname(path), f".flashckpt-{secrets.token_hex(8)}.tmp")
    with explained("write", path), open(temporary, "xb"):
        return temporary


def discard(temporary: str) -> None:
    with suppress(OSError):
        os.unlink(temporary)


class _WriteBehind:
    """Keeps the disk busy from the start, and the page cache small."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._unsent = 0

    def write(self, data: Any) -> None:
        self._unsent += self._file.write(data)
        if self._unsent >= _WRITE_BEHIND:
            self._unsent = 0
            # This starts writing the dirty pages, and drops those that are written.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def filling(temporary: str, path: str) -> Iterator[Sink]:
    """Write a temporary file durably. It must exist."""
    with explained("write", path), open(os.open(temporary, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        with suppress(OSError):  # there is no file to replace, or the file system has no modes
            shutil.copymode(path, temporary)
        yield _WriteBehind(file)
        file.flush()
        os.fsync(file.fileno())


def put_in_place(temporary: str, path: str) -> None:
    with explained("write", path):
        os.replace(temporary, path)
        sync_folder(os.path.dirname(path))


@contextmanager
def uploading(url: str, options: Options) -> Iterator[Sink]:
    with explained("write", url, options):
        system, path = remote(url, options)
        file = system.open(path, "wb")
        try:
            yield file
            file.close()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True  # or collecting it would publish the fragment
            raise


@contextmanager
def replacing(location: str, options: Options) -> Iterator[Sink]:
    if not is_local(location):
        with uploading(location, options) as sink:
            yield sink
        return
    temporary = make_temporary(location)
    try:
        with filling(temporary, location) as sink:
            yield sink
        put_in_place(temporary, location)
    finally:
        discard(temporary)


def remove(location: str, options: Options) -> None:
    with explained("delete", location, options), suppress(FileNotFoundError):
        if is_local(location):
            os.unlink(location)
        else:
            system, path = remote(location, options)
            system.rm_file(path)
