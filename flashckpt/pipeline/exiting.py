"""Closing what the script has left open: at exit, or once the object that owns it is dropped."""

import ctypes
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from flashckpt.errors import CheckpointError

log = logging.getLogger("flashckpt")

_failed_in: set[int] = set()
"""Process ids."""
_watched_in: set[int] = set()


def at_exit(close: Callable[[], None]) -> multiprocessing.util.Finalize:
    """Unlike atexit, this also runs in multiprocessing's workers, and not in forked children."""
    if os.getpid() not in _watched_in:
        _watched_in.add(os.getpid())
        multiprocessing.util.Finalize(None, _set_exit_status, exitpriority=-1000)
    return multiprocessing.util.Finalize(None, close_unattended, (close,), exitpriority=0)


def close_unattended(close: Callable[[], None]) -> None:
    """No caller is left to raise to, so a failure becomes the process's exit status."""
    try:
        close()
    except CheckpointError as error:
        log.error("closing failed, so the exit status will be 1: %s", error)
        _failed_in.add(os.getpid())


def _set_exit_status() -> None:
    """An exit handler cannot change Python's status, so the process ends itself, after all other handlers."""
    if os.getpid() not in _failed_in:
        return
    if multiprocessing.parent_process():  # a worker ends with os._exit, which runs no handler of libc's
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, ValueError, OSError):
                stream.flush()
        os._exit(1)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
