"""Going back: what is abandoned, what retention then takes, and what lasts."""

import json
import shutil
import time

import pytest

import flashckpt
from support.cluster import wait_until
from support.states import stored_steps
from tests.lifecycle.jobs import (
    Rank,
    assert_overtaken,
    savers_suspended,
    state_at,
    succeeds,
    wait_for_flushes,
)
from tests.operations.support import command


def train(directory, steps, back_to=None, **options):
    """A later step has a lower loss, until the run has gone back."""
    with flashckpt.Checkpointer(directory, **options) as ckpt:
        ckpt.restore(state_at(0), step=back_to)
        for step in steps:
            ckpt.save(step, state_at(step), metrics={"loss": 100 - step if back_to is None else 200})


def history(directory, storage_options=None):
    """The steps in the order saved. An abandoned one is negative."""
    found = flashckpt.steps(directory, storage_options=storage_options)
    return [-stored.step if stored.abandoned else stored.step for stored in found]


def test_steps_describes_each_and_needs_no_saver(cluster, directory):
    began = time.time()
    train(directory, [10, 20])
    cluster.evict()
    found = flashckpt.steps(directory)
    assert [(stored.step, stored.metrics) for stored in found] == [(10, {"loss": 90}), (20, {"loss": 80})]
    assert began <= found[0].time <= found[1].time <= time.time()
    assert [flashckpt.read(stored.path)["step"] for stored in found] == [10, 20]
    assert not cluster.memory_dir().exists()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep_last": 2}, [20, 21]),
        ({"keep_last": 3}, [10, 20, 21]),
        ({"keep_last": 4}, [10, 20, 40, 21]),
        ({"keep_last": 1, "keep_every": 10}, [10, 20, 21]),
        ({"keep_last": 1, "keep_best": 1, "best_metric": "loss"}, [20, 21]),
    ],
)
def test_retention_takes_abandoned_steps_first(directory, options, kept):
    train(directory, [10, 20, 30, 40])
    train(directory, [21], back_to=20, **options)
    assert stored_steps(directory) == kept


def test_a_pinned_step_stays_though_it_is_abandoned(directory):
    train(directory, [10, 20, 30])
    flashckpt.pin(directory, 20)
    train(directory, [11], back_to=10, keep_last=2)
    assert stored_steps(directory) == [10, 20, 11]


def test_going_back_within_one_launch_abandons_too(directory):
    with flashckpt.Checkpointer(directory, keep_last=3) as ckpt:
        for step in (10, 20, 30):
            ckpt.save(step, state_at(step))
        ckpt.wait()
        ckpt.restore(state_at(0), step=10)
        for step in (11, 12):
            ckpt.save(step, state_at(step))
    assert stored_steps(directory) == [10, 11, 12]


def test_without_retention_abandoned_steps_stay_and_are_marked(directory):
    train(directory, [10, 20, 30])
    train(directory, [11], back_to=10)
    rows = succeeds("ls", directory).splitlines()[1:]
    assert [int(row.split()[0]) for row in rows if "abandoned" in row] == [20, 30]
    listed = json.loads(succeeds("ls", directory, "--json"))
    assert [one["step"] for one in listed if one["abandoned"]] == [20, 30]
    assert history(directory) == [10, -20, -30, 11]


def test_only_a_step_that_is_asked_for_by_number_may_be_an_abandoned_one(directory):
    train(directory, [10, 20, 30])
    train(directory, [11], back_to=10)
    with flashckpt.Checkpointer(directory, best_metric="loss") as ckpt:
        assert ckpt.restore(state_at(0), step="best").step == 10
        assert ckpt.restore(state_at(0), step=30).step == 30
    assert flashckpt.read(directory, 20)["step"] == 20
    shutil.rmtree(directory / "step-000000011")
    assert flashckpt.read(directory)["step"] == 10


def test_a_restore_alone_changes_nothing(launch, directory):
    train(directory, [10, 20])
    train(directory, [], back_to=10, keep_last=1)
    killed = launch(directory, keep_last=1)
    killed.restore(step=10)
    killed.kill()
    assert launch(directory).restore() == 20
    assert history(directory) == [10, 20]


def test_the_command_lasts_and_can_be_undone(place):
    def roll_back(step):
        succeeds("rollback", place.url, step, storage_options=place.options)
        assert place.read()["step"] == step
        return history(place.url, place.options)

    place.save(10, 20, 30)
    assert roll_back(10) == [10, -20, -30]
    assert roll_back(30) == [10, 20, 30]


def test_the_command_needs_a_stored_step(directory):
    train(directory, [10, 20])
    refused = command("rollback", directory, 15)
    assert refused.returncode
    assert "step 15" in refused.stderr
    assert history(directory) == [10, 20]


@pytest.mark.parametrize("node", ["a", "b"])
def test_the_command_holds_whatever_memory_has(cluster, launch, directory, node):
    dead = launch(directory, "a", keep_last=2)
    dead.save(10, 20)
    with savers_suspended(cluster):
        dead.call(Rank.stage, 30, persist=False)
        dead.kill()
        succeeds("rollback", directory, 10, env={"FLASHCKPT_MEMORY_DIR": str(cluster.memory_dir("c"))})
    for _ in range(2):
        restart = launch(directory, node, keep_last=2)
        assert restart.restore() == 10
        restart.kill()
    wait_for_flushes(cluster)
    assert history(directory) == [10, -20]
    train(directory, [11], keep_last=2)
    assert history(directory) == [10, 11]


def test_the_command_overtakes_a_live_job(launch, directory):
    job = launch(directory, keep_last=2)
    job.save(10, 20)
    succeeds("rollback", directory, 10)
    assert_overtaken(job.outcomes(Rank.save, 30))
    assert history(directory) == [10, -20]
    assert job.restore() == 10
    assert job.save(11)
    assert history(directory) == [10, 11]


@pytest.mark.parametrize("restore", ["backup", "step deleted"])
@pytest.mark.parametrize("persist", [True, False])
def test_memory_does_not_bring_back_what_the_user_removed(cluster, launch, directory, restore, persist):
    dead = launch(directory)
    dead.save(1)
    backup = shutil.copytree(directory, directory.with_name("backup"))
    dead.save(2, persist=persist)
    dead.kill()
    wait_until(lambda: stored_steps(directory) == [1, 2])
    wait_for_flushes(cluster)
    if restore == "backup":
        shutil.rmtree(directory)
        backup.rename(directory)
    else:
        shutil.rmtree(directory / "step-000000002")
    restart = launch(directory)
    assert restart.restore() == 1
    restart.close()
    assert stored_steps(directory) == [1]
