"""What trainers, the saver and its writers say to each other."""

import os
from typing import Any

import msgspec
from msgspec import Struct

from flashckpt.errors import Failure
from flashckpt.format.schema import Attempt, StoredPart
from flashckpt.saver.options import Options
from flashckpt.saver.status import SaverStatus
from flashckpt.storage.limits import Limits
from flashckpt.storage.retention import Retention

PROTOCOL_VERSION = 1
RUN_VARIABLE = "FLASHCKPT_RUN"


class Settings(Struct, frozen=True):
    """A launch's wishes. They are kept in its memory folder, so they hold nothing secret."""

    url: str
    retention: Retention
    umask: int
    needs_access: bool
    """Whether storage can be reached only with what a trainer sends in `Access`."""
    limits: Limits = msgspec.field(default_factory=Limits)
    run: str | None = msgspec.field(default_factory=lambda: os.environ.get(RUN_VARIABLE))
    """The `flashckpt run` that the launch is under."""


class Access(Struct, frozen=True):
    """What reaches storage. It lives only in the memory of processes."""

    storage_options: dict[str, Any] = {}
    environment: dict[str, str] = {}


class Attach(Struct, tag=True):
    """Tie this connection to the launch whose memory folder has this name."""

    folder: str
    access: Access


class Write(Struct, tag=True):
    """Write this node's share of an attempt, or all of it if the directory is the node's own."""

    attempt: Attempt
    shared: bool


class Commit(Struct, tag=True):
    attempt: Attempt
    files: list[StoredPart]


class Flush(Struct, tag=True):
    """Store the newest snapshots without the trainers' help."""


class Fulfil(Struct, tag=True):
    """Do what one of `async_save`'s tickets asks."""

    ticket: str


class Status(Struct, tag=True):
    pass


class Committed(Struct, tag=True):
    """News for the figures: only one node's saver sees a commit itself."""

    generation: int
    step: int


class Configure(Struct, tag=True):
    """Turn on whichever of these options are off."""

    options: Options


class Stop(Struct, tag=True):
    """Tell one `flashckpt run`'s trainers to stop, and flush."""

    run: str


class Retire(Struct, tag=True):
    """Make way for `flashckpt saver`."""


class Interrupt(Struct, tag=True):
    """Have a writer's task stop waiting for other nodes and, if `writes`, stop writing."""

    writes: bool


Task = Write | Commit | Fulfil | Flush


class Request(Struct):
    id: int
    body: Attach | Committed | Configure | Interrupt | Retire | Status | Stop | Task
    version: int = PROTOCOL_VERSION


class Reply(Struct, omit_defaults=True):
    """The answer to request `id`. With no id, it is news for every trainer."""

    id: int | None = None
    failure: Failure | None = None
    warning: str | None = None
    files: list[StoredPart] = []
    persisted_step: int | None = None
    status: SaverStatus | None = None
    stop: bool = False
    gave_way: bool = False
    progress: tuple[int, int] | None = None
    """From a writer, ahead of its answer: the bytes written of an upload, and its size."""
    logged: str | None = None
    """From a writer, ahead of its answer: a warning, such as why it is retrying."""
