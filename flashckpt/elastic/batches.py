"""Cutting a global batch of fixed size among any number of ranks."""

from typing import NamedTuple

from flashckpt.arguments import checked_count


class Share(NamedTuple):
    """One forward pass of one rank: places `start` to `stop` of a global batch."""

    start: int
    stop: int
    weight: float


def accumulation_steps(global_batch_size: int, max_batch_size: int, num_replicas: int) -> int:
    """The fewest forward passes, of at most `max_batch_size` on each replica, that cover a global batch."""
    at_once = checked_count("max_batch_size", max_batch_size) * checked_count("num_replicas", num_replicas)
    return -(-checked_count("global_batch_size", global_batch_size) // at_once)


def shares(size: int, max_batch_size: int, rank: int, world: int) -> list[Share]:
    """All ranks make the same number of passes, as DDP and FSDP need, so a share can be empty."""
    count = accumulation_steps(size, max_batch_size, world) * world
    least, larger = divmod(size, count)
    bounds = [
        (turn * least + min(turn, larger), least + (turn < larger)) for turn in range(rank, count, world)
    ]
    return [Share(start, start + length, length * world / size) for start, length in bounds]
