"""A short cut past `values.encode`, with no Python loop, for an order of samples, a log or the like."""

from collections.abc import Collection
from itertools import chain
from typing import Any

from msgspec import Raw, Struct, msgpack

from flashckpt.format.schema import encode_json

SCALARS = {bool, int, float, str, type(None)}
_FEWEST_ROWS = 16


class _Tuple(Struct, tag_field="type", tag="tuple", gc=False):
    value: tuple[Any, ...]


class _Dict(Struct, tag_field="type", tag="dict", gc=False):
    value: tuple[Any, ...]
    keys: tuple[Any, ...]


def encode_table(values: Collection[Any]) -> Raw | None:
    """The JSON of many scalars, or of many like containers of scalars. None for anything else."""
    if len(values) < _FEWEST_ROWS:
        return None
    cells = rows = values if type(values) is list else list(values)
    if (kinds := set(map(type, rows))) in ({list}, {tuple}, {dict}):
        cells = list(chain.from_iterable(rows))
        if kinds == {tuple}:
            rows = list(map(_Tuple, rows))
        elif kinds == {dict}:
            cells += chain.from_iterable(map(dict.values, rows))
            rows = list(map(_Dict, map(tuple, map(dict.values, rows)), map(tuple, rows)))
        kinds = set(map(type, cells))
    if not kinds <= SCALARS:
        return None
    try:
        if int in kinds:
            msgpack.encode(cells)  # the quickest check that all fit in 64 bits
        text = encode_json(rows)
    except (OverflowError, UnicodeEncodeError):
        return None
    # NaN and the infinities are written as null.
    if float in kinds and text.count(b"null") != (cells.count(None) if type(None) in kinds else 0):
        return None
    return Raw(text)
