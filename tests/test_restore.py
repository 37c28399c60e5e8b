"""Restoring into live objects, in one process."""

import copy
from argparse import Namespace

import pytest
import torch
from torch import nn

import flashckpt
from flashckpt import CheckpointError
from support.states import assert_same, frozen, make_model, make_state, train_step


def save(directory, state, step=1):
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(step, state)


def restore(directory, state, **options):
    with flashckpt.Checkpointer(directory) as ckpt:
        return ckpt.restore(state, **options)


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused": lambda parameters: torch.optim.Adam(parameters, fused=True, amsgrad=True),
    "tensor lr": lambda parameters: torch.optim.Adam(parameters, lr=torch.tensor(0.01)),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=0.1),
    "stateless": lambda parameters: torch.optim.SGD(parameters, 0.01),
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
}


class WithIdleParameters(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.used = make_model(seed)
        self.used[0].bias.requires_grad_(False)
        self.unused = nn.Linear(2, 2)

    def forward(self, inputs):
        return self.used(inputs)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("saved_as", ["objects", "state dicts"])
def test_a_fresh_optimizer_takes_a_bit_identical_next_step(directory, kind, saved_as):
    def fresh(seed):
        model = WithIdleParameters(seed)
        optimizer = OPTIMIZERS[kind](model.parameters())
        return {
            "optimizer": optimizer,
            "model": model,
            "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        }

    def advance(state, seed):
        train_step(state, seed)
        state["scheduler"].step()

    original, plain, with_gradients, trained = map(fresh, range(4))
    advance(original, 1)
    save(directory, original if saved_as == "objects" else frozen(original))
    advance(original, 2)
    with_gradients["model"](torch.randn(4, 16)).sum().backward()
    advance(trained, 5)
    with flashckpt.Checkpointer(directory) as ckpt:
        for state in (plain, with_gradients, trained):
            ckpt.restore(state)
            advance(state, 2)
            assert_same(frozen(state), frozen(original))


def test_state_that_the_checkpoint_lacks_is_dropped_from_the_optimizer(directory):
    state = make_state()
    expected = frozen(state)
    save(directory, state)
    train_step(state)
    restore(directory, state)
    assert_same(frozen(state), expected)


def test_optimizer_state_follows_names_not_positions(directory):
    original, other = make_state(), make_state(1)
    train_step(original)
    save(directory, original)
    other["optimizer"] = torch.optim.AdamW(reversed(list(other["model"].parameters())))
    restore(directory, other)
    for ours, theirs in zip(original["model"].parameters(), other["model"].parameters(), strict=True):
        assert_same(other["optimizer"].state[theirs], original["optimizer"].state[ours])


def test_objects_load_into_plain_state_dicts(directory):
    original, other = make_state(), make_state(1)
    train_step(original)
    save(directory, original)
    restore(directory, plain := {key: value.state_dict() for key, value in other.items()})
    other["optimizer"].load_state_dict(plain["optimizer"])
    assert_same(frozen(other), frozen(original))


def test_restoring_twice_from_memory_agrees_and_aliases_nothing(directory):
    state = make_state(0, 512)
    train_step(state)
    expected = frozen(state)
    with flashckpt.Checkpointer(directory, persist_every=100) as ckpt:
        ckpt.save(1, state)
        for live in (make_state(1, 512), state, state):
            restored = ckpt.restore(live)
            assert (restored.step, restored.source) == (1, "memory")
            assert_same(frozen(live), expected)
            train_step(live)
        ckpt.load()["model"]["0.weight"].zero_()
    assert_same(frozen(flashckpt.read(directory)), expected)


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": nn.DataParallel,
    "compiled inside": lambda model: nn.Sequential(torch.compile(model[0], backend="eager"), *model[1:]),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("hooked", [False, True])
def test_wrappers_leave_no_trace(directory, wrapper, hooked):
    def wrapped(seed):
        model = make_model(seed)
        if hooked:
            model[2].register_state_dict_pre_hook(lambda *_: None)
        return WRAPPERS[wrapper](model)

    save(directory, {"model": wrapped(1)})
    restore(directory, {"model": (plain := make_model(2))})
    assert_same(frozen(plain), frozen(make_model(1)))
    save(directory, {"model": make_model(3)}, 2)
    restore(directory, {"model": (model := wrapped(4))})
    assert_same(list(model.state_dict().values()), list(make_model(3).state_dict().values()))


def test_the_plain_state_dict_of_a_wrapped_model_loads_into_a_bare_one(directory):
    save(directory, {"model": nn.DataParallel(make_model(1)).state_dict()})
    restore(directory, {"model": (plain := make_model(2))})
    assert_same(frozen(plain), frozen(make_model(1)))


class WithExtraState(nn.Linear):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


class Replay:
    def __init__(self, items=()):
        self.items = list(items)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def test_objects_load_themselves(directory):
    def fresh():
        return {"extra": WithExtraState(2, 2), "replay": Replay([torch.zeros(9)]), "lazy": nn.LazyLinear(2)}

    original = fresh() | {"replay": Replay([torch.ones(2), torch.ones(3)])}
    original["extra"].notes = {"seen": 3, "mean": torch.ones(2)}
    original["lazy"](torch.ones(5))
    save(directory, original)
    restore(directory, state := fresh())
    assert_same(frozen(state), frozen(original))


def test_plain_values_are_replaced_in_their_containers(directory):
    save(
        directory,
        {
            "epoch": 3,
            "progress": {"best": 0.5, "losses": [1.0]},
            "args": Namespace(lr=2),
            "pair": (7, torch.ones(1)),
            "late": torch.ones(2),
        },
    )
    progress, arguments = {"best": None, "losses": [], "stale": 1}, Namespace(lr=1)
    losses = progress["losses"]
    restore(
        directory,
        state := {
            "epoch": 0,
            "progress": progress,
            "args": arguments,
            "pair": (0, torch.zeros(1)),
            "late": None,
        },
    )
    assert (progress, losses, arguments.lr) == ({"best": 0.5, "losses": [1.0]}, [1.0], 2)
    assert_same([state["epoch"], state["pair"], state["late"]], [3, (7, torch.ones(1)), torch.ones(2)])


def test_a_mismatch_lists_keys_and_shapes_and_changes_nothing(directory):
    save(
        directory,
        {"fits": torch.ones(2), "shape": torch.ones(2, 3), "dtype": torch.ones(1), "gone": 1, "count": 5},
    )
    state = {
        "fits": torch.zeros(2),
        "shape": torch.zeros(4),
        "dtype": torch.zeros(1).half(),
        "new": 2,
        "count": 0,
    }
    before = copy.deepcopy(state)
    with pytest.raises(CheckpointError) as caught:
        restore(directory, state)
    for expected in (
        "shape (4,) here, (2, 3)",
        "torch.float16",
        "not in the checkpoint: new",
        "only in the checkpoint: gone",
    ):
        assert expected in str(caught.value)
    with pytest.raises(CheckpointError, match="shape"):
        restore(directory, state, strict=False)
    assert_same(state, before)
    del state["shape"]
    restored = restore(directory, state, strict=False)
    assert (restored.missing, restored.unexpected) == (["new"], ["gone", "shape"])
    assert_same(state, {"fits": torch.ones(2), "dtype": torch.ones(1).half(), "new": 2, "count": 5})


def test_a_model_on_the_meta_device_is_refused_until_it_has_memory(directory):
    save(directory, {"model": make_model()})
    with torch.device("meta"):
        model = make_model()
    with pytest.raises(CheckpointError, match="to_empty"):
        restore(directory, {"model": model})
    restore(directory, {"model": model.to_empty(device="cpu")})
    assert_same(frozen(model), frozen(make_model()))


def test_keys_select_what_is_loaded(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        assert ckpt.load() is None
        ckpt.save(1, {"model": make_model(), "config": {"width": 16, "depth": 2}})
        assert ckpt.load(keys=["config"]) == {"config": {"width": 16, "depth": 2}}
    assert list(flashckpt.read(directory, keys="model.2.*")["model"]) == ["2.weight", "2.bias"]
    assert flashckpt.read(directory, keys=["config.width"]) == {"config": {"width": 16}}
    with pytest.raises(CheckpointError, match="no key 'modle'"):
        flashckpt.read(directory, keys=["config", "modle"])


def test_tensors_tied_here_but_not_in_the_checkpoint_each_get_their_own_values(directory):
    save(directory, expected := {"model": make_model(1), "best": make_model(2).state_dict()})
    model = make_model(3)
    restore(directory, state := {"model": model, "best": model.state_dict()})
    assert_same(frozen(state), frozen(expected))
    with pytest.raises(CheckpointError, match="shares memory with model/"):
        restore(directory, {"best": model.state_dict(), "model": model})
