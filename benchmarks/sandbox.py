"""A contender's own processes, shared memory and storage, all gone afterwards."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from flashckpt.memory.root import memory_root
from flashckpt.saver.contact import saver_status
from support.processes import kill_all

SHARED_MEMORY = Path("/dev/shm")
_CHECKOUT = Path(__file__).resolve().parent.parent


class CannotRun(Exception):
    """A contender or a case cannot run, for the cause given."""

    def __init__(self, cause: str, output: str = "") -> None:
        super().__init__(cause)
        self.output = output


def saver_processes(root: Path) -> list[psutil.Process]:
    """The flashckpt saver that serves the memory root `root`, and its writers."""
    with suppress(psutil.NoSuchProcess):
        if root.exists() and (status := saver_status(root)):
            saver = psutil.Process(status.pid)
            return [saver, *saver.children(recursive=True)]
    return []


class Worker:
    """One call of a module-level function in a new process. Arguments and result are JSON values."""

    def __init__(
        self, function: Callable[..., Any], arguments: dict[str, Any], env: dict[str, str], scratch: Path
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        call = {"module": function.__module__, "function": function.__name__, "arguments": arguments}
        (self._folder / "call.json").write_text(json.dumps(call, default=os.fspath))
        with open(self._folder / "output", "wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", self._folder],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=_CHECKOUT,
                env=env,
                start_new_session=True,
            )
        self._group_is_gone = False

    def output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")

    def send_kill(self) -> None:
        """SIGKILL the process and its process group. A flashckpt saver is not in that group."""
        if not self._group_is_gone:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self._group_is_gone = True

    def kill(self) -> None:
        self.send_kill()
        self.process.wait()

    def result(self) -> Any:
        """What the function returned, once the process has ended."""
        status = self.process.wait()
        with suppress(FileNotFoundError):
            outcome = json.loads((self._folder / "outcome.json").read_text())
            if "error" in outcome:
                raise CannotRun(outcome["error"], self.output()[-3000:])
            return outcome["result"]
        cause = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        hint = " (out of memory?)" if -status in (signal.SIGKILL, signal.SIGBUS) else ""
        raise CannotRun(cause + hint, self.output()[-3000:])


def gather(workers: Sequence[Worker], timeout: float = 900) -> list[Any]:
    """Every worker's result. The first failure is raised at once, as the others may be waiting for it."""
    deadline = time.monotonic() + timeout
    while running := [worker for worker in workers if worker.process.poll() is None]:
        for worker in workers:
            if worker not in running:
                worker.result()
        if time.monotonic() > deadline:
            raise CannotRun(f"still running after {timeout:g} s", running[0].output()[-3000:])
        time.sleep(0.2)
    return [worker.result() for worker in workers]


class Sandbox:
    def __init__(self, directory: Path) -> None:
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix="flashckpt-bench-", dir=directory)).resolve()
        except OSError as error:
            raise CannotRun(f"cannot write in {directory}: {error.strerror}") from error
        self.storage = self.scratch / "checkpoints"
        """A path for checkpoints, not yet created."""
        self.name = self.scratch.name
        """Anything in /dev/shm that has this in its name is removed with the sandbox."""
        self.env: dict[str, str] = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")
        }  # as torchrun does
        """Added to the environment of the processes started from now on."""
        self._workers: list[Worker] = []
        self._launches = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.scratch)

    def stop(self) -> None:
        """End every process and free the shared memory. The checkpoints stay."""
        for worker in self._workers:
            worker.kill()
        self.clear_memory()

    def memory_dir(self, node: int = 0) -> Path:
        """The FLASHCKPT_MEMORY_DIR of a simulated node."""
        return SHARED_MEMORY / f"{self.name}-node{node}"

    def clear_memory(self, node: int | None = None) -> None:
        """End the saver and delete the shared memory of one node, or of all, as a reboot would."""
        for path in SHARED_MEMORY.glob(f"*{self.name}*" if node is None else self.memory_dir(node).name):
            if path.is_dir():
                kill_all(saver_processes(path / memory_root().name))
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def start(
        self,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        *,
        node: int = 0,
        env: Mapping[str, str] | None = None,
    ) -> Worker:
        environment = {**os.environ, "FLASHCKPT_MEMORY_DIR": str(self.memory_dir(node))}
        environment |= {**self.env, **(env or {})}
        self._workers.append(Worker(function, arguments, environment, self.scratch))
        return self._workers[-1]

    def start_ranks(
        self, function: Callable[..., Any], nodes: Sequence[int], arguments: dict[str, Any]
    ) -> list[Worker]:
        """Start rank r on simulated node `nodes[r]`, inside a gloo process group on loopback."""
        self._launches += 1
        workers = []
        for rank, node in enumerate(nodes):
            env = {
                "RANK": rank,
                "WORLD_SIZE": len(nodes),
                "LOCAL_RANK": nodes[:rank].count(node),
                "LOCAL_WORLD_SIZE": nodes.count(node),
                "GLOO_SOCKET_IFNAME": "lo",
                "BENCHMARK_RENDEZVOUS": (self.scratch / f"rendezvous-{self._launches}").as_uri(),
            }
            workers.append(
                self.start(function, arguments, node=node, env={k: str(v) for k, v in env.items()})
            )
        return workers

    def call(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """`function(**arguments)` in a new process on node 0."""
        return gather([self.start(function, arguments)])[0]

    def call_ranks(
        self, function: Callable[..., Any], nodes: Sequence[int], /, **arguments: Any
    ) -> list[Any]:
        """`function(**arguments)` on each rank; `nodes=[0, 0, 1, 1]` is two nodes of two ranks."""
        return gather(self.start_ranks(function, nodes, arguments))
