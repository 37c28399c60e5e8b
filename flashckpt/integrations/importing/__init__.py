"""Starting a run from a torch.save file, safetensors or a DCP directory."""

from pathlib import Path
from typing import Any, NamedTuple

from flashckpt.capture.fence import fence
from flashckpt.errors import StateError, UsageError, listed
from flashckpt.integrations.importing.filling import Filling
from flashckpt.integrations.importing.sources import DCP_METADATA, open_source
from flashckpt.integrations.trees import subtree
from flashckpt.saver.outputs import explained
from flashckpt.state.values import holds_live
from flashckpt.storage.store import Directory, canonical_url, is_local


class Imported(NamedTuple):
    missing: list[str]
    """Keys of the state that the source lacks."""
    unexpected: list[str]
    """Keys of the source that the state's modules lack."""


def warm_start(state: Any, source: Directory, *, key: str = "", strict: bool = True) -> Imported:
    """Load another program's checkpoint into `state` in place. Each rank takes its own shards.

    Args:
        state: A module, or a dict as for `Checkpointer.restore`. What else the source holds is left alone.
        source: A torch.save file, a safetensors file or index, a Hugging Face folder or a DCP directory.
        key: The part of the source that stands for `state`, such as "state_dict".
        strict: If False, absent keys are skipped and reported. Shapes must always match; dtypes are cast.
    """
    if not (isinstance(state, dict) or holds_live(state)):
        raise UsageError(f"state must be a module or a dict, not a {type(state).__name__}")
    if not is_local(location := canonical_url(source)):
        raise UsageError(f"warm_start reads local and mounted paths. Download {location} first.")
    path = Path(source).expanduser()  # unresolved, since a model cache's links give its files their names
    filling = Filling(has_text_keys=(path / DCP_METADATA).is_file())
    with explained("import", location):
        filling.match("", state, subtree(open_source(path), key, location))
        problems = filling.mismatched[:]
        for label, names in (
            ("not in the source", filling.missing),
            ("only in the source", filling.unexpected),
        ):
            problems += [f"{label}: {listed(names)}"] * bool(strict and names)
        if problems:
            lines = listed(problems, separator="\n  ")
            raise StateError(f"the state does not match {location}. Nothing was changed.\n  {lines}")
        fence()
        for action in filling.actions:
            action()
    return Imported(filling.missing, filling.unexpected)
