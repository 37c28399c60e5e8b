"""Keeping Python's garbage collector out of calls that make a short-lived object for every tensor."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()
os.register_at_fork(after_in_child=lambda: gc.enable() if _pauses else None)  # its thread is not copied
os.register_at_fork(after_in_child=_pauses.clear)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Those objects would set off full collections, which take over 100 ms once torch is loaded."""
    if not gc.isenabled():  # whoever turns it off turns it on again, so no order of threads leaves it off
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)
