"""One file to which several processes append what happens."""

import time
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

E = TypeVar("E", bound=msgspec.Struct)


class Journal(Generic[E]):
    """The first two fields of `event_type` are the event's kind and its time."""

    def __init__(self, path: Path, event_type: type[E]) -> None:
        self.path = path
        self._type = event_type
        self._events: list[E] = []
        self._offset = 0
        path.touch()

    def record(self, kind: str, **fields: Any) -> None:
        with self.path.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(self._type(kind, time.time(), **fields)) + b"\n")

    def read(self) -> list[E]:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(lines) + len(newline)
        self._events += msgspec.json.Decoder(self._type).decode_lines(lines)
        return self._events
