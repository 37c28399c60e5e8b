"""Pins: empty files that exempt steps from retention."""

from typing import Any

from flashckpt.arguments import checked_step
from flashckpt.errors import CheckpointError
from flashckpt.format.files import parse_step_folder, step_folder
from flashckpt.storage import catalog
from flashckpt.storage.backends import open_store
from flashckpt.storage.store import Directory, Store

PIN_FOLDER = "flashckpt-pins"


def _pin_path(step: int) -> str:
    return f"{PIN_FOLDER}/{step_folder(step)}"


def pinned_steps(store: Store) -> set[int]:
    return {step for name in store.names(PIN_FOLDER) if (step := parse_step_folder(name)) is not None}


def is_pinned(store: Store, step: int) -> bool:
    """A direct look-up, which a mount's cached listing cannot mislead."""
    return store.exists(_pin_path(step))


def pin(directory: Directory, step: int, *, storage_options: dict[str, Any] | None = None) -> None:
    """Keep a committed step, whatever `keep_last` says, until it is unpinned. Any one process calls this."""
    step = checked_step(step)
    store, path = open_store(directory, storage_options), _pin_path(step)

    def is_committed() -> bool:
        return bool(catalog.commits(catalog.step_files(store, step)))

    if is_committed():
        if not store.exists(path):
            store.write(path, memoryview(b""))
        if is_committed():  # retention may have been deleting it
            return
        store.delete([path])
    raise CheckpointError(
        f"{store.url} has no committed step {step} to pin. `flashckpt ls` lists the steps it has."
    )


def unpin(directory: Directory, step: int, *, storage_options: dict[str, Any] | None = None) -> None:
    """Leave a step to retention again, from the next commit on."""
    store = open_store(directory, storage_options)
    store.delete([_pin_path(checked_step(step))])
    store.remove_if_empty(PIN_FOLDER)
