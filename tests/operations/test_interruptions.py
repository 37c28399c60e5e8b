"""Savers are told to go, and trainers killed, at random moments of a job whose storage is behind."""

import os
import random
import signal
import time

import pytest

import flashckpt
from support.cluster import wait_until
from support.states import stored_steps
from tests.operations.support import NEVER, assert_stored, job_of, state_at, wait_for_job


def _train(directory, replicated):
    options = {"persist_every": 3, "keep_last": 1, "upload_limit": 2e7, "replicated": replicated}
    with flashckpt.Checkpointer(directory, **options) as ckpt:
        for step in range(1, NEVER):
            ckpt.save(step, state_at(step, 8))
            if ckpt.should_stop():
                return step
            time.sleep(0.03)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLASHCKPT_TEST_SEEDS", 4))))
def test_the_last_step_is_stored_and_every_commit_is_whole(cluster, directory, seed):
    chance, kills = random.Random(seed), seed % 2
    job = cluster.start(_train, directory, ["weights"] if seed % 4 < 2 else [], nodes="ab")
    staged = [wait_for_job(cluster, directory, lambda job: job.commits, node).staged_step for node in "ab"]
    time.sleep(chance.uniform(0, 0.5))
    os.kill(cluster.saver_pid(chance.choice("ab")), signal.SIGTERM)
    if kills:
        time.sleep(chance.uniform(0, 0.2))
        for process in job.processes:
            process.kill()
    outcomes = job.outcomes()
    wait_until(
        lambda: not any((found := job_of(cluster, directory, node)) and found.flushing for node in "ab")
    )
    newest = stored_steps(directory)[-1]
    assert_stored(directory, newest)
    if kills:
        assert newest >= min(staged)
    else:
        assert outcomes == [newest, newest]
