"""`async_save`, `load` and `wait`, for scripts that call torch.save and torch.load."""

import copy
import errno
import os
import pickle
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import IO, Any

import torch

from flashckpt.capture.fence import fence, install_fence
from flashckpt.collector import collector_paused
from flashckpt.errors import StorageError, UsageError
from flashckpt.integrations.torchfile import audit, pickling
from flashckpt.pipeline.engine import Save
from flashckpt.pipeline.exiting import at_exit
from flashckpt.pipeline.file_saves import FileRemoval, FileRun
from flashckpt.pipeline.handle import HelpedFuture
from flashckpt.pipeline.pending_files import finish_for_dead, wait_for_living
from flashckpt.saver.environment import checked_options
from flashckpt.signals import uninterrupted
from flashckpt.storage.store import (
    Directory,
    StorageOptions,
    canonical_url,
    checked_for_saver,
    is_local,
    split_location,
)

_LOAD_TRIES = 5

_run: FileRun | None = None
_lock = threading.RLock()

install_fence()  # so that optimizers are known by the first save


def _forget_parent() -> None:
    global _lock, _run
    _lock, _run = threading.RLock(), None


os.register_at_fork(after_in_child=_forget_parent)


@collector_paused()
def async_save(
    obj: object,
    f: Directory | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    *,
    also: Directory | Iterable[Directory] = (),
    storage_options: StorageOptions = None,
    **torch_options: Any,
) -> Future[None]:
    """As torch.save, but the saver writes the file, even if this process is killed.

    `obj` may change as soon as this returns. `f` is a path or a URL, and `also` names further copies.
    Each is replaced atomically. The future is done when all are durable.
    """
    copies = [also] if isinstance(also, str | os.PathLike) else list(also)
    with _lock:
        _raise_failure()
        if torch_options or _is_stream(f):
            # Open files, devices and torch's older formats are beyond the saver.
            wait()
            for target in (f, *copies):
                torch.save(obj, target, pickle_module, pickle_protocol, **torch_options)
            done: Future[None] = Future()
            done.set_result(None)
            return done
        locations = list(dict.fromkeys(map(_writable, [f, *copies])))
        options = None if all(map(is_local, locations)) else copy.deepcopy(checked_options(storage_options))
        return _save(obj, pickle_module, pickle_protocol, locations, options)


@uninterrupted
def _save(
    obj: object, pickle_module: Any, protocol: int, locations: list[str], options: StorageOptions
) -> Future[None]:
    fence()
    run = _started()
    return _without_result(run.save(*pickling.dump(obj, None, pickle_module, protocol), locations, options))


def load(
    f: Directory | IO[bytes],
    map_location: Any = None,
    *,
    storage_options: StorageOptions = None,
    **torch_options: Any,
) -> Any:
    """As torch.load, of a path or a URL. It first waits for any save of it that this node has under way."""
    if not isinstance(f, str | os.PathLike):
        return torch.load(f, map_location, **torch_options)
    location = canonical_url(f)
    for change in _run.unsettled() if _run else ():
        if location in change.locations:
            change.handle.persisted.result()
    wait_for_living(location)
    finish_for_dead([location], storage_options)
    if is_local(location):
        return torch.load(location, map_location, **torch_options)
    return _load_url(
        location, storage_options, partial(torch.load, map_location=map_location, **torch_options)
    )


def _load_url(url: str, storage_options: StorageOptions, load_file: Callable[[IO[bytes]], Any]) -> Any:
    """It is read in ranges, so one that is replaced meanwhile would load as a mixture of two files."""
    import fsspec  # slow to import

    system, path = fsspec.url_to_fs(url, **(storage_options or {}) | {"use_listings_cache": False})

    def version() -> list[Any]:
        return list(map(system.info(path).get, ("size", "mtime", "etag", "ETag")))

    for _ in range(_LOAD_TRIES):
        before = version()
        try:
            with system.open(path, "rb") as file:
                loaded = load_file(file)
        except Exception:
            if version() == before:
                raise
        else:
            if version() == before:
                return loaded
    raise StorageError(f"{url} is replaced faster than it can be loaded. Save each file under a new name.")


def wait(timeout: float | None = None) -> None:
    """Return when every `async_save` so far is durable, and any that dead trainers left on this node."""
    if run := _run:
        run.engine.wait_stored(timeout)
    fence()
    _raise_failure()
    finish_for_dead(None, None)


def remove(path: Directory, storage_options: StorageOptions = None) -> None:
    """Delete a file once the last save is durable, and not if that fails."""
    location = canonical_url(path)
    if is_local(location):  # a link is deleted, not its target
        folder, name = os.path.split(os.fspath(path).removeprefix("file://"))
        location = os.path.join(canonical_url(folder or "."), name)
    with _lock:
        _raise_failure()
        _started().remove(checked_for_saver(location), storage_options)


def will_exist(path: Directory) -> bool | None:
    """Whether the file exists once what is under way is done. None if nothing under way concerns it."""
    location = canonical_url(path)
    changes = [change for change in _run.pending if location in change.locations] if _run else []
    return not isinstance(changes[-1], FileRemoval) if changes else None


def close() -> None:
    """Wait, then free the shared memory. A later save reserves it again."""
    global _run
    with _lock:
        try:
            if _run:
                _run.close()
        finally:
            _run = None


def _raise_failure() -> None:
    if run := _run:
        run.engine.raise_failure()


def _current() -> FileRun | None:
    return _run


def _started() -> FileRun:
    global _run
    if not _run:
        _run = FileRun()
        at_exit(close)
        audit.install(_current)
    return _run


def _without_result(save: Save) -> Future[None]:
    done: Future[None] = HelpedFuture(copying.capture if (copying := save.copying) else None)
    save.handle.persisted.add_done_callback(
        lambda stored: done.set_exception(error) if (error := stored.exception()) else done.set_result(None)
    )
    return done


def _is_stream(target: Any) -> bool:
    if not isinstance(target, str | os.PathLike):
        return hasattr(target, "write")
    return os.path.exists(target) and not (os.path.isfile(target) or os.path.isdir(target))


def _writable(target: Any) -> str:
    if not isinstance(target, str | os.PathLike) or not os.fspath(target):
        raise UsageError(f"async_save needs a path, a URL or an open file, not {target!r}")
    folder, _ = split_location(location := checked_for_saver(canonical_url(target)))
    if is_local(location):
        for is_wrong, code in (
            (not os.path.isdir(folder), errno.ENOENT),
            (os.path.isdir(location), errno.EISDIR),
            (not os.access(folder, os.W_OK), errno.EACCES),
        ):
            if is_wrong:
                raise OSError(code, os.strerror(code), os.fspath(target))
    else:
        from flashckpt.storage.blob.connect import client_for  # fsspec is slow to import

        client_for(location, {})  # refuses what the saver could not reach
    return location
