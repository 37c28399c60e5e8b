import os
import subprocess
import sys
import time

from flashckpt.saver.contact import saver_status
from support.cluster import wait_until

FLASHCKPT = (sys.executable, "-m", "flashckpt")
NEVER = 10**9


def command(*arguments, env=()):
    done = subprocess.run(
        [*FLASHCKPT, *map(str, arguments)], env={**os.environ, **dict(env)}, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def state_at(step, megabytes=0.1):
    import torch

    return {"weights": torch.full((int(megabytes * 250_000),), float(step)), "step": step}


def assert_stored(directory, step):
    import flashckpt

    stored = flashckpt.read(directory)
    assert stored["step"] == step
    assert stored["weights"].eq(step).all()


def job_of(cluster, directory, node="a"):
    status = saver_status(cluster.root(node))
    return next((job for job in status.jobs if job.directory == str(directory)), None) if status else None


def wait_for_job(cluster, directory, condition=lambda job: job.staged_step, node="a"):
    return wait_until(lambda: (job := job_of(cluster, directory, node)) and condition(job) and job)


def train_until_stopped(directory, megabytes=0.1, **options):
    """Returns the last step."""
    import flashckpt

    with flashckpt.Checkpointer(directory, persist_every=NEVER, **options) as ckpt:
        for step in range(1, NEVER):
            ckpt.save(step, state_at(step, megabytes))
            if ckpt.should_stop():
                return step
            time.sleep(0.05)


def save_and_hang(directory, megabytes=0.1, upload_limit=None, persisted=()):
    """Steps 1 and 2, from a script that never asks whether to stop."""
    import flashckpt

    ckpt = flashckpt.Checkpointer(directory, upload_limit=upload_limit)
    for step in (1, 2):
        ckpt.save(step, state_at(step, megabytes), persist=step in persisted)
    time.sleep(NEVER)


def wait_for_hang(cluster, directory):
    return wait_for_job(cluster, directory, lambda job: job.staged_step == 2)
