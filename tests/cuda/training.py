"""A small job, and things that overwrite its state. For real and simulated GPUs alike."""

import copy

import torch
from torch import nn

from support.states import assert_same

WIDTH = 512  # the narrowest whose moments can be watched
WEIGHTS = 3 * WIDTH * WIDTH * 4


def make_state(seed=0, device="cuda", **options):
    torch.manual_seed(seed)
    layers = [nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)]
    model = nn.Sequential(*layers).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}


def train(state, steps=1):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        batch = torch.randn(8, WIDTH, device=next(state["model"].parameters()).device)
        state["model"](batch).square().mean().backward()
        state["optimizer"].step()
    return state


def moments(state):
    return [entry[key] for entry in state["optimizer"].state.values() for key in ("exp_avg", "exp_avg_sq")]


def everything(state):
    return [parameter.data for parameter in state["model"].parameters()] + moments(state)


def assert_holds(ckpt, expected):
    """The newest snapshot has the tensors of `expected`."""
    loaded = ckpt.load()
    assert_same(dict(loaded["model"]), expected["model"])
    assert_same(loaded["optimizer"]["state"], expected["optimizer"]["state"])


def write_data(state):
    for tensor in everything(state):
        tensor.data.add_(1)


def average(state):
    torch._foreach_lerp_(
        everything(state), [torch.ones(tensor.shape, device="cuda") for tensor in everything(state)], 0.5
    )


def write_foreach(state):
    torch._foreach_mul_(moments(state), 2)


def write_on_another_stream(state):
    with torch.cuda.stream(torch.cuda.Stream()):
        write_data(state)


def replace_and_reuse_memory(state):
    for entry in state["optimizer"].state.values():
        shape = entry.pop("exp_avg").shape
        entry["exp_avg"] = torch.rand(shape, device="cuda")


def reload_optimizer(state):
    state["optimizer"].load_state_dict(copy.deepcopy(state["optimizer"].state_dict()))
    train(state)


WRITERS = [
    train,
    write_data,
    average,
    write_foreach,
    write_on_another_stream,
    replace_and_reuse_memory,
    reload_optimizer,
]


def permuted_tensors(seed):
    torch.manual_seed(seed)
    raw = torch.randint(256, (2, 3, 4, 5, 2, 3, 2, 16), dtype=torch.uint8, device="cuda")
    kinds = (torch.uint8, torch.int16, torch.int32, torch.int64)
    return {
        "channels last": torch.randn(96, 160, 3, 3, device="cuda").to(memory_format=torch.channels_last),
        "transposed": torch.randn(70, 33, dtype=torch.complex128, device="cuda").t(),
        "of each width": [raw.clone().view(dtype).permute(5, 6, 0, 1, 7, 2, 3, 4) for dtype in kinds],
    }
