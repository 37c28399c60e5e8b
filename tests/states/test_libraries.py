"""Other libraries' states resume to the same bits. `make test-libraries` runs these."""

import enum
import functools

import pytest
import torch
from torch import nn

import flashckpt
from flashckpt.errors import StateError
from support.states import assert_same
from tests.states.differential import beyond_torch, check_kinds, fit
from tests.states.test_trainable import sharded
from tests.states.torch_kinds import in_order

pytestmark = pytest.mark.libraries


def wide(seed=None):
    """Wide enough for its optimizer state to be quantized."""
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def trained(model, optimizer=None, entry=None):
    optimizer = optimizer or torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    return {"model": entry or model, "optimizer": optimizer}, lambda: fit(model, optimizer, 64)


def with_lora(base, seed):
    import peft

    torch.manual_seed(seed)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "2"]))


def four_bit(seed):
    import bitsandbytes

    torch.manual_seed(seed)
    layers = [bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").requires_grad_(False) for _ in range(2)]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1]).to("cpu")
    model.is_loaded_in_4bit = True
    return model


def lora(seed):
    return trained(with_lora(wide(), seed))


def qlora(seed):
    return trained(with_lora(four_bit(7), seed))


@beyond_torch
def qlora_onto_other_weights(seed):
    return trained(with_lora(four_bit(seed), seed))


@beyond_torch
def qlora_without_its_base(seed):
    model = with_lora(four_bit(7), seed)
    return trained(model, entry=flashckpt.trainable(model))


def int8_layers(seed):
    import bitsandbytes

    base = bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu").requires_grad_(False)
    return trained(nn.Sequential(base, nn.Linear(64, 4)))


def bitsandbytes_adam(seed, order=0):
    import bitsandbytes

    return trained(model := wide(), bitsandbytes.optim.AdamW8bit(in_order(model.parameters(), order)))


@beyond_torch
def bitsandbytes_adam_reordered(seed):
    return bitsandbytes_adam(seed, order=seed)


def torchao_8_bit_adam(seed):
    from torchao.optim import AdamW8bit

    return trained(model := wide(), AdamW8bit(model.parameters()))


def torchao_4_bit_adam(seed):
    from torchao.optim import AdamW4bit

    return trained(model := wide(), AdamW4bit(model.parameters()))


def int8_base(seed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(base := wide(seed).requires_grad_(False), Int8WeightOnlyConfig())
    return base


def torchao_weights(seed):
    return trained(nn.Sequential(int8_base(seed), nn.Linear(64, 4)))


@beyond_torch
def torchao_weights_left_out(seed):
    model = nn.Sequential(int8_base(7), nn.Linear(64, 4))
    return trained(model, entry=flashckpt.trainable(model))


def metrics(seed):
    import torchmetrics

    collection = torchmetrics.MetricCollection(
        {"auroc": torchmetrics.AUROC("binary"), "accuracy": torchmetrics.Accuracy("binary")}
    )
    collection.persistent(True)

    def step():
        collection.update(torch.rand(8), torch.arange(8) % 2)
        return collection.compute()

    return {"metrics": collection}, step


def stateful_loader(seed):
    from torchdata.stateful_dataloader import StatefulDataLoader

    generator = torch.Generator().manual_seed(seed)
    loader = StatefulDataLoader(torch.arange(40), batch_size=4, shuffle=True, generator=generator)
    batches = []

    def step():
        batches[:] = batches or [iter(loader)]
        return next(batches[0])

    return {"loader": loader}, step


def omegaconf_config(seed):
    from omegaconf import OmegaConf

    config = OmegaConf.create({"optim": {"lr": seed + 1.0, "rates": []}, "lr": "${optim.lr}", "out": "???"})
    OmegaConf.set_struct(config, True)
    state = {"config": config}

    def step():
        config = state["config"]
        config.optim.lr /= 2
        config.optim.rates.append(config.lr)
        return [OmegaConf.to_yaml(config), OmegaConf.is_struct(config)]

    return state, step


class Stage(enum.StrEnum):
    FIRST = "first"
    LATER = "later"


@functools.cache
def pydantic_models():
    import pydantic

    class Epoch(pydantic.BaseModel, frozen=True):
        loss: float

    class Run(pydantic.BaseModel, extra="allow"):
        stage: Stage = Stage.FIRST
        epochs: list[Epoch] = []
        _calls: int = 0

    for cls in (Epoch, Run):  # so that pickle finds them
        cls.__qualname__ = cls.__name__
        globals()[cls.__name__] = cls
    return Epoch, Run


def pydantic_config(seed):
    Epoch, Run = pydantic_models()
    state = {"run": Run(seed=seed)}

    def step():
        run = state["run"]
        run.epochs.append(Epoch(loss=torch.rand(1).item()))
        run.stage, run._calls = Stage.LATER, run._calls + 1
        return [run.model_dump_json(), run._calls, sorted(run.model_fields_set)]

    return state, step


def transformers_config_and_arguments(seed):
    import transformers

    state = {
        "config": transformers.GPT2Config(n_layer=seed + 1),
        "arguments": transformers.TrainingArguments("out", seed=seed, use_cpu=True),
    }
    return state, lambda: [state["config"].to_json_string(), state["arguments"].to_json_string()]


KINDS = [
    lora,
    qlora,
    qlora_onto_other_weights,
    qlora_without_its_base,
    int8_layers,
    bitsandbytes_adam,
    bitsandbytes_adam_reordered,
    torchao_8_bit_adam,
    torchao_4_bit_adam,
    torchao_weights,
    torchao_weights_left_out,
    metrics,
    stateful_loader,
    omegaconf_config,
    pydantic_config,
    transformers_config_and_arguments,
]


@torch.compiler.set_stance("force_eager")
def train_sharded_with_8_bit_adam(directory, last_step):
    from torchao.optim import AdamW8bit

    torch.manual_seed(0)
    model = sharded(nn.Linear(64, 384, bias=False))
    state = {"model": model, "optimizer": AdamW8bit(model.parameters())}
    with flashckpt.Checkpointer(directory) as ckpt:
        restored = ckpt.restore(state)
        for step in range(restored.step + 1 if restored else 1, last_step + 1):
            torch.manual_seed(step)
            fit(model, state["optimizer"], 64)
            ckpt.save(step, state)
    return model.weight.full_tensor().detach()


def resume_sharded(directory, unbroken):
    train_sharded_with_8_bit_adam(directory, 2)
    assert_same(train_sharded_with_8_bit_adam(directory, 4), train_sharded_with_8_bit_adam(unbroken, 4))


def test_sharded_8_bit_state_resumes_only_as_it_was_cut(cluster, directory, tmp_path):
    cluster.run(resume_sharded, directory, tmp_path / "unbroken", nodes="aa")
    with pytest.raises(StateError, match="only into the sharding that saved it"):
        cluster.run(train_sharded_with_8_bit_adam, directory, 5, nodes="a")


def test_they_resume_from_memory_and_from_storage(cluster, tmp_path):
    check_kinds(cluster, tmp_path, KINDS)
