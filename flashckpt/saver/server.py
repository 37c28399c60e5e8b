"""The saver's socket. It serves one user, and no client can hold up another."""

import logging
import os
import socket
import struct
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec

from flashckpt.errors import Failure
from flashckpt.saver.protocol import Reply, Request, Wire, socket_address
from flashckpt.threads import in_background

log = logging.getLogger("flashckpt.saver")

_PEER_CREDENTIALS = struct.Struct("iII")


def answer_when_done(wire: Wire, reply: Reply | Future[Reply], request_id: int | None = None) -> None:
    """From a thread of its own: a frozen trainer, or a dead one's forked child, may never read it."""

    def send() -> None:
        done = reply if isinstance(reply, Reply) else reply.result()
        with suppress(OSError):
            wire.send(msgspec.structs.replace(done, id=request_id))

    in_background("answer", send)


class Server:
    def __init__(
        self, root: Path, handle: Callable[[Wire, Request], Reply | None], hang_up: Callable[[Wire], None]
    ) -> None:
        self._handle = handle
        self._hang_up = hang_up
        self._listener = socket.socket(socket.AF_UNIX)
        with socket_address(root) as address:
            Path(address).unlink(missing_ok=True)
            self._listener.bind(address)
            os.chmod(address, 0o600)
        self._listener.listen(socket.SOMAXCONN)

    def start(self) -> None:
        in_background("accept", self._accept)

    def _accept(self) -> None:
        while True:
            try:
                in_background("client", partial(self._converse, Wire(self._listener.accept()[0])))
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                log.error("cannot accept a connection: %s", error)
                time.sleep(1)

    def _converse(self, wire: Wire) -> None:
        with closing(wire), suppress(OSError, msgspec.MsgspecError, RecursionError, UnicodeError):
            peer = wire.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
            while _PEER_CREDENTIALS.unpack(peer)[1] == os.geteuid():
                request = wire.receive(Request)
                try:
                    reply = self._handle(wire, request)
                except Exception as error:
                    reply = Reply(failure=Failure.of(error))
                if reply:
                    wire.send(msgspec.structs.replace(reply, id=request.id))
        self._hang_up(wire)
