"""Eviction notices and metrics. Each is off, and not even imported, until someone asks for it."""

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from flashckpt.errors import CheckpointError
from flashckpt.saver.options import Options
from flashckpt.saver.status import SaverStatus

if TYPE_CHECKING:
    from flashckpt.saver.eviction import NoticeWatcher

log = logging.getLogger("flashckpt.saver")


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
