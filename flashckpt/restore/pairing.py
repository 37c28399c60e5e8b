"""Finding each live parameter among those of a stored optimizer, whatever their order."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from flashckpt.format.keys import child_name
from flashckpt.state.modules import without_wrappers
from flashckpt.state.optimizers import PARAMETERS, ParameterNames

if TYPE_CHECKING:
    from flashckpt.restore.match import Match


class Pairing:
    """By name; then by where else the state holds the tensor; then by shape; and last by position.

    `members` has the stored keys of each group, and `known` also those of other ranks' optimizers.
    """

    def __init__(
        self,
        match: "Match",
        name: str,
        optimizer: Optimizer,
        names: ParameterNames,
        members: list[list[Any]],
        known: set[Any],
    ) -> None:
        naming = names.naming_of(optimizer)
        self.keys: dict[int, Any] = naming.keys
        """The stored key by each parameter's id, if it has one."""
        self.groups = list(range(len(members)))
        """The number of the stored group for each live one."""
        if not naming.unnamed and naming.members == list(map(tuple, members)):
            return
        self._match, self._name, self._live_keys = match, name, naming.keys
        self._found = {at: key for at, key in naming.keys.items() if type(key) is str and key in known}
        self._taken = set(self._found.values())
        groups = [group["params"] for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group]
        bare = {without_wrappers(key): key for key in known if type(key) is str}
        for parameter in self._unpaired(parameters):
            spellings = names.spellings(parameter)
            self._take(
                parameter,
                [key for key in spellings if key in known] + [bare[k] for k in spellings if k in bare],
            )
        self._by_given_name(optimizer, members)
        if match.view.branch(child_name(name, PARAMETERS)):
            self._by_tensor(groups, members)
        for group, keys in zip(groups, members, strict=True):
            self._by_position(self._unpaired(group), [key for key in keys if key not in self._taken])
        self.keys = self._found
        self._follow_groups(groups, members)

    def _unpaired(self, parameters: list[Tensor]) -> list[Tensor]:
        return [parameter for parameter in parameters if id(parameter) not in self._found]

    def _take(self, parameter: Tensor, candidates: list[Any]) -> None:
        for key in candidates:
            if key not in self._taken:
                self._found[id(parameter)] = key
                return self._taken.add(key)

    def _by_given_name(self, optimizer: Optimizer, members: list[list[Any]]) -> None:
        """An optimizer that was made from pairs of a name and a parameter keeps the names in its groups."""
        match = self._match
        stored: dict[str, Any] = {}
        for number, keys in enumerate(members):
            name = child_name(child_name(child_name(self._name, "param_groups"), number), "param_names")
            if match.view.has_value(name):
                stored |= dict(zip(match.build(name), keys, strict=False))
        for group in optimizer.param_groups:
            for given, parameter in zip(group.get("param_names", ()), group["params"], strict=False):
                if given in stored and id(parameter) not in self._found:
                    self._take(parameter, [stored[given]])

    def _by_tensor(self, groups: list[list[Tensor]], members: list[list[Any]]) -> None:
        match, parent = self._match, child_name(self._name, PARAMETERS)
        by_source: dict[str | None, list[Any]] = {}
        by_shape: dict[tuple[int, tuple[int, ...]], list[Any]] = {}
        for number, keys in enumerate(members):
            for key in keys:
                if type(key) is int and (stored := match.view.describe(child_name(parent, key))):
                    by_source.setdefault(stored.name, []).append(key)
                    for scope in (number, -1):
                        by_shape.setdefault((scope, stored.entry.shape), []).append(key)
        for group in groups:
            for parameter in self._unpaired(group):
                self._take(parameter, by_source.get(match.source_of(parameter), []))
        for is_own_group in (True, False):
            for number, group in enumerate(groups):
                for parameter in self._unpaired(group):
                    if self._is_unnamed(parameter) and not nn.parameter.is_lazy(parameter):
                        scope = number if is_own_group else -1
                        self._take(parameter, by_shape.get((scope, tuple(parameter.shape)), []))

    def _is_unnamed(self, parameter: Tensor) -> bool:
        return type(self._live_keys[id(parameter)]) is int

    def _by_position(self, parameters: list[Tensor], keys: list[Any]) -> None:
        """Only where one side has no name, or where another program chose the names."""
        numbered = [key for key in keys if type(key) is int]
        unnamed = list(filter(self._is_unnamed, parameters))
        is_one_sided = self._match.is_foreign or numbered == keys or len(unnamed) == len(parameters)
        if not (is_one_sided and len(parameters) == len(keys)):
            parameters, keys = unnamed, numbered
        if len(parameters) == len(keys):
            for parameter, key in zip(parameters, keys, strict=True):
                self._take(parameter, [key])

    def _follow_groups(self, groups: list[list[Tensor]], members: list[list[Any]]) -> None:
        """If the groups have only changed places, their settings go with them."""
        numbers = {frozenset(keys): number for number, keys in enumerate(members)}
        found = [numbers.get(frozenset(self.keys.get(id(p)) for p in group), -1) for group in groups]
        if sorted(found) == self.groups:
            self.groups = found
