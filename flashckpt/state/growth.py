"""The tensors and dicts whose shapes or keys have changed since the run began.

A restarted script makes them as they were at the start. So a step lists them, and `restore` lets them
take the stored shape, where it would otherwise refuse the step after the crash.
"""

from collections.abc import Mapping

from flashckpt.format.keys import ROOT, child_names
from flashckpt.format.schema import Branch, Outline, TensorEntry
from flashckpt.state.values import DTYPE_NAMES, decode_keys
from flashckpt.state.walk import Flat

GROWN = "%grown"
"""The name of the branch that lists them. No key of a state is spelled like this."""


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
        self._grown.update(outline.branches[GROWN].keys if GROWN in outline.branches else ())

    def listed_in(self, branches: dict[str, Branch], flat: Flat) -> dict[str, Branch]:
        """A state's branches, with the list if there is anything to list."""
        if self._start.branches:
            self._grown.update(self._other_tensors(flat), self._other_keys(branches, flat))
        return branches | {GROWN: Branch("names", sorted(self._grown))} if self._grown else branches

    def _other_tensors(self, flat: Flat) -> list[str]:
        start = self._start
        before = start.tensors | {alias: start.tensors[first] for alias, first in start.aliases.items()}
        before = {name: old for name, old in before.items() if _is_outside_objects(name, flat)}
        now = tensor_entries(flat) if before else {}
        return [
            name
            for name, old in before.items()
            if not ((new := now.get(name)) and (new.dtype, new.shape) == (old.dtype, old.shape))
            and old.kind != "sharded"
        ]

    def _other_keys(self, branches: Mapping[str, Branch], flat: Flat) -> list[str]:
        """Not where an object has come or gone, since `restore` cannot make one."""
        names = []
        for name, old in self._start.branches.items():
            new = branches.get(name)
            if name not in (ROOT, GROWN) and _is_outside_objects(name, flat):
                if new and new.keys == old.keys:
                    continue
                keys = decode_keys(new.keys) if new else []
                changed = set(child_names(name, decode_keys(old.keys))) ^ set(child_names(name, keys))
                if changed and changed.isdisjoint(flat.objects):
                    names.append(name)
        return names


def _is_outside_objects(name: str, flat: Flat) -> bool:
    """Whether it is in no module, optimizer or other object, whose own loading judges its contents."""
    while name and name not in flat.objects:
        name = name.rpartition("/")[0]
    return not name
