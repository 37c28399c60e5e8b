import os
import subprocess
import sys

import pytest

from examples.elastic.rendezvous import c10d
from support.cluster import kill_tree


@pytest.fixture(autouse=True)
def no_inherited_options(monkeypatch):
    for name in ("EVICTION", "METADATA_URL", "METRICS_PORT", "GRACE", "STORAGE_OPTIONS"):
        monkeypatch.delenv(f"FLASHCKPT_{name}", raising=False)


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    """The start of its command line, with a rendezvous on loopback."""
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    with c10d(tmp_path) as flags:
        yield (sys.executable, "-m", "torch.distributed.run", *flags)


@pytest.fixture
def spawn(cluster, tmp_path):
    """Starts a program on a node. `.output()` is all that it has printed."""
    processes = []

    def start(*command, node="a", env=()):
        log = tmp_path / f"process-{len(processes)}.log"
        environment = {**os.environ, "FLASHCKPT_MEMORY_DIR": str(cluster.memory_dir(node)), **dict(env)}
        with log.open("wb") as file:
            process = subprocess.Popen(
                list(map(str, command)), env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        process.output = log.read_text
        processes.append(process)
        return process

    yield start
    for process in processes:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()
