"""Checkpoints of every released format load, and docs/format.md describes today's."""

import dataclasses
import enum
import re
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import flashckpt
from flashckpt.format import schema
from flashckpt.format.manifest import FORMAT_VERSION
from flashckpt.state.types import BY_NAME
from support.states import assert_same, frozen, stored_steps

SAMPLES = Path(__file__).parent / "formats"
RELEASED = [(version, kind) for version in (1, 2) for kind in ("plain", "per-rank", "sharded")]
GRID = torch.arange(24.0).view(6, 4)


class Phase(enum.Enum):
    WARM_UP = 1
    DECAY = 3


@dataclasses.dataclass
class Progress:
    phase: Phase
    seen: int


def object_state(scale=1):
    model = nn.Linear(4, 6).requires_grad_(False)
    model.weight.copy_(GRID)
    model.bias.fill_(scale).requires_grad_()
    return {
        "progress": Progress(Phase(scale), scale),
        "sparse": (GRID * scale).to_sparse(),
        "adapter": flashckpt.trainable(model),
        "masters": torch.optim.SGD([nn.Parameter(GRID * scale)]),
    }, model


def plain_state(scale=1):
    model = nn.Linear(4, 6, bias=False)
    model.weight.data.copy_(GRID * scale)
    optimizer = torch.optim.SGD(model.parameters(), lr=scale / 2, momentum=0.5)
    optimizer.state[model.weight]["momentum_buffer"] = -GRID * scale
    return {
        "model": model,
        "optimizer": optimizer,
        "tied": model.weight.detach(),
        "types": {1: (GRID * scale).bfloat16(), "1": (GRID * scale).cdouble(), "a/b": np.arange(3) * scale},
        "values": (scale * 2**70, scale * float("-inf"), b"x" * scale, {scale}, np.float32(scale)),
    }


def per_rank_state(rank):
    return {
        "small": torch.tensor(rank),
        "large": torch.full((300_000,), rank, dtype=torch.int8),
        "value": rank,
    }


def sharded_state(scale, dim):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {"grid": distribute_tensor(GRID * scale, mesh, [Shard(dim)])}


def write_sample(directory, kind):
    """How the samples were made: plain and objects by one process, the others on nodes "aabb"."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    makers = {
        "plain": plain_state,
        "objects": lambda: object_state()[0],
        "per-rank": lambda: per_rank_state(rank % 2),
        "sharded": lambda: sharded_state(1, 0),
    }
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(7, makers[kind]() | {"rng": flashckpt.RNG()}, metrics={"loss": 0.5})


def restore_sample(directory, kind):
    makers = {
        "plain": lambda: plain_state(3),
        "per-rank": lambda: per_rank_state(9),
        "sharded": lambda: sharded_state(3, 1),
    }
    state = makers[kind]()
    with flashckpt.Checkpointer(directory) as ckpt:
        assert (
            ckpt.restore(state | {"rng": flashckpt.RNG()} if kind == "sharded" else state, strict=False).step
            == 7
        )
    return state["grid"].full_tensor() if kind == "sharded" else frozen(state)


@pytest.mark.parametrize(("version", "kind"), RELEASED)
def test_a_released_format_loads(cluster, directory, version, kind):
    shutil.copytree(SAMPLES / str(version) / kind, directory)
    assert stored_steps(directory) == [7]
    flashckpt.RNG().load_state_dict(flashckpt.read(directory)["rng"])
    if kind == "plain":
        (restored,), expected = cluster.run(restore_sample, directory, kind), frozen(plain_state())
        assert_same(restored, expected)
    elif kind == "per-rank":
        restored = cluster.run(restore_sample, directory, kind, nodes="aaaa")
        assert_same(restored, [per_rank_state(rank % 2) for rank in range(4)])
    else:
        assert_same(flashckpt.read(directory)["grid"], GRID)
        assert_same(cluster.run(restore_sample, directory, kind, nodes="aa"), [GRID, GRID])


def test_the_objects_of_format_2_load(directory):
    shutil.copytree(SAMPLES / "2/objects", directory)
    state, model = object_state(3)
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.restore(state, strict=False)
    assert state["progress"] == Progress(Phase.WARM_UP, 1)
    assert_same([state["sparse"], state["masters"].param_groups[0]["params"][0]], [GRID, GRID])
    assert_same(model.bias, torch.ones(6))


def test_the_format_page_lists_every_structure_and_field():
    page = (Path(__file__).parents[1] / "docs/format.md").read_text()
    documented = {
        name: (bool(bracket), re.findall(r"`(\w+)`", fields))
        for bracket, name, fields in re.findall(
            r"^\| (\[?)`([A-Z][a-z]\w+)`\]? \| (.*?) \|", page, re.MULTILINE
        )
    }
    structures = {
        name: (kind.__struct_config__.array_like, list(kind.__struct_fields__))
        for name, kind in vars(schema).items()
        if isinstance(kind, type) and issubclass(kind, msgspec.Struct) and kind is not msgspec.Struct
    }
    assert documented == structures
    types = re.search(r"\*\*Types\*\* are (.*?)\n- ", page, re.DOTALL)[1]
    assert re.findall(r"`(.+?)`", types) == list(BY_NAME)
    assert f"version {FORMAT_VERSION}" in page.splitlines()[0]
