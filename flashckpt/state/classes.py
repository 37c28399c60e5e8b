"""Finding a class by its stored name, where making and holding an instance runs none of its code."""

from collections import namedtuple
from enum import Flag
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

_IN_C = (
    BuiltinFunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
    type(vars(namedtuple("Any", "field"))["field"]),
)
_TRUSTED = ("abc.", "attr.", "enum.", "typing.", "pydantic.", "omegaconf.", "torch.torch_version.")
# A fresh optimizer of torchao's holds no instance of its state's classes, so there is never a live one.
_TRUSTED_TENSORS = ("torchao.optim.", "torchao.prototype.low_bit_optim.")

# What Python or flashckpt uses on any value, on a key, and on a class.
_OF_VALUES = ("__getattribute__", "__class__", "__dict__", "__del__", "_fields", "_field_defaults", "keys")
_OF_KEYS = ("__hash__", "__eq__", "__ne__")
_OF_CLASSES = ("__getattribute__", "__getattr__", "__setattr__", "__hash__", "__eq__", "__members__")
_OF_FLAGS = ("__setattr__", "_missing_", "_iter_member_", "_iter_member_by_value_", "_numeric_repr_")

_name_of, _mro_of, _vars_of = (vars(type)[name].__get__ for name in ("__qualname__", "__mro__", "__dict__"))


def qualified_name(code: Any) -> str:
    """Of a class or function. A spawned worker knows the main script as `__mp_main__`."""
    module = str(getattr(code, "__module__", None)).replace("__mp_main__", "__main__")
    return f"{module}:{getattr(code, '__qualname__', code.__name__)}"


def class_attribute(cls: type, name: str) -> Any:
    """Or None. Unlike `getattr`, it runs no descriptor and no code of the metaclass."""
    for ancestor in _mro_of(cls):
        if name in (attributes := _vars_of(ancestor)):
            return attributes[name]
    return None


def loaded_classes(name: str) -> list[type]:
    """The passive classes of that name that this process has already defined, the newest last."""
    found, seen, short = [], set(), name.rpartition(":")[2]
    classes: list[type] = [object]
    subclass: type
    for cls in classes:
        for subclass in type.__subclasses__(cls):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                classes.append(subclass)
        if _name_of(cls) == short and not _has_active_metaclass(cls) and qualified_name(cls) == name:
            found.append(cls)
    return list(filter(is_passive, found))


@lru_cache(maxsize=1024)
def is_passive(cls: type) -> bool:
    """Whether a restore may make an instance though the live state has none."""
    module = f"{cls.__module__}."
    if class_attribute(cls, "__torch_dispatch__"):
        return module.startswith(_TRUSTED_TENSORS)
    if any(ancestor.__module__.startswith("omegaconf.") for ancestor in cls.__mro__):
        return module.startswith(_TRUSTED)  # they are made by their constructors
    if class_attribute(cls, "state_dict") and class_attribute(cls, "load_state_dict"):
        return False
    hooks = [*_OF_VALUES, "state_dict", "load_state_dict"]
    if issubclass(cls, dict) or type(class_attribute(cls, "keys")) is FunctionType:
        hooks.remove("keys")
    else:  # `is_stateful` asks the instance
        hooks.append("__getattr__")
    if (hash_method := class_attribute(cls, "__hash__")) is not None:
        hooks += _OF_KEYS
        if _is_generated(hash_method):  # it reads the fields
            hooks += [
                "__getattr__",
                *(name for a in cls.__mro__ for name in vars(a).get("__annotations__", ())),
            ]
    if issubclass(cls, Flag):
        if class_attribute(cls, "_member_type_") not in (object, int):
            return False
        hooks += _OF_FLAGS
    return not (_has_active_metaclass(cls) or _has_code(cls, hooks))


def _has_active_metaclass(cls: type) -> bool:
    return _has_code(type(cls), _OF_CLASSES)


def _has_code(cls: type, names: Any) -> bool:
    return any(_is_own_code(class_attribute(cls, name)) for name in names)


def _is_own_code(attribute: Any) -> bool:
    if type(attribute) in (classmethod, staticmethod, property):
        return _is_own_code(attribute.fget if type(attribute) is property else attribute.__func__)
    if type(attribute) is FunctionType:
        return not (f"{attribute.__module__}.".startswith(_TRUSTED) or _is_generated(attribute))
    kind = type(attribute)
    return kind not in _IN_C and bool(class_attribute(kind, "__get__") or class_attribute(kind, "__call__"))


def _is_generated(method: Any) -> bool:
    """By dataclasses or attrs."""
    if type(method) is not FunctionType:
        return False
    code = method.__code__
    return code.co_filename.startswith("<attrs generated") or (
        code.co_filename == "<string>" and code.co_name in ("__hash__", "__eq__")
    )
