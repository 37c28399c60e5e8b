import re

import pytest
import torch

import flashckpt
from flashckpt.errors import CheckpointError, StateError, UsageError
from support.states import assert_same, frozen, make_state, stored_steps, train_step
from tests.storage.places import state_at


def trained(seed, width=16):
    state = make_state(seed, width) | {"progress": {"epoch": seed, "seen": torch.tensor(seed)}}
    train_step(state, seed)
    return state


def test_a_warm_start_only_reads_the_other_run_and_leaves_the_steps_free(place, tmp_path):
    with place.checkpointer() as ckpt:
        ckpt.save(500, source := trained(1))
    files, state = place.files(), trained(2)
    expected = frozen(state) | {"model": frozen(source["model"])}
    with flashckpt.Checkpointer(tmp_path / "tuned") as ckpt:
        restored = ckpt.restore(state, directory=place.url, storage_options=place.options, keys="model")
        assert (restored.step, restored.source, restored.unexpected) == (500, "storage", [])
        assert_same(frozen(state), expected)
        ckpt.save(1, state)
    assert (place.files(), stored_steps(tmp_path / "tuned")) == (files, [1])


def test_only_the_bytes_of_the_chosen_keys_are_read(blob, tmp_path):
    with blob.checkpointer() as ckpt:
        ckpt.save(1, source := {f"layer{number}": torch.rand(1 << 18) for number in range(16)})
    state = {name: torch.zeros(1 << 18) for name in source}
    blob.proxy.requests.clear()
    with flashckpt.Checkpointer(tmp_path / "tuned") as ckpt:
        ckpt.restore(state, directory=blob.url, storage_options=blob.options, keys="layer7")
    assert [name for name in state if state[name].any()] == ["layer7"]
    assert_same(state["layer7"], source["layer7"])
    assert {request.method for request in blob.proxy.requests} == {"GET"}
    heads = [request.head for request in blob.proxy.requests if ".safetensors" in request.target]
    spans = [re.search(r"(?i)range: bytes=(\d+)-(\d+)", head).groups() for head in heads]
    assert 1 << 20 <= sum(int(last) + 1 - int(first) for first, last in spans) < 1.2 * (1 << 20)


def test_keys_reach_into_modules_and_containers_and_take_optimizers_whole(local):
    with local.checkpointer() as ckpt:
        ckpt.save(1, source := trained(1))
        state = trained(2) | {"new": torch.zeros(1)}
        expected, saved = frozen(state), frozen(source)
        ckpt.restore(state, keys=["model.0.*", "optimizer", "progress/epoch"])
        expected["model"] |= {key: saved["model"][key] for key in ("0.weight", "0.bias")}
        expected |= {"optimizer": saved["optimizer"], "progress": {"epoch": 1, "seen": torch.tensor(2)}}
        assert_same(frozen(state), expected)

        for keys in (["model", "modle"], ["model", "optimizer.state"], ["model", "new"]):
            with pytest.raises(StateError, match=f"has no key '{keys[1]}'"):
                ckpt.restore(state, keys=keys)
        with pytest.raises(StateError, match="only in the checkpoint: progress"):
            ckpt.restore({"model": state["model"]}, keys=["model", "progress.epoch"])
        with pytest.raises(UsageError, match="keys is empty"):
            ckpt.restore(state, keys=[])
        assert_same(frozen(state), expected)


def test_nothing_to_restore_is_an_error_when_resuming_is_a_must_or_the_run_is_another(local, tmp_path):
    with local.checkpointer() as ckpt:
        with pytest.raises(CheckpointError, match=r'no checkpoint.*resume="must"'):
            ckpt.restore(state_at(0), resume="must")
        with pytest.raises(CheckpointError, match=r"no checkpoint in .*mistyped"):
            ckpt.restore(state_at(0), directory=tmp_path / "mistyped")
        with pytest.raises(UsageError, match="resume must be"):
            ckpt.restore(state_at(0), resume=True)
        ckpt.save(1, state_at(1))
        assert ckpt.restore(state_at(0), resume="must").step == 1
    assert not (tmp_path / "mistyped").exists()


def _start_from(directory, source, options):
    state = state_at(0)
    with flashckpt.Checkpointer(directory, replicated="weight") as ckpt:
        assert ckpt.restore(state) is None
        ckpt.restore(state, directory=source, storage_options=options, keys="weight")
    return state


def test_ranks_on_several_nodes_start_from_one_process_s_run(cluster, s3, tmp_path):
    s3.save(7)
    for state in cluster.run(_start_from, tmp_path / "tuned", s3.url, s3.options, nodes="ab"):
        assert_same(state, state_at(7) | {"step": 0})
