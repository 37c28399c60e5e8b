"""Checkpoints out, checkpoints in, and `flashckpt show`."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import flashckpt
from flashckpt.errors import CheckpointError, DamagedError, StateError, UsageError
from support.states import assert_same, flip_byte, frozen, make_model, make_state, train_step
from tests.integrations.support import whole


def command(*words):
    return subprocess.run(
        [sys.executable, "-m", "flashckpt", *map(str, words)], capture_output=True, text=True
    )


@pytest.fixture
def saved(directory):
    """Step 2 is larger than an export's buffer."""
    state = make_state(width=768)
    tied = torch.randn(3, 2)
    state |= {"odd": {"a": tied, "b": tied, "empty": torch.empty(0, 2), "flag": torch.tensor(True)}}
    state |= {"epoch": 3, "\x1b[red]": "text", "rng": flashckpt.RNG()}
    states = {}
    with flashckpt.Checkpointer(directory) as ckpt:
        for step in (1, 2):
            train_step(state)
            ckpt.save(step, state, metrics={"loss": 0.5 / step})
            states[step] = frozen(state)
    return states


def test_export(saved, directory, tmp_path):
    out = tmp_path / "out"
    flashckpt.export(directory, out / "all.pt")
    assert_same(frozen(loaded := torch.load(out / "all.pt")), saved[2])
    assert loaded["odd"]["a"] is loaded["odd"]["b"]
    flashckpt.export(directory, out / "layer.pt", step=1, key="model.0")
    assert_same(torch.load(out / "layer.pt")["weight"], saved[1]["model"]["0.weight"])

    single = out / "model.safetensors"
    assert flashckpt.export(directory, single) == [str(single)]
    assert_same(load_file(single), saved[2]["model"])
    result = command("export", directory, single, "--dtype", "bfloat16", "--max-file-mb", 3, "--step", 1)
    *files, index = result.stdout.split()
    assert len(files) == 2 and not single.exists()
    cast = {k: v.bfloat16() if v.is_floating_point() else v for k, v in saved[1]["model"].items()}
    names = json.loads(Path(index).read_text())["weight_map"]
    assert_same({key: load_file(out / name)[key] for key, name in names.items()}, cast)
    flashckpt.warm_start(model := make_model(1, 768), out)
    assert_same(model[0].weight, cast["0.weight"].float())

    for error, options in [
        (StateError, {"key": "absent"}),
        (StateError, {"key": "epoch"}),
        (UsageError, {"dtype": "int8"}),
        (CheckpointError, {"step": 7}),
    ]:
        with pytest.raises(error):
            flashckpt.export(directory, single, **options)
    before = sorted(os.listdir(out))
    flip_byte(next(directory.glob("step-*2/*.safetensors")), -100_000)
    with pytest.raises(DamagedError):
        flashckpt.export(directory, out / "all.pt")
    assert sorted(os.listdir(out)) == before
    assert_same(frozen(torch.load(out / "all.pt")), saved[2])


def test_show(saved, directory):
    shown = json.loads(command("show", directory, "--json", "--step", 1).stdout)
    entries = {entry.pop("key"): entry for entry in shown["keys"]}
    assert (shown["step"], shown["metrics"]) == (1, {"loss": 0.5})
    assert (
        entries["model/0.weight"].items()
        >= {"dtype": "float32", "shape": [1536, 768], "bytes": 4718592}.items()
    )
    assert (entries["odd/b"]["tied_to"], entries["epoch"]["value"]) == ("odd/a", "3")
    text = command("show", directory).stdout
    assert "loss=0.25" in text and "1536x768" in text and "[red]" not in text.replace("%5Bred%5D", "")
    assert "optimizer" not in command("show", directory, "model.0").stdout
    assert command("show", directory, "absent").returncode == 2


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def save_sharded_distilgpt2(source, directory):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = sharded(GPT2LMHeadModel(GPT2Config.from_pretrained(source)).transformer)
    flashckpt.warm_start(model, source, key="transformer", strict=False)
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, {"model": {"transformer": model}})


def logits(source):
    from transformers import GPT2LMHeadModel

    with torch.no_grad():
        return GPT2LMHeadModel.from_pretrained(source)(torch.arange(100, 116)[None]).logits


def test_sharded_distilgpt2_exports_to_from_pretrained(cluster, frameworks, directory, tmp_path):
    from huggingface_hub import hf_hub_download

    config, weights = (
        hf_hub_download("distilbert/distilgpt2", n) for n in ("config.json", "model.safetensors")
    )
    source, out = os.path.dirname(weights), tmp_path / "exported"
    cluster.run(save_sharded_distilgpt2, source, directory, nodes="ab")
    assert len(flashckpt.export(directory, out / "model.safetensors", max_file_size=200_000_000)) == 3
    shutil.copy(config, out)
    assert_same(cluster.run(logits, out), cluster.run(logits, source))
    shutil.rmtree(tmp_path)


def import_from_each(folder):
    """DCP writes from sharded state. Each import then takes a step, which needs the optimizer's state."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    def fresh(seed, wrap):
        state = make_state(seed, 5, wrap)
        return {
            **state,
            "scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [1]),
            "epoch": seed,
        }

    plain, original = fresh(0, lambda model: model), fresh(0, sharded)
    for state in (plain, original):
        train_step(state, seed=0)
    model, optimizer = get_state_dict(original["model"], original["optimizer"])
    dcp.save({**original, "model": model, "optimizer": optimizer}, checkpoint_id=folder / "dcp")
    saved = {key: value.state_dict() if key != "epoch" else value for key, value in plain.items()}
    torch.save({"inner": saved, "other": 1}, file := folder / f"{dist.get_rank()}.pt")

    def finish(state):
        state["scheduler"].step()
        train_step(state, seed=1)
        return whole(state["model"]), state["epoch"]

    for source, key, expected in ((folder / "dcp", "", finish(original)), (file, "inner", finish(plain))):
        for wrap in (sharded, lambda model: model, nn.parallel.DistributedDataParallel):
            state = fresh(1, wrap)
            assert flashckpt.warm_start(state, source, key=key) == ([], [])
            weights, epoch = finish(state)
            assert_same(({k.removeprefix("module."): v for k, v in weights.items()}, epoch), expected)


def test_warm_start_from_torch_and_dcp_into_any_layout(cluster, frameworks, tmp_path):
    cluster.run(import_from_each, tmp_path, nodes="aa")


class Mkdir:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_warm_start_runs_no_code_and_changes_nothing_on_a_mismatch(tmp_path):
    model, mark = make_model(), tmp_path / "ran"
    before = frozen(model)
    torch.save({"0.weight": Mkdir(mark)}, tmp_path / "file.pt")
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(Mkdir(mark)))
    for source in ("file.pt", "dcp", "absent.pt"):
        with pytest.raises(CheckpointError, match=source):
            flashckpt.warm_start(model, tmp_path / source)
    assert not mark.exists()

    other = frozen(make_model(seed=1))
    del other["2.bias"]
    save_file({**other, "extra": torch.ones(1)}, path := tmp_path / "other.safetensors")
    with pytest.raises(StateError, match=r"(?s)2\.bias.*extra"):
        flashckpt.warm_start(model, path)
    with pytest.raises(StateError, match="shape"):
        flashckpt.warm_start(make_model(width=8), path, strict=False)
    assert_same(frozen(model), before)
    assert flashckpt.warm_start(model, path, strict=False) == (["2.bias"], ["extra"])
    assert_same(frozen(model), before | other)
