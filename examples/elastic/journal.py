"""One file to which the workers and the driver append what happens."""

from pathlib import Path

import msgspec

from support import journal


class Event(msgspec.Struct, omit_defaults=True):
    kind: str
    """From workers: resumed, trained, staged, persisted, raised, stopped, finished.
    From the driver: add, crash, warn, evict."""
    time: float
    node: str = ""
    launch: int = 0
    """Equal for the workers of one process group."""
    rank: int = 0
    world: int = 0
    pid: int = 0
    step: int = 0
    epoch: int = 0
    samples: list[int] = []
    source: str = ""
    seconds: float = 0.0


class Journal(journal.Journal[Event]):
    @property
    def end_marker(self) -> Path:
        """Once this exists, the job ends with its current epoch."""
        return self.path.with_suffix(".end")
