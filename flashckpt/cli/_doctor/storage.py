"""Writing, reading and deleting files of the doctor's own in the directory."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from flashckpt.cli._doctor.mounts import file_system_type
from flashckpt.cli._doctor.report import NodeReport
from flashckpt.errors import DamagedError, StorageError
from flashckpt.format.checksums import content_id
from flashckpt.memory.mapping import map_memory
from flashckpt.storage.store import Store, is_local
from flashckpt.threads import each

_FILES = 4
_FILE_SIZE = 16 << 20
_MEASURE_SECONDS = 2
_MOST_ROUNDS = 5
_SPOT_WARNING_SECONDS = 30
_VANISHING = {"tmpfs": "memory", "ramfs": "memory", "overlay": "the container's own file system"}


@contextmanager
def probe_files(store: Store, count: int) -> Iterator[list[str]]:
    paths = [f"flashckpt-doctor-{secrets.token_hex(8)}" for _ in range(count)]
    try:
        yield paths
    except BaseException:
        with suppress(StorageError):
            store.delete(paths)
        raise
    store.delete(paths)


def _speed_at_once(work: Callable[[str], None], paths: list[str]) -> float:
    started = time.perf_counter()
    each(work, paths, len(paths))
    return len(paths) * _FILE_SIZE / (time.perf_counter() - started)


def _check_place(report: NodeReport, store: Store) -> None:
    if is_local(store.url) and not os.path.exists(store.url):
        store.create()
        report.add("storage", "warning", f"{store.url} did not exist, and was made", "Is it mounted?")
    store.create()
    if is_local(store.url) and (place := _VANISHING.get(file_system_type(store.url) or "")):
        fix = "Use a disk, a NAS or a bucket."
        report.add("storage", "warning", f"{store.url} is in {place}, and will be lost with it", fix)


def _round_trip(store: Store, data: memoryview) -> tuple[float, float, bool]:
    """The speeds of writing and of reading, and whether a listing showed the files."""
    copies: list[memoryview] = []

    def read(path: str) -> None:
        buffer = map_memory(_FILE_SIZE)
        copies.append(buffer[: store.read_into(path, 0, buffer)])

    with probe_files(store, _FILES) as paths:
        write_speed = _speed_at_once(lambda path: store.write(path, data), paths)
        read_speed = _speed_at_once(read, paths)
        if {content_id(copy) for copy in copies} != {content_id(data)}:
            raise DamagedError(f"{store.url} gave back other bytes than were written. Do not use it.")
        return write_speed, read_speed, set(paths) <= set(store.names())


def check_storage(report: NodeReport, store: Store, state_size: int | None) -> None:
    _check_place(report, store)
    data = map_memory(_FILE_SIZE)
    data[:] = os.urandom(_FILE_SIZE)
    # On fast storage one round is too short to tell a slow node from an unlucky one.
    deadline, rounds = time.monotonic() + _MEASURE_SECONDS, [_round_trip(store, data)]
    while time.monotonic() < deadline and len(rounds) < _MOST_ROUNDS:
        rounds.append(_round_trip(store, data))
    write_speeds, read_speeds, listings = zip(*rounds, strict=True)
    report.speeds["storage write"] = speed = max(write_speeds)
    report.speeds["storage read"] = max(read_speeds)
    if not all(listings):
        fix = "Turn off the mount's caching of listings."
        report.add("storage", "warning", f"listings of {store.url} miss new files", fix)
    report.add("storage", "ok", f"{store.url} can be written, read, listed and deleted from")
    if state_size and state_size / speed > _SPOT_WARNING_SECONDS:
        report.add(
            "storage",
            "warning",
            f"this node alone would take about {state_size / speed:.0f} s to store its state",
            "Allow a longer grace period than that. On spot machines, keep persist_every small.",
        )
