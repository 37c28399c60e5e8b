"""Guarding optimizer state that there is no room to duplicate.

Between two steps nothing usually touches it, so it can be copied from where it lies. Until that copy ends,
each tensor's class is swapped for one that sees any use of it, and first makes the device wait.
Copy-on-write clones cannot do this job: CUDA's foreach and fused kernels write past them.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from flashckpt.capture.fence import known_optimizers
from flashckpt.capture.interception import call_before
from flashckpt.capture.references import references_are_counted, references_to, tensors_on
from flashckpt.signals import signals_held
from flashckpt.state.walk import Flat

_lock = threading.RLock()
_watches: set["Watch"] = set()
_plain_classes: dict[type, type] = {}


def _end_watches() -> None:
    with signals_held():
        for watch in list(_watches):
            watch.end()


def _before_aliasing(*arguments: Any) -> None:
    """`other.set_(tensor)` does not ask the class of `tensor`."""
    if _watches and any(type(argument) in _plain_classes for argument in arguments):
        _end_watches()


@torch._disable_dynamo
def _on_use(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    _end_watches()
    _unwatch(tree_leaves((args, kwargs)))  # in case something was made with a watched tensor's class
    return function(*args, **(kwargs or {}))


@cache
def _watched_class(plain: type) -> type:
    members = {"__slots__": (), "__torch_function__": classmethod(_on_use)}
    watched = type(plain)(f"Watched{plain.__name__}", (plain,), members)
    _plain_classes[watched] = plain
    return watched


def _unwatch(values: list[Any]) -> None:
    for value in values:
        if plain := _plain_classes.get(type(value)):
            value.__class__ = plain


def watchable(flat: Flat, positions: list[int]) -> list[int]:
    """Those of `positions` that can be reached only through their own Python object."""
    if not references_are_counted():
        return []
    # torch refuses to capture these optimizers in a CUDA graph, whose replay nothing could see.
    owned = {
        id(value)
        for optimizer in known_optimizers()
        if type(optimizer).__module__.startswith("torch.optim.")
        and all(group.get("capturable") is False for group in optimizer.param_groups)
        for state in list(optimizer.state.values())
        if isinstance(state, dict)
        for value in list(state.values())
    }
    return [
        position
        for position in positions
        if id(flat.sharded.get(position, tensor := flat.tensors[position])) in owned
        and type(tensor) is Tensor
        and references_to(tensor) == 1
        and tensors_on(tensor.untyped_storage()) == 1
    ]


class Watch:
    """Calls `before_use` ahead of the first use of any of the tensors, and keeps them alive until then."""

    def __init__(self, flat: Flat, positions: list[int], before_use: Callable[[], None]) -> None:
        self.was_bypassed = False
        """Whether an alias was made unseen, as `other.data = tensor` makes one."""
        self._before_use: Callable[[], None] | None = before_use
        self._tensors = [flat.tensors[position] for position in positions]
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._tensors += [flat.sharded[position] for position in positions if position in flat.sharded]
        call_before(Tensor, "set_", _before_aliasing)
        with _lock:
            _watches.add(self)
            for tensor in self._tensors:
                if type(tensor) not in _plain_classes:
                    tensor.__class__ = _watched_class(type(tensor))

    def end(self) -> None:
        """From any thread."""
        with _lock:
            if self._before_use:
                self._before_use()
                self._before_use = None
                self.was_bypassed = any(tensors_on(storage) > 1 for storage in self._storages)
                _unwatch(self._tensors)
                self._tensors, self._storages = [], []
                _watches.remove(self)
