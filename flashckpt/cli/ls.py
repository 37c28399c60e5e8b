import time
from functools import partial

import msgspec

from flashckpt.cli._output import AsJson, print_json, print_table
from flashckpt.cli._storage import DirectoryArgument, open_directory
from flashckpt.errors import DamagedError, sized
from flashckpt.format.files import StepFile
from flashckpt.storage import catalog
from flashckpt.storage.store import Store
from flashckpt.threads import each


class Listed(msgspec.Struct):
    step: int
    flushed: bool
    """Whether it was a memory-only save that a saver rescued."""
    time: float | None = None
    bytes: int | None = None
    ranks: int | None = None
    metrics: dict[str, float | None] = {}
    error: str | None = None


def _describe(store: Store, commit: StepFile) -> Listed | None:
    flushed = commit.role == "flush-manifest"
    try:
        manifest = catalog.read_manifest(store, commit)
    except DamagedError as error:
        # A running job's retention may have deleted it since the listing.
        return Listed(commit.step, flushed, error=str(error)) if store.exists(commit.path) else None
    snapshot, size = manifest.snapshot, sum(stored.part.size for stored in manifest.files)
    return Listed(commit.step, flushed, snapshot.time, size, snapshot.world, snapshot.metrics)


def _row(listed: Listed) -> list[object]:
    notes = [f"{name}={value:.6g}" for name, value in listed.metrics.items() if value is not None]
    notes += ["flushed"] * listed.flushed
    return [
        listed.step,
        listed.time and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(listed.time)),
        listed.bytes and sized(listed.bytes),
        listed.ranks,
        listed.error or " ".join(notes),
    ]


def ls(directory: DirectoryArgument, as_json: AsJson = False) -> None:
    """List the stored steps, oldest first.

    The last one is the one that a restore takes from storage.
    """
    store = open_directory(directory)
    commits = catalog.current_commits(catalog.all_files(store))
    steps = [listed for listed in each(partial(_describe, store), commits, store.readers) if listed]
    if as_json:
        print_json(steps)
    else:
        print_table(["STEP", "SAVED", "SIZE", "RANKS", "NOTES"], map(_row, steps))
