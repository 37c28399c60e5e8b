"""A trainer's sign of life, which the saver watches."""

import logging

from flashckpt.memory.launch import LaunchFolder
from flashckpt.memory.locks import FileLock
from flashckpt.memory.root import make_private, write_atomically

log = logging.getLogger("flashckpt")


class Lease:
    """The trainer counts as alive until this is given up, or its process ends."""

    def __init__(self, folder: LaunchFolder, rank: int, settings: bytes) -> None:
        self._folder = folder
        self._path = folder.path / f"{rank}.lease"
        self._settings = settings
        self._lock = self._take()

    def _take(self) -> FileLock:
        make_private(self._folder.path.parent)
        make_private(self._folder.path)
        # Locked before it gets its name, or the saver could take the trainer for dead.
        unnamed = self._path.with_suffix(".joining")
        lock = FileLock(unnamed, create=True)
        lock.acquire(wait=True)
        unnamed.replace(self._path)
        write_atomically(self._folder.settings_path, self._settings)
        return lock

    def renew_if_removed(self) -> None:
        """systemd's RemoveIPC, or a cleaning script, can empty /dev/shm under a live job."""
        if self._lock.is_deleted():
            log.warning("%s was deleted; making it again", self._folder.path)
            with self._lock:  # held until there is a new one, or the saver would clear the folder again
                self._lock = self._take()

    def give_up(self, *, cleanly: bool) -> None:
        """Unless `cleanly`, the saver takes the trainer for dead, and flushes."""
        if cleanly:
            self._path.unlink(missing_ok=True)
        self._lock.close()
