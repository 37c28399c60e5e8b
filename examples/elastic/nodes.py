"""Simulated machines. Each is a torchrun with its workers, a saver, and a folder of shared memory."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from support.processes import pull_plug

_REPOSITORY = Path(__file__).resolve().parents[2]


class Node:
    def __init__(self, memory: Path, log: Path, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        self.memory = memory
        self.log = log
        settings = {
            "FLASHCKPT_MEMORY_DIR": str(memory),
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_REPOSITORY), os.environ.get("PYTHONPATH")])),
        }
        with log.open("ab") as output:
            self.torchrun = subprocess.Popen(
                [sys.executable, "-m", "torch.distributed.run", *arguments],
                env={**os.environ, **settings, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def destroy(self) -> None:
        pull_plug(self.memory)
        self.torchrun.kill()
        self.torchrun.wait()
