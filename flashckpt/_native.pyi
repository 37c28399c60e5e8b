import numpy as np
from numpy.typing import NDArray

KERNEL: str
"""The copy loop chosen for this processor."""

class Copy:
    def __init__(self, table: NDArray[np.int64], /) -> None:
        """Each row is a source address, a destination address and a size in bytes."""
    def run(self, threads: int, /) -> None:
        """Return when every row is copied. Concurrent callers share the work."""

class Reservation:
    def __init__(self, fd: int, address: int, size: int, /) -> None:
        """Of a mapped file, which must stay open and mapped until a `run` has returned."""
    def run(self, threads: int, /) -> int:
        """Allocate and pre-fault it, in huge pages if possible. Returns an errno, or 0. Callers share it."""
    def wait_for(self, size: int, /) -> int:
        """Return as `run` does, once a `run` on another thread has dealt with the first `size` bytes."""
    def cancel(self) -> None:
        """Make every `run` fail soon."""
