"""Guarantee 1: a checkpoint holds the values as they were when `save` was called."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flashckpt
from flashckpt import _native
from flashckpt.capture.capturer import Capture
from support.states import assert_same, frozen, make_state, train_step

WIDTH = 512


@pytest.fixture
def copy_gate(monkeypatch):
    """Holds the background copy back until it is set, so that writes surely come first."""
    gate, complete = threading.Event(), Capture.complete
    monkeypatch.setattr(Capture, "complete", lambda self: (gate.wait(60), complete(self)))
    return gate


def large_tensors(state):
    moments = [value for values in state["optimizer"].state.values() for value in values.values()]
    return [tensor for tensor in (*state["model"].parameters(), *moments) if tensor.dim() == 2]


WRITES = {
    "step": train_step,
    "data": lambda state: [tensor.data.add_(1) for tensor in large_tensors(state)],
    "rebind": lambda state: [
        setattr(tensor, "data", torch.zeros_like(tensor)) for tensor in large_tensors(state)
    ],
    "foreach": lambda state: torch._foreach_zero_([tensor.detach() for tensor in large_tensors(state)]),
    "numpy": lambda state: [tensor.detach().numpy().fill(7) for tensor in large_tensors(state)],
    "view": lambda state: [tensor.detach()[0].fill_(7) for tensor in large_tensors(state)],
    "load": lambda state: state["model"].load_state_dict(make_state(9, WIDTH)["model"].state_dict()),
    "cast": lambda state: (state["model"].half(), state["optimizer"].state.clear()),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["plain", "fused"])
def test_writes_straight_after_save_do_not_reach_it(directory, copy_gate, write, options):
    state = make_state(0, WIDTH, **options)
    with flashckpt.Checkpointer(directory) as ckpt:
        train_step(state)
        expected = frozen(state)
        handle = ckpt.save(1, state)
        assert handle.deferred_bytes >= sum(tensor.nbytes for tensor in large_tensors(state))
        WRITES[write](state)
        copy_gate.set()
    assert_same(frozen(flashckpt.read(directory)), expected)


@pytest.mark.parametrize("alias", [torch.Tensor.numpy, np.from_dlpack, torch.from_dlpack])
def test_writes_through_an_earlier_alias_do_not_reach_it(directory, copy_gate, alias):
    state = make_state(0, WIDTH)
    with flashckpt.Checkpointer(directory) as ckpt:
        train_step(state)
        aliases = [
            alias(tensor.detach() if tensor.requires_grad else tensor) for tensor in large_tensors(state)
        ]
        expected = frozen(state)
        ckpt.save(1, state)
        for view in aliases:
            view[...] = 7
        copy_gate.set()
    assert all((tensor == 7).all() for tensor in large_tensors(state))
    assert_same(frozen(flashckpt.read(directory)), expected)


def test_channels_last_weights_are_copied_in_the_background_and_exactly(directory, copy_gate):
    model = torch.nn.Conv2d(512, 512, 2).to(memory_format=torch.channels_last)
    expected = frozen({"model": model})
    with flashckpt.Checkpointer(directory) as ckpt:
        assert ckpt.save(1, {"model": model}).deferred_bytes >= model.weight.nbytes
        model.weight.data.add_(1)
        copy_gate.set()
        ckpt.restore({"model": model})
        assert_same(frozen({"model": model}), expected)
        address = model.weight.data_ptr()
        ckpt.save(2, {"model": model})
    assert model.weight.data_ptr() == address
    assert_same(frozen(flashckpt.read(directory)), expected)


@pytest.mark.parametrize("view", [torch.Tensor.conj, torch.Tensor._neg_view, torch.Tensor.t])
def test_a_guarded_weight_keeps_its_lazy_sign_and_strides(directory, copy_gate, view):
    weight = torch.nn.Parameter(view(torch.randn(WIDTH, 2 * WIDTH, dtype=torch.complex64)))
    expected = weight.detach().clone()
    with flashckpt.Checkpointer(directory) as ckpt:
        assert ckpt.save(1, {"weight": weight}).deferred_bytes
        weight.data.zero_()
        copy_gate.set()
    assert torch.equal(flashckpt.read(directory)["weight"], expected)


def test_a_wait_with_a_timeout_does_not_join_in_the_copy(directory, copy_gate, monkeypatch):
    helpers = []
    monkeypatch.setattr(Capture, "hurry", lambda self: helpers.append(self))
    with flashckpt.Checkpointer(directory) as ckpt:
        handle = ckpt.save(1, make_state(0, WIDTH))
        for wait in (handle.staged.result, ckpt.wait):
            with pytest.raises(TimeoutError):
                wait(0.01)
        helped = bool(helpers)
        copy_gate.set()
    assert not helped


def test_containers_changed_straight_after_save_do_not_reach_it(directory, copy_gate):
    state = {
        "tensor": torch.zeros(10**6),
        "array": np.zeros(3),
        "nested": {"list": [1, [2]], "dict": {"a": 1}},
    }
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, state)
        state["tensor"] += 1
        state["array"] += 1
        state["nested"]["list"][1].append(3)
        state["nested"]["dict"].clear()
        copy_gate.set()
    expected = {
        "tensor": torch.zeros(10**6),
        "array": np.zeros(3),
        "nested": {"list": [1, [2]], "dict": {"a": 1}},
    }
    assert_same(flashckpt.read(directory), expected)


@pytest.mark.parametrize("form", ["objects", "state dicts", "eager"])
def test_saving_every_step_changes_neither_training_nor_addresses(directory, form):
    unsaved, state = make_state(0, WIDTH), make_state(0, WIDTH)
    addresses = [parameter.data_ptr() for parameter in state["model"].parameters()]
    expected = {}
    with flashckpt.Checkpointer(directory, capture="eager" if form == "eager" else "auto") as ckpt:
        assert ckpt.restore(state) is None
        for step in range(1, 6):
            train_step(unsaved, step)
            train_step(state, step)
            expected[step] = frozen(unsaved)
            handle = ckpt.save(
                step,
                {key: value.state_dict() for key, value in state.items()} if form == "state dicts" else state,
            )
            large = sum(tensor.nbytes for tensor in large_tensors(state))
            assert handle.deferred_bytes == 0 if form == "eager" else handle.deferred_bytes >= large
    assert addresses == [parameter.data_ptr() for parameter in state["model"].parameters()]
    for step, values in expected.items():
        assert_same(frozen(flashckpt.read(directory, step)), values)


def test_a_step_that_meets_the_end_of_the_copy_moves_no_tensor(directory):
    """Both threads then drop the guards at once."""
    parameters = [torch.nn.Parameter(torch.zeros(1 << 15)) for _ in range(100)]
    optimizer, addresses = torch.optim.SGD(parameters), [one.data_ptr() for one in parameters]
    with flashckpt.Checkpointer(directory, persist_every=1000) as ckpt:
        for step in range(1, 200):
            assert ckpt.save(step, {"parameters": parameters}).deferred_bytes
            optimizer.step()
            assert [one.data_ptr() for one in parameters] == addresses


def test_tensors_written_without_an_optimizer_stop_being_deferred(directory, copy_gate):
    model = make_state(0, WIDTH)["model"]
    deferred = []
    with flashckpt.Checkpointer(directory, persist_every=100) as ckpt:
        for step in range(1, 5):
            copy_gate.clear()
            handle = ckpt.save(step, {"model": model})
            deferred.append(handle.deferred_bytes)
            for parameter in model.parameters():
                parameter.data.add_(1)
            copy_gate.set()
            handle.staged.result()
    assert deferred[0] > 0
    assert deferred[-1] == 0


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70), st.integers(0, 3 << 20)), max_size=4),
    st.integers(1, 4),
)
def test_the_native_copy_moves_exactly_the_bytes_asked(rows, threads):
    source = np.random.default_rng(0).integers(1, 256, (3 << 20) + 70, dtype=np.uint8)
    targets = np.zeros((len(rows), len(source) + 1), dtype=np.uint8)
    table = [
        (source.ctypes.data + a, target.ctypes.data + b, size)
        for (a, b, size), target in zip(rows, targets, strict=True)
    ]
    _native.Copy(np.array(table, dtype=np.int64).reshape(-1, 3)).run(threads)
    for (a, b, size), target in zip(rows, targets, strict=True):
        assert np.array_equal(target[b : b + size], source[a : a + size])
        assert np.count_nonzero(target) == size
