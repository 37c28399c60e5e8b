"""How quickly the command answers, the saver starts and a flush begins, and what an idle saver costs."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.bench import Bench, Trial
from benchmarks.results import Measure, Target
from benchmarks.sandbox import Sandbox, saver_processes
from benchmarks.system import milliseconds, wait_until
from flashckpt.memory.root import memory_root
from flashckpt.saver.contact import saver_status
from flashckpt.saver.eviction import POLL_SECONDS
from support.metadata import metadata_service

STATUS = Measure("status", "ms", Target(bound=400))
LS = Measure("ls", "ms", Target(bound=400))
READY = Measure("saver ready", "ms", Target(bound=500))
IDLE_MEMORY = Measure("idle saver's memory", "MB", Target(bound=60))
IDLE_CPU = Measure("idle saver's processor time", "% of a core", Target(bound=0.5))
AFTER_SIGNAL = Measure("flush after SIGTERM", "ms", Target(bound=200))
AFTER_DEATH = Measure("flush after a trainer's death", "ms", Target(bound=200))
AFTER_NOTICE = Measure("flush after a notice", "ms", Target(bound=1500))

COMMAND = (sys.executable, "-m", "flashckpt")


def hold_snapshot(directory: str, workload: str, quick: bool, stored_steps: int, ready: str) -> None:
    """Stores some steps, leaves one more in memory, and never asks whether to stop."""
    import flashckpt
    from benchmarks.workloads import build

    state = build(workload, quick=quick).state
    checkpointer = flashckpt.Checkpointer(directory)
    for step in range(stored_steps + 1):
        checkpointer.save(step, state, persist=step < stored_steps)
    checkpointer.wait()
    Path(ready).touch()
    signal.pause()


def _root(sandbox: Sandbox) -> Path:
    return sandbox.memory_dir() / memory_root().name


def _environment(sandbox: Sandbox) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLASHCKPT_")}
    return inherited | {"FLASHCKPT_MEMORY_DIR": str(sandbox.memory_dir())}


@contextmanager
def _saver(sandbox: Sandbox, *flags: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [*COMMAND, "saver", *flags]
    with subprocess.Popen(command, env=_environment(sandbox), stderr=subprocess.DEVNULL) as saver:
        try:
            wait_until(lambda: saver_status(_root(sandbox)))
            yield saver
        finally:
            sandbox.stop()
            saver.kill()


def _start_trainer(trial: Trial, directory: Path, stored_steps: int = 0) -> subprocess.Popen[bytes]:
    ready = directory.with_suffix(".ready")
    arguments = {"directory": directory, "workload": trial.workload, "quick": trial.bench.quick}
    worker = trial.sandbox.start(hold_snapshot, {**arguments, "stored_steps": stored_steps, "ready": ready})
    wait_until(lambda: ready.exists() or (worker.process.poll() is not None and worker.result()))
    return worker.process


def _measure_commands(trial: Trial, repeats: int) -> None:
    sandbox, steps = trial.sandbox, 10 if trial.bench.quick else 100
    _start_trainer(trial, sandbox.storage, steps)
    for measure, arguments in ((STATUS, ["status"]), (LS, ["ls", str(sandbox.storage)])):
        call = partial(subprocess.check_output, [*COMMAND, *arguments], env=_environment(sandbox))
        trial.record(measure, [milliseconds(call) for _ in range(repeats)], note=f"one job, {steps} steps")


def _measure_saver(trial: Trial, repeats: int) -> None:
    samples = []
    for _ in range(repeats):
        started = time.perf_counter()
        with _saver(trial.sandbox):
            samples.append(1000 * (time.perf_counter() - started))
    trial.record(READY, samples)
    seconds = 1 if trial.bench.quick else 20
    with metadata_service("aws") as metadata:
        watching = ("--eviction=aws", f"--metadata-url={metadata.url}")
        for contender, flags in (("flashckpt", ()), ("flashckpt, watching for notices", watching)):
            with _saver(trial.sandbox, *flags):
                time.sleep(0.5)
                (saver,) = saver_processes(_root(trial.sandbox))
                before = _processor_seconds(saver)
                time.sleep(seconds)
                used = _processor_seconds(saver) - before
                trial.record(IDLE_CPU, 100 * used / seconds, contender=contender)
                trial.record(IDLE_MEMORY, saver.memory_info().rss / 1e6, contender=contender)


def _processor_seconds(process: psutil.Process) -> float:
    """From the scheduler, which counts nanoseconds where `cpu_times` counts ticks."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def _flush_delay(trial: Trial, measure: Measure) -> float:
    """Until the first file of the step appears in storage."""
    directory = trial.sandbox.scratch / f"run-{time.monotonic_ns()}"
    with (
        metadata_service("azure") as metadata,
        _saver(trial.sandbox, "--eviction=azure", f"--metadata-url={metadata.url}") as saver,
    ):
        trainer = _start_trainer(trial, directory)
        time.sleep(POLL_SECONDS / 2)  # a real job's writer has long since started
        polls = len(metadata.requests)
        wait_until(lambda: len(metadata.requests) > polls)
        time.sleep(0.01)  # just after a poll is the worst time for a notice
        event = {AFTER_SIGNAL: saver.terminate, AFTER_DEATH: trainer.kill, AFTER_NOTICE: metadata.announce}
        started = time.perf_counter()
        event[measure]()
        wait_until(lambda: any(directory.glob("step-*/*")))
        return 1000 * (time.perf_counter() - started)


def run(bench: Bench) -> None:
    repeats = 1 if bench.quick else 9
    with bench.trial("tiny", "flashckpt") as trial:
        _measure_commands(trial, repeats)
    with bench.trial("no job", "flashckpt") as trial:
        _measure_saver(trial, repeats)
    for workload in bench.workloads(["gpt2", "tiny"])[:1]:
        for measure in (AFTER_SIGNAL, AFTER_DEATH, AFTER_NOTICE):
            with bench.trial(workload, "flashckpt") as trial:
                trial.record(measure, [_flush_delay(trial, measure) for _ in range(min(repeats, 3))])
