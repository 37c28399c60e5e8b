"""The saver: one per node and user. It routes requests; each launch's writer process does the I/O."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

import msgspec

from flashckpt.errors import CheckpointError, SharedMemoryError
from flashckpt.memory.folder import LaunchFolder
from flashckpt.memory.lifecycle import Worth
from flashckpt.memory.locks import FileLock
from flashckpt.memory.reclaim import reclaim
from flashckpt.memory.root import make_private
from flashckpt.saver.job import Job
from flashckpt.saver.protocol import (
    Access,
    Attach,
    Configure,
    Flush,
    Forget,
    NoteCommit,
    Reply,
    Request,
    Retire,
    Retry,
    Status,
    Stop,
    Task,
    Wire,
    lock_path,
    namespaces,
)
from flashckpt.saver.server import Server, answer_when_done
from flashckpt.saver.services import Services
from flashckpt.saver.status import DRAIN_POLL_SECONDS, Drain, SaverStatus, report_durability

log = logging.getLogger("flashckpt.saver")

IDLE_SECONDS = 600.0
_TICK_SECONDS = 2.0


class Saver:
    """With a `log_file` it was started on demand: it exits when idle, and makes way for a standalone one."""

    def __init__(self, root: Path, lock: FileLock, log_file: Path | None = None) -> None:
        self._root = root
        self._root_lock = lock
        self._log_file = log_file
        self._lock = threading.RLock()
        self._jobs: dict[str, Job] = {}
        self._trainers: dict[Wire, Job] = {}
        self._wake: SimpleQueue[None] = SimpleQueue()  # its `put` is safe in a signal handler
        self._signal: str | None = None
        self._stopped_runs: set[str] = set()
        self._is_retiring = False
        self.services = Services(self.status, self._stop)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._on_signal(number))
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):  # schedulers mean these for trainers
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a blocked signal is inherited from the parent
        self._server = Server(root, self._handle, self._hang_up)

    @classmethod
    def take_root(cls, root: Path, log_file: Path | None = None) -> Self | None:
        """Become this node's saver. None if it has one."""
        lock = FileLock(lock_path(make_private(root)), create=True)
        return cls(root, lock, log_file) if lock.acquire() else None

    def has_lost_root(self) -> bool:
        return self._root_lock.is_deleted()

    def serve(self, idle_seconds: float = IDLE_SECONDS, grace: float | None = None) -> bool:
        """Serve until a signal, or until there is no more need. False if a signal left steps unstored."""
        self._server.start()
        log.info("saver %d is serving %s", os.getpid(), self._root)
        last_needed = time.monotonic()
        while not self._signal:
            if self._tend(idle_seconds):
                last_needed = time.monotonic()
            # Once the folder is deleted nobody can reach this saver, and a second one may start.
            if (self._is_retiring or self.has_lost_root()) and not any(
                job.flushing and not job.retrying for job in self.status().jobs
            ):
                log.info("saver %d makes way for another", os.getpid())
                return True
            if self._log_file and time.monotonic() > last_needed + idle_seconds:
                reclaim(LaunchFolder.all(self._root), Worth.QUICK_RESTART)
                log.info("saver %d is idle and exits", os.getpid())
                return True
            with suppress(Empty):
                self._wake.get(timeout=min(_TICK_SECONDS, idle_seconds))
        return self._drain(grace)

    def status(self) -> SaverStatus:
        return SaverStatus(
            pid=os.getpid(),
            memory_dir=str(self._root),
            log=str(self._log_file) if self._log_file else None,
            jobs=[job.status() for job in self._all_jobs() if job.folder.path.exists()],
            eviction=self.services.cloud,
            metrics=self.services.metrics_url,
            stopping=self._signal or self.services.notice,
            faults=self.services.faults,
        )

    def _on_signal(self, number: int) -> None:
        self._signal = signal.Signals(number).name
        self._wake.put(None)

    def _drain(self, grace: float | None) -> bool:
        limit = Drain(grace)
        self._stop(self._signal or "")
        while not limit.is_over(jobs := self.status().jobs):
            time.sleep(DRAIN_POLL_SECONDS)
        return report_durability(jobs)

    def _stop(self, reason: str, concerns: Callable[[Job], bool] = lambda job: True) -> None:
        log.warning("%s: telling the trainers to stop", reason)
        with self._lock:
            wires = [wire for wire, job in self._trainers.items() if concerns(job)]
        for wire in wires:
            answer_when_done(wire, Reply(stop=True))
        for job in filter(concerns, self._all_jobs()):
            job.hurry()

    def _tend(self, idle_seconds: float) -> bool:
        """Watch new leases, and free what dead jobs have left. True if any job is active."""
        is_needed = False
        for job in self._all_jobs():
            job.watch()
            if job.is_active():
                is_needed = True
            elif not job.folder.path.exists():
                with self._lock:
                    self._jobs.pop(job.folder.path.name).close()
            if job.idle_seconds() > idle_seconds:
                reclaim([job.folder], Worth.QUICK_RESTART)
        return is_needed

    def _all_jobs(self) -> list[Job]:
        """Those that an earlier saver left behind too."""
        for folder in LaunchFolder.all(self._root):
            with suppress(CheckpointError):
                self._job(folder)
        with self._lock:
            return list(self._jobs.values())

    def _job(self, folder: LaunchFolder) -> Job:
        with self._lock:
            if folder.path.name not in self._jobs:
                try:
                    self._jobs[folder.path.name] = Job(folder)
                except (OSError, msgspec.MsgspecError) as error:
                    raise SharedMemoryError(f"the saver cannot read {folder.path}: {error}") from error
            return self._jobs[folder.path.name]

    def _handle(self, wire: Wire, request: Request) -> Reply | None:
        body, job = request.body, self._trainers.get(wire)
        if isinstance(body, Status):
            return Reply(status=self.status())
        if isinstance(body, Attach):
            return self._attach(wire, body)
        if isinstance(body, Configure):
            return Reply(warning=self.services.enable(body.options))
        if isinstance(body, Stop):
            self._stopped_runs.add(body.run)
            self._stop("flashckpt run is ending", lambda job: job.settings.run == body.run)
        elif isinstance(body, Retire):
            self._retire()
        elif isinstance(body, Forget):
            self._named(body.folder).forget()
        elif isinstance(body, Retry):
            return self._retry(body)
        elif job and isinstance(body, NoteCommit):
            job.ledger.note_commit(body.generation, body.step)
        elif job and isinstance(body, Task):
            answer_when_done(wire, job.submit(body), request.id)
            return None
        else:
            raise CheckpointError("the saver was given a task before a trainer attached")
        return Reply()

    def _retire(self) -> None:
        if not self._log_file and not self._signal:
            raise CheckpointError(f"{self._root} already has a standalone saver: pid {os.getpid()}")
        self._is_retiring = True
        self._wake.put(None)

    def _named(self, name: str) -> Job:
        if not name or "/" in name or name.startswith("."):
            raise CheckpointError(f"{name!r} is not a launch's folder")
        with self._lock:
            return self._jobs.get(name) or self._job(LaunchFolder(self._root / name))

    def _retry(self, retry: Retry) -> Reply:
        job = self._named(retry.folder)
        if retry.access and retry.access.options:
            job.grant(Access(job.access.options | retry.access.options, retry.access.environment))
        reply = job.submit(Flush()).result() if retry.wait else Reply()
        job.rescue()
        return reply

    def _attach(self, wire: Wire, attach: Attach) -> Reply:
        with self._lock:
            job = self._named(attach.folder)
            job.grant(attach.access)
            is_new = self._trainers.get(wire) is not job
            self._trainers[wire] = job
        job.watch()
        # The directory is evidently there, and these credentials may replace some that died with a saver.
        for folder in (
            LaunchFolder.saving_to(self._root, job.settings.url) if is_new and job.settings.url else ()
        ):
            with suppress(CheckpointError):
                if folder.is_dead():
                    if not (earlier := self._job(folder)).access.options:
                        earlier.grant(attach.access)
                    earlier.rescue()
        # Read after the trainer is listed, so that it gets a stop either here or from `_stop`.
        is_stopping = self._signal or self.services.notice or job.settings.run in self._stopped_runs
        return Reply(stop=bool(is_stopping), namespaces=namespaces())

    def _hang_up(self, wire: Wire) -> None:
        with self._lock:
            self._trainers.pop(wire, None)
