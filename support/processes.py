"""Finding, suspending and killing the processes of a simulated node."""

import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def signal_all(processes: Sequence[psutil.Process], number: int) -> bool:
    """Whether any of them was there to get the signal."""
    hit = False
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            hit = True
    return hit


@contextmanager
def suspended(processes: Sequence[psutil.Process]) -> Iterator[bool]:
    try:
        yield signal_all(processes, signal.SIGSTOP)
    finally:
        signal_all(processes, signal.SIGCONT)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def kill_all(processes: Sequence[psutil.Process]) -> bool:
    """Returns once they have ended. All are suspended first, so that none sees another die."""
    signal_all(processes, signal.SIGSTOP)
    hit = signal_all(processes, signal.SIGKILL)
    while any(map(is_running, processes)):
        time.sleep(0.005)
    return hit


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()  # or it could start a child after the listing
        kill_all([root, *root.children(recursive=True)])


def _names_memory(process: psutil.Process, memory: Path) -> bool:
    return any(word.startswith(f"{memory}/") for word in process.info["cmdline"] or ())


def savers_of(memory: Path) -> list[psutil.Process]:
    """The savers and writers under `memory`. Found by command line, since a suspended one cannot answer."""
    return [process for process in psutil.process_iter(["cmdline"]) if _names_memory(process, memory)]


def processes_of(memory: Path) -> list[psutil.Process]:
    """All that runs on the node with this memory. Savers, and orphaned workers, are nobody's children."""
    return [
        process
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get("FLASHCKPT_MEMORY_DIR") == str(memory)
        or _names_memory(process, memory)
    ]


def pull_plug(memory: Path) -> None:
    """Lose the node with this memory."""
    while kill_all(processes_of(memory)):
        pass
    shutil.rmtree(memory, ignore_errors=True)
