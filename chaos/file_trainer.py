"""The programs that use `async_save`: a job and a reader."""

import os
import signal
import threading
from concurrent.futures import Future
from functools import partial

import flashckpt
from chaos.model import Model
from chaos.reports import Plan, Stamp


def _restore(plan: Plan, model: Model) -> None:
    model.record("ready")
    try:
        saved = flashckpt.load(f"{plan.directory}/last.pt", storage_options=plan.storage_options)
    except FileNotFoundError:
        return model.report_restore("")
    model.module.load_state_dict(saved.pop("model"))
    model.optimizer.load_state_dict(saved.pop("optimizer"))
    model.state.update(saved)
    model.report_restore("a file")


def train(plan: Plan) -> None:
    """Train and save until asked to stop."""
    model, stop = Model(plan, None), threading.Event()

    def on_written(stamp: Stamp, done: Future[None]) -> None:
        if not done.exception():
            model.record("persisted", stamp=stamp)

    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    if plan.storage_options is None:
        os.makedirs(plan.directory, exist_ok=True)
    _restore(plan, model)
    while not stop.is_set():
        stamp = model.train_step()
        model.report_saving()
        state = model.state | {"model": model.module.state_dict(), "optimizer": model.optimizer.state_dict()}
        written = flashckpt.async_save(
            state, f"{plan.directory}/last.pt", storage_options=plan.storage_options
        )
        written.add_done_callback(partial(on_written, stamp))
    flashckpt.wait()


def read(plan: Plan) -> None:
    _restore(plan, Model(plan, None))
