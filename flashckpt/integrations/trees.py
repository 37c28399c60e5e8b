"""Nested dicts and lists from other formats."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flashckpt.errors import StateError, listed


def subtree(tree: Any, key: str, where: str) -> Any:
    """The value at a key such as "model" or "models.0", where `/` and `.` are alike."""
    rest = key.replace("/", ".")
    while rest:
        items = (
            tree.items()
            if isinstance(tree, Mapping)
            else enumerate(tree if isinstance(tree, list | tuple) else ())
        )
        children = {str(name).replace("/", "."): child for name, child in items}
        if name := next((name for name in children if f"{rest}.".startswith(f"{name}.")), None):
            tree, rest = children[name], rest[len(name) + 1 :]
        elif below := {
            n.removeprefix(f"{rest}."): c for n, c in children.items() if n.startswith(f"{rest}.")
        }:
            return below  # a submodule's part of a state dict
        else:
            raise StateError(
                f"{where} has no key {key!r}. At that level it has {listed(map(repr, children))}."
            )
    return tree


def is_dropped_by_dcp(value: Any) -> bool:
    """DCP stores a state's leaves, and a dict with none leaves no trace."""
    if isinstance(value, dict):
        return all(map(is_dropped_by_dcp, value.values()))
    return type(value) is list and bool(value) and all(map(is_dropped_by_dcp, value))


def put_back(live: Any, loaded: Any) -> Any:
    """`loaded`, whose keys DCP has made text, within `live`'s own containers and under its own keys."""
    if isinstance(live, dict) and isinstance(loaded, dict):
        keys = {str(key): key for key in live}
        # A fresh optimizer's state has no keys yet, and numbers them.
        are_numbers = all(type(key) is int for key in live)
        for text, child in loaded.items():
            key = keys.pop(str(text), int(text) if are_numbers and str(text).isdecimal() else text)
            live[key] = put_back(live.get(key), child)
        for key in keys.values():
            if not is_dropped_by_dcp(live[key]):
                del live[key]
        return live
    if type(live) is type(loaded) is list:
        rest = live[len(loaded) :]
        live[:] = [put_back(live[at] if at < len(live) else None, child) for at, child in enumerate(loaded)]
        live += rest if is_dropped_by_dcp(rest) else []
        return live
    return live if is_dropped_by_dcp(live) and is_dropped_by_dcp(loaded) else loaded


class _Level(dict[Any, Any]):
    """A container on the way to a leaf, as against a leaf that is a dict."""


def unflatten(leaves: Iterable[tuple[Sequence[Any], Any]]) -> dict[Any, Any]:
    """A state from DCP's paths and the values at them."""
    tree = _Level()
    for (*parents, last), value in leaves:
        level = tree
        for parent in parents:
            level = level.setdefault(parent, _Level())
        level[last] = value
    return {key: _with_lists(child) for key, child in tree.items()}


def _with_lists(tree: Any) -> Any:
    """In DCP's paths, only positions in lists are numbers. A gap was an empty dict."""
    if type(tree) is not _Level:
        return tree
    if all(type(key) is int for key in tree):
        return [_with_lists(tree.get(at, {})) for at in range(max(tree) + 1)]
    return {key: _with_lists(child) for key, child in tree.items()}
