"""A module's state dict, without its wrappers and, where that is safe, without the cost of `state_dict()`."""

import re
import sys
from collections import OrderedDict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, compress
from operator import itemgetter
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from flashckpt.state.shards import is_fsdp_hook

_TABLES = itemgetter("_parameters", "_buffers", "_modules")
_MARKS = itemgetter("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set")
_SAVE_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_CHECKPOINTED = "_checkpoint_wrapped_module"
_STRIPPED_BY_HOOKS = (_CHECKPOINTED, "_fsdp_wrapped_module")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_flatten = chain.from_iterable


def _wrapped_attribute(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "module"
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo and isinstance(module, dynamo.OptimizedModule):
        return "_orig_mod"
    return _CHECKPOINTED if _CHECKPOINTED in module._modules else None


def without_compile(key: str) -> str:
    return _COMPILED.sub("", key) if "_orig_mod." in key else key


def without_wrappers(key: str) -> str:
    """A key of a wrapped module's plain state dict, as the bare module spells it."""
    return without_compile(key).removeprefix("module.")


def overrides(module: nn.Module, *methods: str) -> bool:
    # Batch norm's override only upgrades state dicts from before 2018.
    return any(
        name in vars(module)
        or getattr(type(module), name) not in (getattr(nn.Module, name), getattr(_NormBase, name))
        for name in methods
    )


def effective_hooks(hooks: dict[int, Any]) -> list[Any]:
    """Without those of FSDP2 and of activation checkpointing, whose work a view does itself."""
    functions = (getattr(hook, "hook", hook) for hook in hooks.values())
    return [
        function
        for function in functions
        if not is_fsdp_hook(function)
        and not getattr(function, "__qualname__", "").startswith("ActivationWrapper.")
    ]


class Member(NamedTuple):
    """A module, or one below it."""

    module: nn.Module
    prefix: str
    """Of its keys, without wrappers."""
    real_prefix: str
    """Of its keys in `ModuleView.state_dict`."""
    is_wrapper: bool


class ModuleView:
    def __init__(self, root: nn.Module) -> None:
        self.root = self.inner = root
        while (attribute := _wrapped_attribute(self.inner)) and not effective_hooks(
            self.inner._state_dict_hooks if attribute == _CHECKPOINTED else {}
        ):
            self.inner = getattr(self.inner, attribute)
        self.members: list[Member] = []
        self.metadata: OrderedDict[str, Any] = OrderedDict()
        self.ddp_modules: list[DistributedDataParallel] = []
        self.is_plain = True
        """Whether its parameters and buffers are all there is to its state dict."""
        self._renames: list[tuple[str, str]] = []
        self._reshard: list[Any] = []
        self._collect(root, "", "")
        # A scripted module keeps its tables in C++.
        self._attributes = [vars(m.module) for m in self.members if isinstance(m.module._parameters, dict)]
        roles = list(self._roles())
        self._keys = tuple(role for role in roles if isinstance(role, str))
        self._is_entry = [isinstance(role, str) for role in roles]
        self._is_child = [role is True for role in roles]
        self._structure = self._read()[0]

    def _collect(self, module: nn.Module, prefix: str, real_prefix: str) -> None:
        wrapped = _wrapped_attribute(module)
        self.members.append(Member(module, prefix, real_prefix, bool(wrapped)))
        if isinstance(module, DistributedDataParallel):
            self.ddp_modules.append(module)
        if module._state_dict_hooks or module._state_dict_pre_hooks:
            hooks = effective_hooks(module._state_dict_hooks) + effective_hooks(module._state_dict_pre_hooks)
            self.is_plain &= not hooks
            self._reshard += filter(is_fsdp_hook, module._state_dict_pre_hooks.values())
        self.is_plain &= isinstance(module._parameters, dict)
        if not wrapped:
            self.is_plain &= not overrides(module, *_SAVE_METHODS)
            self.metadata[prefix[:-1]] = {"version": module._version}
        for name, child in module._modules.items():
            if child is None:
                continue
            if name in _STRIPPED_BY_HOOKS:
                self._collect(child, prefix, real_prefix)
            elif name != wrapped:
                self._collect(child, f"{prefix}{name}.", f"{real_prefix}{name}.")
            elif real_prefix or any(member.module is self.inner for member in self.members):
                self._renames.insert(0, (f"{real_prefix}{name}.", real_prefix))
                self._collect(child, prefix, f"{real_prefix}{name}.")
            else:
                self._collect(child, prefix, "")

    def _roles(self) -> Iterator[str | bool]:
        """For each value that `_read` finds: its key if it is saved, True if it is a submodule."""
        for module, prefix, *_ in self.members:
            if not isinstance(module._parameters, dict):
                continue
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

    def registered(self) -> tuple[tuple[str, ...], list[Any]]:
        """The keys and values of the parameters and persistent buffers, whatever the state dict has."""
        return self._keys, list(compress(self._read()[1], self._is_entry))

    def entries(self) -> tuple[tuple[str, ...], list[Any]] | None:
        """The state dict's keys and live values. None if the module has changed, and needs a new view."""
        structure, values = self._read()
        if structure != self._structure:
            return None
        if self.is_plain:
            return self._keys, list(compress(values, self._is_entry))
        state = self.state_dict()
        if metadata := getattr(state, "_metadata", None):  # hooks may have added to it
            self.metadata = OrderedDict((self.bare_path(path), dict(own)) for path, own in metadata.items())
        return tuple(map(self.bare_key, state)), list(state.values())

    def state_dict(self) -> dict[str, Any]:
        """With the live tensors themselves where the module allows, and with the keys that it loads."""
        if overrides(self.inner, "state_dict"):
            return self.inner.state_dict()
        return self.inner.state_dict(keep_vars=True)

    def bare_key(self, key: str) -> str:
        for wrapped, bare in self._renames:
            if key.startswith(wrapped):
                key = bare + key[len(wrapped) :]
        return without_compile(key)

    def bare_path(self, path: str) -> str:
        """A key of `_metadata`, where the hooks that strip a wrapper's name do not reach."""
        names = [name for name in path.split(".") if name and name not in _STRIPPED_BY_HOOKS]
        return self.bare_key("".join(f"{name}." for name in names))[:-1]

    @cached_property
    def by_prefix(self) -> dict[str, Member]:
        """The innermost member with each prefix."""
        return {member.prefix: member for member in self.members}


def view_of(
    module: nn.Module, cached: ModuleView | None = None
) -> tuple[ModuleView, tuple[str, ...], list[Any]]:
    view = cached or ModuleView(module)
    entries = view.entries()
    return (view, *entries) if entries else view_of(module)
