from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from flashckpt.cli._leftovers import busy_launches, examine
from flashckpt.cli._output import AsJson, print_json, print_table, say
from flashckpt.cli._storage import open_directory
from flashckpt.errors import CheckpointError, UsageError, sized
from flashckpt.memory.folder import LaunchFolder
from flashckpt.memory.reclaim import leftovers, remove_if_empty
from flashckpt.memory.root import memory_root
from flashckpt.saver.contact import request
from flashckpt.saver.protocol import Forget
from flashckpt.storage.garbage import Garbage
from flashckpt.storage.store import Store, canonical_url


class Removed(msgspec.Struct):
    where: str
    what: str
    bytes: int
    reason: str


class Report(msgspec.Struct):
    dry_run: bool
    removed: list[Removed] = []
    spare_bytes: int = 0
    """Of slots that held no snapshot."""
    unstored: list[str] = []
    too_young: int = 0


def _clean_memory(report: Report, folder: LaunchFolder, store: Store | None, min_age: float) -> None:
    for leftover, reason in examine(folder, store, min_age):
        label, size = leftover.label, leftover.size
        if not reason:
            report.unstored.append(label)
        elif report.dry_run or leftover.free():
            if leftover.entry:
                report.removed.append(Removed("memory", label, size, reason))
            else:
                report.spare_bytes += size


def _discard(report: Report, root: Path, folder: LaunchFolder) -> None:
    for leftover in leftovers([folder]):
        report.removed.append(Removed("memory", leftover.label, leftover.size, "discarded"))
        if not report.dry_run:
            leftover.free(force=True)
    if not report.dry_run and folder.is_dead():
        with suppress(CheckpointError):  # the saver has found it empty, and removed it
            request(root, Forget(folder.path.name))


def _clean_storage(report: Report, root: Path, store: Store, min_age: float) -> None:
    garbage = Garbage(store, min_age, busy_launches(root, store.url))
    report.removed += [Removed("storage", item.file.path, item.size, item.reason) for item in garbage.items]
    report.too_young = garbage.too_young
    if not report.dry_run:
        garbage.delete()


def _show(report: Report) -> None:
    if report.removed:
        rows = [(one.where, sized(one.bytes), one.reason, one.what) for one in report.removed]
        print_table(["WHERE", "SIZE", "WHY", "WHAT"], rows)
    total = report.spare_bytes + sum(one.bytes for one in report.removed)
    say(f"{'Would free' if report.dry_run else 'Freed'} {sized(total)}.")
    for snapshot in report.unstored:
        say(
            f"Kept {snapshot} in memory: it may not be stored. Restart its job to store it, or see --discard."
        )
    if report.too_young:
        say(f"Kept {report.too_young} files that a running job may need. See --min-age.")


def gc(
    directory: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="Without it, only this node's memory is cleaned.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
    min_age: Annotated[
        float,
        typer.Option(metavar="HOURS", help="Leave younger work alone. 0 is safe only while no job uses DIR."),
    ] = 24,
    discard: Annotated[
        bool,
        typer.Option("--discard", help="Free dead jobs' memory even if it is not stored, and only that."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove what dead attempts and dead jobs left in storage and in this node's memory.

    Committed steps, snapshots that are not stored yet, and other programs' files stay.
    """
    if not min_age >= 0:
        raise UsageError(f"--min-age must be zero or more hours, not {min_age}")
    root, seconds, report = memory_root(), min_age * 3600, Report(dry_run)
    store = None if directory is None or discard else open_directory(directory)
    folders = (
        LaunchFolder.all(root)
        if directory is None
        else LaunchFolder.saving_to(root, canonical_url(directory))
    )
    for folder in folders:
        _discard(report, root, folder) if discard else _clean_memory(report, folder, store, seconds)
        if not dry_run:
            remove_if_empty(folder)
    if store:
        _clean_storage(report, root, store, seconds)
    print_json(report) if as_json else _show(report)
