"""Which class a stored object gets, and that a crafted checkpoint runs no code of one that is only loaded."""

import dataclasses
import enum
import itertools
from collections import namedtuple
from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

import flashckpt
from flashckpt.errors import CheckpointError, StateError
from flashckpt.restore import objects
from flashckpt.state import values
from flashckpt.state.kinds import outline_of
from flashckpt.state.types import BY_NAME
from flashckpt.state.walk import Flat
from tests.states.test_types import round_trip

Old, New = (dataclasses.make_dataclass(name, ["size"]) for name in ("Old", "New"))
Other = dataclasses.make_dataclass("Other", ["width"])
OldPair, NewPair = (namedtuple(name, "x y") for name in ("OldPair", "NewPair"))
OldMode, NewMode = (enum.Enum(name, "A B") for name in ("OldMode", "NewMode"))


def test_the_live_class_wins_if_it_can_take_the_data(directory):
    saved = {"record": Old(2), "pair": OldPair(1, 2), "mode": OldMode.B, "other": Old(3), "none": Old(4)}
    state = {"record": New(0), "pair": NewPair(0, 0), "mode": NewMode.A, "other": Other(0), "none": None}
    round_trip(directory, saved, state)
    assert state == saved | {"record": New(2), "mode": NewMode.B}
    assert type(state["pair"]) is NewPair


def test_a_class_that_the_run_swapped_in_stays_through_restarts(directory):
    for step in range(3):
        with flashckpt.Checkpointer(directory) as ckpt:
            if ckpt.restore(state := {"phase": Old(0)}):
                assert state == {"phase": New(1)}
            else:
                ckpt.save(0, state)
            ckpt.save(step + 1, {"phase": New(1)})


calls = []


def spy(name):
    def method(*arguments, **options):
        calls.append(name)
        raise AttributeError(name)

    return method


class Descriptor:
    __get__, __set__ = spy("__get__"), spy("__set__")


ANY_VALUE_MAY_HAVE = (
    "iter len bool getitem setitem contains setattr repr str "
    "index int float complex fspath bytes array lt or ror"
)
HOOKS = ["__hash__", "__getattr__", "__getattribute__", "__del__", "state_dict", "load_state_dict"]


def suspects():
    """The stored type's name and the class, for each base and hook."""
    methods = [f"__{name}__" for name in ANY_VALUE_MAY_HAVE.split()] + ["items", "get", "clear", "__init__"]
    common = {name: spy(name) for name in methods} | {"x": Descriptor()}
    bases = {"object": object, "dict subclass": dict, "built-in subclass": list, "namedtuple": OldPair}
    for number, ((kind, base), hook) in enumerate(itertools.product(bases.items(), ["none", *HOOKS])):
        yield kind, type(f"Suspect{number}", (base,), common | {hook: spy(hook)})
    yield "object", type("Meta", (type,), {"__getattr__": spy("metaclass")})("OfMeta", (), {})
    yield "object", type("Stateful", (), {name: spy(name) for name in HOOKS[-2:]})
    for base in (enum.Enum, enum.Flag):
        cls = base(f"Missing{base.__name__}", "A", module=__name__)
        cls._missing_ = classmethod(spy("_missing_"))
        yield "enum", cls
    hooks = {name: classmethod(spy(name)) for name in ("__torch_dispatch__", "__tensor_unflatten__")}
    yield "tensor subclass", type("Wrapper", (torch.Tensor,), hooks)


def mapping(kind, extra=None, /, **parts):
    return {"type": kind, "keys": list(parts), "value": list(parts.values()), "extra": extra}


def instance(kind, cls):
    name = f"{cls.__module__}:{cls.__qualname__}"
    if kind == "enum":
        return {"type": kind, "value": ["Z", 8], "extra": name}
    parts = {"x": 1, "y": 2, "value": [1], "__dict__": mapping("dict", x=1)}
    return mapping(kind, name, **parts, shape=[1], stride=[1], __context__=None)


def uses(value):
    yield value
    yield {"type": "set", "value": [value, value]}
    yield {"type": "dict", "keys": [value, value], "value": [1, 2]}


def misuses(value):
    """In the place of each type's parts."""
    for kind in BY_NAME:
        yield {"type": kind, "value": value}
        yield {"type": kind, "value": [value, value], "extra": value}
    yield mapping(
        "sparse", layout=value, shape=[value], indices=value, values=value, compressed_indices=value
    )
    yield mapping("partial", func=CODE, args=value, keywords=value)


def live_function(*arguments):
    calls.append("live function")


CODE = values.encode(live_function)


def test_a_crafted_checkpoint_runs_no_code_of_a_class_with_no_live_value(directory, monkeypatch):
    classes = list(suspects())
    instances = [instance(*pair) for pair in classes]
    crafted = [*itertools.chain(*map(uses, instances)), *misuses(instances[0])]
    call = values.encode(partial(live_function, 1))
    crafted.append(mapping("SimpleNamespace", state_dict=call, load_state_dict=call))
    crafted.append({"type": "OmegaConf", "value": [1], "extra": CODE})
    monkeypatch.setattr(objects, "loaded_classes", cache(objects.loaded_classes))  # for speed
    made = 0
    with flashckpt.Checkpointer(directory) as ckpt:
        with monkeypatch.context() as patch:
            patch.setattr(values, "encode", lambda value, *rest: crafted[value.number])
            ckpt.save(1, {f"k{number}": SimpleNamespace(number=number) for number in range(len(crafted))})
        calls.clear()
        for number, value in enumerate(crafted):
            with suppress(CheckpointError):
                ckpt.restore(state := {f"k{number}": None, "function": live_function}, keys=f"k{number}")
                made += 1
                outline_of(Flat(state, {}))  # as the `restore` of a new run does
            assert not calls, value
        for load in (ckpt.load, partial(flashckpt.read, directory)):
            with suppress(CheckpointError):
                load()
    assert made >= 4 and not calls


def test_a_class_whose_code_would_run_is_refused_by_the_first_save_that_holds_it(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.restore(state := {"seen": []})
        state["seen"].append(type("Hashed", (), {"__hash__": lambda self: 1})())
        with pytest.raises(StateError, match=r"'seen'.*Hashed.*before restore"):
            ckpt.save(1, state)
