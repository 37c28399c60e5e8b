"""States as public training code builds them resume to the same bits."""

from collections import deque, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils

from tests.states.differential import beyond_torch, check_kinds, fit
from tests.states.torch_kinds import KINDS, mlp, trained


def averaged_weights_with_a_scaler(seed):
    state, _ = trained(model := mlp(), scaler=torch.amp.GradScaler("cpu", growth_interval=2))
    state["ema"] = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    state["swa"] = swa_utils.SWALR(state["optimizer"], 0.05, anneal_epochs=5)

    def step():
        state["optimizer"].zero_grad()
        state["scaler"].scale(model(torch.randn(8, 4)).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["swa"].step()
        state["ema"].update_parameters(model)
        return [state["ema"], state["scaler"].get_scale()]

    return state, step


class Warmup(lr_scheduler.LRScheduler):
    """As in pytorch-gradual-warmup-lr, its state dict holds the scheduler that follows it."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


@beyond_torch
def scheduler_inside_a_scheduler(seed):
    state, train = trained(mlp())
    warmup = Warmup(state["optimizer"], lr_scheduler.CosineAnnealingLR(state["optimizer"], 9))
    return state | {"scheduler": warmup}, lambda: [train(), warmup.step()]


def chained_schedulers(seed):
    state, train = trained(mlp())
    optimizer = state["optimizer"]
    stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 3])]
    state["stages"] = lr_scheduler.SequentialLR(optimizer, stages, [2])
    state["plateau"] = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    return state, lambda: [loss := train(), state["stages"].step(), state["plateau"].step(loss.item())]


Transition = namedtuple("Transition", "observation reward")


class RunningMean:
    def __init__(self):
        self.mean, self.count = np.zeros(4), 0

    def update(self, value):
        self.count += 1
        self.mean += (value - self.mean) / self.count
        self.last = value


def replay_memory_and_normalizer(seed):
    """As in DQN and PPO: objects with no state dict, and records that appear after the start."""
    state = {"memory": deque(maxlen=4), "normalizer": RunningMean()}

    def step():
        state["memory"].append(Transition(torch.rand(4), 1.0))
        state["normalizer"].update(state["memory"][0].observation.numpy().copy())
        return [sum(one.observation for one in state["memory"]), state["normalizer"].mean.copy()]

    return state, step


@beyond_torch
def learned_temperature(seed):
    """As in SAC: a bare tensor with an optimizer of its own."""
    log_alpha = torch.rand(1, requires_grad=True)
    optimizer = torch.optim.Adam([log_alpha], lr=0.1)
    return {"log_alpha": log_alpha, "optimizer": optimizer}, lambda: fit(log_alpha.exp().mul, optimizer)


class Counting(torch.optim.SGD):
    """As in MADGRAD, a counter lies among the parameters' states."""

    def step(self):
        count = self.state.setdefault("k", torch.zeros(1, dtype=torch.long)).add_(1)
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= count
        super().step()


def counter_in_optimizer_state(seed):
    return trained(model := mlp(), Counting(model.parameters(), lr=0.1, momentum=0.9))


def lbfgs_history(seed):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2, history_size=3)

    def step():
        inputs = torch.randn(8, 4)

        def closure():
            optimizer.zero_grad()
            (loss := model(inputs).square().mean()).backward()
            return loss

        return [optimizer.step(closure), model]

    return {"model": model, "optimizer": optimizer}, step


def normalized_and_pruned_weights(seed):
    """As in GANs and lottery tickets."""
    pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    old, new = nn.utils.spectral_norm(nn.Linear(4, 4)), parametrizations.spectral_norm(nn.Linear(4, 4))
    return trained(nn.Sequential(old, new, parametrizations.orthogonal(nn.Linear(4, 4)), pruned))


def quantization_aware_training(seed):
    model = mlp()
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
    return trained(quantization.prepare_qat(model))


def quantized_teacher(seed):
    teacher = quantization.quantize_dynamic(mlp())
    return {"teacher": teacher}, lambda: teacher(torch.randn(2, 4))


class Points:
    """As in Gaussian splatting, its parameters are replaced by larger ones."""

    def __init__(self):
        self.positions = nn.Parameter(torch.rand(1, 3))

    def state_dict(self):
        return {"positions": self.positions}

    def load_state_dict(self, state):
        self.positions = state["positions"]


def growing_parameters(seed):
    points = Points()

    def step():
        gradient = torch.autograd.grad(points.positions.square().sum(), points.positions)[0]
        points.positions = nn.Parameter(torch.cat([points.positions - gradient / 9, torch.rand(1, 3)]))
        return points.positions

    return {"points": points}, step


class Options(dict):
    """As EasyDict, whose items are also attributes."""

    def __init__(self, **items):
        for key, value in items.items():
            setattr(self, key, value)

    def __setattr__(self, key, value):
        self[key] = vars(self)[key] = value


def configuration_with_functions(seed):
    layers = Options(activation=nn.functional.gelu, norm=partial(nn.LayerNorm, eps=1e-3), gain=seed + 1)
    state = {"options": Options(layers=layers, lr_by_class={nn.Linear: 0.1})}

    def step():
        layers = state["options"].layers
        layers.gain *= 2
        outputs = layers.norm(4)(layers.activation(torch.randn(4))) * layers["gain"]
        return outputs * state["options"].lr_by_class[nn.Linear]

    return state, step


def scripted_module(seed):
    return trained(torch.jit.script(mlp()))


RECIPES = [
    averaged_weights_with_a_scaler,
    scheduler_inside_a_scheduler,
    chained_schedulers,
    replay_memory_and_normalizer,
    learned_temperature,
    counter_in_optimizer_state,
    lbfgs_history,
    normalized_and_pruned_weights,
    quantization_aware_training,
    quantized_teacher,
    growing_parameters,
    configuration_with_functions,
    scripted_module,
]


@pytest.mark.parametrize("kinds", [KINDS, RECIPES], ids=["torch", "recipes"])
def test_they_resume_from_memory_and_from_storage(cluster, tmp_path, kinds):
    check_kinds(cluster, tmp_path, kinds)
