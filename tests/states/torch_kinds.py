"""Modules, optimizers and values that need only torch resume to the same bits."""

import dataclasses
import enum
import io
import random
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import flashckpt
from tests.states.differential import beyond_torch, fit


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def trained(model, optimizer=None, **more):
    optimizer = optimizer or torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    return {"model": model, "optimizer": optimizer, **more}, lambda: fit(model, optimizer)


def in_order(parameters, seed):
    return list(parameters)[:: -1 if seed else 1]


@beyond_torch
def reordered_with_loose_parameters(seed):
    model = mlp()
    scale, shift, hidden = (nn.Parameter(torch.rand(4)) for _ in range(3))
    optimizer = torch.optim.AdamW(in_order([*model.parameters(), scale, shift, hidden], seed))
    state = {"model": model, "optimizer": optimizer, "scale": scale, "loose": [shift.detach()]}
    return state, lambda: fit(lambda x: model(x + hidden) * scale + shift, optimizer)


@beyond_torch
def reordered_groups(seed):
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters(), "lr": 0.01}]
    return trained(model, torch.optim.AdamW(in_order(groups, seed)))


class Tagged(torch.optim.AdamW):
    def state_dict(self):
        return super().state_dict() | {"tag": [len(self.state)]}

    def load_state_dict(self, state):
        assert state.pop("tag") == [4]
        super().load_state_dict(state)


@beyond_torch
def reordered_with_own_state_dict(seed):
    model = mlp()
    return trained(model, Tagged(in_order(model.parameters(), seed)))


@beyond_torch
def master_weights(seed):
    model = mlp().bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(masters)

    def step():
        model.zero_grad()
        model(torch.randn(8, 4).bfloat16()).float().square().mean().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
        return masters

    return {"model": model, "optimizer": optimizer}, step


def with_frozen_base(seed):
    torch.manual_seed(7)
    base = nn.Linear(4, 4).requires_grad_(False)
    torch.manual_seed(seed)
    return nn.Sequential(base, nn.BatchNorm1d(4), nn.Linear(4, 4))


def trainable_keys_only(seed):
    def drop_base(module, state, prefix, metadata):
        del state["0.weight"], state["0.bias"]

    model = with_frozen_base(seed)
    model.register_state_dict_post_hook(drop_base)
    return trained(model)


@beyond_torch
def trainable_entry(seed):
    model = with_frozen_base(seed)
    state, step = trained(model, torch.optim.AdamW(model.parameters()))
    return state | {"model": flashckpt.trainable(model)}, step


class Remembering(nn.Linear):
    """Its extra state grows, and it makes a buffer on first use and on loading."""

    def __init__(self):
        super().__init__(4, 4)
        self.means = []
        self.register_buffer("first", None)

    def forward(self, inputs):
        self.means.append(inputs.mean().item())
        self.first = inputs[0].detach() if self.first is None else self.first
        return super().forward(inputs + self.first) * sum(self.means)

    def get_extra_state(self):
        return torch.tensor(self.means, dtype=torch.float64)

    def set_extra_state(self, state):
        self.means = state.tolist()

    def _load_from_state_dict(self, state, prefix, *rest):
        self.first = torch.empty_like(state[f"{prefix}first"])
        super()._load_from_state_dict(state, prefix, *rest)


def growing_extra_state(seed):
    return trained(nn.Sequential(Remembering()))


def lists_that_change_size(seed):
    state = {"grows": [torch.zeros(2)], "shrinks": [torch.rand(1) for _ in range(8)]}

    def step():
        state["grows"].insert(0, torch.rand(len(state["grows"])))
        return torch.cat([*state["grows"], state["shrinks"].pop(0)])

    return state, step


def tensors_and_dicts_that_grow(seed):
    state = {
        "seen": torch.zeros(0),
        "by_class": {0: torch.zeros(1)},
        "best": torch.ones(()),
        "pair": [torch.ones(1)],
    }

    def step():
        state["seen"] = torch.cat([state["seen"], torch.rand(1)])
        state["by_class"][len(state["seen"])] = state["pair"][0] = state["seen"] * 2
        state["best"] = min(float(state["best"]), torch.rand(1).item())
        return [torch.cat(list(state["by_class"].values())), state["best"]]

    return state, step


@beyond_torch
def reordered_parameters_that_the_optimizer_names(seed):
    named = {name: nn.Parameter(torch.rand(4)) for name in ("scale", "shift")}
    optimizer = torch.optim.AdamW(in_order(named.items(), seed))
    return {"optimizer": optimizer}, lambda: fit(lambda x: x * named["scale"] + named["shift"], optimizer)


def lazy_modules(seed):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    return trained(model, torch.optim.AdamW(model.parameters()))


@beyond_torch
def lazy_module_not_yet_used(seed):
    model = nn.ModuleList([mlp(), nn.LazyLinear(2)])
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "optimizer": optimizer}, lambda: fit(model[0], optimizer)


class Phase(enum.Enum):
    WARM = 0.5
    HOT = 2.0


class Best(NamedTuple):
    loss: float
    weights: torch.Tensor


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARM
    best: Best | None = None
    by_phase: dict = dataclasses.field(default_factory=dict)


def records(seed):
    state = {"progress": Progress(), "version": torch.__version__, "log": io.BytesIO()}

    def step():
        progress = state["progress"]
        progress.phase = Phase.HOT if progress.phase is Phase.WARM else Phase.WARM
        before = progress.best.weights if progress.best else 0
        progress.best = Best(0.5, before + torch.rand(2) * progress.phase.value)
        progress.by_phase[progress.phase] = progress.by_phase.get(progress.phase, 0) + progress.best.weights
        state["log"].write(progress.phase.name.encode())
        return [progress.by_phase[progress.phase], state["log"].getvalue(), state["version"] > "2.1"]

    return state, step


def generators(seed):
    state = {
        "torch": torch.Generator().manual_seed(seed),
        "numpy": np.random.default_rng(seed),
        "legacy": np.random.RandomState(seed),
        "python": random.Random(seed),
    }
    return state, lambda: [
        torch.rand(1, generator=state["torch"]),
        *(state[key].random() for key in ("numpy", "legacy", "python")),
        state["numpy"].spawn(1)[0].random(),
    ]


def sparse_momentum_and_buffers(seed):
    model = nn.Embedding(10, 4, sparse=True)
    model.register_buffer("graph", (torch.rand(3, 3) * (torch.rand(3, 3) > 0.4)).to_sparse())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    state = {"model": model, "optimizer": optimizer, "mixer": torch.rand(3, 3).tril(seed).to_sparse_csr()}

    def forward(_):
        return state["mixer"].to_dense() @ torch.sparse.mm(model.graph, model(torch.randint(10, (3,))))

    return state, lambda: fit(forward, optimizer)


@beyond_torch
def other_wrappers(seed):
    model = mlp()
    model[0] = model[0] if seed else checkpoint_wrapper(torch.compile(model[0], backend="eager"))
    model[2] = torch.compile(checkpoint_wrapper(model[2]), backend="eager") if seed else model[2]
    return trained(model)


class Sampler:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def state_dict(self):
        return self.generator.get_state()

    def load_state_dict(self, state):
        self.generator.set_state(state)


def state_dict_that_is_a_tensor(seed):
    sampler = Sampler(seed)
    return {"sampler": sampler}, lambda: torch.rand(1, generator=sampler.generator)


KINDS = [
    reordered_with_loose_parameters,
    reordered_groups,
    reordered_with_own_state_dict,
    master_weights,
    trainable_keys_only,
    trainable_entry,
    growing_extra_state,
    lists_that_change_size,
    tensors_and_dicts_that_grow,
    reordered_parameters_that_the_optimizer_names,
    lazy_modules,
    lazy_module_not_yet_used,
    records,
    generators,
    sparse_momentum_and_buffers,
    other_wrappers,
    state_dict_that_is_a_tensor,
]
