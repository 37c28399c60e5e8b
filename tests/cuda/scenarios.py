"""Races between training and flashckpt on a simulated GPU. Each asserts that no byte went wrong."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import flashckpt
from flashckpt.capture.cuda.spare import Spare
from flashckpt.threads import in_background
from support.states import assert_same, frozen
from tests.cuda.simulator.tensors import reuse_freed_memory
from tests.cuda.training import (
    assert_holds,
    everything,
    make_state,
    train,
    write_data,
    write_on_another_stream,
)


@contextmanager
def checkpointer(directory, room=None, **options):
    """`room` is the spare GPU memory, if that is to be short."""
    spare_room = Spare.room if room is None else lambda self, wanted: room
    with (
        patch.object(Spare, "room", spare_room),
        flashckpt.Checkpointer(directory, persist_every=1000, **options) as ckpt,
    ):
        yield ckpt


def race(gpu, ckpt, state, write):
    """Save between a queued update and `write`, which gets as far ahead of the copy as CUDA lets it."""
    ckpt.wait()
    expected = frozen(state)
    for tensor in everything(state):
        tensor.neg_()
    torch.cuda.synchronize()
    for tensor in everything(state):
        tensor.neg_()
    del tensor
    with gpu.stalled():
        handle = ckpt.save(1, state, persist=False)
        write(state)
        reuse_freed_memory(gpu)
        for stream in gpu.streams[:2] + [torch.cuda.Stream().simulated for _ in range(4)]:
            gpu.run(gpu.queue(stream))
    assert_holds(ckpt, expected)
    return handle


def staged(gpu, directory):
    with checkpointer(directory) as ckpt:
        assert race(gpu, ckpt, train(make_state()), write_data).deferred_bytes


def watched(gpu, directory):
    with checkpointer(directory, room=0) as ckpt:
        assert race(gpu, ckpt, train(make_state()), train).deferred_bytes


def eager(gpu, directory):
    with checkpointer(directory, capture="eager") as ckpt:
        assert not race(gpu, ckpt, train(make_state()), write_data).deferred_bytes
    assert {route for route, size in gpu.moved.items() if size > 4 << 20} == {("kernel", "device", "shared")}


def old_driver(gpu, directory):
    gpu.missing = {"cuCtxWaitEvent"}
    with checkpointer(directory) as ckpt:
        race(gpu, ckpt, train(make_state()), write_on_another_stream)


def graph_on_another_thread(gpu, directory):
    """The capture begins before the process's first save, and lasts until after it."""
    state, turn = train(make_state()), threading.Barrier(2, timeout=60)
    expected = frozen(state)

    def capture():
        with torch.cuda.stream(torch.cuda.Stream()):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            turn.wait()
            turn.wait()
            graph.capture_end()

    with checkpointer(directory) as ckpt:
        capturing = in_background("graph", capture)
        turn.wait()
        with gpu.stalled():
            handle = ckpt.save(1, state)
            write_data(state)
            gpu.run(gpu.queue(gpu.current_stream()))
        handle.staged.result()
        turn.wait()
        capturing.result()
        assert_holds(ckpt, expected)


def failure_while_queueing(gpu, directory):
    """The kernel that is already queued must not write to a slot that has been given up."""
    state = train(make_state())
    with checkpointer(directory, room=1 << 20) as ckpt:
        ckpt.save(1, state).staged.result()
        gpu.refuses = lambda name, arguments: name == "cuMemcpyDtoHAsync_v2"
        with pytest.raises(flashckpt.CheckpointError, match="cuMemcpyDtoHAsync_v2 failed"):
            ckpt.save(2, state)


def restoring(gpu, directory):
    """An earlier write is still queued, and a later read comes from a stream that waits for nothing."""
    state = {
        "large": torch.rand(1 << 18, device="cuda"),
        "small": list(torch.rand(120, 1 << 14, device="cuda")),
    }
    expected = frozen(state)
    with checkpointer(directory) as ckpt:
        ckpt.save(1, state).staged.result()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch._foreach_zero_([state["large"], *state["small"]])
        assert ckpt.restore(state).source == "memory"
        assert_same(state, expected)
        torch.cuda.synchronize()
        assert_same(state, expected)


SCENARIOS = [staged, watched, eager, old_driver, graph_on_another_thread, failure_while_queueing, restoring]
