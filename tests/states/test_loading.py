"""Checkpoints that differ from the live state in dtype, spelling or origin."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import flashckpt
from flashckpt.errors import StateError
from flashckpt.integrations.dcp import FlashReader, FlashWriter
from flashckpt.state import modules
from support.states import assert_same, frozen, make_model, make_state, train_step
from tests.states.test_types import round_trip

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|weight_norm)")


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adafactor])
def test_a_cast_parameter_s_state_is_cast_as_torch_casts_it(directory, optimizer):
    def make(dtype):
        model = nn.Linear(4, 4).to(dtype)
        return {"model": model, "optimizer": optimizer(model.parameters())}

    saved, ours, theirs = map(make, (torch.float32, torch.bfloat16, torch.bfloat16))
    train_step(saved)
    round_trip(directory, saved, ours, strict=False)
    for key in saved:
        theirs[key].load_state_dict(saved[key].state_dict())
    assert_same(frozen(ours), frozen(theirs))


def test_float32_state_of_a_bfloat16_parameter_stays_float32(directory):
    saved, state = (make_state(seed, wrap=nn.Module.bfloat16) for seed in range(2))
    saved["optimizer"].state[saved["model"][0].bias] = {"step": torch.ones(()), "exp_avg": torch.rand(32)}
    round_trip(directory, saved, state, strict=False)
    assert_same(frozen(state), frozen(saved))


def test_a_step_with_compile_s_name_in_its_keys_loads(directory, monkeypatch):
    def compiled(model):
        return nn.Sequential(torch.compile(model[0], backend="eager"), *model[1:])

    saved, state = make_state(), make_state(1)
    train_step(saved)
    expected = frozen(saved)
    with flashckpt.Checkpointer(directory) as ckpt:
        with monkeypatch.context() as patch:
            patch.setattr(modules, "_wrapped_attribute", lambda module: None)
            patch.setattr(modules, "without_compile", lambda key: key)
            ckpt.save(1, saved | {"model": compiled(saved["model"])})
        assert "0._orig_mod.weight" in ckpt.load()["model"]
        ckpt.restore(state)
    assert_same(frozen(state), expected)


def test_only_the_optimizer_s_key_leaves_the_weights_of_a_plain_state_dict_alone(directory):
    saved, state = make_state(), make_state(1)
    train_step(saved)
    expected = frozen(saved) | {"model": frozen(state["model"])}
    entries = (one | {"model": one["model"].state_dict()} for one in (saved, state))
    round_trip(directory, *entries, keys="optimizer")
    assert_same(frozen(state), expected)


def test_keys_that_a_load_hook_renames_load_and_others_change_nothing(directory, tmp_path):
    def make(norm):
        return nn.Sequential(nn.Linear(2, 2), norm(nn.Conv1d(4, 4, 3)))

    old = make(nn.utils.weight_norm)
    round_trip(directory, {"model": old}, {"model": (new := make(nn.utils.parametrizations.weight_norm))})
    assert_same(new[1].parametrizations.weight.original1, old[1].weight_v)

    torch.save(
        make(nn.utils.weight_norm).state_dict() | {"1.other": torch.ones(1)}, path := tmp_path / "old.pt"
    )
    before = frozen(new)
    with pytest.raises(StateError, match=r"only in the checkpoint: model/1\.other"):
        flashckpt.warm_start(new, path)
    assert_same(frozen(new), before)
    assert flashckpt.warm_start(new, path, strict=False) == ([], ["1.other"])
    restored = round_trip(tmp_path / "other", {"model": torch.load(path)}, {"model": new}, strict=False)
    assert restored.unexpected == ["model/1.other"]


class Versioned(nn.Linear):
    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata["version"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_module_s_loading_sees_the_version_that_was_saved(directory):
    saved, layer = Versioned(2, 2), Versioned(2, 2)
    saved._version, layer._version = 3, 4
    round_trip(directory, {"model": nn.Sequential(saved)}, {"model": nn.Sequential(layer)})
    assert layer.loaded_version == 3


def test_a_list_of_modules_or_parameters_must_keep_its_length(directory):
    saved = {"layers": [make_model(), make_model()], "scales": [nn.Parameter(torch.ones(1))] * 2}
    with pytest.raises(StateError, match="only in the checkpoint: layers/1, scales/1"):
        round_trip(directory, saved, {key: entries[:1] for key, entries in saved.items()})


def test_what_has_grown_still_resumes_after_runs_in_which_it_did_not(directory):
    for step, (size, other_size) in enumerate([(3, 1), (3, 1), (3, 5), (3, 5)], 1):
        state = {"first": torch.zeros(1), "later": torch.zeros(1), "fixed": torch.zeros(1)}
        with flashckpt.Checkpointer(directory) as ckpt:
            if ckpt.restore(state):
                assert_same(state, flashckpt.read(directory))
            ckpt.save(step, state | {"first": torch.rand(size), "later": torch.rand(other_size)})
    with flashckpt.Checkpointer(directory) as ckpt, pytest.raises(StateError, match="fixed: shape"):
        ckpt.restore(state | {"fixed": torch.zeros(2)})


class Drawing:
    def state_dict(self):
        return {"drawn": torch.rand(1)}

    def load_state_dict(self, state):
        torch.rand(1)


def test_generators_are_saved_and_loaded_after_objects_that_draw_from_them(directory):
    state = {"rng": flashckpt.RNG(), "drawing": Drawing()}
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, state)
        expected = torch.rand(1)
        ckpt.restore(state)
    assert_same(torch.rand(1), expected)


@pytest.mark.parametrize("save", [dcp.save, dcp.async_save])
def test_empty_containers_and_streams_pass_through_dcp(directory, save):
    def make(n):
        empties = {"dict": {}, "list": [], "nested": {"a": {}}, "only": [{}]}
        return {**empties, "among": [{}, torch.ones(1) * n, {"b": []}, [{}], {}], "log": io.BytesIO(b"a" * n)}

    with flashckpt.Checkpointer(directory) as ckpt:
        save(expected := make(2), storage_writer=(writer := FlashWriter(ckpt, 1)))
        writer.handle.persisted.result()
        dcp.load(state := make(1), storage_reader=FlashReader(ckpt))
        assert ckpt.load()["among"][0] == {}
    assert state.pop("log").getvalue() == expected.pop("log").getvalue()
    assert_same(state, expected)


def through_get_state_dict(state, **options):
    pair = get_state_dict(state["model"], state["optimizer"], options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), pair, strict=True))


def test_steps_pass_between_dcp_and_the_checkpointer_either_way(directory):
    saved = make_state() | {"by_layer": {0: torch.ones(1)}}
    for seed in range(2):
        train_step(saved, seed)

    def check(state):
        for one in (state, original := copy.deepcopy(saved)):
            train_step(one, 5)
        assert_same(frozen(state["model"]), frozen(original["model"]))

    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, saved)
        loaded = through_get_state_dict(state := make_state(1)) | {"by_layer": {0: torch.zeros(1)}}
        dcp.load(loaded, storage_reader=FlashReader(ckpt))
        set_state_dict(
            *state.values(), model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        check(state)
        assert_same(loaded["by_layer"], saved["by_layer"])
        dcp.load(state := make_state(1), storage_reader=FlashReader(ckpt))
        check(state)
        flattened = through_get_state_dict(make_state(1), flatten_optimizer_state_dict=True)
        with pytest.raises(dcp.CheckpointException, match="no `param_groups` here"):
            dcp.load(flattened, storage_reader=FlashReader(ckpt))

        for step, entries in enumerate((saved, through_get_state_dict(saved)), 2):
            dcp.save(entries, storage_writer=FlashWriter(ckpt, step))
            ckpt.restore(state := make_state(1), keys=["model", "optimizer"])
            check(state)
