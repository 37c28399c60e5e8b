"""What `gc` may take of dead jobs' memory. No saver need be running, so it looks at storage itself."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from flashckpt.errors import CheckpointError
from flashckpt.memory.folder import SUPERSEDED, Entry, LaunchFolder
from flashckpt.memory.lifecycle import Action, Obstacle, State, Worth, judge
from flashckpt.memory.reclaim import Leftover, leftovers
from flashckpt.storage import catalog
from flashckpt.storage.backends import open_store
from flashckpt.storage.history import History
from flashckpt.storage.store import Store, is_local


class Finding(NamedTuple):
    leftover: Leftover
    reason: str | None
    """Why it can go, if it can."""


def busy_launches(root: Path, url: str) -> set[str]:
    """The launches on this node that may yet commit something."""
    return {
        folder.launch
        for folder in LaunchFolder.saving_to(root, url)
        if not folder.is_dead() or any(verdict.action is Action.STORE for _, verdict in folder.verdicts())
    }


def examine(folder: LaunchFolder, store: Store | None, min_age: float) -> Iterator[Finding]:
    """Only `store` is contacted, unless the folder's directory is local."""
    found = leftovers([folder])
    entries = _as_storage_has_them(folder, store, [one.entry for one in found if one.entry])
    judged = zip(entries, judge(entries, live=False), strict=True)
    verdicts = {entry.attempt: (entry, verdict) for entry, verdict in judged}
    for one in found:
        if not one.entry:
            yield Finding(one, "spare")
            continue
        entry, verdict = verdicts[one.entry.attempt]
        # An unmounted directory looks deleted, and a slow node lost.
        is_old = folder.published_at(entry) <= time.time() - min_age
        may_go = verdict.worth <= Worth.QUICK_RESTART or (is_old and verdict.worth < Worth.NEEDED)
        yield Finding(one, _reason(entry) if may_go else None)


def _as_storage_has_them(folder: LaunchFolder, store: Store | None, entries: list[Entry]) -> list[Entry]:
    """Newest first, with the marks that a flush would give them."""
    entries = sorted(entries, key=lambda entry: entry.attempt, reverse=True)
    home = folder.destination()
    if (
        home
        and home.url
        and home.marker
        and (store := store or (open_store(home.url) if is_local(home.url) else None))
    ):
        with suppress(CheckpointError):
            if not store.exists(home.marker.path):
                return [_marked(entry, Obstacle.MISSING) for entry in entries]
            history = History.of(store)
            newest = catalog.stored_steps(catalog.recent_files(store, history), history).live[-1:]
            return [
                _marked(
                    entry,
                    State.ABANDONED if history.passes_over(entry.attempt, entry.step) else None,
                    SUPERSEDED if newest and newest[0].attempt >= entry.attempt else None,
                    Obstacle.INCOMPLETE if entry.obstacle is Obstacle.INCOMPLETE else None,
                )
                for entry in entries
            ]
    return entries


def _marked(entry: Entry, *marks: str | None) -> Entry:
    """In place of its obstacles."""
    kept = {mark: details for mark, details in entry.marks.items() if mark not in set(Obstacle)}
    return replace(entry, marks=kept | {mark: [] for mark in marks if mark})


def _reason(entry: Entry) -> str:
    if entry.state not in (State.COPIED, State.AGREED):
        return entry.state
    if entry.obstacle is Obstacle.MISSING:
        return "directory deleted"
    return "incomplete" if entry.obstacle is Obstacle.INCOMPLETE else "superseded"
