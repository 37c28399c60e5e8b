"""Two jobs in one directory: one of them is told, and neither deletes the other's steps unawares."""

import pytest

import flashckpt
from flashckpt.errors import OvertakenError
from support.cluster import wait_until
from support.processes import kill_all
from support.states import stored_steps
from tests.lifecycle.jobs import Rank, assert_overtaken, state_at, wait_for_flushes


@pytest.mark.parametrize(("keep_last", "kept"), [(None, [1, 2, 3, 4]), (2, [3, 4])])
def test_a_second_job_on_the_node_is_refused(launch, directory, keep_last, kept):
    first = launch(directory, keep_last=keep_last)
    first.save(1, 2)
    second = launch(directory, keep_last=keep_last)
    assert second.restore() == 2
    for step in (3, 4):
        assert_overtaken(second.outcomes(Rank.stage, step))
    second.close()
    assert first.save(3, 4)
    first.close()
    assert stored_steps(directory) == kept


def test_a_second_job_that_shares_only_one_node_is_refused_too(launch, directory):
    first = launch(directory)
    first.save(1)
    second = launch(directory, "ba")
    second.restore()
    second.send(Rank.save, 2)
    assert_overtaken([second.outcome(1)])
    kill_all(second.processes[1:])
    assert isinstance(second.outcome(0), flashckpt.CheckpointError)
    second.kill()
    assert first.save(3)
    assert stored_steps(directory) == [1, 3]


def test_a_job_on_other_nodes_overtakes_and_the_earlier_one_is_told(launch_at, place):
    first = launch_at(place, "aa", keep_last=1)
    first.save(1)
    second = launch_at(place, "b")
    assert second.restore() == 1
    assert second.save(2, 3)
    outcomes = first.outcomes(Rank.save, 10)
    assert_overtaken(outcomes)
    assert all("overtaken" in str(error) for error in outcomes)
    assert_overtaken(first.outcomes(Rank.save, 11))
    assert_overtaken(first.outcomes(Rank.close))
    assert second.save(4)
    assert place.steps() == [1, 2, 3, 4]
    assert place.read()["step"] == 4


def test_a_save_that_stays_in_memory_overtakes_too(launch, directory):
    first = launch(directory)
    first.save(1)
    second = launch(directory, "b")
    second.restore()
    second.save(2, persist=False)
    assert_overtaken(first.outcomes(Rank.save, 3))


def test_of_two_that_start_together_the_later_wins_whichever_saves_first(launch, directory):
    earlier, later = launch(directory, "a"), launch(directory, "b")
    assert later.save(1)
    assert_overtaken(earlier.outcomes(Rank.save, 2))
    assert later.save(3)
    assert stored_steps(directory) == [1, 3]


def test_an_overtaken_job_that_restores_carries_on_and_overtakes_in_turn(launch, directory):
    first = launch(directory)
    first.save(1)
    second = launch(directory, "b")
    second.restore()
    second.save(2)
    assert_overtaken(first.outcomes(Rank.save, 5))
    assert_overtaken(first.outcomes(Rank.wait))
    assert first.restore() == 2
    assert first.save(3)
    assert_overtaken(second.outcomes(Rank.save, 4))
    assert stored_steps(directory) == [1, 2, 3]


def test_the_flush_of_an_overtaken_job_changes_nothing(cluster, launch, directory):
    first = launch(directory, keep_last=1)
    first.save(1)
    second = launch(directory, "b")
    second.restore()
    second.save(2)
    first.outcomes(Rank.stage, 9, persist=False)
    first.kill()
    wait_for_flushes(cluster)
    assert stored_steps(directory) == [1, 2]


def load(rank, step):
    return rank.ckpt.load(step)["step"]


@pytest.mark.parametrize("node", ["a", "b"])
def test_readers_overtake_nobody_and_leave_nothing(launch_at, local, node):
    trainer = launch_at(local)
    trainer.save(1, 2, 3)
    before = local.files()
    reader = launch_at(local, node, keep_last=1)
    assert (reader.restore(), reader.restore(step=1), reader.call(load, 2)) == (3, 1, 2)
    assert local.read(step=1)["step"] == 1
    assert trainer.save(4)
    reader.close()
    assert [name for name in local.files() if "step-000000004" not in name] == before
    assert trainer.save(5)
    assert [(stored.step, stored.abandoned) for stored in flashckpt.steps(local.url)] == [
        (step, False) for step in range(1, 6)
    ]


def test_a_reader_that_is_killed_overtakes_nobody(launch_at, place):
    trainer = launch_at(place, keep_last=2)
    trainer.save(1, 2)
    reader = launch_at(place)
    assert reader.restore(step=1) == 1
    reader.kill()
    assert trainer.save(3)
    assert place.steps() == [2, 3]


def test_a_restart_does_not_wait_for_the_ranks_that_outlived_a_crash(launch, directory):
    crashed = launch(directory, "aa")
    crashed.save(1)
    kill_all(crashed.processes[1:])
    restart = launch(directory, "aa")
    assert restart.restore() == 1
    assert restart.save(2)


def test_in_one_process_a_newer_checkpointer_takes_over_at_its_first_save(directory):
    older = flashckpt.Checkpointer(directory, persist_every=100)
    older.save(1, state_at(1))
    older.wait()
    with flashckpt.Checkpointer(directory) as newer:
        assert newer.restore(state_at(0)).step == 1
        assert older.status().staged_step == 1
        assert newer.save(2, state_at(2)).persisted.result()
        with pytest.raises(flashckpt.CheckpointError, match="closed"):
            older.save(3, state_at(3))
    assert wait_until(lambda: stored_steps(directory))[-1] == 2
    assert flashckpt.read(directory)["step"] == 2


def test_a_restore_ends_the_errors_of_being_overtaken(launch, directory):
    first, second = launch(directory), launch(directory, "b")
    assert second.save(1)
    assert all(isinstance(outcome, OvertakenError) for outcome in first.outcomes(Rank.save, 1))
    assert first.restore() == 1
    assert first.save(2)
