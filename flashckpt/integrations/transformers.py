"""Frequent snapshots for a Transformers `Trainer`, and resumption from the newest: `attach(trainer)`."""

import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from flashckpt.arguments import checked_count
from flashckpt.checkpointer import Checkpointer
from flashckpt.errors import UsageError
from flashckpt.integrations.accelerate import bare, check_supported
from flashckpt.state.rng import RNG
from flashckpt.storage.store import Directory

log = logging.getLogger("flashckpt")

# Accelerate's loader makes each batch while it hands out the one before. So to make the next batch with
# its old random numbers, a resumed loader must hand out the last batch again, and one more to get going.
_REWIND = 2


def attach(
    trainer: Trainer, directory: Directory | None = None, *, every: int = 10, **options: Any
) -> Trainer:
    """Make `trainer.train()` resume from the newest snapshot, and take one every `every` steps.

    `directory` is by default `flashckpt` in the output folder. `options` go to `Checkpointer`; by default
    a snapshot is stored every 500 steps, and two are kept. Only this trainer object is changed.
    """
    every = checked_count("every", every)
    if "train" in vars(trainer):
        raise UsageError("this trainer is already attached, or its train method was replaced")
    check_supported(trainer.accelerator)
    where = directory or os.path.join(trainer.args.output_dir or ".", "flashckpt")
    per_rank = options.pop("per_rank", ())
    own = ["trainer", *([per_rank] if isinstance(per_rank, str) else per_rank)]
    options = {"persist_every": 500, "keep_last": 2, **options, "per_rank": own}
    train = trainer.train

    @wraps(train)
    def train_with_snapshots(
        resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None:  # each trial of a search starts afresh
            return train(resume_from_checkpoint, trial, *args, **kwargs)
        with Checkpointer(where, **options) as checkpointer:
            run = _Run(trainer, checkpointer, every)
            return run.train(lambda resume: train(resume, None, *args, **kwargs), resume_from_checkpoint)

    vars(trainer)["train"] = train_with_snapshots
    return trainer


class _Run:
    """One call of `train`. It saves just before a step's batches are fetched, when the last step is done."""

    def __init__(self, trainer: Trainer, checkpointer: Checkpointer, every: int) -> None:
        self._trainer = trainer
        self._checkpointer = checkpointer
        self._every = every
        self._last_saved: int | None = None
        self._resume_step: int | None = None
        self._restored: dict[str, Any] = {}
        self._is_new = False
        self._rewound = 0
        self._rng_at_last_fetch = RNG().state_dict()

    def train(self, train: Callable[[Any], Any], given: Any) -> Any:
        trainer = self._trainer
        overrides: dict[str, Any] = {"get_batch_samples": partial(self._fetch, trainer.get_batch_samples)}
        with tempfile.TemporaryDirectory() as folder:
            if (progress := self._progress(given)) is not None:
                # Trainer finds its own place in the data from this file, and skips whatever else is absent.
                Path(folder, TRAINER_STATE_NAME).write_text(progress, encoding="utf-8")
                given = folder
                overrides["_load_from_checkpoint"] = overrides["_load_rng_state"] = lambda *_: None
                overrides["_load_optimizer_and_scheduler"] = self._restore
                overrides["get_resumed_dataloader"] = partial(self._skip, trainer.get_resumed_dataloader)
            vars(trainer).update(overrides)
            try:
                return train(given)
            finally:
                for name in overrides:
                    delattr(trainer, name)

    def _progress(self, given: Any) -> str | None:
        """The newest snapshot's `TrainerState`, unless a checkpoint that the caller names is further on."""
        if not (stored := self._checkpointer.load(keys="trainer.state")):
            self._is_new = True
            return None
        step = json.loads(progress := stored["trainer"]["state"])["global_step"]
        output = self._trainer.args.output_dir or "."
        named = os.path.isdir(output) and get_last_checkpoint(output) if given is True else given
        if named and TrainerState.load_from_json(os.path.join(named, TRAINER_STATE_NAME)).global_step > step:
            return None
        if named and given is not True:
            log.warning("resuming from the snapshot of step %d, since %s is no further on", step, named)
        self._resume_step = self._last_saved = step
        return str(progress)

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        callbacks = [one for one in trainer.callback_handler.callbacks if isinstance(one, ExportableState)]
        state = {
            "model": trainer.model_wrapped,
            "optimizer": bare(trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "trainer": {
                "state": json.dumps(vars(trainer.state)),
                "callbacks": [
                    (type(one).__name__, json.dumps(one.state()["attributes"])) for one in callbacks
                ],
                "rng": RNG().state_dict(),
                "rng_at_last_fetch": self._rng_at_last_fetch,
            },
        }
        return state | ({"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler else {})

    def _restore(self, _folder: str) -> None:
        state = self._state()
        self._checkpointer.restore(state, step=self._resume_step)
        self._restored = state["trainer"]
        log.info("the trainer resumes after step %s", self._resume_step)

    def _skip(self, skip: Callable[[Any, int], Any], loader: Any, batches: int) -> Any:
        self._rewound = min(batches, _REWIND)
        return skip(loader, batches - self._rewound)

    def _fetch(self, fetch: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        step = self._trainer.state.global_step
        if self._resume_step is not None:
            self._resume(batches)
        if self._last_saved is None:
            if self._is_new:  # this reserves the memory, and refuses a state that could not be saved
                self._checkpointer.restore(self._state())
            self._last_saved = step
        if step % self._every == 0 and step > self._last_saved:
            self._checkpointer.save(step, self._state())
            self._last_saved = step
        return fetch(self._noting_rng(batches) if (step + 1) % self._every == 0 else batches, *args, **kwargs)

    def _resume(self, batches: Iterator[Any]) -> None:
        self._resume_step = None
        for _ in range(self._rewound):
            RNG().load_state_dict(self._restored["rng_at_last_fetch"])
            next(batches, None)
        RNG().load_state_dict(self._restored["rng"])
        stored = list(self._restored["callbacks"])
        for callback in self._trainer.callback_handler.callbacks:
            if found := next((one for one in stored if one[0] == type(callback).__name__), None):
                stored.remove(found)
                vars(callback).update(json.loads(found[1]))

    def _noting_rng(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            before = RNG().state_dict()
            try:
                batch = next(batches)
            except StopIteration:
                return
            self._rng_at_last_fetch = before
            yield batch
