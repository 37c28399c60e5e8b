"""Pieces cut by hand, the order of collectives, and which values are one rank's own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import flashckpt
from flashckpt.errors import StateError, UsageError
from support.states import assert_same, make_model

GRID = torch.arange(24.0).view(6, 4)


def train_by_hand(directory, dim, replicas):
    """Two steps of Adam on this rank's box. Returns the step reached."""
    pieces = dist.get_world_size() // replicas if dist.is_initialized() else 1
    size = GRID.shape[dim] // pieces
    start = size * (dist.get_rank() % pieces if dist.is_initialized() else 0)
    piece = nn.Parameter(GRID.narrow(dim, start, size).clone())
    optimizer = torch.optim.Adam([piece], lr=0.5)
    state = {"grid": flashckpt.Shard(piece, GRID.shape, (0, start) if dim else (start, 0)), "adam": optimizer}
    with flashckpt.Checkpointer(directory) as ckpt:
        restored = ckpt.restore(state)
        for step in (1, 2):
            piece.grad = piece.detach().round() - 9
            optimizer.step()
            ckpt.save(step + (restored.step if restored else 0), state)


def as_a_dtensor(directory):
    state = {"grid": distribute_tensor(GRID * 0, dist.init_device_mesh("cpu", (2,)), [Shard(1)])}
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.restore(state, keys="grid")
        gap = flashckpt.Shard(torch.ones(1), (3,), (dist.get_rank(),))
        with pytest.raises(StateError, match="'gap' do not tile"):
            ckpt.save(9, {"gap": gap}).persisted.result()
        with pytest.raises(StateError, match="'gap' do not tile"):
            ckpt.wait()
    return state["grid"].full_tensor()


def test_pieces_cut_by_hand_reshard_with_their_optimizer_state(cluster, directory, tmp_path):
    cluster.run(train_by_hand, directory, 0, 1, nodes="aab")
    cluster.run(train_by_hand, directory, 1, 2, nodes="aabb")
    train_by_hand(directory, 0, 1)
    for _ in range(3):
        train_by_hand(tmp_path / "alone", 0, 1)
    assert_same(flashckpt.read(directory), expected := flashckpt.read(tmp_path / "alone"))
    assert_same(cluster.run(as_a_dtensor, directory, nodes="aa"), [expected["grid"]] * 2)


@pytest.mark.parametrize(
    "arguments", [([1], (1,), (0,)), (GRID, (6,), (0,)), (GRID, (6, 4), (1, 0)), (GRID, (9, 9), (0.5, 0))]
)
def test_a_shard_that_makes_no_sense_is_refused(arguments):
    with pytest.raises(UsageError, match="Shard"):
        flashckpt.Shard(*arguments)


class Collective:
    def __init__(self, name):
        self.name = name

    def state_dict(self):
        dist.all_gather_object(names := [None, None], self.name)
        assert names == [self.name] * 2
        return {}

    def load_state_dict(self, state):
        self.state_dict()


def on_two_ranks(directory):
    rank = dist.get_rank()
    order = ("ab", "ba")[rank]
    state = {outer: {inner: Collective(outer + inner) for inner in order} for outer in order}
    norm = make_model()[1]
    norm(torch.rand(4, 32) + rank)
    state |= {"norm": dict(norm.state_dict()), "reward": {"running_mean": torch.tensor(rank)}}
    layer = nn.Linear(2, 2)
    layer.weight.tensor_model_parallel = True
    alone = [dist.new_group([one]) for one in range(2)][rank]
    with flashckpt.Checkpointer(directory) as ckpt:
        with pytest.raises(StateError, match=r"'layer/weight'.*tensor-parallel.*flashckpt\.Shard"):
            ckpt.restore({"layer": layer})
        unmarked = type(
            "RowParallelLinear", (nn.Linear,), {"__module__": "megatron.core.tensor_parallel.layers"}
        )
        with pytest.raises(StateError, match="tensor-parallel"):
            ckpt.restore({"layer": unmarked(2, 2)})
        layer.tp_group = alone
        assert ckpt.restore({"layer": layer}) is None
        ckpt.save(1, state)
        ckpt.restore(state)
    return norm.running_mean


def test_collectives_meet_and_a_name_makes_no_buffer(cluster, directory):
    means = cluster.run(on_two_ranks, directory, nodes="aa")
    state = {"norm": make_model()[1].state_dict(), "reward": {"running_mean": torch.tensor(9)}}
    with flashckpt.Checkpointer(directory) as ckpt:
        with pytest.raises(StateError, match="different values of 'reward/running_mean', and"):
            ckpt.restore(state, keys=list(state))
        ckpt.restore(state, keys="norm")
    assert_same(state["norm"]["running_mean"], means[0])
