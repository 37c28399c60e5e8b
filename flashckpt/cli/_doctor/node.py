"""All the checks of one node."""

from collections.abc import Callable
from concurrent.futures import wait
from functools import partial

from flashckpt.cli._doctor.gpus import check_gpus
from flashckpt.cli._doctor.launcher import check_notices, check_saver, check_torchrun
from flashckpt.cli._doctor.memory import check_memory, check_processor
from flashckpt.cli._doctor.report import NodeReport
from flashckpt.cli._doctor.storage import check_storage
from flashckpt.cli._storage import storage_options
from flashckpt.errors import CheckpointError
from flashckpt.storage.backends import open_store
from flashckpt.storage.limits import Limits
from flashckpt.storage.store import Store
from flashckpt.threads import in_background

_RETRY_SECONDS = 5


class NodeDoctor:
    def __init__(self, directory: str, state_size: int | None, timeout: float) -> None:
        self.timeout = timeout
        self._directory = directory
        self._state_size = state_size

    def open_store(self) -> Store:
        return open_store(self._directory, storage_options(), Limits(storage_timeout=_RETRY_SECONDS))

    def examine(self, report: NodeReport) -> None:
        checks: dict[str, Callable[[NodeReport], None]] = {
            "memory": partial(check_memory, state_size=self._state_size),
            "processor": check_processor,
            "gpu": check_gpus,
            "storage": lambda report: check_storage(report, self.open_store(), self._state_size),
            "torchrun": check_torchrun,
            "saver": check_saver,
            "notices": check_notices,
        }
        for name, check in checks.items():
            self.attempt(report, name, partial(check, report))

    def attempt(self, report: NodeReport, name: str, check: Callable[[], object]) -> None:
        """A check that fails or hangs is a finding, and the others still run."""
        running = in_background("check", check)
        if wait([running], self.timeout).not_done:
            fix = "Look for a hung mount, a firewall or an overloaded machine, or raise --timeout."
            report.add(name, "fault", f"no answer within {self.timeout:g} s", fix)
            return
        try:
            running.result()
        except (CheckpointError, OSError) as error:  # flashckpt's errors end with their remedy
            report.add(name, "fault", str(error))
