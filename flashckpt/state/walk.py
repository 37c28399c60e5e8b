"""One pass over a state, as cheap as it can be: it runs inside every `save`."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain, compress
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flashckpt.errors import StateError, UsageError
from flashckpt.format.keys import ROOT, child_name
from flashckpt.state import values
from flashckpt.state.containers import TYPE_NAMES, Unstorable, extra_of, is_stateful, items_of
from flashckpt.state.modules import ModuleView, view_of
from flashckpt.state.naming import ModuleEntries, naming_of
from flashckpt.state.optimizers import (
    PARTITIONED,
    ParameterKey,
    is_plain_optimizer,
    local_optimizer,
)
from flashckpt.state.shards import dtensor_type, is_sharded, local_part, placement_of
from flashckpt.state.tables import SCALARS

_PLAIN_TENSORS = {Tensor, nn.Parameter}
_NO_TENSORS = {*SCALARS, *TYPE_NAMES}
TENSOR, ARRAY, OTHER = "t", "a", "-"


class Node(NamedTuple):
    """A container. Its own tensors follow those of the node before it."""

    name: str
    type: str
    keys: tuple[Any, ...]
    extra: Any
    children: str | list[tuple[Any, ...]]
    """A letter for each child; or the keys of each child, if all are dicts of tensors."""


class _Branching(NamedTuple):
    """A container of our own making, which is a node even if it holds no tensor."""

    type: str
    items: dict[Any, Any]


class _Names(NamedTuple):
    """The parameters of an optimizer's group: keys with no children."""

    keys: tuple[ParameterKey, ...]


def refusal(name: str, error: Unstorable) -> StateError:
    for key in error.keys[:8]:
        name = child_name(name, key)
    return StateError(
        f"cannot store '{name}': it is {error}, which could not be loaded back. Pass dense tensors, "
        "arrays, plain values, or objects with state_dict and load_state_dict."
    )


def check_is_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise UsageError(f"state must be a dict, such as {{'model': model}}, not a {type(state).__name__}")


class Flat:
    """A state's live tensors, copies of its plain values, and its structure."""

    def __init__(self, state: Mapping[Any, Any], cached_views: dict[int, ModuleView]) -> None:
        self.nodes: list[Node] = []
        self.tensors: list[Tensor] = []
        self.values: dict[str, Any] = {}
        self.sharded: dict[int, Any] = {}
        """The sharded tensors, by the position of their local parts in `tensors`."""
        self.views: dict[int, ModuleView] = {}
        self.modules: dict[str, ModuleView] = {}
        self.optimizers: list[tuple[str, Optimizer, dict[int, ParameterKey]]] = []
        self._cached_views = cached_views
        self._spellings: list[ModuleEntries] = []
        self._postponed: list[tuple[str, Optimizer]] = []
        check_is_state(state)
        self._container(ROOT, state if type(state) in TYPE_NAMES else dict(state), 0)
        for name, optimizer in self._postponed:  # by now every parameter has its name
            self._optimizer(name, optimizer)

    def structure(self) -> tuple[Any, ...]:
        """Equal between two walks if every tensor has the same name, kind and placement."""
        replicas = [view.ddp_modules for view in self.modules.values()]
        return self.nodes, replicas, list(self.sharded), list(map(placement_of, self.sharded.values()))

    def tensor_names(self) -> Iterator[tuple[str, Node, bool]]:
        """For each of `tensors`: its name, its node, and whether it was a NumPy array."""
        for node in self.nodes:
            for key, child in zip(node.keys, node.children, strict=True):
                if isinstance(child, tuple):
                    row = child_name(node.name, key)
                    yield from ((child_name(row, column), node, False) for column in child)
                elif child != OTHER:
                    yield child_name(node.name, key), node, child == ARRAY

    def _visit(self, name: str, value: Any, depth: int) -> None:
        try:
            if type(value) is _Names:
                self.nodes.append(Node(name, "names", value.keys, None, OTHER * len(value.keys)))
            elif type(value) is _Branching:
                self._node(name, value.type, tuple(value.items), value.items.values(), None, depth)
            elif isinstance(value, nn.Module):
                self._module(name, value, depth)
            elif is_plain_optimizer(value):
                self._postponed.append((name, value))
            elif is_stateful(value):
                self._visit(name, value.state_dict(), depth + 1)
            elif depth > values.DEEPEST:
                raise Unstorable(
                    f"a container that holds itself, or is nested more than {values.DEEPEST} deep"
                )
            else:
                try:
                    self.values[name] = values.encode(value, depth)
                except values.NotPlain:
                    self._container(name, value, depth)
        except Unstorable as error:
            raise refusal(name, error) from None

    def _container(self, name: str, container: Any, depth: int) -> None:
        if type(container) not in TYPE_NAMES:
            raise Unstorable(f"a {type(container).__name__} where a container of tensors should be")
        items = items_of(container)
        self._node(
            name, TYPE_NAMES[type(container)], tuple(items), items.values(), extra_of(container), depth
        )

    def _node(
        self,
        name: str,
        type_name: str,
        keys: tuple[Any, ...],
        children: Collection[Any],
        extra: Any,
        depth: int,
    ) -> None:
        kinds = set(map(type, children))
        if self._take_all(children, kinds):
            self.nodes.append(Node(name, type_name, keys, extra, TENSOR * len(keys)))
            return
        if kinds == {dict} and all(children):
            cells = list(chain.from_iterable(map(dict.values, children)))
            if self._take_all(cells, set(map(type, cells))):
                self.nodes.append(Node(name, type_name, keys, extra, list(map(tuple, children))))
                return
        letters = "".join(
            [
                OTHER if type(child) in _NO_TENSORS else self._take_tensor(name, key, child)
                for key, child in zip(keys, children, strict=True)
            ]
        )
        self.nodes.append(Node(name, type_name, keys, extra, letters))
        for key, child, letter in zip(keys, children, letters, strict=True):
            if type(child) in SCALARS:
                self.values[child_name(name, key)] = values.encode(child)
            elif letter == OTHER:
                self._visit(child_name(name, key), child, depth + 1)

    def _take_all(self, children: Collection[Any], kinds: set[type]) -> bool:
        """Takes all if they are ordinary tensors or DTensors, and otherwise none."""
        if kinds <= _PLAIN_TENSORS:
            self.tensors += children
            return True
        if kinds - _PLAIN_TENSORS != {dtensor_type()}:
            return False
        parts = [child if type(child) in _PLAIN_TENSORS else child._local_tensor for child in children]
        if not set(map(type, parts)) <= _PLAIN_TENSORS:
            return False
        self.sharded |= compress(enumerate(children, len(self.tensors)), map(is_not, children, parts))
        self.tensors += parts
        return True

    def _take_tensor(self, parent: str, key: Any, value: Any) -> str:
        if is_sharded(value):
            self.sharded[len(self.tensors)] = value
            value = local_part(value)
        if isinstance(value, Tensor):
            if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__ or nn.parameter.is_lazy(value):
                raise refusal(child_name(parent, key), Unstorable(f"a {type(value).__name__}"))
            self.tensors.append(value)
            return TENSOR
        if values.is_tensor_like_array(value):
            is_viewable = (
                value.flags.writeable and value.flags.c_contiguous and min(value.strides, default=0) >= 0
            )
            self.tensors.append(torch.from_numpy(value if is_viewable else value.copy()))
            return ARRAY
        return OTHER

    def _module(self, name: str, module: nn.Module, depth: int) -> None:
        view, keys, live = view_of(module, self._cached_views.get(id(module)))
        self.views[id(module)] = self.modules[name] = view
        self._spellings.append((name, keys, live))
        self._node(name, "OrderedDict", keys, live, view.metadata, depth)

    def _optimizer(self, name: str, optimizer: Optimizer) -> None:
        keys, members = naming_of(optimizer, self._spellings)
        self.optimizers.append((name, optimizer, keys))
        local = local_optimizer(optimizer)
        state = dict(zip(map(keys.get, map(id, local.state)), local.state.values(), strict=True))
        state.pop(None, None)  # of parameters that have left the optimizer
        groups = {
            number: _Branching("dict", {**group, "params": _Names(members[number])})
            for number, group in enumerate(optimizer.param_groups)
        }
        parts: dict[str, Any] = {
            "state": _Branching("dict", state),
            "param_groups": _Branching("list", groups),
        }
        if local is not optimizer:
            parts[PARTITIONED] = True
        self._visit(name, _Branching("optimizer", parts), 1)
