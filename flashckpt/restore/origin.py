"""Where a restore reads: the run's own directory and memory, or another run's storage."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from flashckpt.arguments import checked_step
from flashckpt.cluster.channel import Channel
from flashckpt.cluster.topology import Topology
from flashckpt.errors import CheckpointError, UsageError
from flashckpt.restore.best import best_step
from flashckpt.storage.backends import open_store
from flashckpt.storage.retention import Retention
from flashckpt.storage.store import Directory, Store, is_local

Step = int | Literal["best"] | None
Resume = Literal["auto", "must"]


class Origin(NamedTuple):
    store: Store
    channel: Channel
    topology: Topology
    memory_root: Path | None
    """None for another run's directory, where nothing is written, not even to finish a commit."""

    def at(self, directory: Directory | None, storage_options: dict[str, Any] | None) -> "Origin":
        """Collective."""
        if directory is None:
            return self
        stores = []

        def open_other() -> str:
            stores.append(open_store(directory, storage_options))
            return "" if is_local(stores[0].url) else stores[0].url

        if len(self.channel.everywhere("restore", open_other, str)) > 1:
            raise UsageError(
                "the ranks passed different directories to restore(). All must pass the same one."
            )
        if stores[0].url == self.store.url:
            return self
        # Where nodes may have disks of their own, each looks at its own.
        topology = replace(self.topology, shared=not is_local(stores[0].url) or self.topology.shared)
        return Origin(stores[0], self.channel, topology, None)

    def step_for(self, step: Step, retention: Retention) -> int | None:
        """Collective."""
        if isinstance(step, str) and step == "best":
            return best_step(self.store, self.channel, retention, self.memory_root)
        return None if step is None else checked_step(step)

    def check_found(self, found: object, resume: Resume) -> None:
        if not found and (resume == "must" or not self.memory_root):
            remedy = "Check the directory" + (
                ', or drop resume="must" to start afresh' if self.memory_root else ""
            )
            raise CheckpointError(f"there is no checkpoint in {self.store.url} to restore. {remedy}.")


def check_resume(resume: object) -> None:
    if resume not in ("auto", "must"):
        raise UsageError(f"resume must be 'auto' or 'must', not {resume!r}")
