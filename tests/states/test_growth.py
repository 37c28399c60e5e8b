"""States that change during the run, and live values that are unlike the stored ones."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import flashckpt
from flashckpt.errors import StateError
from support.states import assert_same
from tests.states.test_types import round_trip


def test_top_level_keys_that_came_or_went_do_so_again(directory):
    final = {"seen": torch.ones(2), "best": {"loss": 0.5, "weights": torch.ones(3)}, "note": None}
    for step in range(3):
        with flashckpt.Checkpointer(directory) as ckpt:
            if ckpt.restore(state := {"seen": torch.ones(1), "warmup": 3}):
                assert_same(state, final)
            ckpt.save(step, final)
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.restore(state := {"seen": torch.ones(1)}, keys="seen")
        assert list(state) == ["seen"]
        with pytest.raises(StateError, match="only in the checkpoint: seen"):
            ckpt.restore({})


def add_module(state):
    state["ema"] = {"model": nn.Linear(2, 2)}


def add_group(state):
    state["optimizer"].add_param_group({"params": [state["model"].weight]})


def add_buffer(state):
    state["model"].register_buffer("count", torch.ones(1))


def resize(state):
    state["model"].bias.data = torch.rand(5)


@pytest.mark.parametrize(
    ("change", "name", "remedy"),
    [
        (add_module, "ema", "reshaped ema.*before restore"),
        (add_group, "optimizer/param_groups", "'bias', 'weight'.*add_param_group"),
        (add_buffer, "model/count", "reshaped model/count.*before restore"),
        (resize, "model/bias", "reshaped model/bias.*before restore"),
    ],
)
def test_what_only_the_script_can_repeat_is_warned_of_by_the_first_save(
    directory, caplog, change, name, remedy
):
    def make():
        return {"model": (model := nn.Linear(2, 2)), "optimizer": torch.optim.SGD([model.bias])}

    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.restore(saved := make())
        change(saved)
        ckpt.save(1, saved)
    assert f"reshaped {name}, which" in caplog.text
    with flashckpt.Checkpointer(directory) as ckpt:
        with pytest.raises(StateError, match=remedy):
            ckpt.restore(state := make())
        assert ckpt.load(keys="optimizer/param_groups")["optimizer"]["param_groups"][0]["params"] == ["bias"]
        change(state)
        ckpt.restore(state)
    assert_same(state["model"].bias, saved["model"].bias)


def test_generators_take_the_stored_algorithm_and_a_closed_stream_is_replaced(directory):
    def make(bits):
        generators = {"new": np.random.Generator(bits(1)), "old": np.random.RandomState(bits(2))}
        return generators | {"bits": bits(3), "log": io.BytesIO(b"a")}

    saved, state = make(np.random.Philox), make(np.random.MT19937)
    held = dict(state)
    state["log"].close()
    round_trip(directory, saved, state)
    assert [held[key].random() for key in ("new", "old")] == [saved[key].random() for key in ("new", "old")]
    assert state["bits"].random_raw() == saved["bits"].random_raw()
    assert state["log"].getvalue() == b"a"


def test_an_object_that_refuses_its_state_is_named(directory):
    class Picky:
        state_dict = dict

        def load_state_dict(self, state):
            state["absent"]

    with pytest.raises(StateError, match=r"'picky' refused.*absent.*partly restored.*keys="):
        round_trip(directory, {"picky": Picky()}, {"picky": Picky()})
