"""Train, save, kill and resume many kinds of state at once, beside an unbroken run and torch's own way.

A kind is a function from a seed to a state and to a step, which trains once and returns what it computed.
"""

import signal

import torch
from torch import nn

import flashckpt
from flashckpt.state.containers import is_stateful
from support.cluster import die, wait_until
from support.states import assert_same, frozen, stored_steps

BEFORE, AFTER = range(3), range(3, 6)


def beyond_torch(kind):
    """torch.save and load_state_dict do not resume this kind, so only the unbroken run can judge it."""
    kind.is_beyond_torch = True
    return kind


def fit(model, optimizer, width=4):
    optimizer.zero_grad()
    loss = model(torch.randn(8, width)).float().square().mean()
    loss.backward()
    optimizer.step()
    return loss


def _build(kinds, seed):
    runs = {}
    for kind in kinds:
        torch.manual_seed(seed)
        runs[kind.__name__] = kind(seed)
    return {name: state for name, (state, _) in runs.items()}, {
        name: step for name, (_, step) in runs.items()
    }


@torch.compiler.set_stance("force_eager")
def _train(steps, numbers):
    results = {}
    for name, step in steps.items():
        for number in numbers:
            torch.manual_seed(100 + number)
            results.setdefault(name, []).append(frozen(step()))
    return results


def _torch_kinds(kinds):
    return [kind for kind in kinds if not hasattr(kind, "is_beyond_torch")]


def _train_and_die(kinds, folder):
    state, steps = _build(kinds, seed=0)
    ckpt = flashckpt.Checkpointer(folder / "run", persist_every=1000)
    assert ckpt.restore(state) is None
    for number in BEFORE:
        _train(steps, [number])
        ckpt.save(number + 1, state).persisted.result()
    for kind in _torch_kinds(kinds):
        entries = state[kind.__name__].items()
        saved = {key: value.state_dict() if is_stateful(value) else value for key, value in entries}
        torch.save(saved, folder / f"{kind.__name__}.pt")
    torch.save(_train(steps, AFTER), folder / "unbroken.pt")
    die()


def _resume_as_torch(kinds, folder):
    state, steps = _build(_torch_kinds(kinds), seed=1)
    for name, entries in state.items():
        for key, saved in torch.load(folder / f"{name}.pt", weights_only=False).items():
            if isinstance(entries[key], nn.Module):
                entries[key].load_state_dict(saved, strict=False)
            elif is_stateful(entries[key]):
                entries[key].load_state_dict(saved)
            else:
                entries[key] = saved
    return _train(steps, AFTER)


def _resume(kinds, folder):
    state, steps = _build(kinds, seed=1)
    with flashckpt.Checkpointer(folder / "run") as ckpt:
        restored = ckpt.restore(state)
        assert restored.step == len(BEFORE)
        assert ckpt.load().keys() == state.keys()
    return restored.source, _train(steps, AFTER)


def _compare(kinds, folder, expected_source):
    source, results = _resume(kinds, folder)
    assert source == expected_source
    assert_same(results, torch.load(folder / "unbroken.pt", weights_only=False), source)
    by_torch = _resume_as_torch(kinds, folder)
    assert_same({name: results[name] for name in by_torch}, by_torch, f"{source}, beside torch")


def check_kinds(cluster, folder, kinds):
    assert cluster.run(_train_and_die, kinds, folder) == [signal.SIGKILL]
    cluster.run(_compare, kinds, folder, "memory")
    wait_until(lambda: len(BEFORE) in stored_steps(folder / "run"))
    cluster.evict()
    cluster.run(_compare, kinds, folder, "storage")
