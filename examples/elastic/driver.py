"""Runs a job on simulated nodes, and does to it what a spot market does.

with Driver(folder) as driver:
    driver.add("a", "b")
    driver.train()
    driver.evict("a")
    driver.train()
    driver.finish()
    assert not driver.problems()
"""

import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgspec
import torch

import flashckpt
from examples.elastic import history
from examples.elastic.journal import Event, Journal
from examples.elastic.nodes import Node
from examples.elastic.options import CRASH_SIGNAL, Options
from examples.elastic.rendezvous import BACKENDS

DDP_JOB = Path(__file__).with_name("job.py")
TOLERANCE = 1e-4
"""A tenth of what one optimizer step can change a weight by."""
_PATIENCE_SECONDS = 240


class Driver:
    """`options` are the fields of `Options`. Logs, and by default checkpoints, go to `folder`.

    With `sharded`, the job's state has no replicas, so a lost node costs the steps not yet persisted.
    """

    def __init__(
        self,
        folder: Path,
        *,
        job: Path = DDP_JOB,
        directory: str | None = None,
        rendezvous: str = "c10d",
        nodes: str = "1:3",
        ranks_per_node: int = 1,
        sharded: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder = folder.resolve()
        self.journal = Journal(folder / "journal.jsonl", Event)
        directory = directory or str(folder / "checkpoints")
        self.options = Options(directory, str(self.journal.path), **{"until_told": True, **options})
        self.nodes: dict[str, Node] = {}
        self._job, self._sharded, self._random = job, sharded, random.Random(seed)
        self._disturbed = 0.0
        with ExitStack() as stack:
            self.memory = Path(tempfile.mkdtemp(prefix="flashckpt-example-", dir="/dev/shm"))
            """Node NAME has FLASHCKPT_MEMORY_DIR set to the folder NAME in here."""
            stack.callback(shutil.rmtree, self.memory)
            self._arguments = [
                *stack.enter_context(BACKENDS[rendezvous](folder)),
                f"--nnodes={nodes}",
                f"--nproc-per-node={ranks_per_node}",
                "--max-restarts=100",
                f"--log-dir={folder / 'torchrun'}",
                str(job),
                msgspec.json.encode(self.options).decode(),
            ]
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            for node in self.nodes.values():
                node.destroy()

    def add(self, *names: str, env: Mapping[str, str] | None = None) -> None:
        """Start empty nodes, with `env` added to their environment."""
        for name in names:
            self._disturb("add", name)
            self.nodes[name] = Node(
                self.memory / name, self.folder / f"{name}.log", self._arguments, env or {}
            )

    def crash(self) -> None:
        """Have a random worker raise a random exception, at a random place in its loop."""
        worker = self._random.choice(sorted(self._launches()[-1].resumes, key=lambda event: event.rank))
        self._disturb("crash", worker.node)
        os.kill(worker.pid, CRASH_SIGNAL)

    def evict(self, name: str, *, warn: Callable[[Node], object] | None = None, grace: float = 30) -> None:
        """Take a node away, with its saver and its memory.

        `warn`, such as `sigterm` or a function that posts an eviction notice, is called first. The node
        then lives until the job has stopped, but for at most `grace` seconds.
        """
        node = self.nodes.pop(name)
        try:
            if warn:
                launch = len(self._launches()) - 1
                self._disturb("warn", name)
                warn(node)
                deadline = time.monotonic() + grace
                self.wait_for(lambda: self._launches()[launch].has_stopped or time.monotonic() > deadline)
        finally:
            node.destroy()
        self.journal.record("evict", node=name)
        self._disturbed = self._disturbed if warn else time.time()

    def train(self, steps: int = 5) -> None:
        """Wait until the job has resumed on all nodes after the last disturbance, and has made `steps`."""

        def has_trained() -> bool:
            return any(
                launch.nodes == self.nodes.keys()
                and launch.started > self._disturbed
                and launch.last("staged") >= launch.first_step + steps
                for launch in self._launches()[-1:]
            )

        self.wait_for(has_trained)

    def finish(self) -> None:
        """Let the job end with its current epoch."""
        self.journal.end_marker.touch()
        self.wait_for(lambda: any(launch.epochs is not None for launch in self._launches()))

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or any(node.torchrun.poll() for node in self.nodes.values()):
                logs = "".join(
                    f"\n{node.log}:\n{node.log.read_text()[-3000:]}" for node in self.nodes.values()
                )
                raise RuntimeError(f"the job is stuck.\n{self.timeline()}{logs}")
            time.sleep(0.1)

    def timeline(self) -> str:
        return history.timeline(self.journal.read())

    def problems(self) -> list[str]:
        """What the finished job got wrong: samples lost or repeated, and steps that it went back past."""
        events = self.journal.read()
        return history.wrong_samples(events, self.options.samples) + history.lost_steps(events, self._sharded)

    def weights(self) -> dict[str, torch.Tensor]:
        options = self.options
        return flashckpt.read(options.directory, storage_options=options.storage_options)["model"]

    def distance_from_unbroken_run(self) -> float:
        """Train again with no faults, and give the largest difference in any weight.

        If this run kept one size, so does that one, and the difference should be 0.
        """
        launches = self._launches()
        sizes = {launch.world for launch in launches}
        same = {name: getattr(self.options, name) for name in ("samples", "width", "dropout")}
        with Driver(
            self.folder / "unbroken",
            job=self._job,
            nodes="1",
            ranks_per_node=sizes.pop() if len(sizes) == 1 else 1,
            epochs=launches[-1].epochs,
            workers=0,
            step_seconds=0,
            persist_every=10**9,
            **same,
        ) as unbroken:
            unbroken.add("a")
            unbroken.finish()
        ours, theirs = self.weights(), unbroken.weights()
        return float(torch.stack([(ours[name] - theirs[name]).abs().max() for name in theirs]).max())

    def _launches(self) -> list[history.Launch]:
        return history.launches(self.journal.read())

    def _disturb(self, kind: str, node: str) -> None:
        self._disturbed = time.time()
        self.journal.record(kind, node=node)


def sigterm(node: Node) -> None:
    """A warning for `Driver.evict`, as Kubernetes gives it. torchrun passes it on to its workers."""
    node.torchrun.terminate()
