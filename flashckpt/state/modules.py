"""A module's state dict, without its wrappers and, where that is safe, without the cost of `state_dict()`."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, compress
from operator import itemgetter
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from flashckpt.state.shards import is_fsdp_hook

_TABLES = itemgetter("_parameters", "_buffers", "_modules")
_MARKS = itemgetter("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set")
_SAVE_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_LOAD_METHODS = ("load_state_dict", "_load_from_state_dict")
_flatten = chain.from_iterable


def _wrapped_attribute(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "module"
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if dynamo and isinstance(module, dynamo.OptimizedModule) else None


def without_wrappers(key: str) -> str:
    """A key of a wrapped module's plain state dict, as the bare module spells it."""
    return key.replace("_orig_mod.", "").removeprefix("module.")


def _overrides(module: nn.Module, methods: tuple[str, ...]) -> bool:
    # Batch norm's override only upgrades state dicts from before 2018.
    return any(
        name in vars(module)
        or getattr(type(module), name) not in (getattr(nn.Module, name), getattr(_NormBase, name))
        for name in methods
    )


class ModuleView:
    def __init__(self, root: nn.Module) -> None:
        self.root = self._inner = root
        while attribute := _wrapped_attribute(self._inner):
            self._inner = getattr(self._inner, attribute)
        self.metadata: OrderedDict[str, Any] = OrderedDict()
        self.ddp_modules: list[DistributedDataParallel] = []
        self._members: list[tuple[str, nn.Module]] = []
        self._renames: list[tuple[str, str]] = []
        self._is_plain = True
        self._reshard: list[Any] = []
        self._collect(root, "", "")
        self._attributes = [vars(module) for _, module in self._members]
        if self._is_plain:
            roles = list(self._roles())
            self._keys = tuple(role for role in roles if isinstance(role, str))
            self._is_entry = [isinstance(role, str) for role in roles]
            self._is_child = [role is True for role in roles]
            self._structure = self._read()[0]

    def _collect(self, module: nn.Module, prefix: str, real_prefix: str) -> None:
        self._members.append((prefix, module))
        wrapped = _wrapped_attribute(module)
        if isinstance(module, DistributedDataParallel):
            self.ddp_modules.append(module)
        if (
            module._state_dict_hooks
            or not all(map(is_fsdp_hook, module._state_dict_pre_hooks.values()))
            or not isinstance(module._parameters, dict)
        ):
            self._is_plain = False
        self._reshard += module._state_dict_pre_hooks.values()
        if not wrapped:
            self._is_plain &= not _overrides(module, _SAVE_METHODS)
            self.metadata[prefix[:-1]] = {"version": module._version}
        for name, child in module._modules.items():
            if child is None:
                continue
            if name != wrapped:
                self._collect(child, f"{prefix}{name}.", f"{real_prefix}{name}.")
            elif real_prefix:
                self._renames.insert(0, (f"{real_prefix}{name}.", real_prefix))
                self._collect(child, prefix, f"{real_prefix}{name}.")
            else:
                self._collect(child, prefix, "")

    def _roles(self) -> Iterator[str | bool]:
        """For each value that `_read` finds: its key if it is saved, True if it is a submodule."""
        for prefix, module in self._members:
            for name, tensor in chain(dict.items(module._parameters), dict.items(module._buffers)):
                yield tensor is not None and name not in module._non_persistent_buffers_set and prefix + name
            yield from [True] * len(module._modules)

    def _read(self) -> tuple[tuple[list[Any], ...], list[Any]]:
        """What the keys depend on, and the values. No Python loop: this runs in every `save`."""
        for reshard in self._reshard:
            reshard()
        tables = list(filter(None, _flatten(map(_TABLES, self._attributes))))
        values = list(_flatten(map(dict.values, tables)))
        structure = (
            list(_flatten(map(dict.keys, tables))),
            list(map(type, values)),
            list(map(id, compress(values, self._is_child))),
            list(_flatten(filter(None, _flatten(map(_MARKS, self._attributes))))),
        )
        return structure, values

    def entries(self) -> tuple[tuple[str, ...], list[Any]] | None:
        """The state dict's keys and live values. None if the module has changed, and needs a new view."""
        if not self._is_plain:
            state = self._state_dict()
            return tuple(map(self._clean, state)), list(state.values())
        structure, values = self._read()
        return (self._keys, list(compress(values, self._is_entry))) if structure == self._structure else None

    def _state_dict(self) -> dict[str, Any]:
        if type(self._inner).state_dict is nn.Module.state_dict:
            return self._inner.state_dict(keep_vars=True)
        return self._inner.state_dict()

    def _clean(self, key: str) -> str:
        for wrapped, bare in self._renames:
            if key.startswith(wrapped):
                key = bare + key[len(wrapped) :]
        return key

    def needs_load(self) -> bool:
        """Whether filling the live values in place leaves something for `load_state_dict` to do."""
        return not self._is_plain or any(
            not all(map(is_fsdp_hook, module._load_state_dict_pre_hooks.values()))
            or not all(map(is_fsdp_hook, module._load_state_dict_post_hooks.values()))
            or _overrides(module, _LOAD_METHODS)
            for _, module in self._members
            if not _wrapped_attribute(module)
        )

    def resizable_keys(self) -> list[str]:
        """Buffers whose module loads them itself, and so may give them a new shape, as observers do."""
        return [
            prefix + name
            for prefix, module in self._members
            if module._buffers and _overrides(module, _LOAD_METHODS)
            for name in module._buffers
        ]

    def load(self, values: dict[str, Any]) -> None:
        state = self._state_dict()
        for key, live in state.items():
            state[key] = values.get(self._clean(key), live)
        self._inner.load_state_dict(state)


def view_of(
    module: nn.Module, cached: ModuleView | None = None
) -> tuple[ModuleView, tuple[str, ...], list[Any]]:
    view = cached or ModuleView(module)
    entries = view.entries()
    return (view, *entries) if entries else view_of(module)
