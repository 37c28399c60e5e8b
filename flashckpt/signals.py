"""Keeping Python's signal handlers out of code that they must not enter twice, or leave half done.

A handler runs in the main thread, between any two bytecodes, whatever locks that thread holds. Masking
does not stop that, since another thread would take the signal. So the handlers are swapped for a while.
"""

import _signal  # `signal` makes an enum of each result, at 20 times the cost
import ctypes
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from itertools import compress
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_Handler = Callable[[int, FrameType | None], Any]

_SIGNALS = range(1, _signal.NSIG)
_POLL_SECONDS = 0.05
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 64  # larger than any `struct sigaction`


class _Held(threading.local):
    calls: dict[int, Callable[[], Any]] | None = None
    """The handlers that are due, by signal. None while they may run."""
    can_start_again = False


class _SignalIsDue(BaseException):
    pass


_held = _Held()
os.register_at_fork(after_in_child=lambda: vars(_held).clear())


def _set_handler(number: int, handler: _Handler) -> None:
    """In Python's table alone: native code may have changed the kernel's entry, or its flags."""
    _sigaction(number, None, action := _Action())
    _signal.signal(number, handler)
    _sigaction(number, action, None)


def _stand_in(handler: _Handler, number: int, frame: FrameType | None) -> None:
    if _held.calls is None:
        handler(number, frame)
    elif number in _held.calls and handler is _signal.default_int_handler:
        del _held.calls[number]  # a second Ctrl-C gets through, in case a user's `state_dict` hangs
        handler(number, frame)
    else:
        _held.calls[number] = partial(handler, number, frame)


@contextmanager
def signals_held() -> Iterator[None]:
    """Handlers, Ctrl-C's among them, run when the block ends. It must not wait for long."""
    if _held.calls is not None or threading.current_thread() is not threading.main_thread():
        yield
        return
    calls: dict[int, Callable[[], Any]] = {}
    swapped: list[tuple[int, _Handler, _Handler]] = []
    stand_in: _Handler
    try:
        for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
            handler = _signal.getsignal(number)
            swapped.append((number, handler, stand_in := partial(_stand_in, handler)))
            _set_handler(number, stand_in)
        _held.calls = calls
        yield
    finally:
        _held.calls = None
        with ExitStack() as due:  # each is called even if another raises
            for call in calls.values():
                due.callback(call)
            for number, handler, stand_in in swapped:
                if _signal.getsignal(number) is stand_in:
                    _set_handler(number, handler)


def uninterrupted(call: Callable[P, R]) -> Callable[P, R]:
    """Hold signals during `call`. If it gives way to one, it starts again after the handler."""

    @wraps(call)
    def held(*args: P.args, **kwargs: P.kwargs) -> R:
        if _held.calls is not None:
            return call(*args, **kwargs)
        while True:
            with signals_held(), suppress(_SignalIsDue):
                try:
                    _held.can_start_again = True
                    return call(*args, **kwargs)
                finally:
                    _held.can_start_again = False

    return held


def give_way_to_signals() -> None:
    """For a long wait in an `uninterrupted` call that has changed nothing yet."""
    if _held.calls and _held.can_start_again:
        raise _SignalIsDue


def wait_for(futures: Collection[Future[Any]], timeout: float | None) -> bool:
    """Whether all were done in time. A handler never finds one locked, so it can wait for them too."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        with signals_held():
            is_done = not wait(futures, max(0, min(deadline - time.monotonic(), _POLL_SECONDS))).not_done
        if is_done or time.monotonic() >= deadline:
            return is_done
