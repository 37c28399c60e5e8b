"""Reaching this node's saver for one question, and starting it if there is none."""

import logging
import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from flashckpt.errors import CheckpointError
from flashckpt.memory.locks import is_locked
from flashckpt.memory.root import make_private
from flashckpt.saver.access import neutral_environment
from flashckpt.saver.protocol import (
    Configure,
    Reply,
    Request,
    Retire,
    Status,
    Stop,
)
from flashckpt.saver.status import SaverStatus
from flashckpt.saver.wire import Wire, lock_path, log_path, socket_address

log = logging.getLogger("flashckpt")

START_SECONDS = 60


def dial(root: Path) -> Wire | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(root) as address:
            connection.connect(address)
    except (FileNotFoundError, ConnectionError):
        connection.close()
        return None
    return Wire(connection)


def checked_reply(reply: Reply) -> Reply:
    if reply.failure:
        raise reply.failure.error()
    if reply.warning:
        log.warning("%s", reply.warning)
    return reply


def ask(root: Path, body: Configure | Retire | Status | Stop, timeout: float = 10) -> Reply | None:
    """None if no saver is running."""
    if not (wire := dial(root)):
        return None
    with closing(wire):
        wire.socket.settimeout(timeout)
        try:
            wire.send(Request(0, body))
            return checked_reply(wire.receive(Reply))
        except ConnectionError:
            return None
        except TimeoutError:
            raise CheckpointError(f"the saver in {root} did not answer within {timeout} s") from None


def saver_status(root: Path, timeout: float = 10) -> SaverStatus | None:
    """None if no saver is running."""
    reply = ask(root, Status(), timeout)
    return reply.status if reply else None


def summon(root: Path, deadline: float) -> None:
    """One step towards having a saver, for a caller that found none."""
    if time.monotonic() > deadline:
        raise CheckpointError(f"the saver did not start. See {log_path(root)}.")
    if is_locked(lock_path(make_private(root)), shared=True):
        time.sleep(0.01)  # another rank's saver is about to listen, or an idle one to exit
    else:
        _start_saver(root)


def insist(root: Path, body: Configure | Status | Stop) -> Reply:
    """As `ask`, but a saver is started if there is none."""
    deadline = time.monotonic() + START_SECONDS
    while not (reply := ask(make_private(root), body, START_SECONDS)):
        summon(root, deadline)
    return reply


def _start_saver(root: Path) -> None:
    """Returns once the new saver listens, or has found that another won the race."""
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    started = subprocess.run(
        [sys.executable, "-m", "flashckpt.saver", str(root)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env={**neutral_environment(), "PYTHONPATH": search_path},
        start_new_session=True,
        check=False,
    )
    if b"Traceback" in started.stdout or started.returncode > 0:
        raise CheckpointError(f"the saver could not start:\n{started.stdout.decode(errors='replace')}")
