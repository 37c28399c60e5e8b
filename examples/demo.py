"""Kill a training run with SIGKILL, start it again, and compare its weights with an unbroken run's."""

import argparse
import os
import re
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import flashckpt
from flashckpt import _native
from flashckpt.memory.root import memory_root
from flashckpt.saver.contact import saver_status

TRAINER = Path(__file__).with_name("train_gpt.py")
SAVE = re.compile(r"^step +(\d+) .* took +([\d.]+) ms, leaving ([\d.]+) MB", re.MULTILINE)


@contextmanager
def private_saver() -> Iterator[None]:
    """Give the demo a saver and shared memory of its own, and remove both afterwards."""
    (parent := memory_root().parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="flashckpt-demo-", dir=parent) as memory:
        os.environ["FLASHCKPT_MEMORY_DIR"] = memory
        try:
            yield
        finally:
            if memory_root().exists() and (status := saver_status(memory_root())):
                saver = os.pidfd_open(status.pid)
                signal.pidfd_send_signal(saver, signal.SIGKILL)
                select.select([saver], [], [])


def train(directory: Path, steps: int, *, kill_at: int | None = None, echo: bool = True) -> str:
    """Run the trainer. Returns what it printed and, if it was killed, the files it had mapped."""
    command = [sys.executable, TRAINER, directory, f"--steps={steps}", f"--persist-every={steps}"]
    environment = {"OMP_NUM_THREADS": "1", **os.environ}  # as torchrun sets it
    output = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as trainer:
        assert trainer.stdout
        for line in trainer.stdout:
            output += line
            if echo:
                print("   ", line, end="", flush=True)
            if (save := SAVE.match(line)) and int(save[1]) == kill_at:
                output += Path(f"/proc/{trainer.pid}/maps").read_text()
                trainer.kill()
    expected = -signal.SIGKILL if kill_at else 0
    if trainer.returncode != expected:
        sys.exit(f"the trainer ended with status {trainer.returncode}, not {expected}")
    return output


def check(holds: object, claim: str) -> bool:
    print(f"    {'ok    ' if holds else 'FAILED'} {claim}")
    return bool(holds)


def demonstrate(folder: Path, steps: int) -> bool:
    print(f"1. Train for {steps} steps, saving each one to shared memory, and SIGKILL the trainer half way.")
    killed = train(folder / "broken", steps, kill_at=steps // 2)
    print("    SIGKILL\n\n2. Run the same command again.")
    resumed = train(folder / "broken", steps)
    print("\n3. Train once more from the start, unbroken.", flush=True)
    unbroken = train(folder / "unbroken", steps, echo=False)
    print("   ", unbroken.splitlines()[-1], "\n\n4. Check.")

    saves = SAVE.findall(killed + resumed)
    stall = statistics.median(float(milliseconds) for _, milliseconds, _ in saves)
    deferred = min(float(megabytes) for _, _, megabytes in saves)
    last_step = int(SAVE.findall(killed)[-1][0])
    resume = re.match(r"resumed step (\d+) from memory", resumed)
    weights = flashckpt.read(folder / "broken")["model"].values()
    size = 3 * sum(weight.nbytes for weight in weights) / 1e6  # with AdamW's two moments
    verdicts = [
        check(
            resume, f"killed after step {last_step}, it resumed from memory at step {resume and resume[1]}"
        ),
        check(
            resumed.splitlines()[-1] == unbroken.splitlines()[-1], "the final weights are equal, bit for bit"
        ),
        check(
            deferred > 0.95 * size,
            f"every save deferred {deferred:.1f} of {size:.1f} MB, and the median one took {stall:.2f} ms",
        ),
        check(
            os.path.realpath(_native.__file__) in killed,
            f"the trainer had loaded the native copier, whose loop here is {_native.KERNEL}",
        ),
    ]
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="at least 8 (default: 40)")
    steps = parser.parse_args().steps
    if steps < 8:
        parser.error("--steps must be at least 8")
    with tempfile.TemporaryDirectory(prefix="flashckpt-demo-") as folder, private_saver():
        sys.exit(0 if demonstrate(Path(folder), steps) else 1)
