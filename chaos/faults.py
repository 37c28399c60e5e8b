"""One launch of the job, and the faults that can strike it. Each returns whether it hit anything."""

import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from chaos.storage import Storage
from examples.elastic.nodes import processes_of, pull_plug
from support.cluster import Cluster, Job


def signal_all(processes: list[psutil.Process], number: int) -> bool:
    hit = False
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            hit = True
    return hit


class Victim:
    def __init__(
        self, cluster: Cluster, storage: Storage, chance: random.Random, job: Job, nodes: list[str]
    ) -> None:
        self.job = job
        self.nodes = nodes
        self.trainers = [psutil.Process(process.pid) for process in job.processes]
        self.lost: set[str] = set()
        self._cluster = cluster
        self._storage = storage
        self._chance = chance

    def is_over(self) -> bool:
        return not any(process.is_alive() for process in self.job.processes)

    def kill_trainer(self) -> bool:
        return signal_all([self._chance.choice(self.trainers)], signal.SIGKILL)

    def kill_all_trainers(self) -> bool:
        return signal_all(self.trainers, signal.SIGKILL)

    def pause_trainer(self) -> bool:
        return self._pause([self._chance.choice(self.trainers)])

    def ask_to_stop(self) -> bool:
        return signal_all([self._chance.choice(self.trainers)], signal.SIGTERM)

    def kill_saver(self) -> bool:
        return signal_all(self._some_savers(), signal.SIGKILL)

    def pause_saver(self) -> bool:
        return self._pause(self._some_savers())

    def lose_node(self) -> bool:
        self.lose(self._chance.choice(self.nodes))
        return True

    def lose(self, node: str) -> None:
        trainers = [trainer for trainer, home in zip(self.trainers, self.nodes, strict=True) if home == node]
        signal_all(trainers, signal.SIGSTOP)
        pull_plug(self._cluster.memory_dir(node))
        signal_all(trainers, signal.SIGKILL)
        self.lost.add(node)

    def storage_outage(self) -> bool:
        with self._storage.outage(self._chance):
            time.sleep(self._chance.uniform(0.02, 1))
        return True

    def _some_savers(self) -> list[psutil.Process]:
        """One node's saver, or its writers, or both."""
        names = self._chance.choice([["saver"], ["saver.writer"], ["saver", "saver.writer"]])
        found = processes_of(self._cluster.memory_dir(self._chance.choice(self.nodes)))
        return [p for p in found if any(f"flashckpt.{name}" in (p.info["cmdline"] or ()) for name in names)]

    def _pause(self, processes: list[psutil.Process]) -> bool:
        hit = signal_all(processes, signal.SIGSTOP)
        time.sleep(self._chance.uniform(0.05, 1))
        signal_all(processes, signal.SIGCONT)
        return hit


class Fault(NamedTuple):
    strike: Callable[[Victim], bool]
    ends_job: bool = False
    may_raise: bool = False
    """Whether the trainers may get an error. If not, they must carry on, or stop cleanly."""


PASSING = [Fault(Victim.pause_trainer), Fault(Victim.pause_saver), Fault(Victim.kill_saver)]
OUTAGE = Fault(Victim.storage_outage, may_raise=True)
FATAL = [
    Fault(Victim.kill_trainer, ends_job=True, may_raise=True),
    Fault(Victim.kill_all_trainers, ends_job=True, may_raise=True),
    Fault(Victim.lose_node, ends_job=True, may_raise=True),
]
STOP = Fault(Victim.ask_to_stop, ends_job=True)
