"""`async_save`, `load` and `wait`, for scripts that call torch.save and torch.load."""

import errno
import logging
import multiprocessing.util
import os
import pickle
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any

import torch

from flashckpt.capture.fence import fence, install_fence
from flashckpt.collector import collector_paused
from flashckpt.errors import CheckpointError, UsageError, WaitTimeoutError
from flashckpt.integrations.torchfile import audit, others, pickling
from flashckpt.integrations.torchfile.engine import Engine, Pending
from flashckpt.saver import outputs
from flashckpt.saver.outputs import Options
from flashckpt.storage.store import Directory, canonical_url, is_local

log = logging.getLogger("flashckpt")

_engines: dict[str | None, Engine] = {}
"""One for local paths, and one for each set of options for URLs."""
_lock = threading.RLock()

install_fence()  # so that optimizers are known by the first save


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _engines.clear()


os.register_at_fork(after_in_child=_forget_parent)


@collector_paused()
def async_save(
    obj: object,
    f: Directory | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    *,
    also: Directory | Iterable[Directory] = (),
    storage_options: Options = None,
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
        fence()
        engine = _engine_for(locations, storage_options)
        return engine.save(pickling.dump(obj, None, pickle_module, pickle_protocol), locations)


def load(
    f: Directory | IO[bytes],
    map_location: Any = None,
    *,
    storage_options: Options = None,
    **torch_options: Any,
) -> Any:
    """As torch.load, of a path or a URL. It first waits for any save of it that this node has under way."""
    if not isinstance(f, str | os.PathLike):
        return torch.load(f, map_location, **torch_options)
    location = canonical_url(f)
    for engine in _all_engines():
        for pending in engine.unsettled():
            if location in pending.ticket.locations:
                pending.finish()
    others.wait_for_living(location)
    others.settle_dead([location], storage_options)
    if is_local(location):
        return torch.load(location, map_location, **torch_options)
    system, path = outputs.remote(location, storage_options)
    with system.open(path, "rb") as file:
        return torch.load(file, map_location, **torch_options)


def wait(timeout: float | None = None) -> None:
    """Return when every `async_save` so far is durable, and any that dead trainers left on this node."""
    started = time.monotonic()
    for pending in _pending():
        try:
            with suppress(CheckpointError):
                pending.finish(timeout and max(0, timeout - (time.monotonic() - started)))
        except TimeoutError:
            raise WaitTimeoutError(f"{pending.ticket.locations[0]} is not written yet") from None
    fence()
    _raise_failure()
    others.settle_dead(None, None)


def remove(path: Directory, storage_options: Options = None) -> None:
    """Delete a file once the last save is durable, and not if that fails."""
    location = canonical_url(path)
    if is_local(location):  # a link is deleted, not its target
        folder, name = os.path.split(os.fspath(path).removeprefix("file://"))
        location = os.path.join(canonical_url(folder or "."), name)
    with _lock:
        _raise_failure()
        _engine_for([location], storage_options).remove(location)


def will_exist(path: Directory) -> bool | None:
    """Whether the file exists once what is under way is done. None if nothing under way concerns it."""
    location = canonical_url(path)
    tickets = [pending.ticket for pending in _pending() if location in pending.ticket.locations]
    return tickets[-1].remove_after is None if tickets else None


def close() -> None:
    """Wait, then free the shared memory. A later save reserves it again."""
    with _lock:
        for engine in _engines.values():
            engine.close()
        try:
            _raise_failure()
        finally:
            _engines.clear()


def _close_at_exit() -> None:
    with suppress(CheckpointError):  # it was logged when it happened
        close()


def _all_engines() -> list[Engine]:
    return list(_engines.values())


def _pending() -> list[Pending]:
    return [pending for engine in _all_engines() for pending in list(engine.pending)]


def _raise_failure() -> None:
    for engine in _all_engines():
        if engine.failed and (first := engine.failed.popleft().done.exception()):
            while engine.failed:
                first.add_note(f"Also: {engine.failed.popleft().done.exception()}")
            raise first


def _engine_for(locations: list[str], options: Options) -> Engine:
    is_remote = not all(map(is_local, locations))
    key = repr(options or {}) if is_remote else None
    if key not in _engines:
        if not _engines:
            # Unlike atexit, this also runs in multiprocessing's workers.
            multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)
        _engines[key] = Engine(options, needs_access=is_remote)
        audit.install(_all_engines)
    for engine in _all_engines():  # only one engine's saves are ordered among themselves
        for pending in list(engine.pending) if engine is not _engines[key] else ():
            if not set(locations).isdisjoint(pending.ticket.locations):
                pending.finish()
    return _engines[key]


def _is_stream(target: Any) -> bool:
    if not isinstance(target, str | os.PathLike):
        return hasattr(target, "write")
    return os.path.exists(target) and not (os.path.isfile(target) or os.path.isdir(target))


def _writable(target: Any) -> str:
    if not isinstance(target, str | os.PathLike) or not os.fspath(target):
        raise UsageError(f"async_save needs a path, a URL or an open file, not {target!r}")
    if is_local(location := canonical_url(target)):
        folder = os.path.dirname(location)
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
