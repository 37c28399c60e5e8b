"""Whatever a state holds comes back exactly, or is refused by name."""

import datetime
import itertools
import math
import random
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from safetensors.torch import load_file
from torch import nn

import flashckpt
from flashckpt.format import parts
from flashckpt.state.values import TORCH_DTYPES
from support.states import assert_same, frozen, make_model


def random_bits(dtype, shape):
    data = torch.randint(
        0, 2 if dtype is torch.bool else 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8
    )
    return data.view(dtype).view(shape) if data.numel() else torch.empty(shape, dtype=dtype)


def round_trip(directory, state):
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, state)
        from_memory = ckpt.load()
    assert_same(from_memory, stored := flashckpt.read(directory))
    return stored


def odd_tensors():
    grid = torch.randn(6, 8)
    complex_grid = torch.randn(3, 4, dtype=torch.complex64)
    return {
        **{name: random_bits(dtype, (3, 5)) for name, dtype in TORCH_DTYPES.items()},
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 4),
        "transposed": torch.randn(5, 5).t(),
        "sliced": grid[1:5:2, 3:],
        "offset": torch.randn(9)[3:],
        "expanded": torch.randn(1, 4).expand(3, 4),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": complex_grid.conj(),
        "negated": torch.randn(1, dtype=torch.complex64).conj().imag,
        "needs_grad": torch.randn(3, requires_grad=True),
    }


def test_every_kind_of_tensor_is_read_and_restored_in_place(directory):
    state = odd_tensors()
    assert_same(round_trip(directory, state), state)
    live = odd_tensors()
    before = dict(live)
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.restore(live)
    assert all(live[key] is before[key] for key in before)
    assert_same(live, state)


def test_parts_are_ordinary_safetensors_files(directory):
    state = odd_tensors() | {"__metadata__": torch.ones(2)}
    round_trip(directory, state)
    (part,) = directory.glob("step-*/*.safetensors")
    tensors = load_file(part)
    assert len(tensors) == len(state)
    assert_same(tensors["bfloat16"], state["bfloat16"])
    assert_same(tensors["sliced"], state["sliced"])


def test_large_tensors_are_split_over_parts(directory, monkeypatch):
    monkeypatch.setattr(parts, "LARGEST_PART", 1 << 20)
    state = {
        "plain": torch.randn(3000, 301),
        "transposed": torch.randn(301, 3000).t(),
        "one_row": torch.randn(1, 10**6),
    }
    assert_same(round_trip(directory, state), state)
    assert len(list(directory.glob("step-*/*.safetensors"))) >= 8


def test_plain_values(directory):
    state = {
        "keys": {1: "int", "1": "str", (1, "a"): "tuple", None: "none", 2.5: "float"},
        "tensor keys": {
            1: torch.ones(1),
            "1": torch.ones(2),
            "a/b": torch.ones(3),
            "a": {"b": torch.ones(4)},
            "": torch.ones(5),
        },
        "tuple": (1, (2.0, torch.ones(2)), [3]),
        "counter": Counter("hello"),
        "floats": [math.inf, -math.inf, math.nan, -0.0, 1e-320, 1.0],
        "history": [0.1 * i for i in range(1000)],
        "integers": [2**200, -(2**63), 2**63, True],
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.array(["a", "bc"]),
            np.array([1], ">i4"),
            np.arange(5)[::-1],
            np.array(2.0),
        ],
        "scalars": [
            np.float32(1.5),
            np.float64(2),
            np.int64(-3),
            np.bool_(True),
            np.datetime64("2020-01-02"),
        ],
        "arguments": Namespace(
            lr=0.1, path=Path("~/données"), device=torch.device("cpu"), dtype=torch.bfloat16
        ),
        "containers": [
            defaultdict(list, a=[1]),
            deque([1, 2], maxlen=5),
            {1, 2},
            frozenset("a"),
            range(3),
            b"\0\xff",
        ],
        "text": "naïve \udcff 文字\n",
        "time": datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
    }
    stored = round_trip(directory, state)
    assert_same(stored, state)
    assert stored["containers"][0].default_factory is list
    assert stored["containers"][1].maxlen == 5


def test_a_state_dict_keeps_its_metadata(directory):
    model = make_model()
    stored = round_trip(directory, {"object": model, "plain": model.state_dict()})
    for key in ("object", "plain"):
        assert_same(stored[key], model.state_dict())
        assert stored[key]._metadata == model.state_dict()._metadata


def test_tied_weights_are_stored_once_and_stay_tied(directory):
    def tied():
        model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False))
        model[1].weight = model[0].weight
        return model

    model, other = tied(), tied()
    stored = round_trip(directory, {"model": model})["model"]
    assert stored["0.weight"] is stored["1.weight"]
    assert (
        sum(path.stat().st_size for path in directory.glob("step-*/*.safetensors"))
        < 1.1 * model[0].weight.nbytes
    )
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.restore({"model": other})
        assert other[1].weight is other[0].weight
        assert_same(frozen(other), frozen(model))
        model[1].weight = nn.Parameter(torch.zeros(1000, 64))
        ckpt.save(2, {"model": model})
    assert_same(frozen(flashckpt.read(directory)["model"]), frozen(model))


def test_the_state_may_change_between_saves(directory):
    model = nn.Sequential(nn.Linear(2, 2))
    changes = [
        lambda state: state.update(big=torch.randn(20_000_000)),
        lambda state: state.update(big=torch.randn(7, 3).double()),
        lambda state: state.update(big=state["big"].t()),
        lambda state: state.update(big=5),
        lambda state: model.append(nn.Linear(2, 3)),
        lambda state: model.__setitem__(0, nn.Linear(2, 2)),
        lambda state: model[0].register_buffer("extra", torch.ones(2)),
        lambda state: model[0].register_buffer("extra", torch.ones(2), persistent=False),
        lambda state: setattr(model[0], "bias", None),
        lambda state: model.register_state_dict_post_hook(
            lambda module, saved, *_: saved.update(hooked=torch.ones(1))
        ),
        lambda state: model.__delitem__(0),
        lambda state: state.clear(),
    ]
    state = {"model": model}
    with flashckpt.Checkpointer(directory, keep_last=1) as ckpt:
        for step, change in enumerate(changes):
            change(state)
            ckpt.save(step, state).persisted.result()
            assert_same(frozen(flashckpt.read(directory)), frozen(state))


def test_rng_resumes_every_generator(directory):
    def draw():
        return random.random(), random.gauss(), np.random.randn(), torch.rand(1).item()

    draw()
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, {"rng": flashckpt.RNG()})
        expected = draw()
        ckpt.restore({"rng": flashckpt.RNG()})
    assert draw() == expected


def holding_itself():
    values = [torch.ones(1)]
    values.append(values)
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: 1,
        threading.Lock,
        object,
        lambda: np.array([object()]),
        lambda: defaultdict(lambda: 0),
        lambda: torch.nested.nested_tensor([torch.ones(1)]),
        lambda: torch.empty(2, device="meta"),
        lambda: {torch.ones(1): 1},
        lambda: {math.nan: torch.ones(1)},
        lambda: {torch.ones(1)},
        holding_itself,
        lambda: bytes(1 << 30),
    ],
)
def test_a_value_that_cannot_be_loaded_back_is_refused_by_name(directory, make):
    state = {"good": torch.ones(2), "outer": {"culprit": make()}}
    with flashckpt.Checkpointer(directory) as ckpt:
        with pytest.raises(flashckpt.CheckpointError, match="outer/culprit"):
            ckpt.restore(state)
        ckpt.save(1, {"good": torch.ones(2)})
        with pytest.raises(flashckpt.CheckpointError, match="outer/culprit"):
            ckpt.save(2, state)
    assert_same(flashckpt.read(directory), {"good": torch.ones(2)})


shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)
tensors = st.builds(random_bits, st.sampled_from(list(TORCH_DTYPES.values())), shapes)
scalars = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary(max_size=4)
keys = scalars | st.sampled_from(["0", "a/b", "%", "a"]) | st.tuples(st.integers(), st.text(max_size=2))
leaves = (
    tensors
    | tensors.map(lambda tensor: tensor.permute(tuple(reversed(range(tensor.dim())))))
    | numpy_st.arrays(numpy_st.scalar_dtypes(), shapes)
    | scalars
    | st.floats()
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(OrderedDict)
        | st.dictionaries(st.text(max_size=2), inner, max_size=2).map(lambda items: Namespace(**items))
    ),
    max_leaves=12,
)


def blanked(value):
    """The same structure, with other contents."""
    if isinstance(value, torch.Tensor):
        return random_bits(value.dtype, value.shape)
    if isinstance(value, Namespace):
        return Namespace(**blanked(vars(value)))
    if isinstance(value, dict):
        return type(value)({key: blanked(child) for key, child in value.items()})
    return type(value)(map(blanked, value)) if isinstance(value, list | tuple) else None


def test_arbitrary_states_round_trip(directory):
    steps = itertools.count()
    with flashckpt.Checkpointer(directory, keep_last=1) as ckpt:

        @settings(max_examples=150)
        @given(st.dictionaries(keys, trees, max_size=4))
        def check(state):
            ckpt.save(next(steps), state).persisted.result()
            assert_same(flashckpt.read(directory), state)
            ckpt.restore(live := blanked(state))
            assert_same(live, state)

        check()
