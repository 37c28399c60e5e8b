"""A launch's writer process, as the saver sees it.

Storage SDKs read credentials from the environment, and files take the umask. A process per launch
gives each trainer its own of both, and keeps one job's hung mount from holding up another.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from flashckpt.errors import CheckpointError
from flashckpt.memory.launch import LaunchFolder
from flashckpt.saver.access import neutral_environment
from flashckpt.saver.protocol import Access, Attach, Interrupt, Reply, Request, Settings, Task
from flashckpt.saver.wire import Wire

_TRIES = 3


class WriterProcess:
    def __init__(self, folder: LaunchFolder, settings: Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._running: tuple[subprocess.Popen[bytes], Wire, Access] | None = None
        self._lock = threading.Lock()
        self._busy: Wire | None = None

    def start(self, access: Access) -> Wire:
        if self._running and self._running[2] == access:
            return self._running[1]
        self.stop()
        # A trainer that brings no credentials uses the saver's, as beside a sidecar.
        inherited = neutral_environment() if access.environment else dict(os.environ)
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "flashckpt.saver.writer", str(self._folder.path.parent)],
                stdin=theirs.fileno(),
                env=inherited | access.environment,
                umask=self._settings.umask,
                start_new_session=True,  # a Ctrl-C meant for the saver must not cut its flush short
            )
        self._running = (process, wire := Wire(ours), access)
        wire.send(self._settings)
        wire.send(Attach(self._folder.path.name, access))
        return wire

    def interrupt(self, *, writes: bool) -> None:
        """The one method for other threads."""
        with self._lock, suppress(OSError):
            if self._busy:
                self._busy.send(Request(0, Interrupt(writes)))

    def call(self, task: Task, access: Access, on_news: Callable[[Reply], None]) -> Reply:
        status = None
        for _ in range(_TRIES):
            with suppress(ConnectionError):
                return self._ask(self.start(access), task, on_news)
            status = self.stop()
        raise CheckpointError(
            f"the saver's writer for {self._settings.url} keeps dying (exit status {status})"
        )

    def _ask(self, wire: Wire, task: Task, on_news: Callable[[Reply], None]) -> Reply:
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
