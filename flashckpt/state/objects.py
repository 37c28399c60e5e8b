"""Instances of the user's and of libraries' classes, as data. A checkpoint holds only the class's name."""

import copyreg
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, Generic

import numpy as np

from flashckpt.state.containers import Unstorable, refill_dict

_ATTRIBUTES, _MIRROR = "__dict__", "__mirror__"
_WRAPPED = (str, bytes, int, float, tuple, list, set)
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C


def qualified_name(code: Any) -> str:
    """Of a class or function. A spawned worker knows the main script as `__mp_main__`."""
    module = str(getattr(code, "__module__", None)).replace("__mp_main__", "__main__")
    return f"{module}:{getattr(code, '__qualname__', code.__name__)}"


def loaded_classes(name: str) -> list[type]:
    """The classes of that name that this process has already defined, the newest last."""
    found, seen, short = [], set(), name.rpartition(":")[2]
    classes: list[type] = [object]
    subclass: type
    for cls in classes:
        for subclass in type.__subclasses__(cls):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                classes.append(subclass)
        if cls.__qualname__ == short and qualified_name(cls) == name:
            found.append(cls)
    return found


def derives_from(cls: type, module: str, name: str) -> bool:
    """Without importing `module`: a class that nobody has imported has no subclasses."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def is_code(cls: type) -> bool:
    return issubclass(cls, (type, FunctionType, BuiltinFunctionType, MethodType, np.ufunc))


def code_name(code: Any) -> str:
    if not isinstance(code, type) and "<" in getattr(code, "__qualname__", ""):
        raise Unstorable("a lambda or a local function", "Use a function of a module, or leave it out.")
    return qualified_name(code)


def join_enum(parts: list[Any], cls: type[Enum]) -> Enum:
    name, value = parts
    return cls[name] if name in cls.__members__ else cls(value)  # a union of flags has no name of its own


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def join_namedtuple(fields: dict[str, Any], cls: Any) -> Any:
    fields = cls._field_defaults | fields
    return tuple.__new__(cls, [fields[name] for name in cls._fields])


def _inherits(cls: type, *methods: str) -> bool:
    return all(getattr(cls, name, None) is getattr(object, name, None) for name in methods)


def _is_written_in_python(cls: type, base: type) -> bool:
    """Whether all that an instance holds beyond `base`'s content is in its attributes."""
    added = set(cls.__mro__) - set(base.__mro__)
    return bool(added) and all(map(_is_python_class, added))


def _is_python_class(cls: type) -> bool:
    is_made_in_c = cls.__flags__ & _IMMUTABLE_TYPE or type(vars(cls).get("__new__")) is BuiltinFunctionType
    return cls is Generic or not is_made_in_c


def has_own_state(cls: type) -> bool:
    """Whether pickle would make an empty instance, and then give it what `__getstate__` returned."""
    return _is_written_in_python(cls, object) and _inherits(
        cls, "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__"
    )


def is_inert(cls: type, base: type = object) -> bool:
    """Whether making an instance, holding it and dropping it run none of the class's code."""
    return _is_written_in_python(cls, base) and not any(
        "__del__" in vars(ancestor) or "__call__" in vars(ancestor) for ancestor in cls.__mro__
    )


def is_record(cls: type) -> bool:
    """A dataclass, or its like from attrs."""
    return is_inert(cls) and (hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__"))


def is_plain_object(cls: type) -> bool:
    return is_inert(cls) and has_own_state(cls) and _inherits(cls, "__getstate__", "__setstate__")


def attributes_of(value: Any) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", ()))
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return attributes


def _set_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    """Past `__setattr__` and properties, as pickle does."""
    for name, attribute in attributes.items():
        if isinstance(getattr(type(value), name, None), MemberDescriptorType):
            object.__setattr__(value, name, attribute)
        else:
            object.__getattribute__(value, "__dict__")[name] = attribute
    return value


def join_object(attributes: dict[str, Any], cls: type) -> Any:
    return _set_attributes(object.__new__(cls), attributes)


def refill_object(live: Any, attributes: dict[str, Any]) -> None:
    getattr(live, "__dict__", {}).clear()
    _set_attributes(live, attributes)


def pydantic_fields(attributes: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in attributes.items() if not name.startswith("__pydantic_")}
    return fields | (attributes.get("__pydantic_extra__") or {})


def pickled_state(value: Any) -> dict[str, Any]:
    try:
        return {"state": value.__reduce_ex__(4)[2]}
    except (TypeError, RuntimeError, NotImplementedError):  # pickle would refuse it too
        raise Unstorable(f"a value of type {qualified_name(type(value))}") from None


def set_pickled_state(value: Any, parts: dict[str, Any]) -> Any:
    if (state := parts["state"]) is not None and hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
    else:
        for attributes in state if isinstance(state, tuple) else [state]:  # `__dict__`, then slots
            _set_attributes(value, attributes or {})
    return value


def _builtin_base(cls: type, bases: tuple[type, ...]) -> Any:
    return next((base for base in bases if issubclass(cls, base) and is_inert(cls, base)), None)


def is_dict_subclass(cls: type) -> bool:
    return bool(_builtin_base(cls, (OrderedDict, dict)))


def split_dict_subclass(mapping: Any) -> dict[Any, Any]:
    """Configuration classes often repeat their items as attributes, or are their own `__dict__`."""
    items, attributes = dict(mapping), attributes_of(mapping)
    own = {name: value for name, value in attributes.items() if name not in items or items[name] is not value}
    if getattr(mapping, "__dict__", None) is mapping:
        items[_MIRROR] = "same"
    elif len(own) < len(attributes):
        items[_MIRROR] = "copy"
    return items | {_ATTRIBUTES: own} if own else items


def dict_items(parts: dict[Any, Any]) -> dict[Any, Any]:
    return {key: child for key, child in parts.items() if key not in (_ATTRIBUTES, _MIRROR)}


def refill_dict_subclass(live: Any, parts: dict[Any, Any]) -> Any:
    items, mirror = dict_items(parts), parts.get(_MIRROR)
    if mirror == "same":
        object.__setattr__(live, "__dict__", live)
    refill_object(live, (items if mirror == "copy" else {}) | parts.get(_ATTRIBUTES, {}))
    refill_dict(live, items)
    return live


def join_dict_subclass(parts: dict[Any, Any], cls: type) -> Any:
    return refill_dict_subclass(dict.__new__(cls), parts)


def is_builtin_subclass(cls: type) -> bool:
    return bool(_builtin_base(cls, _WRAPPED))


def split_builtin_subclass(value: Any) -> dict[str, Any]:
    base = _builtin_base(type(value), _WRAPPED)
    content = base(value) if base in (list, set) else base.__getnewargs__(value)[0]
    return {"value": content, _ATTRIBUTES: attributes_of(value)}


def join_builtin_subclass(parts: dict[str, Any], cls: type) -> Any:
    base = _builtin_base(cls, _WRAPPED)
    return refill_builtin_subclass(base.__new__(cls, parts["value"]), parts)


def refill_builtin_subclass(value: Any, parts: dict[str, Any]) -> Any:
    if base := _builtin_base(type(value), (list, set)):
        base.__init__(value, parts["value"])
    return _set_attributes(value, parts[_ATTRIBUTES])


def omegaconf_content(config: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def refill_omegaconf(config: Any, content: Any) -> None:
    """Writes only what differs, so that nodes keep their flags and declared types."""
    live = omegaconf_content(config)
    with sys.modules["omegaconf"].flag_override(config, ["readonly", "struct"], [False, False]):
        if isinstance(content, dict):
            for key in live.keys() - content.keys():
                del config[key]
            for key in _differing_keys(live, content):
                if isinstance(live.get(key), dict) and isinstance(content[key], dict):
                    refill_omegaconf(config[key], content[key])
                else:
                    config[key] = content[key]
        elif repr(live) != repr(content):
            config[:] = content


def _differing_keys(live: dict[Any, Any], content: dict[Any, Any]) -> Iterator[Any]:
    return (key for key in content if key not in live or repr(live[key]) != repr(content[key]))
