"""A `CheckpointIO` plugin for Lightning: `Trainer(plugins=[FlashCheckpointIO()])`."""

import os
import sys
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from flashckpt.integrations import torchfile
from flashckpt.pipeline.pending_files import finish_for_dead
from flashckpt.storage.store import Directory, StorageOptions, canonical_url, is_local


class FlashCheckpointIO(TorchCheckpointIO):
    """Writes Lightning's ordinary checkpoint files through the saver. `storage_options` are for fsspec."""

    def __init__(self, storage_options: StorageOptions = None) -> None:
        super().__init__()
        self.storage_options = storage_options
        # Lightning looks for ckpt_path="last" by itself, so a killed run's files must be there by then.
        finish_for_dead(None, storage_options)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Directory, storage_options: Any = None
    ) -> None:
        if is_local(location := canonical_url(path)):
            os.makedirs(os.path.dirname(location), exist_ok=True)
        _show_pending_files_to_caller()
        torchfile.async_save(checkpoint, path, storage_options=storage_options or self.storage_options)

    def load_checkpoint(
        self, path: Directory, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        return torchfile.load(
            path, map_location, weights_only=weights_only, storage_options=self.storage_options
        )

    def remove_checkpoint(self, path: Directory) -> None:
        if os.path.isdir(path):  # a sharded strategy wrote it, without this plugin
            super().remove_checkpoint(os.fspath(path))
        else:
            torchfile.remove(path, self.storage_options)

    def teardown(self) -> None:
        torchfile.close()


def _show_pending_files_to_caller() -> None:
    """`ModelCheckpoint` numbers a name that is taken, but asks the disk, and so would reuse a pending one.

    Lightning gives a plugin no way to its callbacks, other than the stack.
    """
    frame: Any = sys._getframe()
    while frame and not isinstance(trainer := _caller(frame), Trainer):
        frame = frame.f_back
    for callback in trainer.checkpoint_callbacks if frame else ():
        if isinstance(callback, ModelCheckpoint):
            vars(callback).setdefault("file_exists", partial(_file_exists, callback))


def _caller(frame: Any) -> Any:
    return frame.f_locals.get("self") if frame.f_code.co_name == "save_checkpoint" else None


def _file_exists(callback: ModelCheckpoint, filepath: str, trainer: Trainer) -> bool:
    if (answer := torchfile.will_exist(filepath)) is None:
        return type(callback).file_exists(callback, filepath, trainer)
    return trainer.strategy.reduce_boolean_decision(answer, all=False)
