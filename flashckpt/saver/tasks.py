"""The order of one launch's tasks. Trainers' tasks go first come, first served; a flush goes first.

When time is short, the newest state matters most, so a task is interrupted by one for a newer attempt.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from flashckpt.errors import Failure, SharedMemoryError
from flashckpt.format.schema import Attempt
from flashckpt.saver.protocol import Commit, Flush, Reply, Task, Write
from flashckpt.threads import SerialWorker


@dataclass
class _Entry:
    task: Task
    attempt: Attempt | None
    """The newest that it stores."""
    answer: Future[Reply] = field(default_factory=Future)


class TaskQueue:
    def __init__(self, run: Callable[[Task], Reply], interrupt: Callable[[bool], None]) -> None:
        self._run = run
        self._interrupt = interrupt
        self._worker = SerialWorker("job")
        self._lock = threading.Lock()
        self._queue: deque[_Entry] = deque()
        self._running: _Entry | None = None
        self._closed = False

    def submit(self, task: Task) -> Future[Reply]:
        attempt = task.attempt if isinstance(task, Write | Commit) else None
        with self._lock:
            flush = self._running if self._running and isinstance(self._running.task, Flush) else None
            if attempt and flush and (not flush.attempt or attempt >= flush.attempt):
                self._interrupt(attempt != flush.attempt)
            return self._enqueue(_Entry(task, attempt), len(self._queue))

    def flush(self, newest: Attempt | None) -> Future[Reply]:
        """Done when a flush that began after this call has ended. It may have been interrupted."""
        with self._lock:
            if newest and self._running and self._running.attempt and newest > self._running.attempt:
                self._interrupt(True)
            for entry in self._queue:
                if isinstance(entry.task, Flush):
                    entry.attempt = newest
                    return entry.answer
            return self._enqueue(_Entry(Flush(), newest), 0)

    def is_flushing(self) -> bool:
        with self._lock:
            return any(entry and isinstance(entry.task, Flush) for entry in (self._running, *self._queue))

    def between_tasks(self, chore: Callable[[], object]) -> None:
        self._worker.submit(chore)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._worker.stop(wait=False)

    def _enqueue(self, entry: _Entry, position: int) -> Future[Reply]:
        if self._closed:
            error = SharedMemoryError("the snapshots left shared memory before they could be stored")
            entry.answer.set_result(Reply(failure=Failure.of(error)))
        else:
            self._queue.insert(position, entry)
            self._worker.submit(self._run_all)
        return entry.answer

    def _run_all(self) -> None:
        while entry := self._next():
            reply = self._run(entry.task)
            with self._lock:
                self._running = None
                if reply.interrupted and not isinstance(entry.task, Flush):
                    self._queue.append(entry)
                    continue
            entry.answer.set_result(reply)

    def _next(self) -> _Entry | None:
        with self._lock:
            self._running = self._queue.popleft() if self._queue else None
            return self._running
