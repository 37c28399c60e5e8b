"""Where a tensor with no live counterpart comes back."""

import torch

import flashckpt
from tests.cuda.simulator import simulated_gpus


def test_it_returns_to_the_kind_of_device_that_it_was_saved_from(directory, monkeypatch):
    with simulated_gpus(), flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, {"seen": [torch.ones(4, device="cuda:1"), torch.ones(4)]})
        ckpt.restore(state := {"seen": []})
        assert [str(tensor.device) for tensor in state["seen"]] == ["cuda:0", "cpu"]
        assert state["seen"][0].cpu().tolist() == [1] * 4
        assert ckpt.load()["seen"][0].is_cpu
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.restore(state := {"seen": []})
    assert state["seen"][0].is_cpu and state["seen"][0].tolist() == [1] * 4
