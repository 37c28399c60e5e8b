from typing import Annotated

import typer

from flashckpt.cli._output import AsJson, print_json, say
from flashckpt.cli._storage import DirectoryArgument, open_directory, storage_options
from flashckpt.errors import UsageError
from flashckpt.storage import steps
from flashckpt.storage.retention import pinned_steps


def pin(
    directory: DirectoryArgument,
    step: Annotated[int | None, typer.Argument(metavar="[STEP]", min=0, help="A committed step.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Unpin STEP.")] = False,
    as_json: AsJson = False,
) -> None:
    """Exempt a step from retention, and list the pinned steps."""
    store = open_directory(directory)
    if step is not None:
        (steps.unpin if remove else steps.pin)(directory, step, storage_options=storage_options())
    elif remove:
        raise UsageError("--remove needs the step to unpin")
    pinned = sorted(pinned_steps(store))
    if as_json:
        print_json(pinned)
    else:
        say(f"Pinned: {', '.join(map(str, pinned)) or 'none'}")
