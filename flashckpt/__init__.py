"""PyTorch checkpoints that take a millisecond and survive crashes, evictions and resizes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flashckpt.errors import CheckpointError

if TYPE_CHECKING:
    from flashckpt.checkpointer import Checkpointer as Checkpointer
    from flashckpt.elastic.batches import accumulation_steps as accumulation_steps
    from flashckpt.elastic.sampler import ElasticSampler as ElasticSampler
    from flashckpt.integrations.exporting import export as export
    from flashckpt.integrations.importing import warm_start as warm_start
    from flashckpt.integrations.torchfile import async_save as async_save
    from flashckpt.integrations.torchfile import load as load
    from flashckpt.integrations.torchfile import wait as wait
    from flashckpt.restore.read import read as read
    from flashckpt.restore.session import Restored as Restored
    from flashckpt.saving.handle import SaveHandle as SaveHandle
    from flashckpt.saving.hook import Committed as Committed
    from flashckpt.state.rng import RNG as RNG
    from flashckpt.state.shards import Shard as Shard
    from flashckpt.state.trainable import trainable as trainable
    from flashckpt.storage.pins import pin as pin
    from flashckpt.storage.pins import unpin as unpin

# Imported on first use, so that the saver and the command start without torch.
_HOMES = {
    "Checkpointer": "checkpointer",
    "Committed": "saving.hook",
    "ElasticSampler": "elastic.sampler",
    "RNG": "state.rng",
    "Restored": "restore.session",
    "SaveHandle": "saving.handle",
    "Shard": "state.shards",
    "accumulation_steps": "elastic.batches",
    "async_save": "integrations.torchfile",
    "export": "integrations.exporting",
    "load": "integrations.torchfile",
    "pin": "storage.pins",
    "read": "restore.read",
    "trainable": "state.trainable",
    "unpin": "storage.pins",
    "wait": "integrations.torchfile",
    "warm_start": "integrations.importing",
}

__all__ = ["CheckpointError"]
__all__.extend(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flashckpt' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"flashckpt.{_HOMES[name]}"), name)
    return value
