"""Copy-on-write guards: a lazy clone keeps a tensor's values for as long as the copy needs them."""

import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import chain

import torch
from torch import Tensor, nn

from flashckpt.capture.fence import known_optimizers
from flashckpt.capture.sources import Sources
from flashckpt.state.optimizers import parameters_of
from flashckpt.state.shards import is_dtensor, local_part
from flashckpt.state.walk import Flat

_MOST_MOVES = 2


def tensors_on(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the Python storage object holds one too


@cache
def lazy_clones_work(device: torch.device) -> bool:
    """These are private parts of torch, so they are tried before they are trusted."""
    try:
        with torch.inference_mode(False):
            tensor = torch.zeros(4, device=device)
            address, alone = tensor.data_ptr(), tensors_on(tensor.untyped_storage()) == 1
            clone = tensor._lazy_clone()
            tensor.data.add_(1)
            return alone and tensor.data_ptr() != address and clone.data_ptr() == address and not clone.any()
    except (AttributeError, RuntimeError):
        return False


def _optimizer_tensors(flat: Flat) -> dict[int, int]:
    """The id of each tensor that an optimizer writes, by its address."""
    owned = {}
    for optimizer in {*known_optimizers, *(optimizer for _, optimizer, _ in flat.optimizers)}:
        states = [
            value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()
        ]
        for value in parameters_of(optimizer) + states:
            if isinstance(value, Tensor):
                with suppress(RuntimeError, ValueError):  # it is sparse or lazy, and so has no storage
                    owned[local_part(value).data_ptr()] = id(local_part(value))
    return owned


class Guardable:
    """The tensors worth guarding: parameters and optimizer state, whose writes follow the fence."""

    def __init__(self, flat: Flat, sources: Sources) -> None:
        self.optimizers_known = len(known_optimizers)
        owned = _optimizer_tensors(flat)
        holders: dict[int, set[int]] = {}
        # FSDP keeps two more references to a parameter's shard, and writes through neither.
        sharded_parameters = {
            local_part(parameter).data_ptr()
            for parameter in chain(flat.sharded.values(), *map(parameters_of, known_optimizers))
            if isinstance(parameter, nn.Parameter) and is_dtensor(parameter)
        }
        for tensor, address in zip(flat.tensors, sources.addresses, strict=True):
            if address in owned or address in sharded_parameters or isinstance(tensor, nn.Parameter):
                holders.setdefault(address, {owned.get(address, id(tensor))}).add(id(tensor))
        self.expected_holders = {
            position: len(holders[address]) + 2 * (address in sharded_parameters)
            for position, address in enumerate(sources.addresses)
            if address in holders
        }
        self.moves: Counter[int] = Counter()
        """How many saves in a row saw each tensor written, or touched by compiled code, under its guard."""


class Guards:
    def __init__(
        self, tensors: list[Tensor], sources: Sources, guardable: Guardable, wanted: Iterable[int]
    ) -> None:
        self.clones: dict[int, Tensor] = {}
        """By position. Each keeps the bytes at its tensor's old address."""
        self._dropping = threading.Lock()
        self._tensors: dict[int, Tensor] = {}
        self._sources = sources
        self._moves = guardable.moves
        with torch.no_grad():
            for position in wanted:
                holders = guardable.expected_holders.get(position)
                if holders and self._moves[position] < _MOST_MOVES:
                    self._guard(tensors[position], position, holders)

    def _guard(self, tensor: Tensor, position: int, holders: int) -> None:
        storage = tensor.untyped_storage()
        other_references = 0 if tensor.requires_grad else tensor._use_count() - 1  # type: ignore[attr-defined]
        if (
            # NumPy views write past a guard. So do DLPack aliases and collectives: they are extra holders.
            storage.resizable()
            and tensors_on(storage) + other_references <= holders
            # A write to a view of a flat buffer would copy the whole buffer.
            and storage.nbytes() <= self._sources.sizes[position] * 9 // 8
        ):
            try:
                self.clones[position] = tensor._lazy_clone()
            except RuntimeError:  # shared or pinned memory
                return
            self._tensors[position] = tensor

    def drop_clones(self) -> None:
        """Any thread may, after the copy."""
        # Freeing a tensor releases the GIL, so an empty dict alone does not mean that the clones are gone.
        with self._dropping:
            self.clones.clear()

    def lift(self) -> None:
        """Make the storages ordinary again. Only the training thread may, and only after the copy."""
        self.drop_clones()
        for position, tensor in self._tensors.items():
            if tensor.data_ptr() != self._sources.addresses[position]:
                self._moves[position] += 1
            elif position in self._moves:
                del self._moves[position]
        self._tensors = {}
