"""The containers that a state may be made of: taking them apart, and building them again."""

from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any

MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "defaultdict": defaultdict,
}
NAMESPACES: dict[str, Any] = {"Namespace": Namespace, "SimpleNamespace": SimpleNamespace}
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque}
TYPE_NAMES = {kind: name for name, kind in (MAPPINGS | NAMESPACES | SEQUENCES).items()}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set, tuple, Counter, deque)}


class Unstorable(Exception):
    """A value could not be loaded back. `keys` leads to it from where the search began."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.keys: list[Any] = []
        self.position = 0
        """Among its siblings, of the value that the search last left."""


def items_of(container: Any) -> dict[Any, Any]:
    """A container's children by key. For mappings and namespaces, writing to it writes to the container."""
    if isinstance(container, dict):
        return container
    return dict(enumerate(container)) if isinstance(container, list | tuple | deque) else vars(container)


def extra_of(container: Any) -> Any:
    """What a container holds besides its children."""
    kind = type(container)
    if kind is OrderedDict:
        metadata = getattr(container, "_metadata", None)
        return metadata and metadata.copy()
    if kind is defaultdict and (factory := container.default_factory):
        if factory not in _FACTORIES.values():
            raise Unstorable(f"a defaultdict of {factory!r}")
        return factory.__name__
    return container.maxlen if kind is deque else None


def rebuild(type_name: str, items: dict[Any, Any], extra: Any) -> Any:
    if type_name in NAMESPACES:
        namespace = NAMESPACES[type_name]()
        vars(namespace).update(items)
        return namespace
    if type_name == "deque":
        return deque(items.values(), extra)
    if type_name in SEQUENCES:
        return SEQUENCES[type_name](items.values())
    if type_name == "defaultdict":
        return defaultdict(_FACTORIES.get(extra), items)
    mapping = MAPPINGS[type_name](items)
    if type_name == "OrderedDict" and extra is not None:
        mapping._metadata = extra
    return mapping


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)
