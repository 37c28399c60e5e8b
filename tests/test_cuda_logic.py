"""The parts of the CUDA path that can be checked without a GPU."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard

import flashckpt
from flashckpt import CheckpointError
from flashckpt.capture import capturer
from flashckpt.capture.cuda import bounce, tables
from flashckpt.capture.cuda.watch import Watch, watchable
from flashckpt.capture.fence import install_fence
from flashckpt.state.walk import Flat
from support.states import assert_same, make_state, train_step

SOURCE = np.random.default_rng(0).integers(1, 256, 4 << 20, dtype=np.uint8)
spans = st.tuples(
    st.integers(0, 1 << 20), st.sampled_from([0, 0, 1, 4096]), st.integers(0, 300) | st.integers(0, 2 << 20)
)


def table_of(spans):
    table = np.array(spans, dtype=np.int64).reshape(-1, 3)
    table[:, 1] = np.cumsum(table[:, 1] + table[:, 2]) - table[:, 2]
    return table[::-1]


def run(table, source, target):
    for start, at, size in table:
        assert min(start, at) >= 0
        target[at : at + size] = source[start : start + size]
    return target


@settings(max_examples=60)
@given(st.lists(spans, max_size=8), st.integers(0, 8 << 20))
def test_a_route_writes_its_rows_and_nothing_between_them(spans, room):
    table, size = table_of(spans), 17 << 20
    route = tables.route(table, room)
    staging = run(route.gather, SOURCE, np.zeros(route.staging_size, np.uint8))
    slot = run(route.direct, SOURCE, np.zeros(size, np.uint8))
    run(tables.paced(route.onward, 1 << 20), staging, slot)
    assert np.array_equal(slot, run(table, SOURCE, np.zeros(size, np.uint8)))
    assert route.staging_size <= room
    assert route.onward[:, 2].sum() + route.direct[:, 2].sum() == table[:, 2].sum()


@pytest.mark.parametrize(("count", "size"), [(0, 1), (600_000, 1), (9000, 16_001), (3, 90_000_001)])
def test_windows_leave_room_for_their_tables(count, size):
    table = table_of([(3, 1, size)] * count)
    windows = list(bounce.windows(table, 1))
    assert sum(pieces[:, 2].sum() for pieces, _ in windows) == count * size
    for pieces, offsets in windows:
        ends = offsets + pieces[:, 2]
        assert offsets[0] >= 0 and (offsets[1:] >= ends[:-1]).all()
        assert ends[-1] + pieces.nbytes <= bounce._BUFFER
        assert not ((offsets - pieces[:, 1]) % 16).any()


def _save_as_from_a_device(directory, drift):
    capturer.HOST = None  # so that CPU tensors have no mover
    torch.manual_seed(0)
    state = {
        "small": [torch.randn(size * 37 % 9001, dtype=torch.bfloat16) for size in range(400)],
        "large": torch.randn(3000, 301),
        "strided": torch.randn(50, 70).t(),
        "one of a column": torch.randn(5, 5)[2:3, 1],
        "scalar": torch.tensor(True),
    }
    state["large"] += drift * dist.get_rank()
    with flashckpt.Checkpointer(directory, replicated="*") as ckpt:
        assert ckpt.save(1, state).deferred_bytes == 0
        ckpt.wait()
        assert_same(flashckpt.read(directory), state)


def test_the_blocking_copy_is_exact_and_notices_drift(cluster, tmp_path):
    cluster.run(_save_as_from_a_device, tmp_path / "equal", 0, nodes="aa")
    with pytest.raises(CheckpointError, match="large"):
        cluster.run(_save_as_from_a_device, tmp_path / "drifted", 1, nodes="aa")


def trained(**options):
    install_fence()
    train_step(state := make_state(**options))
    return state


def watchable_names(state):
    flat = Flat(state, {})
    names = [name for name, _, _ in flat.tensor_names()]
    return {names[position] for position in watchable(flat, list(range(len(names))))}


def test_only_unshared_state_of_an_optimizer_outside_graphs_is_watched():
    state = trained()
    before = watchable_names(state)
    assert len(before) == 3 * len(state["optimizer"].state)
    assert all(name.startswith("optimizer/state/") for name in before)
    first = next(iter(state["optimizer"].state.values()))
    aliases = [first["exp_avg"].detach(), torch.from_dlpack(first["exp_avg_sq"])]
    assert len(before - watchable_names(state)) == len(aliases)
    state["optimizer"].param_groups[0]["capturable"] = True
    assert not watchable_names(state)


USES = [
    lambda tensor: tensor.add_(1),
    lambda tensor: tensor.data,
    lambda tensor: tensor[0],
    lambda tensor: setattr(tensor, "data", tensor.clone()),
    lambda tensor: torch._foreach_mul_([tensor], 2),
    lambda tensor: torch.zeros_like(input=tensor),
    lambda tensor: torch.nn.Parameter(tensor),
    lambda tensor: copy.deepcopy(tensor),
    lambda tensor: pickle.dumps(tensor),
]
PLAIN_USES = [
    lambda tensor: tensor.data_ptr(),
    lambda tensor: tensor.untyped_storage(),
    lambda tensor: tensor.numpy(),
    lambda tensor: torch.ones(1).set_(tensor),
    lambda tensor: torch.ones(1).set_(source=tensor),
    lambda tensor: torch.from_dlpack(tensor),
    lambda tensor: torch.as_tensor(tensor).add_(1),
    lambda tensor: torch.add(torch.ones(32, 16), 1, out=tensor),
    lambda tensor: torch.ops.aten.add_.Scalar(tensor, 1),
    torch.compile(lambda tensor: tensor.add_(1), backend="aot_eager"),
]


def watch_all(state, before_use):
    flat = Flat(state, {})
    return Watch(flat, watchable(flat, list(range(len(flat.tensors)))), before_use)


def check_uses(uses, **options):
    for number, use in enumerate(uses):
        state, calls = trained(**options), []
        tensor = next(iter(state["optimizer"].state.values()))["exp_avg"]
        plain = type(tensor)
        watch = watch_all(state, lambda calls=calls: calls.append(1))
        state["model"](torch.ones(2, 16)).sum().backward()
        assert not calls
        use(tensor)
        assert (calls, type(tensor), watch.was_bypassed) == ([1], plain, False), number
        train_step(state)


def test_any_use_of_a_watched_tensor_ends_the_watch():
    check_uses(USES + PLAIN_USES)


def test_an_alias_made_behind_the_watch_is_noticed():
    watch = watch_all(state := trained(), lambda: None)
    alias = torch.ones(1)
    alias.data = next(iter(state["optimizer"].state.values()))["exp_avg"]
    watch.end()
    assert watch.was_bypassed and alias.dim() == 2


def _check_sharded_uses():
    mesh = dist.init_device_mesh("cpu", (1,))
    uses = [lambda tensor: tensor.to_local().add_(1), lambda tensor: tensor._local_tensor.add_(1)]
    check_uses(USES + uses, wrap=lambda model: fully_shard(model, mesh=mesh))


def test_any_use_of_a_watched_shard_ends_the_watch(cluster):
    cluster.run(_check_sharded_uses, nodes="a")
