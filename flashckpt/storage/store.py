"""The one interface to storage."""

import os
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from flashckpt.errors import DamagedError, UsageError, sized
from flashckpt.storage.limits import Limits, Throttle

Directory = str | os.PathLike[str]

_CREDENTIALS_IN_URL = re.compile(r"[\w+:-]+:/(/?[^/]*:.*@|.*\?)", re.DOTALL)


class Stat(NamedTuple):
    size: int
    changed: float
    """Seconds since the epoch. It tells debris from work in progress, and never orders checkpoints."""


class Store(ABC):
    """A checkpoint directory. Paths are relative to it and at most one folder deep.

    A missing file is a `FileNotFoundError`. Any other failure is a `StorageError`.
    """

    read_size: int
    """Bytes to ask for at once."""
    readers: int
    writers: int
    """Reads and writes to have under way at once."""

    def __init__(self, url: str, limits: Limits | None = None) -> None:
        self.url = url
        self.throttle = Throttle(limits.upload_limit if limits else None)

    def locate(self, path: str) -> str:
        return f"{self.url}/{path}" if path else self.url

    @abstractmethod
    def create(self) -> None:
        """Make the directory itself. Only trainers do: to a saver, a missing one was deleted or unmounted."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The files and folders in `folder`, uncached; none if it is missing."""

    @abstractmethod
    def names_in_folders(self, prefix: str) -> dict[str, list[str]]:
        """The files of every folder whose name starts with `prefix`."""

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """Look a file up directly, which sees it sooner than a listing does on mounted stores."""

    def exists(self, path: str) -> bool:
        return self.stat(path) is not None

    def appears(self, path: str, within: float) -> bool:
        """Whether a file that another node has just written comes into sight within so many seconds."""
        deadline = time.monotonic() + within
        while not (seen := self.exists(path)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return seen

    @abstractmethod
    def read(self, path: str, most: int = sys.maxsize) -> bytes:
        """A whole file. One of more than `most` bytes is not read, and counts as damaged."""

    @abstractmethod
    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        """Fill `buffer`, which is page-aligned, from byte `start`. Returns less only at the file's end."""

    @abstractmethod
    def write(self, path: str, data: memoryview) -> None:
        """Write a new file durably. After a crash it may be short."""

    @abstractmethod
    def publish(self, path: str, data: bytes) -> None:
        """Write a small new file durably, whole or not at all."""

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None:
        """Durably delete those of these files that exist."""

    @abstractmethod
    def remove_if_empty(self, folder: str) -> None: ...

    def open_uploads(self) -> dict[str, float]:
        """When each unfinished file was begun, where such files take up room that no listing shows."""
        return {}

    def abort_uploads(self, paths: Iterable[str]) -> None:
        """Drop the open uploads to these files."""
        return

    def briefly(self) -> AbstractContextManager[None]:
        """Within this, outages are not waited out: for cleaning up after a failure."""
        return nullcontext()

    def prepare_to_write(self) -> None:
        """Connect ahead of need. A trainer has reached this store, so silence is no sign of a wrong URL."""
        return


def too_large(location: str, most: int) -> DamagedError:
    return DamagedError(f"{location} is damaged: it is over the limit of {sized(most)}")


def canonical_url(directory: Directory) -> str:
    """The one spelling of a directory: an absolute path, or a URL with no trailing slash."""
    text = os.fspath(directory) if isinstance(directory, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise UsageError(f"the checkpoint directory must be a path or a URL, not {directory!r}")
    text = re.sub("^(file|local)://", "", text)
    if _CREDENTIALS_IN_URL.match(text):
        raise UsageError(
            "the checkpoint directory's URL has a password or a query, which would end up in logs. "
            "Pass credentials in storage_options or the environment."
        )
    if match := re.fullmatch(r"([\w+:-]+://)(.*?)/*", text, re.DOTALL):
        if not match[2]:
            raise UsageError(f"{text!r} names no bucket or folder")
        return match[1] + match[2]
    if re.match(r"(s3a?|az|abfss?|gs|gcs):/", text):
        raise UsageError(
            f"{text!r} looks like a URL that lost a slash, as Path() makes it. Pass it as a string."
        )
    return os.path.realpath(Path(text).expanduser())


def is_local(url: str) -> bool:
    return url.startswith("/")
