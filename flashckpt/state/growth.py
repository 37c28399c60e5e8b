"""What has changed in a state since the run began: shapes, keys and classes.

A restarted script makes the state as it was at the start. So a step lists the changes, and `restore` repeats
them, where it would otherwise refuse the step after the crash. Some only the script can repeat, and the
first `save` that holds one warns of it.
"""

import logging
from collections.abc import Mapping

from flashckpt.errors import listed
from flashckpt.format.keys import ROOT, child_name, child_names
from flashckpt.format.schema import Branch, Outline, TensorEntry
from flashckpt.state.modules import ModuleView, overrides
from flashckpt.state.values import DTYPE_NAMES, decode_keys
from flashckpt.state.walk import Flat

GROWN = "%grown"
"""The name of the branch that lists them. No key of a state is spelled like this."""
_KEY, _CLASS, _SCRIPT = "%key ", "%class ", "%script "

log = logging.getLogger("flashckpt")


class Changes(set[str]):
    """Those that a step lists."""

    def __init__(self, outline: Outline) -> None:
        super().__init__(outline.branches[GROWN].keys if GROWN in outline.branches else ())

    def has_grown(self, name: str) -> bool:
        return name in self

    def came_or_went(self, name: str) -> bool:
        return _KEY + name in self

    def is_new_class(self, name: str) -> bool:
        return _CLASS + name in self

    def is_left_to_script(self, name: str) -> bool:
        return _SCRIPT + name in self


def tensor_entries(flat: Flat) -> dict[str, TensorEntry]:
    """Each tensor's dtype and local shape."""
    return {
        name: TensorEntry(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), "rank", is_array, [])
        for tensor, (name, _, is_array) in zip(flat.tensors, flat.tensor_names(), strict=True)
    }


class Growth:
    def __init__(self) -> None:
        self._start = Outline({}, {}, {})
        self._grown: set[str] = set()

    def begin(self, outline: Outline) -> None:
        """`outline` is of the state that `restore` has left."""
        self._start = outline
        self._grown |= Changes(outline)

    def listed_in(self, branches: dict[str, Branch], flat: Flat) -> dict[str, Branch]:
        """A state's branches, with the list if there is anything to list."""
        self._grown.update(_CLASS + name for name in flat.classes - flat.views.first_classes)
        if self._start.branches:
            top_keys = _changed_children(ROOT, self._start.branches[ROOT], branches[ROOT])
            changed = self._other_tensors(flat) + self._other_keys(branches, flat) + top_keys
            fixed = _made_by_script(flat) if changed else set()
            self._leave_to_script([name for name in changed if name in fixed] + self._regrouped(branches))
            self._leave_to_script(_other_objects(flat))
            free = {name for name in changed if _SCRIPT + name not in self._grown}
            self._grown.update(name for name in free if _is_outside_objects(name, flat))
            self._grown.update(_KEY + name for name in free.intersection(top_keys))
        return branches | {GROWN: Branch("names", sorted(self._grown))} if self._grown else branches

    def _leave_to_script(self, names: list[str]) -> None:
        if new := [name for name in names if _SCRIPT + name not in self._grown]:
            self._grown.update(_SCRIPT + name for name in new)
            log.warning(
                "the run has added, removed or reshaped %s, which restore cannot repeat. "
                "To resume from here on, the script must make the same change before restore.",
                listed(new),
            )

    def _other_tensors(self, flat: Flat) -> list[str]:
        start = self._start
        before = start.tensors | {alias: start.tensors[first] for alias, first in start.aliases.items()}
        now = tensor_entries(flat) if before else {}
        return [
            name
            for name, old in before.items()
            if not ((new := now.get(name)) and (new.dtype, new.shape) == (old.dtype, old.shape))
            and old.kind != "sharded"
        ]

    def _other_keys(self, branches: Mapping[str, Branch], flat: Flat) -> list[str]:
        """The containers whose keys differ. Where objects have come, those objects instead."""
        names = []
        for name, old in self._start.branches.items():
            is_free = name not in (ROOT, GROWN) and _is_outside_objects(name, flat)
            if is_free and (changed := _changed_children(name, old, branches.get(name))):
                names += [child for child in changed if child in flat.objects] or [name]
        return names

    def _regrouped(self, branches: Mapping[str, Branch]) -> list[str]:
        """The optimizers' lists of parameter groups whose lengths differ."""
        start = self._start.branches
        names = [child_name(name, "param_groups") for name, old in start.items() if old.type == "optimizer"]
        return [
            name
            for name in names
            if name in branches and name in start and branches[name].keys != start[name].keys
        ]


def _changed_children(name: str, old: Branch, new: Branch | None) -> list[str]:
    if new and new.keys == old.keys:
        return []
    keys = decode_keys(new.keys) if new else []
    return sorted(set(child_names(name, decode_keys(old.keys))) ^ set(child_names(name, keys)))


def _other_objects(flat: Flat) -> list[str]:
    """The outermost objects, and the entries of modules, that have come or gone."""
    names = flat.registered_names() ^ flat.views.first_objects
    parents = {name: name.rpartition("/")[0] for name in sorted(names)}
    return [
        name
        for name, parent in parents.items()
        if parent not in names and (parent in flat.modules or _is_outside_objects(parent, flat))
    ]


def _has_own_loading(view: ModuleView) -> bool:
    return not view.is_plain or any(
        module._load_state_dict_pre_hooks or overrides(module, "_load_from_state_dict", "load_state_dict")
        for module, *_ in view.members
    )


def _made_by_script(flat: Flat) -> set[str]:
    """Parameters, buffers, shards and objects, and new top-level keys that hold any, or new code."""
    names = set(flat.objects)
    rigid = {name for name, view in flat.modules.items() if not _has_own_loading(view)}
    for position, (tensor, (name, node, _)) in enumerate(zip(flat.tensors, flat.tensor_names(), strict=True)):
        is_fixed = position in flat.sharded or (tensor.requires_grad and tensor.is_leaf)
        if node.name in rigid or (is_fixed and _is_outside_objects(name, flat)):
            names.add(name)
    tops = {name.partition("/")[0] for name in names | flat.with_new_code}
    return names | (tops - set(child_names(ROOT, flat.views.first_keys)))


def _is_outside_objects(name: str, flat: Flat) -> bool:
    """Whether it is in no module, optimizer or other object, whose own loading judges its contents."""
    while name and name not in flat.objects:
        name = name.rpartition("/")[0]
    return not name
