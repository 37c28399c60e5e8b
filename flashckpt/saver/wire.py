"""Where the saver is, and how messages travel: as length-prefixed MessagePack, never pickle."""

import os
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")
LARGEST_MESSAGE = 1 << 30
_LENGTH = struct.Struct("<I")


class Wire:
    """A message stream over a socket. Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()

    def send(self, message: Struct) -> None:
        data = msgspec.msgpack.encode(message)
        with self._sending:
            self.socket.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def receive_bytes(self) -> bytearray:
        """The next message. Raises `ConnectionError` at the end of the stream."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > LARGEST_MESSAGE:
            raise ConnectionError(f"a message of {length} bytes is over the limit")
        return self._read(length)

    def receive(self, kind: type[T]) -> T:
        return msgspec.msgpack.decode(self.receive_bytes(), type=kind)

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self.socket.recv(min(size - len(data), 1 << 20))):
                raise ConnectionError("the other side has closed the connection")
            data += chunk
        return data

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the receiver, and reaches forked children's copies
        self.socket.close()


@contextmanager
def socket_address(root: Path) -> Iterator[str]:
    """The saver's address, spelled within the 108 bytes that a socket's path may have."""
    fd = os.open(root, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/saver.sock"
    finally:
        os.close(fd)


def log_path(root: Path) -> Path:
    return root / "saver.log"


def lock_path(root: Path) -> Path:
    return root / "saver.lock"
