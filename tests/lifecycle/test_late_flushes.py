"""A dead job's saver wakes up after the restart has stored steps of its own."""

import json
import signal
import subprocess

import pytest

import flashckpt
from support.cluster import wait_until
from support.processes import savers_of, suspended
from support.states import stored_steps
from tests.lifecycle.installs import install
from tests.lifecycle.jobs import Rank, savers_suspended, wait_for_flushes

RETENTION = {
    "keep_last": {"keep_last": 1},
    "keep_every": {"keep_every": 100},
    "keep_best": {"keep_best": 1, "best_metric": "loss"},
}


@pytest.mark.parametrize(
    ("kind", "rule", "persist"),
    [
        ("local", "keep_last", True),
        ("local", "keep_last", False),
        ("local", "keep_every", True),
        ("local", "keep_best", True),
        ("s3", "keep_last", True),
        ("az", "keep_last", True),
    ],
)
def test_it_deletes_nothing_of_the_restart(cluster, launch_at, make_place, kind, rule, persist):
    place = make_place(kind)
    dead = launch_at(place, **RETENTION[rule])
    dead.save(1, metrics={"loss": 2})
    with savers_suspended(cluster):
        dead.call(Rank.stage, 9, persist=persist, metrics={"loss": 1})
        dead.kill()
        restart = launch_at(place, "b")
        assert restart.restore() == 1
        restart.save(2, 3, 4)
    wait_for_flushes(cluster)
    assert place.steps() == [1, 2, 3, 4]
    assert restart.save(5)


def test_it_stores_the_step_if_the_restart_has_only_read(cluster, launch, directory):
    dead = launch(directory)
    dead.save(1)
    with savers_suspended(cluster):
        dead.call(Rank.stage, 2, persist=False)
        dead.kill()
        reader = launch(directory, "b")
        assert reader.restore() == 1
    wait_for_flushes(cluster)
    reader.close()
    assert stored_steps(directory) == [1, 2]
    assert launch(directory, "b").restore() == 2


OLD_TRAINER = """
import os, signal, sys, flashckpt
ckpt = flashckpt.Checkpointer(sys.argv[1], keep_last=1)
ckpt.save(1, {"step": 1}).persisted.result()
print(flush=True)
input()
ckpt.save(9, {"step": 9}).staged.result()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    return install(tmp_path_factory.mktemp("old release"), "3f1abb2")


@pytest.mark.parametrize("node", ["a", "b"])
def test_a_saver_of_the_old_release_deletes_nothing_either(cluster, launch, directory, old_python, node):
    def old_flush_has_ended():
        status = subprocess.check_output([old_python, "-P", "-m", "flashckpt", "status", "--json"])
        return all(
            job["errors"] or (job["durable"] and not job["flushing"]) for job in json.loads(status)["jobs"]
        )

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([old_python, "-P", "-c", OLD_TRAINER, directory], **pipes) as old:
        old.stdout.readline()
        with suspended(savers_of(cluster.memory_dir("a"))):
            old.communicate(b"\n")
            assert old.returncode == -signal.SIGKILL
            new = launch(directory, node)
            assert new.save(2, 3, 4)
    wait_until(old_flush_has_ended)
    assert stored_steps(directory)[-3:] == [2, 3, 4]
    assert flashckpt.read(directory)["step"] == 4
    assert new.save(5)
