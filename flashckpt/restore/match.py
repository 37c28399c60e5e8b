"""Matching a live state to a checkpoint. Nothing changes until the fill, and then `apply`."""

from collections import Counter
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flashckpt.errors import listed
from flashckpt.format.keys import ROOT, child_name, child_names
from flashckpt.restore.build import Builder, is_fillable
from flashckpt.restore.optimizers import OptimizerMatch
from flashckpt.restore.view import View
from flashckpt.state.containers import SEQUENCES, TYPE_NAMES, is_stateful, items_of
from flashckpt.state.modules import view_of, without_wrappers
from flashckpt.state.optimizers import ParameterNames, is_plain_optimizer
from flashckpt.state.shards import is_sharded
from flashckpt.state.values import TORCH_DTYPES, holds_live


class Match(Builder):
    def __init__(self, view: View, state: MutableMapping[Any, Any], *, strict: bool) -> None:
        super().__init__(view)
        self.strict = strict
        self.missing: list[str] = []
        self.mismatched: list[str] = []
        self.left_over: list[str] = []
        """Stored names that this rank has no use for. Another rank may."""
        self.used: set[str] = set()
        self.actions: list[Callable[[], object]] = []
        self._names = ParameterNames()
        self._modules: set[str] = set()
        self._resizable: set[str] = set()
        self._optimizers: list[tuple[str, Optimizer]] = []
        self._mapping(ROOT, state)
        for name, optimizer in self._optimizers:
            OptimizerMatch(self, name, optimizer, self._names.keys_for(optimizer))

    def problems(self, unexpected: list[str]) -> str:
        """Why this state cannot be restored, if it cannot."""
        lines = [listed(self.mismatched, separator="\n  ")] if self.mismatched else []
        if self.strict and self.missing:
            lines.append(f"not in the checkpoint: {listed(self.missing)}")
        if self.strict and unexpected:
            lines.append(f"only in the checkpoint: {listed(unexpected)}")
        if self.strict and lines:
            lines.append("strict=False skips absent keys and casts dtypes; shapes must always match.")
        return "\n".join(f"  {line}" for line in lines)

    def apply(self) -> None:
        torch.autograd.graph.increment_version(self.targets.tensors)
        for action in self.actions:
            action()
        self.actions.clear()  # they refer back to this, which would leave it all to the garbage collector

    def leave(self, parent: str, keys: Iterable[Any]) -> None:
        names = (child_name(parent, key) for key in keys)
        self.left_over += [name for name in names if not self.view.is_personal(name)]

    def _match(self, name: str, live: Any) -> Any:
        """Returns what should stand in `live`'s place."""
        if self.fill_if_plain(name, live) or self.view.keeps_live(name):
            return live
        if isinstance(live, Tensor) or is_sharded(live):
            return self._live_tensor(name, live)
        if not self.view.has(name):
            self.missing.append(name)
        elif isinstance(live, nn.Module):
            self._module(name, live)
        elif is_plain_optimizer(live):
            self._optimizers.append((name, live))
        elif is_stateful(live):
            self.actions.append(partial(live.load_state_dict, self.build(name, live.state_dict())))
        elif not holds_live(live) or self._is_optimizer(name):
            return self._replace(live, self.build(name, live))
        elif not self._is_container(name):
            self.mismatched.append(
                f"{name}: a {type(live).__name__} of tensors here, but not in the checkpoint"
            )
        elif TYPE_NAMES.get(type(live)) in SEQUENCES:
            return self._sequence(name, live)
        else:
            self._mapping(name, items_of(live))
        return live

    def _is_optimizer(self, name: str) -> bool:
        return (branch := self.view.branch(name)) is not None and branch.type == "optimizer"

    def _is_container(self, name: str) -> bool:
        return self.view.branch(name) is not None

    def _live_tensor(self, name: str, live: Any) -> Any:
        if not (stored := self.view.tensor(name, live)):
            if self.view.has(name):
                self.mismatched.append(f"{name}: a tensor here, but not in the checkpoint")
            else:
                self.missing.append(name)
            return live
        entry = stored[0].entry
        if not is_fillable(live):
            if nn.parameter.is_lazy(live):
                return self.build(name)
            self.mismatched.append(
                f"{name}: it has no dense memory to fill (after the meta device, call to_empty)"
            )
        elif live.shape != entry.shape:
            if name in self._resizable:
                return self.build(name, live)  # the module's own loading decides
            self.mismatched.append(f"{name}: shape {tuple(live.shape)} here, {entry.shape} in the checkpoint")
        elif self.strict and live.dtype != TORCH_DTYPES[entry.dtype]:
            self.mismatched.append(f"{name}: {live.dtype} here, torch.{entry.dtype} in the checkpoint")
        elif not (other := self.claim(name, stored, live)):
            self.fill(name, stored, live)
        elif not self._in_module(name):
            return self.build(name, live)  # a new tensor takes its place
        elif not self._in_module(other):  # between modules the first is loaded, and they stay tied
            self.mismatched.append(f"{other}: it shares memory with {name} here, but not in the checkpoint")
        return live

    def _in_module(self, name: str) -> bool:
        return name.rpartition("/")[0] in self._modules

    def _children(self, name: str, lives: MutableMapping[Any, Any]) -> dict[Any, Any]:
        """Returns the children to replace."""
        self.leave(name, (key for key in self.keys(name) if key not in lives))
        self.used.update(children := child_names(name, lives))
        return {
            key: new
            for child, (key, live) in zip(children, lives.items(), strict=True)
            if (new := self._match(child, live)) is not live
        }

    def _mapping(self, name: str, live: MutableMapping[Any, Any]) -> None:
        for key, new in self._children(name, live).items():
            self.actions.append(partial(live.__setitem__, key, new))

    def _sequence(self, name: str, live: Any) -> Any:
        if not (replaced := self._children(name, lives := items_of(live))):
            return live
        if isinstance(live, tuple):
            return tuple((lives | replaced).values())
        self.actions += [partial(live.__setitem__, index, new) for index, new in replaced.items()]
        return live

    def _replace(self, live: Any, new: Any) -> Any:
        """A mutable container is refilled, since the caller may hold it under another name."""
        if type(live) is not type(new) or type(live) not in TYPE_NAMES or isinstance(live, tuple):
            return new
        if TYPE_NAMES[type(live)] in SEQUENCES:
            self.actions += [live.clear, partial(live.extend, new)]
            return live
        lives = items_of(live)
        children = dict(items_of(new))
        for key in [key for key, child in children.items() if type(child) in TYPE_NAMES]:
            children[key] = self._replace(lives.get(key), children[key])
        if self.strict:
            self.actions.append(lives.clear)
        update = dict.update if type(lives) is Counter else type(lives).update  # a Counter's own would add
        self.actions.append(partial(update, lives, children))
        return live

    def _module(self, name: str, module: nn.Module) -> None:
        module_view, keys, lives = view_of(module)
        self._names.add(name, keys, lives)
        self._modules.add(name)
        stored = self.keys(name)
        if keys and set(keys).isdisjoint(stored):  # perhaps the plain state dict of a wrapped module
            spelled = {without_wrappers(key): key for key in stored if isinstance(key, str)}
        else:
            spelled = {}
        by_stored_key = {spelled.get(key, key): live for key, live in zip(keys, lives, strict=True)}
        self._resizable.update(
            child_name(name, spelled.get(key, key)) for key in module_view.resizable_keys()
        )
        replaced = self._children(name, by_stored_key)
        if module_view.needs_load():
            values = dict(zip(keys, (by_stored_key | replaced).values(), strict=True))
            self.actions.append(partial(module_view.load, values))
