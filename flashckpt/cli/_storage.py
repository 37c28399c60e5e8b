"""Opening the directory that a command is given."""

import os
from typing import Annotated, Any

import msgspec
import typer

from flashckpt.errors import StorageError, UsageError
from flashckpt.format.files import StepFile
from flashckpt.storage.steps import listed_commits, open_existing
from flashckpt.storage.store import Store

DirectoryArgument = Annotated[str, typer.Argument(metavar="DIR", help="A checkpoint directory: path or URL.")]
StepOption = Annotated[int | None, typer.Option(min=0, help="This step instead of the newest.")]


def storage_options() -> dict[str, Any]:
    """From the environment, because every user can read a command line."""
    try:
        return msgspec.json.decode(os.environb.get(b"FLASHCKPT_STORAGE_OPTIONS") or b"{}", type=dict)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise UsageError(f"FLASHCKPT_STORAGE_OPTIONS must be a JSON object: {error}") from None


def open_directory(directory: str) -> Store:
    return open_existing(directory, storage_options())


def chosen_commits(store: Store, step: int | None = None) -> list[StepFile]:
    """The commit of `step`, or of every step. Never empty, and the last is the one that a restore takes."""
    listed = sorted(listed_commits(store), key=lambda pair: not pair[1])  # the abandoned first
    commits = [commit for commit, _ in listed]
    if not (chosen := [commit for commit in commits if step in (None, commit.step)]):
        raise StorageError(f"{store.url} has no {'checkpoint' if step is None else f'step {step}'}")
    return chosen
