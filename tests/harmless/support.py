import threading
from contextlib import contextmanager

import torch

import flashckpt
from flashckpt.capture.capturer import Capture

WIDTH = 768
"""A square weight of this width is large enough to be deferred."""


def make_state(wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(WIDTH, WIDTH, bias=False))
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)}


def weight_of(state):
    return next(state["model"].parameters())


def train_step(state):
    state["optimizer"].zero_grad()
    (loss := state["model"](torch.ones(1, WIDTH)).square().mean()).backward()
    state["optimizer"].step()
    return loss


def stored_weight(directory, step=None):
    return flashckpt.read(directory, step)["model"]["weight"]


@contextmanager
def copy_held_back():
    """The background copy starts when the block ends, so that the block's writes surely come first."""
    gate, complete = threading.Event(), Capture.complete
    Capture.complete = lambda self: (gate.wait(60), complete(self))
    try:
        yield
    finally:
        Capture.complete = complete
        gate.set()
