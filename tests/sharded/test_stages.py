"""Ranks that hold different keys, FSDP1, and shards that must be refused."""

import os
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import flashckpt
from flashckpt.errors import StateError, UsageError
from support.states import assert_same
from tests.sharded.jobs import Job, assert_close, make_model, mesh_of, whole

LAYERS = 4


def stage_state(layers, seed=0, mesh=None):
    """A stage that has had a step of training, if `seed` is 0. Each layer's values depend on it alone."""
    modules = OrderedDict()
    for layer in layers:
        torch.manual_seed(100 * seed + layer)
        modules[f"layer{layer}"] = nn.Linear(5, 5)
    model = nn.Sequential(modules)
    if mesh:
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    if not seed:
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sin()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def by_name(state):
    return {
        name: {
            key: whole(value) for key, value in {"": parameter, **state["optimizer"].state[parameter]}.items()
        }
        for name, parameter in state["model"].named_parameters()
    }


def restore_stage(ckpt, layers, mesh=None, step=None):
    ckpt.restore(state := stage_state(layers, seed=1, mesh=mesh), step=step)
    assert_same(by_name(state), by_name(stage_state(layers)))


def stages(directory):
    rank, mesh = dist.get_rank(), mesh_of(2, 2)["inner"]
    half = range(rank // 2 * 2, rank // 2 * 2 + 2)
    with flashckpt.Checkpointer(directory) as ckpt:
        for step, state in enumerate([stage_state([rank]), stage_state(half, mesh=mesh)]):
            ckpt.save(step, state)
            restore_stage(ckpt, [LAYERS - 1 - rank])
            restore_stage(ckpt, half, mesh)
            restore_stage(ckpt, range(LAYERS), mesh_of(4))


def three_stages(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        for step in (0, 1):
            restore_stage(ckpt, [[0], [1, 2], [3]][dist.get_rank()], step=step)


def test_pipeline_stages_can_be_cut_anew(cluster, directory):
    cluster.run(stages, directory, nodes="aabb")
    cluster.run(three_stages, directory, nodes="aab")
    with flashckpt.Checkpointer(directory) as ckpt:
        restore_stage(ckpt, range(LAYERS))
        with pytest.raises(StateError, match=r"only in the checkpoint.*layer3"):
            restore_stage(ckpt, range(LAYERS - 1))


class ShardedStateDict:
    def __init__(self, model, optimizer):
        FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return FSDP.optim_state_dict(self.model, self.optimizer)

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(FSDP.optim_state_dict_to_load(self.model, self.optimizer, state))


def fsdp1_job(seed, **options):
    job = Job(
        "plain", model=FSDP(make_model(seed), device_id=torch.device("cpu"), use_orig_params=True, **options)
    )
    job.state["optimizer"] = ShardedStateDict(job.model, job.optimizer)
    return job


def fsdp1_leg(directory, last):
    options = {"device_mesh": mesh_of(3)} if dist.get_world_size() == 3 else {}
    job = fsdp1_job(seed=last - 2, **options)
    with flashckpt.Checkpointer(directory) as ckpt:
        restored = ckpt.restore(job.state)
        for step in range(restored.step + 1 if restored else 1, last + 1):
            ckpt.save(step, job.train(step).state)
        ckpt.restore(job.train(99).state)
        ckpt.save(last + 1, job.train(last + 1).state)


def test_fsdp1_through_its_sharded_state_dicts(cluster, directory):
    cluster.run(fsdp1_leg, directory, 2, nodes="aaaa")
    cluster.run(fsdp1_leg, directory, 4, nodes="aaa")
    with flashckpt.Checkpointer(directory) as ckpt:
        job = Job("plain", seed=1)
        assert ckpt.restore(job.state).step == 5
    assert_close(job.gathered(), Job("plain").train(1, 2, 3, 4, 5).gathered())


def refusals(directory):
    rank, line, grid = dist.get_rank(), mesh_of(4), mesh_of(2, 2)
    rows = torch.arange(24.0).view(8, 3)

    def sharded(tensor, mesh=line, placements=None):
        return distribute_tensor(tensor, mesh, placements or [Shard(0)], src_data_rank=None)

    def placed(local, placement):
        return DTensor.from_local(local, line, [placement], shape=rows.shape, stride=rows.stride())

    extra = {f"only in stage {rank // 2}": sharded(rows, grid["inner"])}
    cases = [
        ("Partial", {"x": placed(rows, Partial())}),
        ("not blocks", {"x": placed(rows[:2], _StridedShard(0, split_factor=2))}),
        ("local shape is", {"x": placed(rows[:3], Shard(0))}),
        ("'x' do not tile", {"x": sharded(rows)} if rank else {}),
        ("'x' is sharded, but", {"x": sharded(rows) if rank else rows}),
        ("'x' should be equal", {"x": sharded(rows + rank, grid, (Replicate(), Shard(0)))}),
        ("'x' should be equal", {"x": sharded(rows + rank // 2, grid["inner"])}),
        ("'x' should be equal", {"x": sharded(rows + rank // 2, grid["inner"]), **extra}),
    ]
    with flashckpt.Checkpointer(directory, persist_every=100) as ckpt:
        for step, (message, state) in enumerate(cases):
            with pytest.raises(StateError, match=message):
                ckpt.save(step, state)
                ckpt.wait()
        model = nn.parallel.DistributedDataParallel(make_model())
        overlapped = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, overlap_with_ddp=True)
        with pytest.raises(StateError, match="overlap_with_ddp"):
            ckpt.save(10, {"optimizer": overlapped})

        # Equal values under one key in two stages, and a mesh that leaves ranks out, are fine.
        some = sharded(rows, DeviceMesh("cpu", [1, 3]))
        ckpt.save(11, {"x": sharded(rows, grid["inner"]), "some": some, **extra})


def test_shards_that_would_not_load_back_are_refused(cluster, directory):
    cluster.run(refusals, directory, nodes="aaaa")
    stored = flashckpt.read(directory)
    assert_same(
        stored,
        dict.fromkeys(["x", "some", "only in stage 0", "only in stage 1"], torch.arange(24.0).view(8, 3)),
    )


def experts(directory):
    def expert(seed):
        model = make_model(seed)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state = expert(dist.get_rank())
    if dist.get_rank():
        state["model"](torch.ones(1, 6)).sum().backward()
        state["optimizer"].step()
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, state)
        ckpt.restore(fresh := expert(7))
    assert_same(by_name(fresh), by_name(state))

    folder = directory.with_name(f"node {dist.get_rank()}")
    folder.mkdir()
    os.chdir(folder)
    with pytest.raises(UsageError, match="do not share the directory"), flashckpt.Checkpointer("run") as ckpt:
        ckpt.save(1, Job("fsdp").state)
        ckpt.wait()


def test_state_stays_with_its_rank_and_shards_need_shared_storage(cluster, directory):
    cluster.run(experts, directory, nodes="ab")


def save_uneven(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        for hidden in (1, 3, 5, 7, 9):
            ckpt.save(hidden, {"model": Job("fsdp + tp", hidden=hidden).model})


def test_uneven_shards_of_uneven_shards(cluster, directory):
    cluster.run(save_uneven, directory, nodes="aaaa")
    for hidden in (1, 3, 5, 7, 9):
        assert_same(
            dict(flashckpt.read(directory, hidden)["model"]), dict(make_model(0, hidden).state_dict())
        )
