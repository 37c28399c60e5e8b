"""The interface of a copy from one device to a slot. torch copies from devices that have none."""

from typing import Protocol

from torch.optim import Optimizer

HOST = -1
"""What `Tensor.get_device` says of the CPU."""


class Mover(Protocol):
    """Once it is constructed, no write to a tensor can change what reaches the slot."""

    deferred_bytes: int

    def complete(self) -> None:
        """On the background thread, once the slot is ready: return when the bytes are in it."""

    def hurry(self) -> None:
        """On a thread that is waiting for the slot: lend a hand."""

    def fence(self, writer: Optimizer | None) -> bool:
        """Lift the guards on what `writer` writes, or all, waiting if need be. True if none is left."""
