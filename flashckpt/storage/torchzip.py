"""The zip archive that torch.save writes, made without torch. The pickle inside is only bytes here."""

import struct
import sys
import zipfile
from collections.abc import Iterable
from typing import Any, NamedTuple

from flashckpt.format.parts import chunks
from flashckpt.storage.store import Sink

PICKLE = "data.pkl"
SIGNATURE = b"flashckpt"
"""The archive's comment, and so its last bytes."""

_ALIGNMENT = 64  # so that torch.load(mmap=True) gives aligned tensors
_HEADER_SIZE, _ZIP64_SIZE = 30, 20
_PADDING = struct.Struct("<2sH")
_WRITE_SIZE = 4 << 20  # checksummed and written while it is still in the processor's cache


class Member(NamedTuple):
    name: str
    size: int
    chunks: Iterable[bytes | memoryview]


def storage_member(key: int) -> str:
    return f"data/{key}"


class _Stream:
    """Cannot seek, so that zipfile writes each byte once and in order."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._position = 0

    def write(self, data: bytes | memoryview) -> int:
        self._sink.write(data)
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        pass


def write_archive(sink: Sink, members: Iterable[Member]) -> None:
    stream: Any = _Stream(sink)
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = SIGNATURE
        for member in members:
            _add(archive, stream.tell(), member)
        for name, text in (("byteorder", sys.byteorder), ("version", "3\n")):
            _add(archive, stream.tell(), Member(name, len(text), [text.encode()]))


def _add(archive: zipfile.ZipFile, position: int, member: Member) -> None:
    info = zipfile.ZipInfo(f"archive/{member.name}")
    is_large = member.size > 1 << 30
    start = position + _HEADER_SIZE + len(info.filename) + _PADDING.size + is_large * _ZIP64_SIZE
    padding = -start % _ALIGNMENT
    info.extra = _PADDING.pack(b"FB", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=is_large) as file:
        for data in member.chunks:
            for chunk in chunks(memoryview(data), _WRITE_SIZE):
                file.write(chunk)
