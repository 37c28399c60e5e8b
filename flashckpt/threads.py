"""Background threads that keep working while the interpreter exits, unlike an Executor's."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from flashckpt.signals import signals_held

T = TypeVar("T")
R = TypeVar("R")


def _resolve(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    threading.Thread(target=_resolve, args=(future, work), name=f"flashckpt-{name}", daemon=True).start()
    return future


def each(work: Callable[[T], R], items: Iterable[T], at_once: int) -> list[R]:
    """The results, in order. After a failure no more are begun, and it is raised once all have ended."""
    numbered = list(enumerate(items))
    if min(len(numbered), at_once) <= 1:
        return [work(item) for _, item in numbered]
    queue = iter(numbered)
    results: dict[int, R] = {}
    failed = threading.Event()

    def serve() -> None:
        try:
            for number, item in queue:
                if not failed.is_set():
                    results[number] = work(item)
        except Exception:
            failed.set()
            raise

    workers = [in_background("worker", serve) for _ in numbered[:at_once]]
    try:
        wait(workers)
    finally:
        failed.set()  # Ctrl-C
    for worker in workers:
        worker.result()
    return [results[number] for number, _ in numbered]


class Gate:
    """Lets threads through until it is closed. One that Ctrl-C left behind then does no more harm."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._is_closed = False

    def run(self, work: Callable[[], object]) -> None:
        """Do `work`, unless the gate is closed. It must not take long."""
        with signals_held():
            with self._changed:
                if self._is_closed:
                    return
                self._inside += 1
            try:
                work()
            finally:
                with self._changed:
                    self._inside -= 1
                    self._changed.notify_all()

    def close(self) -> None:
        """Return when no thread is inside."""
        with signals_held(), self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._inside)


class SerialWorker:
    """One thread that runs tasks in the order they were given."""

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"flashckpt-{name}", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, work))
        return future

    def stop(self, *, wait: bool = True) -> None:
        """End the thread after the tasks given so far."""
        self._tasks.put(None)
        if wait:
            self._thread.join()

    def _run(self) -> None:
        while task := self._tasks.get():
            _resolve(*task)
            del task  # or the last save's tensors would live until the next
