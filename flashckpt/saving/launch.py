"""This rank's membership of a launch: its node, its place in the directory's history, and its lease."""

import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from flashckpt.cluster.channel import Channel
from flashckpt.cluster.topology import Topology
from flashckpt.errors import UsageError, ranks_named
from flashckpt.format.files import LaunchMarker
from flashckpt.format.schema import Attempt, encode_json
from flashckpt.memory.launch import LaunchFolder
from flashckpt.memory.lease import Lease
from flashckpt.memory.reclaim import reclaim
from flashckpt.memory.root import memory_root, node_id
from flashckpt.restore.inventory import Inventory
from flashckpt.saver.protocol import Settings
from flashckpt.storage.store import Store, is_local

log = logging.getLogger("flashckpt")

_VISIBILITY_SECONDS = 1.0  # how long a mount may take to show another node's new file to a direct look-up


def current_umask() -> int:
    """Read without being changed, since other threads may be creating files."""
    return int(re.findall(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"))[0], 8)


class Launch:
    """Collective."""

    def __init__(self, store: Store, channel: Channel, settings: Settings, directory_as_typed: str) -> None:
        self.store = store
        self.channel = channel
        self.root = memory_root()
        self.folder = LaunchFolder.of(self.root, store.url, channel.launch)
        self.topology, spellings = self._meet(directory_as_typed)
        self._record_first_generation(spellings)
        self.floor = self.marker.floor
        """No save may be below this step."""
        self._has_predecessors = True
        self.lease = Lease(self.folder, channel.rank, encode_json(settings))

    def _meet(self, directory_as_typed: str) -> tuple[Topology, dict[str, list[int]]]:
        """Returns the nodes, and the ranks by their spelling of the directory unless all name one path."""
        hello = self.channel.everywhere(
            "Checkpointer()",
            lambda: (node_id(self.root), self.store.url, directory_as_typed),
            tuple[str, str, str],
        )
        nodes: dict[str, list[int]] = {}
        urls: dict[str, list[int]] = {}
        spellings: dict[str, list[int]] = {}
        for (node, url, typed), ranks in hello:
            nodes.setdefault(node, []).extend(ranks)
            urls.setdefault(url, []).extend(ranks)
            spellings.setdefault(typed, []).extend(ranks)
        if len({(node, url) for (node, url, _), _ in hello}) > len(nodes) or (
            len(urls) > 1 and not is_local(self.store.url)
        ):
            raise _different_directories(urls)
        topology = Topology(self.channel.rank, tuple(tuple(sorted(ranks)) for ranks in nodes.values()))
        return topology, spellings if len(urls) > 1 else {}

    def _record_first_generation(self, spellings: dict[str, list[int]]) -> None:
        """The marker also shows whether the nodes share the directory."""
        self.channel.together(
            "Checkpointer()", self.store.create if self.topology.leads_node else lambda: None
        )
        with Inventory(
            self.store, self.channel, replace(self.topology, shared=False), self.root
        ) as inventory:
            newest = inventory.candidates("Checkpointer()", None)[:1]
        self._record_generation(inventory.latest_launch[0] + 1, newest[0].step if newest else 0)
        sees_marker = partial(self.store.appears, self.marker.path, _VISIBILITY_SECONDS)
        if not all(sees for sees, _ in self.channel.everywhere("Checkpointer()", sees_marker, bool)):
            if len(spellings) > 1 or not is_local(self.store.url):
                raise _different_directories(spellings or {self.store.url: list(range(self.channel.world))})
            self.topology = replace(self.topology, shared=False)
            self._record_generation(self.marker.generation + 1, self.marker.floor)
            log.info("the nodes do not share %s, so each stores a whole copy", self.store.url)

    def _record_generation(self, generation: int, floor: int) -> None:
        marker = LaunchMarker(generation, self.channel.launch, floor)

        def record() -> None:
            if self.topology.leads_directory:
                self.store.write(marker.path, memoryview(b""))

        self.channel.together("Checkpointer()", record)
        self.marker = marker

    def resume_from(self, step: int, latest_launch: tuple[int, str]) -> None:
        """Collective. What is saved from now on is newer than all that exists, whatever its step."""
        if step < self.floor or latest_launch > self.marker[:2]:
            self._record_generation(max(self.marker.generation, latest_launch[0]) + 1, step)
        self.floor = step

    def attempt(self, sequence: int) -> Attempt:
        return Attempt(self.marker.generation, self.marker.launch, sequence)

    def free_predecessors(self, staged: Attempt, *, committed: bool) -> None:
        """Free dead launches' snapshots, now that a newer one is whole."""
        if not (self._has_predecessors and self.topology.leads_node):
            return

        def is_superseded(folder: LaunchFolder, attempt: Attempt) -> bool:
            if attempt > staged or not (held := folder.hold(attempt)):
                return False
            with held:
                return (committed or not held.snapshot.persist) and self.store.exists(held.marker.path)

        others = [
            folder
            for folder in LaunchFolder.all(self.root, self.store.url)
            if folder.path != self.folder.path
        ]
        self._has_predecessors = bool(others)
        reclaim(others, is_superseded)

    def leave(self, *, cleanly: bool) -> None:
        self.lease.give_up(cleanly=cleanly)
        if cleanly:
            reclaim(LaunchFolder.all(self.root, self.store.url))


def _different_directories(ranks_by_directory: dict[str, list[int]]) -> UsageError:
    found = "; ".join(f"{ranks_named(ranks)}: {directory}" for directory, ranks in ranks_by_directory.items())
    return UsageError(f"the ranks do not see one directory ({found}). All must pass the same one.")
