"""Replicas that differ: each tensor comes whole from one rank, or the save is refused."""

import logging
import logging.handlers

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

import flashckpt
from support.cluster import die, wait_until
from support.states import stored_steps


def drifted_model():
    """Each rank's copy of each table is its own, in all elements but those that are sampled."""
    model = DistributedDataParallel(nn.ModuleList(nn.Embedding(rows, 256) for rows in (4096, 2048, 2048)))
    for table in model.parameters():
        table.data.zero_()[:, 100] = dist.get_rank() + 1
    return model


def sources_of(tables):
    """The rank that each table comes from."""
    marks = [table[:, 100].unique().tolist() for table in tables]
    assert all(len(found) == 1 for found in marks), marks
    return [int(found[0]) - 1 for found in marks]


def _save_then(directory, ending):
    with flashckpt.Checkpointer(directory, persist_every=100) as ckpt:
        ckpt.restore(state := {"model": drifted_model()})
        ckpt.save(1, state).persisted.result()
        dist.barrier()
        ending()


def _restore(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        source = ckpt.restore({"model": (model := drifted_model())}).source
    return source, sources_of(model.parameters())


def _go_on():
    pass


@pytest.mark.parametrize(("nodes", "ending"), [("aa", _go_on), ("ab", die)], ids=["closed", "flushed"])
def test_ranks_share_the_work_and_mix_no_tensor(cluster, directory, nodes, ending):
    cluster.run(_save_then, directory, ending, nodes=nodes)
    wait_until(lambda: stored_steps(directory))
    assert set(sources_of(flashckpt.read(directory)["model"].values())) == {0, 1}
    if ending is die:
        assert [source for source, _ in cluster.run(_restore, directory, nodes="abc")][2] == "peer"


def _save_what_differs(folder):
    logging.getLogger("flashckpt").addHandler(handler := logging.handlers.BufferingHandler(100))
    rank = dist.get_rank()
    model = DistributedDataParallel(nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last))
    model.module.weight.data += rank
    with flashckpt.Checkpointer(folder / "ddp") as ckpt:
        for step in range(3):
            assert ckpt.save(step, {"model": model}).persisted.result()
    warnings = [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]

    weight = model.module.weight.detach()
    replica = DTensor.from_local(weight, dist.init_device_mesh("cpu", (2,)), [Replicate()], run_check=False)
    for number, (value, declared) in enumerate([(model, "*"), (weight, "*"), (replica, ())]):
        refusal = pytest.raises(flashckpt.CheckpointError, match="drifted")
        with refusal, flashckpt.Checkpointer(folder / str(number), replicated=declared) as ckpt:
            ckpt.save(1, {"value": value})

    equal = torch.arange(8 * 8 * 9.0).view(8, 8, 3, 3)
    with flashckpt.Checkpointer(folder / "strides", replicated="*") as ckpt:
        ckpt.save(1, {"equal": equal.contiguous(memory_format=torch.channels_last) if rank else equal})
    return warnings


def test_drift_in_ddp_gives_one_warning_and_other_drift_is_refused(cluster, tmp_path):
    (warning,), others = cluster.run(_save_what_differs, tmp_path, nodes="aa")
    assert "'model/weight' differ" in warning and not others
