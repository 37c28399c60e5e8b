"""A launch's writer process: `python -m flashckpt.saver.writer ROOT`, with the saver on standard input."""

import fcntl
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from flashckpt.errors import Failure, SharedMemoryError
from flashckpt.format.schema import Attempt, Manifest
from flashckpt.memory.launch import HeldSnapshot, LaunchFolder
from flashckpt.saver.flush import flush
from flashckpt.saver.meter import GaveWay, Meter
from flashckpt.saver.protocol import Access, Attach, Commit, Interrupt, Reply, Request, Settings, Write
from flashckpt.saver.shares import own_share
from flashckpt.saver.tickets import FILES, fulfil
from flashckpt.saver.upload import Uploader
from flashckpt.saver.wire import Wire
from flashckpt.storage.backends import open_store
from flashckpt.threads import SerialWorker


@contextmanager
def _exclusively(folder: LaunchFolder) -> Iterator[None]:
    """A former saver's writer may not have ended yet, and each deletes what the other left unfinished."""
    try:
        fd = os.open(folder.path, os.O_RDONLY)
    except FileNotFoundError:
        raise SharedMemoryError(f"{folder.path} was deleted before its snapshots were stored") from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


class Writer:
    def __init__(self, folder: LaunchFolder, settings: Settings, access: Access) -> None:
        self._folder = folder
        self._settings = settings
        self._access = access

    @cached_property
    def uploader(self) -> Uploader:
        store = open_store(self._settings.url, self._access.storage_options, self._settings.limits)
        return Uploader(store, self._folder, self._settings.retention)

    def run(self, task: object, meter: Meter) -> Reply:
        with _exclusively(self._folder):
            return self._run(task, meter)

    def _run(self, task: object, meter: Meter) -> Reply:
        if self._settings.url == FILES:
            return fulfil(self._folder, task, self._access.storage_options)
        self.uploader.meter = meter
        if isinstance(task, Write):
            with self._hold(task.attempt) as held:
                share = own_share(held) if task.shared else list(held.parts)
                return Reply(files=self.uploader.write_parts(held, share))
        if isinstance(task, Commit):
            with self._hold(task.attempt) as held:
                if held.snapshot.persist and self._folder.is_stored(task.attempt):
                    # A flush came first, and retention may have deleted these files since.
                    return Reply(persisted_step=held.snapshot.step)
                warning = self.uploader.commit(held, Manifest(held.snapshot, task.files))
                return Reply(persisted_step=held.snapshot.step, warning=warning)
        return flush(self._folder, self.uploader, meter.pause)

    def _hold(self, attempt: Attempt) -> HeldSnapshot:
        if held := self._folder.hold(attempt):
            return held
        raise SharedMemoryError(f"the snapshot in {self._folder.path} was deleted before it could be stored")


class _Forwarder(logging.Handler):
    def __init__(self, wire: Wire) -> None:
        super().__init__(logging.WARNING)
        self._wire = wire

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._wire.send(Reply(logged=record.getMessage().encode(errors="backslashreplace").decode()))


def _answer(wire: Wire, writer: Writer, request: Request, meter: Meter) -> None:
    try:
        reply = writer.run(request.body, meter)
    except GaveWay:
        reply = Reply(gave_way=True)
    except Exception as error:
        reply = Reply(failure=Failure.of(error))
    wire.send(reply)


def main(root: Path) -> None:
    # systemd and Slurm signal every process of a job, just when this one is needed most.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    wire = Wire(socket.socket(fileno=0))
    logging.getLogger("flashckpt").addHandler(_Forwarder(wire))
    tasks = SerialWorker("writer")
    with suppress(ConnectionError):
        settings = wire.receive(Settings)
        attach = wire.receive(Attach)
        writer = Writer(LaunchFolder(root / attach.folder), settings, attach.access)
        tasks.submit(lambda: writer.uploader)
        meter = Meter()
        while request := wire.receive(Request):
            if isinstance(request.body, Interrupt):
                meter.interrupt(writes=request.body.writes)
            else:
                meter = Meter(lambda done, total: wire.send(Reply(progress=(done, total))))
                tasks.submit(partial(_answer, wire, writer, request, meter))
    os._exit(0)  # the saver is gone, and its successor must not race a half-done task


if __name__ == "__main__":
    main(Path(sys.argv[1]))
