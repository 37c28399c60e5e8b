"""Plain values as JSON. Decoding builds only the types listed here, so it runs no one's code."""

import base64
import datetime
import io
import math
from collections import deque
from collections.abc import Callable, Collection
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from msgspec import Raw, json

from flashckpt.errors import sized
from flashckpt.format.dtypes import DTYPES
from flashckpt.format.manifest import LARGEST_MANIFEST
from flashckpt.state.containers import (
    SEQUENCES,
    TYPE_NAMES,
    Unstorable,
    extra_of,
    is_stateful,
    items_of,
    rebuild,
)
from flashckpt.state.tables import SCALARS, encode_table

DEEPEST = 64
_LARGEST_BYTES = LARGEST_MANIFEST * 3 // 4  # base64 adds a third
TORCH_DTYPES = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_NUMPY_AS_TENSOR = {np.dtype(name) for name in DTYPES if name in np.sctypeDict and "float8" not in name}


class NotPlain(Exception):
    """The value holds a tensor or an object."""


def is_tensor_like_array(value: Any) -> bool:
    """Arrays of other types, such as dates and strings, are plain values."""
    return type(value) is np.ndarray and value.dtype in _NUMPY_AS_TENSOR


def holds_live(value: Any, depth: int = 0) -> bool:
    """Whether a value has tensors or objects in it. If not, a restore replaces it as a whole."""
    if type(value) not in TYPE_NAMES:
        if isinstance(value, torch.Tensor) or is_stateful(value):
            return True
        if not isinstance(value, dict):
            return False
    children = value if isinstance(value, list | tuple | deque) else items_of(value).values()
    if depth == DEEPEST or SCALARS.issuperset(map(type, children)):
        return False
    return any(holds_live(child, depth + 1) for child in children)


def _save_bytes(data: bytes | bytearray) -> bytes:
    if len(data) > _LARGEST_BYTES:
        raise Unstorable(f"{sized(len(data))} of plain bytes (over {sized(_LARGEST_BYTES)}, use a tensor)")
    return bytes(data)


def _load_bytes(data: str | bytes) -> bytes:
    """Bytes become base64 only when the JSON is written, which is outside `save`."""
    return base64.b64decode(data) if isinstance(data, str) else data


def _save_array(array: Any) -> bytes:
    if array.dtype.hasobject:
        raise Unstorable("a NumPy array of objects")
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return _save_bytes(buffer.getvalue())


def _load_array(data: str | bytes) -> Any:
    return np.load(io.BytesIO(_load_bytes(data)), allow_pickle=False)


def _save_moment(moment: datetime.datetime | datetime.time) -> str:
    if not isinstance(moment.tzinfo, datetime.timezone | None):
        raise Unstorable("a time in a named time zone")
    return moment.isoformat()


def _save_dtype(dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        raise Unstorable(str(dtype))
    return DTYPE_NAMES[dtype]


def _bounds(span: range | slice) -> list[Any]:
    return [encode(span.start), encode(span.stop), encode(span.step)]


_CODECS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: ("int", hex, lambda text: int(text, 16)),
    float: ("float", repr, float),
    str: ("str", lambda text: list(map(ord, text)), lambda points: "".join(map(chr, points))),
    complex: ("complex", repr, complex),
    bytes: ("bytes", _save_bytes, _load_bytes),
    bytearray: ("bytearray", _save_bytes, lambda data: bytearray(_load_bytes(data))),
    set: ("set", lambda items: sorted(map(encode, items), key=repr), lambda items: set(decode(items))),
    frozenset: ("frozenset", lambda items: encode(set(items)), lambda items: frozenset(decode(items))),
    range: ("range", _bounds, lambda bounds: range(*decode(bounds))),
    slice: ("slice", _bounds, lambda bounds: slice(*decode(bounds))),
    Decimal: ("Decimal", str, Decimal),
    Fraction: ("Fraction", lambda x: encode(x.as_integer_ratio()), lambda pair: Fraction(*decode(pair))),
    UUID: ("UUID", str, UUID),
    PosixPath: ("Path", lambda path: encode(str(path)), lambda text: PosixPath(decode(text))),
    PurePosixPath: ("PurePath", lambda path: encode(str(path)), lambda text: PurePosixPath(decode(text))),
    datetime.date: ("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: ("time", _save_moment, datetime.time.fromisoformat),
    datetime.datetime: ("datetime", _save_moment, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "timedelta",
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda t: datetime.timedelta(*t),
    ),
    torch.Size: ("torch.Size", list, torch.Size),
    torch.device: ("torch.device", str, torch.device),
    torch.dtype: ("torch.dtype", _save_dtype, TORCH_DTYPES.__getitem__),
    np.ndarray: ("numpy.ndarray", _save_array, _load_array),
    np.generic: (
        "numpy.scalar",
        lambda scalar: _save_array(np.asarray(scalar)),
        lambda text: _load_array(text)[()],
    ),
    np.dtype: (
        "numpy.dtype",
        lambda dtype: _save_array(np.empty(0, dtype)),
        lambda text: _load_array(text).dtype,
    ),
}
_DECODERS = {name: load for name, _, load in _CODECS.values()}


def _is_json(value: Any) -> bool:
    kind = type(value)
    if kind is float:
        return math.isfinite(value)
    if kind is int:
        return -(2**63) <= value < 2**63
    if kind is str:
        return value.isascii() or value.encode(errors="ignore").decode() == value
    return value is None or kind is bool


def _encode_all(values: Collection[Any], depth: int = 0) -> Any:
    if depth <= DEEPEST and (table := encode_table(values)):
        return table
    encoded: list[Any] = []
    try:
        for value in values:
            encoded.append(encode(value, depth))
    except Unstorable as error:
        error.position = len(encoded)
        raise
    return encoded


def encode(value: Any, depth: int = 0) -> Any:
    """A deep copy of `value` that JSON can hold."""
    if _is_json(value):
        return value
    kind = type(value)
    if kind in TYPE_NAMES:
        return _encode_container(value, depth)
    if isinstance(value, torch.Tensor) or is_tensor_like_array(value) or is_stateful(value):
        raise NotPlain
    kind = next((base for base in (np.generic, np.dtype) if isinstance(value, base)), kind)
    if kind not in _CODECS:
        raise Unstorable(f"a value of type {kind.__module__}.{kind.__qualname__}")
    name, save, _ = _CODECS[kind]
    return {"type": name, "value": save(value)}


def _encode_container(container: Any, depth: int) -> Any:
    if depth > DEEPEST:
        raise Unstorable(f"a container that holds itself, or is nested more than {DEEPEST} deep")
    name = TYPE_NAMES[type(container)]
    children = container if name in SEQUENCES else items_of(container).values()
    try:
        encoded = _encode_all(children, depth + 1)
    except Unstorable as error:
        error.keys.insert(0, list(items_of(container))[error.position])
        raise
    if name == "list":
        return encoded
    result = {"type": name, "value": encoded}
    if name not in SEQUENCES:
        result["keys"] = encode_keys(items_of(container))
    if (extra := extra_of(container)) is not None:
        result["extra"] = encode(extra, depth + 1)
    return result


def encode_keys(keys: Collection[Any]) -> Any:
    try:
        return _encode_all(keys)
    except NotPlain:
        raise Unstorable("a dict with tensors or objects as keys") from None


def decode(encoded: Any) -> Any:
    if type(encoded) is Raw:
        encoded = json.decode(encoded)
    if type(encoded) is list:
        return encoded[:] if SCALARS.issuperset(map(type, encoded)) else list(map(decode, encoded))
    if type(encoded) is not dict:
        return encoded
    if encoded["type"] in _DECODERS:
        return _DECODERS[encoded["type"]](encoded["value"])
    children = decode(encoded["value"])
    if encoded["type"] == "tuple":
        return tuple(children)
    keys = decode(encoded["keys"]) if "keys" in encoded else range(len(children))
    items = dict(zip(keys, children, strict=True))
    return (
        items if encoded["type"] == "dict" else rebuild(encoded["type"], items, decode(encoded.get("extra")))
    )
