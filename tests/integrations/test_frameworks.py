"""What each framework's users count on, besides resuming."""

import runpy
import signal
from contextlib import ExitStack

import pytest
import torch
from torch.utils.data import DataLoader

import flashckpt
from flashckpt.errors import UsageError
from support.states import assert_same, frozen, make_state, stored_steps, train_step
from tests.integrations.support import counted, saver_paused
from tests.integrations.test_examples import EXAMPLES

pytestmark = pytest.mark.usefixtures("frameworks")


def fit_with_top_k(folder, *, flash, **options):
    import lightning
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    from flashckpt.integrations.lightning import FlashCheckpointIO

    class Scored(runpy.run_path(str(EXAMPLES / "with_lightning.py"))["Regressor"]):
        def on_train_batch_end(self, *_):
            self.log("score", [5.0, 3.0, 4.0, 1.0, 6.0][self.current_epoch])

    def slow_storage(trainer, _):
        """From the second epoch on, saves are still pending when the next is named."""
        if flash and trainer.current_epoch:
            pauses.enter_context(saver_paused(seconds=0.15))

    torch.manual_seed(0)
    checkpoints = ModelCheckpoint(folder, monitor="score", **options)
    trainer = lightning.Trainer(
        plugins=[FlashCheckpointIO()] if flash else None,
        callbacks=[checkpoints, LambdaCallback(on_train_epoch_start=slow_storage)],
        max_epochs=5,
        accelerator="cpu",
        logger=False,
    )
    with ExitStack() as pauses:
        trainer.fit(Scored(width=8), DataLoader(torch.randn(4, 256), batch_size=4))
    best = Scored.load_from_checkpoint(checkpoints.best_model_path)
    files = {path.name: torch.load(path)["state_dict"] for path in folder.iterdir()}
    return files, best.state_dict(), best.hparams.width


def compare_lightning(folder):
    for number, options in enumerate(
        [
            {"save_top_k": 2, "save_last": True},
            {"save_top_k": 3, "filename": "best"},
            {"save_top_k": 1, "save_last": "link"},
        ]
    ):
        theirs = fit_with_top_k(folder / f"theirs{number}", flash=False, **options)
        assert len(theirs[0]) == options["save_top_k"] + ("save_last" in options)
        assert_same(fit_with_top_k(folder / f"ours{number}", flash=True, **options), theirs)


def test_lightning_keeps_the_files_that_its_own_io_would(cluster, tmp_path):
    cluster.run(compare_lightning, tmp_path)


def train_for_the_best(folder, flash, die_in=None):
    from transformers import BertForMaskedLM, EarlyStoppingCallback

    from flashckpt.integrations.transformers import attach

    def train():
        trainer = runpy.run_path(str(EXAMPLES / "with_transformers.py"))["make_trainer"](
            str(folder),
            14,
            gradient_accumulation_steps=3,  # four steps an epoch, the last of them short
            eval_strategy="steps",
            save_strategy="steps",
            eval_steps=2,
            save_steps=2,
            load_best_model_at_end=True,
            greater_is_better=True,  # so that the best is an early one
        )
        trainer.add_callback(patience := EarlyStoppingCallback(early_stopping_patience=99))
        if flash:
            with pytest.raises(UsageError, match="already"):
                attach(attach(trainer, every=1))
        trainer.train()
        trainer.save_model(str(folder / "final"))
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        facts.extend([losses, trainer.state.best_global_step, patience.early_stopping_patience_counter])
        return BertForMaskedLM.from_pretrained(folder / "final")

    facts = []
    return counted(train, die_in)[0], facts


def test_transformers_keeps_its_best_model_and_its_callbacks_across_kills(cluster, tmp_path):
    (expected,) = cluster.run(train_for_the_best, tmp_path / "plain", False)
    assert expected[1][1] < 14
    # It resumes after step 1, after an evaluation at an epoch's end, and after one in mid-epoch.
    for die_in in (2, 4, 3):
        assert cluster.run(train_for_the_best, tmp_path / "flash", True, die_in) == [signal.SIGKILL]
    assert_same(cluster.run(train_for_the_best, tmp_path / "flash", True)[0], expected)


def through_dcp(directory):
    import torch.distributed.checkpoint as dcp

    from flashckpt.integrations.dcp import FlashReader, FlashWriter

    def load(state, step=None, **options):
        dcp.load(state, storage_reader=FlashReader(ckpt, step), **options)
        return state

    state = {**make_state(), "epoch": 3, "names": ["a", "b"], "nothing": {}}
    with flashckpt.Checkpointer(directory) as ckpt:
        with pytest.raises(dcp.CheckpointException, match="no checkpoint"):
            load(make_state())
        saved = {}
        for step, save in enumerate((dcp.save, dcp.async_save), 1):
            train_step(state, seed=step)
            saved[step] = frozen(state)
            result = save(state, storage_writer=FlashWriter(ckpt, step))
            next(state["model"].parameters()).data.add_(1)
            if save is dcp.async_save:
                result.result()
            assert stored_steps(directory) == list(saved)
        for step, expected in saved.items():
            fresh = {**make_state(seed=1), "epoch": 0, "names": [], "nothing": {}}
            assert_same(frozen(load(fresh, step)), expected)
        assert load({"epoch": 0}) == {"epoch": 3}
        with pytest.raises(dcp.CheckpointException, match="no key absent"):
            load({"absent": torch.ones(1)})
        partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
        assert load({"absent": 1, "epoch": 0}, planner=partial) == {"absent": 1, "epoch": 3}
        with pytest.raises(UsageError, match="checkpoint_id"):
            dcp.save(state, checkpoint_id="elsewhere", storage_writer=FlashWriter(ckpt, 9))


@pytest.mark.parametrize("nodes", [None, "ab"])
def test_dcp_saves_and_loads_as_with_its_own_storage(cluster, directory, nodes):
    cluster.run(through_dcp, directory, nodes=nodes)
