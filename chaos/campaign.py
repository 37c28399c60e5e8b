"""One training run, launched again and again on a changing set of nodes while faults strike it."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

import flashckpt
from chaos import oracle
from chaos.faults import FATAL, OUTAGE, PASSING, STOP, Fault, Victim, signal_all
from chaos.oracle import Violation
from chaos.reports import DUMP_STACKS, Plan, Report
from chaos.storage import STORAGES, Storage
from chaos.trainer import train
from examples.elastic.journal import Journal
from flashckpt.errors import CheckpointError
from flashckpt.storage import catalog
from flashckpt.storage.backends import open_store
from flashckpt.storage.verify import verify_commit
from support.cluster import Cluster

_HANG_SECONDS = 100  # below every timeout that the trainers have, so that none can end a hang
_NOTICE_SECONDS = 15
_MOST_NODES = 3


class Campaign:
    def __init__(self, folder: Path, cluster: Cluster, storage: Storage, mode: str, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        """The faults that hit, and the checks that passed."""
        self._cluster, self._storage, self._mode = cluster, storage, mode
        self._chance = random.Random(seed)
        self._journal = Journal(folder / "reports.jsonl", Report)
        self._store = open_store(storage.directory, storage.options)
        self._launches: oracle.Launches = {}
        self._nodes: list[str] = []
        self._names = (f"node{number}" for number in itertools.count())
        self._struck: list[Fault] = []
        self._faults = 0
        self._trainers: list[psutil.Process] = []

    def run(self, faults: int) -> None:
        while self._faults < faults:
            self._live_and_die()
        victim = self._launch()
        self._wait_for_progress(victim)
        victim.ask_to_stop()
        self._bury(victim)
        for commit in catalog.current_commits(catalog.all_files(self._store)):
            if problems := verify_commit(self._store, commit):
                raise Violation(f"damaged checkpoint: {problems}")

    def _live_and_die(self) -> None:
        chance, victim = self._chance, self._launch()
        if chance.random() < 0.75:  # otherwise the faults strike during the restore
            self._wait_for_progress(victim)
            for fault in chance.choices([*PASSING, OUTAGE], k=chance.randint(0, 3)):
                self._strike(victim, fault, within=0.4)
                if chance.random() < 0.5:
                    self._wait_for_progress(victim)
        self._strike(victim, chance.choice([*FATAL, *FATAL, STOP]), within=0.3)
        if self._struck and self._struck[-1].may_raise and chance.random() < 0.5:
            victim.kill_all_trainers()  # as a launcher would; otherwise they must notice by themselves
        self._bury(victim)
        savers_lived = all(
            fault.strike
            in (Victim.kill_trainer, Victim.kill_all_trainers, Victim.pause_trainer, Victim.pause_saver)
            for fault in self._struck
        )
        if savers_lived and chance.random() < 0.4:
            self._wait_for_flush()
        elif chance.random() < 0.4:  # while the savers flush
            self._strike(victim, chance.choice([*PASSING[1:], OUTAGE, FATAL[-1]]), within=0.2, alive=False)
        self._nodes = [node for node in self._nodes if node not in victim.lost]

    def _launch(self) -> Victim:
        chance, launch = self._chance, len(self._launches) + 1
        size = max(len(self._nodes), chance.randint(1, _MOST_NODES))
        self._nodes += itertools.islice(self._names, size - len(self._nodes))
        nodes = self._nodes + chance.sample(self._nodes, chance.randint(0, 1))
        chance.shuffle(nodes)
        self._launches[launch], self._struck = nodes, []
        directory, options, _ = self._storage
        plan = Plan(
            launch, self._mode, directory, options, chance.choice([1, 3, 1000]), str(self._journal.path)
        )
        self._note(f"launch {launch} on {nodes}, with persist_every={plan.persist_every}")
        victim = Victim(
            self._cluster, self._storage, chance, self._cluster.start(train, plan, nodes=nodes), nodes
        )
        self._trainers = victim.trainers
        self._wait("starting", lambda: len(self._reports("ready")) == len(nodes) or victim.is_over())
        return victim

    def _strike(self, victim: Victim, fault: Fault, *, within: float, alive: bool = True) -> None:
        time.sleep(within * self._chance.random() ** 2)
        self._note(name := fault.strike.__name__)
        if not (alive and victim.is_over()) and fault.strike(victim):
            self._struck.append(fault)
            self._faults += 1
            self.counts[name] += 1

    def _bury(self, victim: Victim) -> None:
        if any(fault.ends_job and fault.may_raise for fault in self._struck):
            self._end_ranks_stuck_in_torch(victim)
        self._wait("ending", victim.is_over)
        for node in victim.lost:  # a trainer may have been starting a saver
            victim.lose(node)
        for rank, outcome in enumerate(victim.job.outcomes()):
            # torch's own collectives raise RuntimeError when a rank is gone, and sometimes abort.
            is_excused = isinstance(outcome, CheckpointError | RuntimeError) or outcome in (
                signal.SIGKILL,
                signal.SIGABRT,
            )
            self._note(f"rank {rank} ended: {outcome!r}")
            if outcome is not None and not (is_excused and any(fault.may_raise for fault in self._struck)):
                raise Violation(
                    f"rank {rank} failed with no excuse: {outcome!r} {getattr(outcome, '__notes__', '')}"
                )
        oracle.check_restores(self._journal.read(), self._launches, self._mode, len(self._launches))
        self.counts.update(
            f"restores checked, from {report.source}" for report in self._reports("restored") if report.source
        )

    def _end_ranks_stuck_in_torch(self, victim: Victim) -> None:
        """A gloo collective can miss a peer's death until its timeout. That is no hang of flashckpt's."""
        deadline = time.monotonic() + _NOTICE_SECONDS
        self._wait("ending", lambda: victim.is_over() or time.monotonic() > deadline)
        if not victim.is_over():
            for trainer, stack in zip(self._trainers, self._main_stacks(), strict=True):
                if stack and os.path.dirname(flashckpt.__file__) not in stack:
                    self.counts["ranks ended outside flashckpt"] += signal_all([trainer], signal.SIGKILL)

    def _main_stacks(self) -> list[str]:
        """Where each trainer's main thread is. The stacks of all threads go to the log."""
        signal_all(self._trainers, DUMP_STACKS)
        time.sleep(2)
        dumps = [
            self._journal.path.with_suffix(f".stacks{rank}").read_text()
            for rank in range(len(self._trainers))
        ]
        self._note("\n".join(f"the stacks of rank {rank}:\n{dump}" for rank, dump in enumerate(dumps)))
        return [dump.split("\n\n")[-1] for dump in dumps]

    def _wait_for_progress(self, victim: Victim) -> None:
        newest = max((report.stamp for report in self._reports("saving")), default=(0, 0))
        self._wait(
            "training",
            lambda: (
                victim.is_over()
                or any(report.stamp > newest for report in self._reports("agreed", "persisted"))
            ),
        )

    def _wait_for_flush(self) -> None:
        """With all savers alive, what every rank has staged must reach storage with no help."""
        if staged := oracle.staged_everywhere(self._reports("staged"), self._launches):
            step = max(staged)[1]
            self._wait(
                f"flushing step {step}",
                lambda: any(
                    commit.step >= step for commit in catalog.commits(catalog.all_files(self._store))
                ),
            )
            self.counts["flushes checked"] += 1

    def _reports(self, *kinds: str) -> list[Report]:
        launch = len(self._launches)
        return [report for report in self._journal.read() if report.launch == launch and report.kind in kinds]

    def _wait(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                self._main_stacks()
                raise Violation(f"hang: launch {len(self._launches)} is still {what} after {_HANG_SECONDS} s")
            time.sleep(0.03)

    def _note(self, text: str) -> None:
        with self._journal.path.with_suffix(".log").open("a") as log:
            print(f"{time.time():.2f} chaos: {text}", file=log)


def run_campaign(folder: Path, *, mode: str, storage: str, seed: int, faults: int) -> Counter[str]:
    """Raises `Violation` if a guarantee is broken. `folder` keeps the logs."""
    with STORAGES[storage](folder) as place:
        cluster = Cluster(folder)
        try:
            campaign = Campaign(folder, cluster, place, mode, seed)
            campaign.run(faults)
        finally:
            for log in cluster.memory_dir().parent.glob("*/*/*.log"):
                (folder / f"saver-{log.parts[-3]}.log").write_bytes(log.read_bytes())
            cluster.close()
    return campaign.counts
