"""A stored state as new CPU values."""

from collections.abc import Callable, Iterable
from typing import Any

from flashckpt.arguments import checked_step
from flashckpt.cluster.channel import Channel
from flashckpt.cluster.topology import Topology
from flashckpt.collector import collector_paused
from flashckpt.errors import CheckpointError, UsageError
from flashckpt.format.keys import Patterns
from flashckpt.format.schema import Snapshot
from flashckpt.restore.select import Selection
from flashckpt.restore.session import B, Filled, Session
from flashckpt.restore.view import View
from flashckpt.state.kinds import Declared
from flashckpt.storage.backends import open_store
from flashckpt.storage.store import Directory, Store

Keys = str | Iterable[str] | None


@collector_paused()
def read(
    directory: Directory,
    step: int | None = None,
    keys: Keys = None,
    *,
    rank: int = 0,
    storage_options: dict[str, Any] | None = None,
) -> dict[Any, Any]:
    """The newest stored state, or that of `step`, with whole tensors on the CPU.

    It needs no process group and no saver, and writes nothing. `keys` are names or patterns such as
    "model" or "model.head.*", and only their bytes are read. Where ranks saved different values under
    one key, those of `rank` are returned.
    """
    store = open_store(directory, storage_options)
    patterns = None if keys is None else Patterns(keys)

    def prepare(snapshot: Snapshot) -> Selection:
        if not 0 <= rank < snapshot.world:
            raise UsageError(f"step {snapshot.step} has no rank {rank}: {snapshot.world} saved it")
        return Selection(View(snapshot, rank, None, Declared()), patterns)

    return read_alone(store, step, prepare).builder.state


def read_alone(store: Store, step: int | None, prepare: Callable[[Snapshot], B]) -> Filled[B]:
    """From storage, with no other rank."""
    session = Session(store, Channel(), Topology(), None, prepare)
    if not (filled := session.run("read", None if step is None else checked_step(step))):
        raise CheckpointError(
            f"there is no checkpoint in {store.url}: it is missing, or has no committed step"
        )
    return filled
