"""A save that is not whole, or could not be read back, reaches storage by no path."""

from functools import reduce

import pytest
import torch
import torch.distributed as dist

import flashckpt
from support.cluster import wait_until
from support.states import stored_steps
from tests.lifecycle.jobs import Rank, sharded, wait_for_flushes

FLAWS = {
    "drift": lambda: {"weights": torch.full((1024,), float(dist.get_rank()))},
    "a gap between shards": lambda: dict([("shards", sharded(torch.ones(8)))][: dist.get_rank()]),
    "65 dimensions": lambda: {"deep": torch.ones([1] * 65)},
    "65 levels": lambda: reduce(lambda inner, _: {"in": inner}, range(66), torch.ones(1)),
}


def save_flawed(rank, flaw, until, **options):
    handle = rank.ckpt.save(2, FLAWS[flaw](), **options)
    getattr(handle, until).result()


@pytest.mark.parametrize("flaw", FLAWS)
def test_it_fails_on_every_rank_and_displaces_nothing(cluster, launch, directory, flaw):
    job = launch(directory, "aa", keep_last=1)
    job.save(1)
    for outcome in job.outcomes(save_flawed, flaw, "persisted"):
        assert isinstance(outcome, flashckpt.CheckpointError)
    job.kill()
    wait_for_flushes(cluster)
    assert stored_steps(directory) == [1]
    assert launch(directory, "aa").restore() == 1


@pytest.mark.parametrize("nodes", ["aa", "ab"])
@pytest.mark.parametrize("flaw", ["drift", "a gap between shards"])
def test_a_flush_refuses_what_the_ranks_had_no_time_to(cluster, launch, directory, flaw, nodes):
    job = launch(directory, nodes, keep_last=1)
    job.save(1, persist=False)
    job.send(prepare_flaw, flaw)
    assert [job.outcome(0), job.outcome(1)] == [None, None]
    for number, process in enumerate(job.processes):  # each is frozen before the next has saved
        job.send(stage_prepared, ranks=[number])
        assert job.outcome(number) is None
        process.suspend()
    job.kill()
    wait_until(lambda: stored_steps(directory))
    assert launch(directory, nodes).restore() == 1
    assert stored_steps(directory) == [1]


def prepare_flaw(rank, flaw):
    rank.state = FLAWS[flaw]()


def stage_prepared(rank):
    rank.ckpt.save(2, rank.state).staged.result()


def test_the_next_call_reports_it_and_closing_stores_the_step_before(launch, directory):
    job = launch(directory, "aa", persist_every=100)
    job.save(1)
    job.outcomes(save_flawed, "a gap between shards", "persisted")
    assert all("do not tile" in str(outcome) for outcome in job.outcomes(Rank.wait))
    job.close()
    assert stored_steps(directory) == [1]


def test_a_refused_save_overtakes_nobody(launch, directory):
    first = launch(directory)
    first.save(1)
    second = launch(directory, "bb")
    second.restore()
    assert all("drifted" in str(outcome) for outcome in second.outcomes(save_flawed, "drift", "persisted"))
    assert first.save(3)


def test_a_refusal_in_the_call_leaves_the_earlier_save_stored_when_the_block_ends(directory):
    with (
        pytest.raises(flashckpt.CheckpointError, match=r"'deep'.*64 dimensions"),
        flashckpt.Checkpointer(directory) as ckpt,
    ):
        ckpt.save(1, {"deep": torch.ones(1)})
        ckpt.save(2, FLAWS["65 dimensions"]())
    assert stored_steps(directory) == [1]
