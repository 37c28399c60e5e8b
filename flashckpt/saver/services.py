"""Eviction notices and metrics. Each is off, and not even imported, until someone asks for it."""

import logging
import os
import threading
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Self

import msgspec

from flashckpt.errors import CheckpointError, UsageError
from flashckpt.saver.status import SaverStatus

if TYPE_CHECKING:
    from flashckpt.saver.eviction import NoticeWatcher

log = logging.getLogger("flashckpt.saver")


class Cloud(StrEnum):
    AZURE = "azure"
    AWS = "aws"
    GCP = "gcp"


class Options(msgspec.Struct, frozen=True):
    """Each is also a flag, and a variable such as FLASHCKPT_METRICS_PORT."""

    eviction: Cloud | None = None
    metadata_url: Annotated[str, msgspec.Meta(pattern=r"\Ahttp://[\w.:\[\]-]+/?\Z")] | None = None
    metrics_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    metrics_host: str = "127.0.0.1"

    @classmethod
    def from_environment(cls) -> Self:
        given = {name: text for name in cls.__struct_fields__ if (text := os.environ.get(variable(name)))}
        for name, text in given.items():
            try:
                msgspec.convert({name: text}, cls, strict=False)
            except (msgspec.ValidationError, UnicodeError):
                raise UsageError(f"{variable(name)} must be {_EXPECTED[name]}, not {text!r}") from None
        return msgspec.convert(given, cls, strict=False)


_EXPECTED = {
    "eviction": "azure, aws or gcp",
    "metadata_url": "like http://HOST:PORT",
    "metrics_port": "a port number",
    "metrics_host": "an address",
}


def variable(option: str) -> str:
    return f"FLASHCKPT_{option.upper()}"


class Services:
    def __init__(self, read_status: Callable[[], SaverStatus], on_notice: Callable[[str], None]) -> None:
        self.metrics_url: str | None = None
        self._read_status = read_status
        self._on_notice = on_notice
        self._lock = threading.Lock()
        self._watcher: NoticeWatcher | None = None
        self._metrics_error: str | None = None

    @property
    def cloud(self) -> str | None:
        return self._watcher.cloud if self._watcher else None

    @property
    def notice(self) -> str | None:
        return self._watcher.notice if self._watcher else None

    @property
    def faults(self) -> list[str]:
        return [fault for fault in (self._watcher and self._watcher.error, self._metrics_error) if fault]

    def enable(self, options: Options) -> str | None:
        """The first to ask for a service chooses its settings. Returns why metrics cannot be served."""
        with self._lock:
            if options.eviction and not self._watcher:
                from flashckpt.saver.eviction import NoticeWatcher

                self._watcher = NoticeWatcher(options.eviction, options.metadata_url, self._on_notice)
                self._watcher.start()
            if options.metrics_port and not self.metrics_url:
                self._serve_metrics(options.metrics_host, options.metrics_port)
                return self._metrics_error
        return None

    def _serve_metrics(self, host: str, port: int) -> None:
        from flashckpt.saver.metrics import serve_metrics

        try:
            serve_metrics(host, port, self._read_status)
        except CheckpointError as error:
            self._metrics_error = str(error)
            log.error("%s", error)
        else:
            self.metrics_url = f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"
            self._metrics_error = None
