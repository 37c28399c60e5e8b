from typing import Annotated

import typer

from flashckpt.cli._output import AsJson, print_json, say
from flashckpt.cli._storage import DirectoryArgument, open_directory
from flashckpt.errors import listed
from flashckpt.storage.steps import listed_commits, roll_back


def rollback(
    directory: DirectoryArgument,
    step: Annotated[int, typer.Argument(metavar="STEP", min=0, help="A stored step, abandoned or not.")],
    as_json: AsJson = False,
) -> None:
    """Make STEP the one that the next restore gives, on any node and whatever memory holds.

    A job that is still running fails at its next commit. This deletes nothing, but retention will take
    the abandoned steps first: pin any that you want to keep.
    """
    roll_back(store := open_directory(directory), step)
    abandoned = [commit.step for commit, is_abandoned in listed_commits(store) if is_abandoned]
    if as_json:
        print_json({"step": step, "abandoned": abandoned})
    else:
        say(f"The next restore gives step {step}. Abandoned: {listed(abandoned) or 'none'}")
