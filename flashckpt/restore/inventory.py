"""What the ranks can reach between them: snapshots in their nodes' memory, and commits in storage."""

import logging
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import Struct

from flashckpt.cluster.channel import Channel
from flashckpt.cluster.topology import Topology
from flashckpt.errors import DamagedError, StateError
from flashckpt.format.files import Claim, StepFile, step_folder, stored_part_path
from flashckpt.format.schema import Attempt, Manifest, Snapshot
from flashckpt.format.snapshots import merge
from flashckpt.format.validation import is_whole
from flashckpt.memory.folder import Entry, HeldStep, LaunchFolder
from flashckpt.memory.lifecycle import Action, State
from flashckpt.restore.plan import Copy
from flashckpt.storage import catalog
from flashckpt.storage.commit import finish_commits
from flashckpt.storage.history import History
from flashckpt.storage.store import Store

log = logging.getLogger("flashckpt")


class Candidate(NamedTuple):
    attempt: Attempt
    step: int


class _Offer(Struct):
    in_memory: list[Candidate]
    committed: list[Candidate]
    removed: list[Attempt]
    """In memory and once stored, but with no manifest that this rank can see."""
    claims: list[Claim]


def launches_of(store: Store, memory_root: Path) -> dict[LaunchFolder, bool]:
    """This node's launches that name the directory, and whether the one that they knew is still there."""
    return {
        folder: store.exists(destination.marker.path)
        for folder in LaunchFolder.saving_to(memory_root, store.url)
        if (destination := folder.destination()) and destination.marker
    }


class Copies:
    """An attempt's description, and all known copies of its parts, the nearest first."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self.by_part: dict[str, list[Copy]] = defaultdict(list)
        self.in_memory = False
        """Whether the nodes' memory alone describes the whole attempt."""
        self.is_agreed = False
        self.has_vanished = False
        """Whether it left some node's memory after it was listed."""
        self.storage_was_read = False
        self.is_committed = False
        self.problems: list[str] = []
        self.bad: set[str] = set()

    def best(self) -> dict[str, Copy] | None:
        """A good copy of every part, or None if these do not make a whole checkpoint."""
        good = {
            part: [copy for copy in copies if copy.label not in self.bad]
            for part, copies in self.by_part.items()
        }
        best = {part: copies[0] for part, copies in good.items() if copies}
        with suppress(StateError):
            if self.snapshot and is_whole(
                self.snapshot, best, trust_outlines=self.is_agreed or self.is_committed
            ):
                return best
        return None


class Inventory:
    """Collective. It holds one snapshot at most, the one being tried, until it is closed."""

    def __init__(self, store: Store, channel: Channel, topology: Topology, memory_root: Path | None) -> None:
        """With no `memory_root`, it only reads storage."""
        self.held: HeldStep | None = None
        self.history = History()
        self.latest_generation = 0
        self.abandoned: list[Candidate] = []
        """Committed, and left out of the last `candidates`."""
        self.launches: list[LaunchFolder] = []
        """Those on this node whose snapshots belong to the directory."""
        self._store = store
        self._channel = channel
        self._topology = topology
        self._memory_root = memory_root
        self._commits: list[StepFile] = []
        self._entries: dict[Candidate, tuple[LaunchFolder, Entry]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._let_go()

    def _let_go(self) -> None:
        if self.held:
            self.held.close()
        self.held = None

    def candidates(self, purpose: str, step: int | None, *, thorough: bool = False) -> list[Candidate]:
        """The best first. Unless `thorough`, commits older than the newest may be left out."""
        self._let_go()
        groups = self._channel.run_and_gather(purpose, lambda: self._offer(step, thorough), _Offer)
        offers = [offer for offer, _ in groups]
        self.history = history = History(claim for offer in offers for claim in offer.claims)
        committed = {one for offer in offers for one in offer.committed}
        found = committed.union(*(offer.in_memory for offer in offers))
        self.latest_generation = max([history.latest_generation, *(one.attempt.generation for one in found)])
        # Memory does not bring back a step that was deleted, nor the steps that it had superseded.
        removed = {one for offer in offers for one in offer.removed} - {one.attempt for one in committed}
        newest_first = [
            one
            for one in sorted(found, reverse=True)
            if step in (None, one.step)
            and (one in committed or not any(_leads_to(one.attempt, gone) for gone in removed))
        ]
        live = [one for one in newest_first if not history.passes_over(*one)]
        self.abandoned = [one for one in newest_first if one in committed and history.passes_over(*one)]
        return live if step is None else live + self.abandoned

    def _offer(self, step: int | None, thorough: bool) -> _Offer:
        self._find_launches()
        # Before storage, since a snapshot leaves memory only once it is stored. Afterwards too, to be fresh.
        self._entries = self._list_memory()
        claims = self._list_storage(step, thorough) if self._topology.leads_directory else []
        self._entries |= self._list_memory()
        committed, removed = [Candidate(commit.attempt, commit.step) for commit in self._commits], []
        for candidate, (_, entry) in self._entries.items():
            # A direct look-up, which a mount's stale listing cannot mislead.
            for name in entry.marks.get(State.STORED, [])[:1] if candidate not in committed else ():
                is_there = self._store.exists(f"{step_folder(entry.step)}/{name}")
                committed.append(candidate) if is_there else removed.append(entry.attempt)
        return _Offer(sorted(self._entries), committed, removed, claims)

    def _find_launches(self) -> None:
        found = launches_of(self._store, self._memory_root) if self._memory_root else {}
        self.launches = [folder for folder, is_here in found.items() if is_here]
        for folder in found.keys() - self.launches if self._topology.leads_node else ():
            for step in [
                entry.step for entry, verdict in folder.verdicts() if verdict.action is Action.STORE
            ][:1]:
                log.warning(
                    "ignoring step %d in shared memory: %s has since been deleted or unmounted",
                    step,
                    self._store.url,
                )

    def _list_memory(self) -> dict[Candidate, tuple[LaunchFolder, Entry]]:
        return {
            Candidate(entry.attempt, entry.step): (folder, entry)
            for folder in self.launches
            for entry in folder.entries()
            if entry.state not in (State.REFUSED, State.ABANDONED)
        }

    def _list_storage(self, step: int | None, thorough: bool) -> list[Claim]:
        history = History.of(self._store)

        def list_files() -> list[StepFile]:
            if step is not None and (files := catalog.step_files(self._store, step)):
                return files
            if thorough or step is not None:
                return catalog.all_files(self._store)
            return catalog.recent_files(self._store, history)

        files = list_files()
        if self._memory_root and finish_commits(self._store, files, history):
            files = list_files()
        self._commits = catalog.commits(files)
        return history.claims

    def in_memory(self, candidate: Candidate) -> Copies:
        self._let_go()
        folder, entry = self._entries.get(candidate, (None, None))
        held = self.held = folder.hold_step(entry) if folder and entry else None
        own = (held.snapshot, sorted(held.parts)) if held and held.snapshot.step == candidate.step else None
        is_agreed = bool(entry and entry.state is not State.COPIED)
        has_vanished = bool(entry and len(entry.slots) > (held.slot_count if held else 0))
        kind = tuple[tuple[Snapshot, list[str]] | None, bool, bool]
        groups = self._channel.all_gather("restore", (own, is_agreed, has_vanished), kind)
        copies = Copies()
        copies.is_agreed = any(is_agreed for (_, is_agreed, _), _ in groups)
        copies.has_vanished = any(has_vanished for (_, _, has_vanished), _ in groups)
        holdings = [(holding, ranks) for (holding, _, _), ranks in groups if holding]
        if holdings:
            copies.snapshot = merge(snapshot for (snapshot, _), _ in holdings)
            copies.in_memory = len(copies.snapshot.records) == copies.snapshot.world
        for (_, parts), ranks in holdings:
            for part in parts:
                copies.by_part[part].append(Copy(f"{part} in the memory of rank {ranks[0]}", ranks))
        return copies

    def add_storage(self, candidate: Candidate, copies: Copies) -> None:
        copies.storage_was_read = True
        kind = list[tuple[StepFile, Manifest | None, str]]
        for found, ranks in self._channel.run_and_gather("restore", lambda: self._manifests(candidate), kind):
            for commit, manifest, problem in found:
                copies.is_committed = True
                if not manifest:
                    copies.problems.append(problem)
                    continue
                copies.snapshot = copies.snapshot if copies.in_memory else manifest.snapshot
                for rank in ranks:
                    topology = self._topology
                    readers = (
                        range(topology.world) if topology.shared else topology.nodes[topology.node_of[rank]]
                    )
                    for stored in manifest.files:
                        path = stored_part_path(commit.folder, commit.attempt, stored)
                        copies.by_part[stored.part.id].append(
                            Copy(f"{path} of rank {rank}", readers, path, stored)
                        )

    def _manifests(self, candidate: Candidate) -> list[tuple[StepFile, Manifest | None, str]]:
        found: list[tuple[StepFile, Manifest | None, str]] = []
        for commit in self._commits:
            if (commit.attempt, commit.step) == candidate:
                try:
                    found.append((commit, catalog.read_manifest(self._store, commit), ""))
                except DamagedError as error:
                    found.append((commit, None, str(error)))
        return found


def _leads_to(attempt: Attempt, later: Attempt) -> bool:
    return attempt.launch == later.launch and attempt <= later
