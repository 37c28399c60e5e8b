"""Optimizer state under parameter names, so that it follows its parameter to any rank or position."""

import sys
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flashckpt.errors import StateError
from flashckpt.format.keys import child_name
from flashckpt.state.modules import ModuleView

_HOOKS = [
    f"_optimizer_{call}_{when}_hooks"
    for call in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]

PARTITIONED = "partitioned"
"""Marks a stored optimizer of which each rank held the state of only some parameters."""
PARAMETERS = "parameters"
"""Holds the values of a stored optimizer's parameters that are in no module of the state."""

LOCAL_PIECE = "local piece"
"""Holds a rank's piece of a DTensor of optimizer state, if it is a tensor subclass and so cannot be cut."""

ParameterKey = str | int
ModuleEntries = tuple[str, tuple[str, ...], list[int]]
"""A module's name in the state, the keys of its values, and their ids."""


def is_partitioned(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and type(optimizer).state_dict is module.ZeroRedundancyOptimizer.state_dict


def local_optimizer(optimizer: Any) -> Optimizer:
    """The one that holds this rank's state. Schedulers write to the `param_groups` of the outer one."""
    if not is_partitioned(optimizer):
        return optimizer
    if optimizer._overlap_with_ddp:
        raise StateError(
            "a ZeroRedundancyOptimizer with overlap_with_ddp=True cannot be restored, since it has nowhere "
            "to keep state until it has trained. Use overlap_with_ddp=False."
        )
    return optimizer.optim


def is_plain_optimizer(value: Any) -> bool:
    """Whether `state` and `param_groups` are all there is to it. Others go through their own methods."""
    if not isinstance(value, Optimizer) or any(getattr(value, hooks, None) for hooks in _HOOKS):
        return False
    local = local_optimizer(value)
    return (
        type(local).state_dict is Optimizer.state_dict
        and type(local).load_state_dict is Optimizer.load_state_dict
        and all(issubclass(key_type, Tensor) for key_type in set(map(type, local.state)))
    )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_standard_form(state_dict: Any, optimizer: Optimizer) -> bool:
    """Whether an optimizer's own state dict numbers its parameters as torch does."""
    try:
        numbers = [group["params"] for group in state_dict["param_groups"]]
        positions = range(sum(map(len, numbers)))
        return (
            type(state_dict) is dict
            and state_dict.keys().isdisjoint((PARAMETERS, PARTITIONED))
            and list(map(len, numbers)) == [len(group["params"]) for group in optimizer.param_groups]
            and [number for group in numbers for number in group] == list(positions)
            and state_dict["state"].keys() <= set(positions)
        )
    except (AttributeError, LookupError, TypeError):
        return False


def module_entries(name: str, view: ModuleView, keys: tuple[str, ...], values: list[Any]) -> ModuleEntries:
    if not view.is_plain:  # its state dict may hold copies of its parameters, or leave some out
        more_keys, more_values = view.registered()
        keys, values = keys + more_keys, values + more_values
    return name, keys, list(map(id, values))


class Naming(NamedTuple):
    keys: dict[int, ParameterKey]
    """By `id`: the name in its module, or else the position in the optimizer."""
    members: list[tuple[ParameterKey, ...]]
    """Of each group."""
    unnamed: list[int]
    """The positions of the parameters that are in no module."""


class ParameterNames:
    """The names of the parameters of a state's modules. One serves for as long as they stay the same."""

    def __init__(self, modules: list[ModuleEntries]) -> None:
        self.modules = modules
        self._last: dict[int, tuple[list[list[int]], Naming]] = {}

    def naming_of(self, optimizer: Optimizer) -> Naming:
        groups = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if (last := self._last.get(id(optimizer))) and last[0] == groups:
            return last[1]
        ids = [number for group in groups for number in group]
        keys = dict(zip(ids, map(self._keys.get, ids, range(len(ids))), strict=True))
        if len(set(keys.values())) < len(keys):  # two modules use one key
            keys = dict(zip(ids, map(self._qualified_keys.get, ids, range(len(ids))), strict=True))
        unnamed = [key for key in keys.values() if isinstance(key, int)]
        naming = Naming(keys, [tuple(map(keys.__getitem__, group)) for group in groups], unnamed)
        self._last[id(optimizer)] = (groups, naming)
        return naming

    def spellings(self, parameter: Tensor) -> list[str]:
        """Every key that its state might be stored under."""
        places = self._places.get(id(parameter), [])
        return [f"{module}.{key}" for module, key in places] + [key for _, key in places]

    def names_in_state(self, parameter: Tensor) -> list[str]:
        return [child_name(module, key) for module, key in self._places.get(id(parameter), [])]

    @cached_property
    def _keys(self) -> dict[int, ParameterKey]:
        names: dict[int, ParameterKey] = {}
        for _, keys, ids in reversed(self.modules):  # so that a tied parameter takes its first name
            names.update(zip(reversed(ids), reversed(keys), strict=True))
        return names

    @cached_property
    def _qualified_keys(self) -> dict[int, ParameterKey]:
        return {number: ".".join(places[0]) for number, places in self._places.items()}

    @cached_property
    def _places(self) -> dict[int, list[tuple[str, str]]]:
        places = defaultdict(list)
        for module, keys, ids in self.modules:
            for key, number in zip(keys, ids, strict=True):
                places[number].append((module, key))
        return places


def state_to_come(optimizer: Optimizer) -> list[tuple[Tensor, int]]:
    """A guess at the state that a fresh optimizer will make: how many copies of which parameters."""
    local = local_optimizer(optimizer)
    if local.state:
        return []
    return [
        (
            parameter if local is optimizer else parameter.detach(),  # its state is not replicated as it is
            2 + bool(group.get("amsgrad")) if "betas" in group else bool(group.get("momentum")),
        )
        for group in local.param_groups
        for parameter in group["params"]
        if parameter.requires_grad
        and not nn.parameter.is_lazy(parameter)
        and parameter.layout is torch.strided
    ]
