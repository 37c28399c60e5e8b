"""Ranks that are out of step, absent or dead: an error on the others, and never a hang."""

import signal

import pytest
import torch
import torch.distributed as dist

import flashckpt
from flashckpt.errors import RankError
from support.cluster import die, wait_until
from support.states import stored_steps


def misuse(directory, how):
    rank = dist.get_rank()
    if how == "directories":
        directory = directory / str(rank)
    if how == "unreachable" and rank == 1:
        directory = f"{__file__}/run"
    with flashckpt.Checkpointer(
        directory, replicated="weights", timeout=3 if how == "absent" else 100
    ) as ckpt:
        if how == "absent" and rank == 1:
            wait_until((directory / "gave up").exists)
        if how == "dead" and rank == 1:
            die()
        if how != "only rank 0" or rank == 0:
            weights = torch.full((1000,), float(rank if how == "drift" else 0))
            ckpt.save(rank if how == "steps" else 1, {"weights": weights})
            try:
                ckpt.wait()
            finally:
                (directory / "gave up").touch()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("only rank 0", "rank 0: save(step=1); ranks 1, 2: close()"),
        ("steps", "rank 1: save(step=1)"),
        ("directories", "do not see one directory"),
        ("unreachable", "on rank 1: cannot create the directory"),
        ("drift", "'weights' should be equal"),
    ],
)
def test_misuse_is_an_error_on_every_rank(cluster, directory, how, message):
    for error in cluster.start(misuse, directory, how, nodes="abc").outcomes():
        assert isinstance(error, flashckpt.CheckpointError)
        assert message in str(error)
    assert stored_steps(directory) == []


@pytest.mark.parametrize("how", ["absent", "dead"])
def test_a_rank_that_never_joins_a_save_is_named(cluster, directory, how):
    first, second = cluster.start(misuse, directory, how, nodes="ab").outcomes()
    assert isinstance(first, RankError)
    assert "rank 1 died, or did not make this call" in str(first)
    assert second == signal.SIGKILL if how == "dead" else isinstance(second, RankError)


def leave_after_rank_0_has_died(directory):
    ckpt = flashckpt.Checkpointer(directory)
    dist.barrier()
    if dist.get_rank() == 0:
        die()
    if dist.get_rank() == 1:  # as if it were in an all-reduce, waiting for rank 2
        wait_until((directory / "left").exists)
        die()
    with pytest.raises(RankError), ckpt:
        ckpt.save(1, {})
        ckpt.wait()
    (directory / "left").touch()


def test_leaving_does_not_wait_for_a_live_rank_once_another_has_died(cluster, directory):
    assert cluster.run(leave_after_rank_0_has_died, directory, nodes="aaa") == [
        signal.SIGKILL,
        signal.SIGKILL,
        None,
    ]
