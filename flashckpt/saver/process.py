"""A launch's writer process, as the saver sees it.

Storage SDKs read credentials from the environment, and files take the umask. A process per launch gives
each trainer its own of both, and its own packages, and keeps one job's hung mount from holding up another.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from flashckpt.errors import CheckpointError
from flashckpt.memory.folder import LaunchFolder
from flashckpt.saver.environment import neutral_environment
from flashckpt.saver.protocol import Access, Attach, Interrupt, Reply, Request, Settings, Task, Wire

_TRIES = 3


class WriterProcess:
    def __init__(self, folder: LaunchFolder, settings: Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._running: tuple[subprocess.Popen[bytes], Wire, dict[str, str]] | None = None
        self._lock = threading.Lock()
        self._busy: Wire | None = None

    def start(self, access: Access) -> Wire:
        if self._running and self._running[2] == access.environment:
            (wire := self._running[1]).send(Request(0, Attach(self._folder.path.name, access)))
            return wire
        own = {name: os.fsdecode(value) for name, value in self._settings.python_environment.items()}
        # A sidecar's image may lack the trainer's Python, and that may have been removed since.
        with suppress(OSError):
            return self._spawn(os.fsdecode(self._settings.python), own, access)
        return self._spawn(sys.executable, {}, access)

    def _spawn(self, python: str, python_environment: dict[str, str], access: Access) -> Wire:
        self.stop()
        # A trainer that brings no credentials uses the saver's, as beside a sidecar.
        inherited = neutral_environment() if access.environment else dict(os.environ)
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as undo:
            undo.enter_context(ours)
            process = subprocess.Popen(
                [python, "-P", "-m", "flashckpt.saver.writer", str(self._folder.path.parent)],
                stdin=theirs.fileno(),
                env=inherited | python_environment | access.environment,
                umask=self._settings.umask,
                start_new_session=True,  # a Ctrl-C meant for the saver must not cut its flush short
            )
            undo.pop_all()
        self._running = (process, wire := Wire(ours), access.environment)
        wire.send(self._settings)
        wire.send(Request(0, Attach(self._folder.path.name, access)))
        wire.receive(Reply)  # it has started
        return wire

    def kill(self) -> None:
        """From any thread."""
        if running := self._running:
            running[0].kill()

    def interrupt(self, *, writes: bool) -> None:
        """From any thread."""
        with self._lock, suppress(OSError):
            if self._busy:
                self._busy.send(Request(0, Interrupt(writes)))

    def call(self, task: Task, access: Access, on_news: Callable[[Reply], None]) -> Reply:
        status = None
        for _ in range(_TRIES):
            with suppress(ConnectionError):
                return self._run(self.start(access), task, on_news)
            status = self.stop()
        raise CheckpointError(
            f"the saver's writer for {self._settings.label} keeps dying (exit status {status})"
        )

    def _run(self, wire: Wire, task: Task, on_news: Callable[[Reply], None]) -> Reply:
        wire.send(Request(0, task))
        self._busy = wire
        try:
            while (reply := wire.receive(Reply)).progress or reply.logged:
                on_news(reply)
            return reply
        finally:
            with self._lock:
                self._busy = None
            on_news(Reply(progress=(0, 0)))

    def stop(self) -> int | None:
        if not self._running:
            return None
        process, wire, _ = self._running
        self._running = None
        wire.close()
        return process.wait()
