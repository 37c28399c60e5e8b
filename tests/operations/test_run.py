import re
import signal
import subprocess
import sys

import psutil
import pytest

from support.cluster import wait_until
from support.metadata import metadata_service
from tests.operations.support import (
    FLASHCKPT,
    assert_stored,
    command,
    job_of,
    train_until_stopped,
    wait_for_job,
)

RUN = (*FLASHCKPT, "run", "--")
TRAINER = ("-m", "tests.operations.trainer")
CONTAINER = ("unshare", "--map-current-user", "--pid", "--fork", "--kill-child", "--mount-proc")

_CRASH = """
import os, sys, flashckpt
from tests.operations.support import state_at

flashckpt.Checkpointer(sys.argv[1], upload_limit=2e6).save(7, state_at(7, 4), persist=False).staged.result()
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def container(spawn):
    """When its first process exits, the kernel kills all the others."""
    if subprocess.run([*CONTAINER, "true"]).returncode:
        pytest.skip("PID namespaces are not allowed here")
    return lambda *command: spawn(*CONTAINER, *command)


def _last_steps(process):
    return [int(step) for step in re.findall(r"stopped at (\d+)", process.output())]


def test_sigterm_to_pid_one_leaves_torchruns_last_step_in_storage(cluster, container, torchrun, directory):
    process = container(*RUN, *torchrun, "--nproc-per-node=2", *TRAINER, directory)
    wait_until(lambda: (job := job_of(cluster, directory)) and (job.staged_step or 0) > 3, 200)
    (init,) = psutil.Process(process.pid).children()
    with open(f"/proc/{init.pid}/status") as status:
        assert re.search(rf"NSpid:.*\b{init.pid}\s+1\n", status.read())
    init.terminate()
    process.wait(100)
    step, other = _last_steps(process)
    assert step == other
    assert_stored(directory, step)
    assert cluster.saver_pid() is None


def test_the_container_outlives_a_crash_until_the_flush_is_done(container, directory):
    process = container(*RUN, sys.executable, "-c", _CRASH, directory)
    assert process.wait(200) == 128 + signal.SIGKILL, process.output()
    assert_stored(directory, 7)


def test_a_signal_reaches_trainers_behind_a_shell_and_no_other_job(cluster, spawn, tmp_path):
    directory, other = tmp_path / "run", tmp_path / "other"
    process = spawn(*RUN, "sh", "-c", '"$@"; echo unreached', "sh", sys.executable, *TRAINER, directory)
    cluster.start(train_until_stopped, other)
    wait_for_job(cluster, other)
    wait_for_job(cluster, directory)
    process.terminate()
    assert process.wait(100) == 128 + signal.SIGTERM
    assert_stored(directory, wait_until(lambda: _last_steps(process))[0])
    step = job_of(cluster, other).staged_step
    wait_for_job(cluster, other, lambda job: job.staged_step > step + 2)


def test_orphans_are_reaped_and_other_signals_passed_on(spawn):
    script = "trap 'exit 42' USR1; (sleep 1000 & echo $!); while sleep 0.05; do :; done"
    process = spawn(*RUN, "sh", "-c", script)
    orphan = psutil.Process(int(wait_until(process.output)))
    try:
        wait_until(lambda: orphan.ppid() == process.pid)
    finally:
        orphan.kill()
    wait_until(lambda: not orphan.is_running())
    process.send_signal(signal.SIGUSR1)
    assert process.wait(100) == 42


def test_arguments_reach_the_command_as_they_are():
    done = command("run", "printf", "%s|", "--grace", "$(x) *", "--", "--help")
    assert (done.returncode, done.stdout) == (0, "--grace|$(x) *|--|--help|")


def test_a_command_that_ignores_sigterm_is_left_at_the_end_of_the_grace(container):
    script = "trap '' TERM; echo ready; sleep 1000"
    process = container(*FLASHCKPT, "run", "--grace=0.2", "--", "sh", "-c", script)
    wait_until(process.output)
    psutil.Process(process.pid).children()[0].terminate()
    assert process.wait(100) == 1
    assert "still running" in process.output()


def test_an_evicted_node_leaves_instead_of_restarting(cluster, spawn, directory):
    with metadata_service("gcp") as metadata:
        flags = ("--eviction=gcp", f"--metadata-url={metadata.url}")
        agent = ("sh", "-c", '"$@"; exec sleep 1000', "sh")
        process = spawn(*FLASHCKPT, "run", *flags, "--", *agent, sys.executable, *TRAINER, directory)
        wait_for_job(cluster, directory)
        metadata.announce()
        assert process.wait(100) == 128 + signal.SIGTERM
        cluster.kill_saver()
    assert_stored(directory, wait_until(lambda: _last_steps(process))[0])
