"""Without a private part of torch, saves are still exact, and one warning says why they are slower."""

import logging.handlers

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import flashckpt
from tests.harmless.support import copy_held_back, make_state, stored_weight, weight_of

BREAKAGES = {
    "copy-on-write clones": lambda: setattr(torch.Tensor, "_lazy_clone", torch.Tensor.detach),
    "reference counts": lambda: setattr(torch.Tensor, "_use_count", lambda tensor: 1),
    "DDP's reducer": lambda: delattr(torch.distributed.Reducer, "_push_all_rebuilt_params"),
    "tensor guards": lambda: delattr(torch._C._dynamo.guards, "TensorGuards"),
}


def _save_without(part, directory):
    state = make_state(DistributedDataParallel)
    logging.getLogger("flashckpt").addHandler(handler := logging.handlers.BufferingHandler(100))
    BREAKAGES[part]()
    with flashckpt.Checkpointer(directory, persist_every=100) as ckpt:
        for step in range(3):
            with copy_held_back():
                weight_of(state).data.fill_(step)
                ckpt.save(step, state)
                weight_of(state).data.fill_(-1) if step == 2 else None
            ckpt.wait()
    assert (stored_weight(directory) == 2).all()
    return [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("part", BREAKAGES)
def test_a_failed_probe_gives_one_warning(cluster, directory, part):
    [(warning,)] = cluster.run(_save_without, part, directory, nodes="a")
    assert part in warning
