"""The kernels and transfers that fill a slot. One program serves any slot and any staging buffer."""

from flashckpt.capture.cuda.driver import Device
from flashckpt.capture.cuda.permutations import Permutations
from flashckpt.capture.cuda.tables import Table, paced, pinned, route
from flashckpt.memory.slot import PIN_CHUNK


class Program:
    """The device reads its tables, so keep it until the copy ends. Destinations are offsets in the slot."""

    def __init__(
        self, device: Device, unwatched: Table, watched: Table, room: int, permutations: Permutations
    ) -> None:
        gather, onward, direct, self.staging_size = route(unwatched, room)
        self.deferred_bytes = int(onward[:, 2].sum() + watched[:, 2].sum())
        self._device = device
        self._permutations = permutations
        self._gather, self._direct = pinned(gather), pinned(direct)
        self._onward, self._watched = paced(onward, PIN_CHUNK), paced(watched, PIN_CHUNK)

    def read_unwatched(self, staging: int, slot: int) -> None:
        """Queue the copies to the staging buffer, and to the slot of what does not fit there."""
        for table, base in ((self._gather, staging), (self._direct, slot)):
            self._device.copy_rows(table.data_ptr(), len(table), (0, base), self._permutations.address())

    def send_watched(self, slot: int) -> None:
        self._device.copy_to_host(self._watched, 0, slot)

    def send_staged(self, staging: int, slot: int) -> None:
        self._device.copy_to_host(self._onward, staging, slot)
