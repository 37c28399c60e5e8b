"""States unlike a transformer's: the stall and the restore, beside torch.save and torch.load."""

import random
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import nn

import flashckpt
from benchmarks.bench import Bench
from benchmarks.results import Measure, Target
from benchmarks.system import median_milliseconds

State = dict[str, Any]

_MEASURES = [Measure("stall", "ms", Target(times=2)), Measure("restore", "ms", Target(times=2))]


def _trained(layers: list[nn.Module], *, group_each: bool = False) -> State:
    model = nn.Sequential(*layers)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW([{"params": [weight]} for weight in weights] if group_each else weights)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _convolution() -> nn.Module:
    block = nn.Sequential(nn.Conv2d(256, 256, 3), nn.BatchNorm2d(256))
    return block.to(memory_format=torch.channels_last)


# Each takes the size in hundredths.
_STATES: dict[str, Callable[[int], State]] = {
    "channels-last": lambda size: _trained([_convolution() for _ in range(1 + size * 39 // 100)]),
    "small-layers": lambda size: _trained([nn.Linear(24, 24).bfloat16() for _ in range(30 * size)]),
    "groups": lambda size: _trained([nn.Linear(24, 24) for _ in range(5 * size)], group_each=True),
    "order": lambda size: {"order": random.Random(0).sample(range(10_000 * size), 10_000 * size)},
    "log": lambda size: {"log": [{"step": n, "loss": n / 7, "split": "train"} for n in range(500 * size)]},
    "replay": lambda size: {"replay": [{"seen": np.ones(64), "reward": 0.5} for _ in range(100 * size)]},
}


def with_flashckpt(workload: str, size: int, directory: str) -> list[float]:
    state, steps = _STATES[workload](size), count()
    with flashckpt.Checkpointer(directory, keep_last=1) as ckpt:

        def save() -> None:
            ckpt.save(next(steps), state)

        median_milliseconds(save, ckpt.wait)
        return [median_milliseconds(save, ckpt.wait), median_milliseconds(lambda: ckpt.restore(state))]


def with_torch(workload: str, size: int, directory: str) -> list[float]:
    state, path = _STATES[workload](size), f"{directory}.pt"
    objects = {key: value for key, value in state.items() if hasattr(value, "state_dict")}
    torch.serialization.set_crc32_options(False)

    def save() -> None:
        torch.save(state | {key: value.state_dict() for key, value in objects.items()}, path)

    def restore() -> None:
        loaded = torch.load(path, weights_only=False)
        for key, value in objects.items():
            value.load_state_dict(loaded[key])

    return [median_milliseconds(save), median_milliseconds(restore)]


def run(bench: Bench) -> None:
    turns = {"flashckpt": with_flashckpt, "torch.save": with_torch}
    for workload in bench.workloads(_STATES):
        for contender in bench.contenders(turns):
            with bench.trial(workload, contender) as trial:
                job = {"workload": workload, "size": 1 if bench.quick else 100}
                times = trial.sandbox.call(turns[contender], **job, directory=trial.sandbox.storage)
                for measure, time in zip(_MEASURES, times, strict=True):
                    trial.record(measure, time)
