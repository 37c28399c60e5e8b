"""A stand-in for an NFS mount with default options: each node remembers missing names and old listings.

with nfs.export(folder, caches) as server:
    cluster.run(train, folder / "run", nodes="ab")  # the ranks, their savers and writers are clients
    server.expire_caches()

As in Linux, a node looks a name up afresh when it creates it or tries to, and lists a folder afresh after
changing it. The process that exports the folder sees it as it is.
"""

import builtins
import errno
import hashlib
import io
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_SETTINGS = "SIMULATED_NFS"
_STARTUP = str(Path(__file__).with_name("startup"))
_LISTINGS = "listings.log"
_CALLS_BY_PATHS_CHANGED = {
    0: ("stat", "lstat", "listdir", "scandir"),
    1: ("mkdir", "rmdir", "unlink", "remove"),
    2: ("rename", "replace", "link"),
}


class Server:
    def __init__(self, caches: Path) -> None:
        self._caches = caches

    def expire_caches(self) -> None:
        """As if the cache time had passed on every node."""
        for entry in self._caches.glob("*.cached"):
            entry.unlink(missing_ok=True)

    def names_listed(self) -> int:
        """How many names all listings have returned so far."""
        return sum(map(int, (self._caches / _LISTINGS).read_text().split()))


@contextmanager
def export(folder: Path, caches: Path, seconds: float = 60) -> Iterator[Server]:
    """Ranks that start within this block cache what is under `folder` for `seconds`."""
    caches.mkdir()
    (caches / _LISTINGS).touch()
    os.environ[_SETTINGS] = json.dumps([str(folder), str(caches), seconds])
    sys.path.insert(0, _STARTUP)
    try:
        yield Server(caches)
    finally:
        sys.path.remove(_STARTUP)
        del os.environ[_SETTINGS]


class _Client:
    """One node's cache. It lies in files, because all processes of a node share the kernel's."""

    def __init__(self, folder: str, caches: str, seconds: float) -> None:
        self._folder, self._caches, self._seconds = folder, Path(caches), seconds
        self._node = os.environ["FLASHCKPT_MEMORY_DIR"]
        self._lstat = os.lstat

    def mounted(self, path: Any) -> str | None:
        """The absolute path, if it is on the mount."""
        if isinstance(path, str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(path))
            if f"{path}/".startswith(f"{self._folder}/"):
                return path
        return None

    def _entry(self, kind: str, path: str) -> Path:
        key = hashlib.sha256(os.fsencode(f"{self._node} {kind} {path}")).hexdigest()
        return self._caches / f"{key}.cached"

    def _recall(self, kind: str, path: str) -> Any:
        with suppress(FileNotFoundError):
            since, value = json.loads(self._entry(kind, path).read_text())
            if time.time() < since + self._seconds:
                return value
        return None

    def _remember(self, kind: str, path: str, value: Any) -> None:
        if self._seconds:
            temporary = self._caches / f"{threading.get_native_id()}.tmp"
            temporary.write_text(json.dumps([time.time(), value]))
            temporary.replace(self._entry(kind, path))

    def _forget(self, kind: str, path: str) -> None:
        self._entry(kind, path).unlink(missing_ok=True)

    def look_up(self, path: str) -> None:
        """Raise if the name, or a folder above it, is missing or is remembered as missing."""
        if len(path) <= len(self._folder):
            return
        self.look_up(os.path.dirname(path))
        if self._recall("missing", path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        try:
            self._lstat(path)
        except FileNotFoundError:
            self._remember("missing", path, True)
            self._look_again_if_made_here(path)
            raise

    def _look_again_if_made_here(self, path: str) -> None:
        """Another thread of this node may have made the name since the look-up. The kernel has a lock."""
        with suppress(FileNotFoundError):
            self._lstat(path)
            self._forget("missing", path)

    @contextmanager
    def changing(self, path: str) -> Iterator[None]:
        self.look_up(os.path.dirname(path))
        try:
            yield
        finally:
            self._forget("missing", path)
            self._forget("listing", path)
            self._forget("listing", os.path.dirname(path))

    def listing(self, path: str, listdir: Callable[[str], list[str]]) -> list[str]:
        if (names := self._recall("listing", path)) is None:
            self._remember("listing", path, names := listdir(path))
            if listdir(path) != names:  # this node may have changed the folder meanwhile
                self._forget("listing", path)
            for name in names if self._seconds else ():
                self._forget("missing", f"{path}/{name}")
        with open(self._caches / _LISTINGS, "a") as log:
            log.write(f"{len(names)}\n")
        return names


class _Entries(list):
    """Stands in for the iterator of `os.scandir`."""

    def __enter__(self) -> Iterator[os.DirEntry]:
        return iter(self)

    def __exit__(self, *_: object) -> None:
        pass


def mount_in_this_process() -> None:
    """Wrap the calls that take paths, if a folder is exported."""
    if _SETTINGS not in os.environ:
        return
    client = _Client(*json.loads(os.environ[_SETTINGS]))
    listdir, scandir = os.listdir, os.scandir

    def wrapped(call: Callable[..., Any], changed: Callable[..., list[Any]]) -> Callable[..., Any]:
        """`changed` picks the arguments that name what the call creates or removes."""

        def wrapper(*args: Any, **options: Any) -> Any:
            changes = [path for path in map(client.mounted, changed(*args, **options)) if path]
            if not changes and args and (path := client.mounted(args[0])):
                client.look_up(path)
            with ExitStack() as stack:
                for path in changes:
                    stack.enter_context(client.changing(path))
                return call(*args, **options)

        return wrapper

    def cached_listdir(path: Any = ".") -> list[str]:
        return client.listing(name, listdir) if (name := client.mounted(path)) else listdir(path)

    def cached_scandir(path: Any = ".") -> Any:
        if not client.mounted(path):
            return scandir(path)
        names = set(cached_listdir(path))
        return _Entries(entry for entry in scandir(path) if entry.name in names)

    def if_created(path: Any, flags: int, *_: Any, **__: Any) -> list[Any]:
        return [path] if flags & os.O_CREAT else []

    def if_written(file: Any, mode: str = "r", *_: Any, **__: Any) -> list[Any]:
        return [] if "r" in mode else [file]

    os.listdir, os.scandir = cached_listdir, cached_scandir
    for count, names in _CALLS_BY_PATHS_CHANGED.items():
        for name in names:
            setattr(os, name, wrapped(getattr(os, name), lambda *args, count=count, **_: args[:count]))
    os.open = wrapped(os.open, if_created)
    builtins.open = io.open = wrapped(io.open, if_written)
