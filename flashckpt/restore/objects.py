"""Giving stored objects their classes back, and refilling the live ones.

A checkpoint only names a class. It is taken from the live state, or from those that this process has
already defined if making one runs none of its code. Nothing is imported.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Raw, json
from torch import Tensor

from flashckpt.errors import DamagedError
from flashckpt.restore.build import Builder, resolved_parts, when_ready
from flashckpt.restore.targets import Targets
from flashckpt.restore.view import ABSENT, View
from flashckpt.state.containers import Type, Unstorable
from flashckpt.state.objects import loaded_classes, qualified_name
from flashckpt.state.types import BY_CLASS, BY_NAME, CODE, type_of, type_of_class
from flashckpt.state.values import (
    SCALARS,
    Code,
    NotPlain,
    children_of,
    code_of,
    decode,
    decode_keys,
    descendants,
    encode,
    joined,
)


class _Unavailable(Exception):
    """A stored object cannot be made here."""


def is_refillable(entry: Type, live: Any) -> bool:
    """An object that is hashed by its content, as a frozen dataclass is, must not change."""
    if entry.class_from and entry.form == "mapping" and type(live).__hash__ not in (None, object.__hash__):
        return False
    return entry.refill is not None


class ObjectBuilder(Builder):
    def __init__(self, view: View, state: Any, targets: Targets | None, *, strict: bool) -> None:
        super().__init__(view, targets)
        self.strict = strict
        self.missing: list[str] = []
        self.mismatched: list[str] = []
        self.actions: list[Callable[[], object]] = []
        """What changes the live state, once the targets are filled."""
        self.live_values = [state]
        """Where to look for functions and classes: the state, and its objects' state dicts."""
        self._classes: dict[tuple[str, str], Any] = {}
        self._refilled: dict[int, tuple[Any, Any]] = {}
        """By id: a live container, and the parts that it will get."""

    def _keys(self, name: str, encoded: list[Any]) -> list[Any]:
        try:
            return decode_keys(encoded, self._new)
        except _Unavailable as error:
            self.mismatched.append(f"{name}: {error}")
            return decode_keys(encoded)

    def _value(self, name: str, encoded: Any, live: Any, refill: bool) -> Any:
        if type(encoded) in SCALARS:
            return encoded
        return self._attempt(name, live, partial(self._decode, encoded, live, refill))

    def _join(self, name: str, entry: Type, parts: Any, extra: Any, live: Any, refill: bool) -> Any:
        return self._attempt(name, live, partial(self._assemble, entry, parts, extra, live, refill))

    def _attempt(self, name: str, live: Any, make: Callable[[], Any]) -> Any:
        actions = len(self.actions)
        try:
            return make()
        except _Unavailable as error:
            del self.actions[actions:]
            if self.strict or live is ABSENT:
                self.mismatched.append(f"{name}: {error}")
            else:
                self.missing.append(name)
            return live

    def _decode(self, encoded: Any, live: Any, refill: bool) -> Any:
        """A plain value, beside its live counterpart."""
        if type(encoded) is Raw:
            encoded = json.decode(encoded)
        if live is ABSENT or type(live) in SCALARS or type(encoded) in SCALARS:
            return decode(encoded, self._new)
        encoded = {"type": "list", "value": encoded} if type(encoded) is list else encoded
        entry, stored = BY_NAME[encoded["type"]], encoded["value"]
        if type(stored) is Raw:
            stored = json.decode(stored)
        lives, inner = children_of(live), refill and not entry.reads_tensors
        parts: Any
        if entry.form == "mapping":
            children = zip(decode_keys(encoded["keys"], self._new), stored, strict=True)
            parts = {key: self._decode(child, lives.get(key, ABSENT), inner) for key, child in children}
        elif entry.form == "sequence" and not all(map(_is_builtin, lives.values())):
            parts = [self._decode(child, lives.get(at, ABSENT), inner) for at, child in enumerate(stored)]
        else:  # the rows of a long list are replaced, which is much faster
            parts = decode(stored, self._new)
        return self._assemble(entry, parts, encoded.get("extra"), live, refill, holds_tensors=False)

    def _new(self, entry: Type, parts: Any, extra: Any, live: Any = ABSENT) -> Any:
        if entry.class_from and isinstance(extra, str):
            extra = self._find(entry, extra, live)
        try:
            return joined(entry, parts, extra)
        except Exception as error:
            if not entry.plain:  # nothing but the stored value decides whether it can be made
                raise DamagedError(f"a stored {entry.name} is malformed: {error!r}") from error
            raise _Unavailable(f"the stored {entry.name} cannot be made here: {error!r}") from error

    def _assemble(
        self, entry: Type, parts: Any, extra: Any, live: Any, refill: bool, *, holds_tensors: bool = True
    ) -> Any:
        """The live value, if it can become the stored one. Otherwise a new value."""
        extra = decode(extra, self._new)
        is_alike = live is not ABSENT and type_of(live) is entry
        if entry.class_from:
            extra = self._find(entry, extra, live if is_alike else ABSENT)
            is_alike = is_alike and code_of(entry, live) is extra
        if entry.form == "value":
            new = self._new(entry, parts, extra)  # also when refilling, to find a flaw before any change
        elif is_alike:
            lives = children_of(live)
            if entry.form == "mapping" and (entry.has_fields or (refill and not self.strict)):
                parts = lives | parts
            if (isinstance(live, Tensor) or (refill and not is_refillable(entry, live))) and self._are_same(
                parts, lives if entry.form == "mapping" else list(lives.values())
            ):
                return live
        if is_alike and refill and self.refill(entry, live, parts):
            return live
        if entry.form == "value":
            return new
        # `join` may copy from a child, which must be refilled by then.
        children = parts.values() if entry.form == "mapping" else parts
        is_late = (entry.reads_tensors and holds_tensors) or (
            refill and not self._refilled.keys().isdisjoint(map(id, children))
        )
        return when_ready(lambda ready: self._new(entry, ready, extra), parts, is_late=is_late)

    def refill(self, entry: Type, live: Any, parts: Any) -> bool:
        """False if it is immutable, or if it is also under another name, where it gets other parts."""
        if not (is_refillable(entry, live) and (put := entry.refill)):
            return False
        if id(live) in self._refilled:
            return self._are_same(parts, self._refilled[id(live)][1])
        self._refilled[id(live)] = (live, parts)
        self.actions.append(lambda: put(live, parts if entry.form == "value" else resolved_parts(parts)))
        return True

    def _are_same(self, one: Any, other: Any) -> bool:
        if one is other:
            return True
        if type(one) is not type(other) or id(one) in self._refilled or id(other) in self._refilled:
            return False
        if type(one) is dict:
            return one.keys() == other.keys() and all(self._are_same(one[key], other[key]) for key in one)
        if type(one) in (list, tuple):
            return len(one) == len(other) and all(map(self._are_same, one, other))
        try:
            return repr(encode(one)) == repr(encode(other))
        except (NotPlain, Unstorable):
            return False

    def _find(self, entry: Type, name: str, live: Any) -> Any:
        """The class or function of that name. If it has been renamed or moved, the live value's class."""
        if live is not ABSENT and qualified_name(code_of(entry, live)) == name:
            return code_of(entry, live)
        if (key := (entry.name, name)) not in self._classes:
            self._classes[key] = self._search(entry, name)
        if self._classes[key] is not None:
            return self._classes[key]
        if live is not ABSENT and entry is not CODE:
            return type(live)
        remedy = "Import it" if entry.class_from == "process" else "Put it in the state"
        raise _Unavailable(
            f"the checkpoint has {name}, and flashckpt imports no code. {remedy} before restore."
        )

    def _search(self, entry: Type, name: str) -> Any:
        code: Code = {}
        for value in descendants(self.live_values):
            if entry.class_from == "state":
                with suppress(NotPlain, Unstorable):
                    encode(value, code=code)  # which also looks into keys and sets
            elif type_of(value) is entry:
                code[qualified_name(type(value))] = type(value)
        found = (
            [code[name]] if name in code else loaded_classes(name) if entry.class_from == "process" else []
        )
        return next((cls for cls in reversed(found) if entry is CODE or type_of_class(cls) is entry), None)


def _is_builtin(value: Any) -> bool:
    entry = BY_CLASS.get(type(value))
    return type(value) in SCALARS or bool(entry and not entry.plain)
