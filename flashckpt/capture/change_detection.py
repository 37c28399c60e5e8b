"""Telling in two passes that tensors are as they were, where `Sources` takes six."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from flashckpt.capture.probes import probe
from flashckpt.capture.sources import data_address


class ChangeDetector:
    """Uses `torch.compile`'s check of type, dtype, device, shape, strides and the conj and neg bits."""

    def __init__(self, tensors: Sequence[Tensor], addresses: list[int]) -> None:
        self._addresses = addresses
        firsts: dict[int, int] = {}
        first_of = [firsts.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]
        # That check fails if it is given a tensor twice, as tied weights are.
        self._is_first = [first == position for position, first in enumerate(first_of)]
        self._repeats = [(position, first) for position, first in enumerate(first_of) if first != position]
        self._guards = torch._C._dynamo.guards.TensorGuards(
            *compress(tensors, self._is_first), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def is_unchanged(self, tensors: Sequence[Tensor]) -> bool:
        try:
            return (
                len(tensors) == len(self._addresses)
                and all(tensors[position] is tensors[first] for position, first in self._repeats)
                and self._guards.check(*(compress(tensors, self._is_first) if self._repeats else tensors))
                and list(map(data_address, tensors)) == self._addresses
            )
        except RuntimeError:  # a flawed tensor, which `Sources` will name
            return False


@probe("torch.compile's tensor guards", "save takes longer to check each tensor")
def _notices_changes() -> bool:
    tensor = torch.zeros(2, 2, dtype=torch.complex64, device="cpu")
    detector = ChangeDetector([tensor], [tensor.data_ptr()])
    changed = [tensor.t(), tensor[:1], tensor.conj(), tensor._neg_view(), tensor.view(torch.float64)]
    return detector.is_unchanged([tensor]) and not any(detector.is_unchanged([view]) for view in changed)


def change_detector_for(tensors: Sequence[Tensor], addresses: list[int]) -> ChangeDetector | None:
    return ChangeDetector(tensors, addresses) if _notices_changes() else None
