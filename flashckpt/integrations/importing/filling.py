"""Matching a live state to another program's checkpoint. Nothing changes until all of it is known to fit."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flashckpt.integrations.importing.sources import OnDisk, box
from flashckpt.integrations.trees import put_back
from flashckpt.restore.build import is_fillable
from flashckpt.state.containers import is_stateful, items_of
from flashckpt.state.modules import view_of, without_wrappers
from flashckpt.state.shards import is_sharded, local_part, shard_of
from flashckpt.state.values import holds_live


def _in_memory(value: Any) -> Any:
    """A copy that refers to no file."""
    if isinstance(value, OnDisk | Tensor):
        return (value.read() if isinstance(value, OnDisk) else value).detach().clone()
    if isinstance(value, dict):
        copy = value.copy()
        for key, child in value.items():
            copy[key] = _in_memory(child)
        return copy
    return type(value)(map(_in_memory, value)) if type(value) in (list, tuple) else value


@torch.no_grad()
def _fill(live: Any, stored: OnDisk | Tensor) -> Any:
    whole, local = stored.read() if isinstance(stored, OnDisk) else stored, local_part(live)
    if local.numel():
        local.copy_(whole[box(shard_of(live).offset, local.shape)] if is_sharded(live) else whole)
    return live


class Filling:
    def __init__(self, *, has_text_keys: bool) -> None:
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.mismatched: list[str] = []
        self.actions: list[Callable[[], object]] = []
        self._has_text_keys = has_text_keys

    def match(self, name: str, live: Any, stored: Any) -> None:
        if isinstance(live, Tensor) or is_sharded(live):
            self._tensor(name, live, stored)
        elif not isinstance(stored, Mapping | list | tuple) or isinstance(stored, OnDisk):
            self.mismatched.append(f"{name}: a {type(live).__name__} here, but not in the checkpoint")
        elif isinstance(live, nn.Module):
            self._module(name, live, items_of(stored))
        elif isinstance(live, Optimizer) and "param_groups" in stored:
            self._optimizer(name, live, items_of(stored))
        elif is_stateful(live):
            self.actions.append(partial(self._load, live, stored))
        else:
            self._container(name, live, items_of(stored))

    def _load(self, live: Any, stored: Any) -> None:
        values = _in_memory(stored)
        live.load_state_dict(put_back(live.state_dict(), values) if self._has_text_keys else values)

    def _container(self, name: str, live: Any, stored: dict[Any, Any]) -> None:
        for key, child in items_of(live).items():
            child_name, stored_key = f"{name}/{key}".lstrip("/"), key if key in stored else str(key)
            if stored_key not in stored:
                self.missing.append(child_name)
            elif holds_live(child):
                self.match(child_name, child, stored[stored_key])
            elif not isinstance(live, tuple):
                holder = live if isinstance(live, MutableMapping | list) else items_of(live)
                self.actions.append(partial(holder.__setitem__, key, _in_memory(stored[stored_key])))

    def _tensor(self, name: str, live: Any, stored: Any) -> None:
        if not isinstance(stored, OnDisk | Tensor):
            self.mismatched.append(f"{name}: a tensor here, but not in the checkpoint")
        elif not is_fillable(live):
            self.mismatched.append(
                f"{name}: it has no dense memory to fill (after the meta device, call to_empty)"
            )
        elif tuple(live.shape) != tuple(stored.shape):
            self.mismatched.append(
                f"{name}: shape {tuple(live.shape)} here, {tuple(stored.shape)} in the checkpoint"
            )
        else:
            self.actions.append(partial(_fill, live, stored))

    def _module(self, name: str, module: nn.Module, stored: dict[Any, Any]) -> None:
        view, keys, lives = view_of(module)
        if set(keys).isdisjoint(stored):
            stored = {without_wrappers(str(key)): value for key, value in stored.items()}
        values = dict(zip(keys, lives, strict=True))
        found = {id(live) for key, live in values.items() if key in stored}
        prefix = f"{name}/" if name else ""
        for key, live in values.items():
            if key not in stored:
                self.missing += [prefix + key] * (id(live) not in found)  # a tied tensor needs one name
            elif isinstance(live, Tensor) or is_sharded(live):
                self._tensor(prefix + key, live, stored[key])
            else:
                values[key] = _in_memory(stored[key])
        self.unexpected += [f"{prefix}{key}" for key in stored if key not in values]
        if view.needs_load():
            self.actions.append(partial(view.load, values))

    def _optimizer(self, name: str, optimizer: Optimizer, stored: dict[Any, Any]) -> None:
        """Parameters are paired by their order, as torch does, whether they are stored by number or name."""
        groups, live_groups = _in_memory(stored["param_groups"]), optimizer.param_groups
        here, there = ([len(group["params"]) for group in one] for one in (live_groups, groups))
        if here != there:
            self.mismatched.append(f"{name}: groups of {here} parameters here, {there} in the checkpoint")
            return
        states = {str(key): state for key, state in stored.get("state", {}).items()}
        pairs: list[tuple[Tensor, Any]] = []
        for group, live in zip(groups, live_groups, strict=True):
            keys, first = group["params"], len(pairs)
            pairs += [
                (parameter, states.get(str(key))) for parameter, key in zip(live["params"], keys, strict=True)
            ]
            group["params"] = list(range(first, len(pairs)))

        def load() -> None:
            state = {
                number: {key: _beside(parameter, value) for key, value in values.items()}
                for number, (parameter, values) in enumerate(pairs)
                if values is not None
            }
            optimizer.load_state_dict({"state": state, "param_groups": groups})

        self.actions.append(load)


def _beside(parameter: Tensor, value: Any) -> Any:
    """State of a parameter's shape is sharded as the parameter is."""
    if is_sharded(parameter) and isinstance(value, OnDisk | Tensor) and tuple(value.shape) == parameter.shape:
        return _fill(torch.empty_like(parameter), value)
    return _in_memory(value)
