"""Every kind of parallelism restores into the others, from memory, peers and storage."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import flashckpt
from support.cluster import die, wait_until
from support.states import assert_same, stored_steps
from tests.sharded.jobs import Job, assert_close, make_model, mesh_of

LAYOUTS = ["fsdp", "fsdp by columns", "hsdp", "tp", "fsdp + tp", "zero", "ddp"]


@cache
def unbroken(steps):
    return Job("plain").train(*range(1, steps + 1)).gathered()


def restore_and_go_on(ckpt, layout, saved, where, step=None):
    """A new job gets exactly what was saved, and then trains as an unbroken one does."""
    job = Job(layout, seed=1)
    restored = ckpt.restore(job.state, step=step)
    assert_same(job.gathered(), saved, f"{where} -> {layout}")
    assert_close(job.train(3).gathered(), unbroken(3), f"{where} -> {layout}")
    return restored.source


def save_each_and_restore_into_others(directory):
    saved, sources = {}, {}
    with flashckpt.Checkpointer(directory) as ckpt:
        for step, layout in enumerate(LAYOUTS):
            job = Job(layout).train(1, 2)
            saved[layout] = job.gathered()
            ckpt.save(step, job.state)
            job.train(3)
            for target in dict.fromkeys([layout, "fsdp + tp", LAYOUTS[step - 1], LAYOUTS[step - 3]]):
                sources[layout, target] = restore_and_go_on(ckpt, target, saved[layout], layout)
    return saved, sources


def restore_each_from_storage(directory, saved, targets):
    with flashckpt.Checkpointer(directory) as ckpt:
        return {
            restore_and_go_on(ckpt, target, saved[layout], layout, step)
            for step, layout in enumerate(LAYOUTS)
            for target in targets
        }


def test_layouts_restore_into_each_other(cluster, directory):
    saved, sources = cluster.run(save_each_and_restore_into_others, directory, nodes="aabb")[0]
    assert set(sources.values()) == {"memory", "peer"}
    assert {sources[layout, layout] for layout in LAYOUTS} == {"memory"}
    assert stored_steps(directory) == list(range(len(LAYOUTS)))

    on_three = cluster.run(restore_each_from_storage, directory, saved, ["fsdp", "tp", "zero"], nodes="aaa")
    assert on_three == [{"storage"}] * 3
    assert restore_each_from_storage(directory, saved, ["plain"]) == {"storage"}

    for step, layout in enumerate(LAYOUTS):
        state, job = flashckpt.read(directory, step), Job("plain", seed=1)
        for key, live in job.state.items():
            live.load_state_dict(state[key])
        assert_same(job.gathered(), saved[layout], f"read {layout}")


def train_until(directory, layout, last, ending):
    job = Job(layout, seed=0 if last == 2 else last)
    ckpt = flashckpt.Checkpointer(directory, persist_every=100)
    restored = ckpt.restore(job.state)
    for step in range(restored.step + 1 if restored else 1, last + 1):
        ckpt.save(step, job.train(step).state)
    ckpt.wait()
    result = job.gathered()
    torch.save((restored and (restored.step, restored.source), result), f"{directory}.{dist.get_rank()}")
    if ending == "killed":
        dist.barrier()
        die()
    ckpt.close()


@pytest.mark.parametrize("layouts", [["fsdp"] * 4, ["fsdp + tp", "zero", "plain", "hsdp"]], ids=", ".join)
def test_a_run_through_4_3_1_and_2_ranks_matches_an_unbroken_one(cluster, directory, layouts):
    legs = [("aabb", "killed"), ("baa", "killed"), ("a", "closed"), ("aa", "closed")]
    for number, (layout, (nodes, ending)) in enumerate(zip(layouts, legs, strict=True)):
        cluster.run(train_until, directory, layout, 2 * number + 2, ending, nodes=nodes)
        restored, result = torch.load(f"{directory}.0")
        assert (restored and restored[0]) == (2 * number or None)
        if number == 1:
            assert restored[1] == "peer"
            wait_until(lambda: 4 in stored_steps(directory))  # the next job cannot reach node b
    assert_close(result, unbroken(8))


def save_large(directory, layouts):
    with flashckpt.Checkpointer(directory) as ckpt:
        for step, layout in enumerate(layouts):
            job = Job(layout, hidden=120_000).train(1)
            before = job.gathered()
            handle = ckpt.save(step, job.state)
            job.train(2)
            ckpt.restore(job.state)
            assert_same(job.gathered(), before, layout)
            assert handle.deferred_bytes, layout


def test_each_piece_is_stored_once_and_is_copied_in_the_background(cluster, directory):
    layouts = ["fsdp", "hsdp", "fsdp + tp", "zero"]
    cluster.run(save_large, directory, layouts, nodes="aabb")
    state_bytes = 3 * sum(parameter.nbytes for parameter in make_model(hidden=120_000).parameters())
    for step, layout in enumerate(layouts):
        stored = sum(path.stat().st_size for path in directory.glob(f"step-{step:09d}/*.safetensors"))
        assert stored == pytest.approx(state_bytes, rel=0.01), layout


def unusual_starts(directory):
    with flashckpt.Checkpointer(directory, persist_every=100) as ckpt:
        job = Job("fsdp").train(1, 2)
        ckpt.save(1, job.state)
        saved, later = job.gathered(), job.train(3).gathered()

        with torch.device("meta"):
            model = make_model()
        empty = Job("fsdp", model=model)
        with pytest.raises(flashckpt.CheckpointError, match="to_empty"):
            ckpt.restore(empty.state)
        empty.model.to_empty(device="cpu")
        empty.make_optimizer(torch.optim.AdamW)
        ckpt.restore(empty.state)
        assert_same(empty.train(3).gathered(), later)

        # A forward pass with no backward pass leaves the root's parameters gathered.
        job.model(torch.ones(1, 6))
        ckpt.restore(job.state)
        assert_same(job.train(3).gathered(), later)
        job.model(torch.ones(1, 6))
        ckpt.save(2, job.state)
        ckpt.restore(empty.train(4).state)
        assert_same(empty.gathered(), later)

        reordered = Job("fsdp", seed=1)
        for group in reordered.optimizer.param_groups:
            group["params"].reverse()
        ckpt.save(3, Job("fsdp").train(1, 2).state)
        ckpt.restore(reordered.state)
        assert_same(reordered.gathered(), saved)


def test_meta_device_gathered_parameters_and_reordered_optimizers(cluster, directory):
    cluster.run(unusual_starts, directory, nodes="aaaa")


class Factored(torch.optim.Optimizer):
    """Keeps one number for each row, as Adafactor does."""

    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                squares = parameter.grad.square()
                rows = squares.mean(1, keepdim=True) if parameter.dim() == 2 else squares
                state = self.state[parameter]
                state["rows"] = state["rows"] + rows if state else rows + 1e-3
                parameter -= group["lr"] * parameter.grad / state["rows"].sqrt()


def other_optimizers(directory):
    kinds = [Factored, torch.optim.NAdam, lambda groups: torch.optim.AdamW(groups, fused=True)]
    with flashckpt.Checkpointer(directory, persist_every=100) as ckpt:
        for number, kind in enumerate(kinds):
            for step, layout in enumerate(["fsdp", "plain"], 2 * number):
                job = Job(layout, optimizer=kind).train(1, 2)
                ckpt.save(step, job.state)
                resumed, original = (
                    Job("fsdp", seed=1, optimizer=kind),
                    Job("fsdp", optimizer=kind).train(1, 2),
                )
                ckpt.restore(resumed.state)
                assert_same(resumed.gathered(), job.gathered(), f"{kind} from {layout}")
                assert sharded_keys(resumed) == sharded_keys(original)
                assert_close(
                    resumed.train(3).gathered(), original.train(3).gathered(), f"{kind} from {layout}"
                )


def sharded_keys(job):
    states = (job.optimizer.state[parameter] for parameter in job.model.parameters())
    return [{key for key, value in state.items() if isinstance(value, DTensor)} for state in states]


def test_state_that_is_not_shaped_like_its_parameter(cluster, directory):
    cluster.run(other_optimizers, directory, nodes="aa")


def save_late_and_frozen(directory):
    with torch.device("meta"):
        model = torch.nn.Sequential(
            torch.nn.Linear(2001, 1001, bias=False), torch.nn.Linear(1001, 2000, bias=False)
        )
    model[0].requires_grad_(False)
    fully_shard(model, mesh=mesh_of(2)).to_empty(device="cpu")
    shards = [parameter._local_tensor.fill_(1).nbytes for parameter in model.parameters()]
    with flashckpt.Checkpointer(directory) as ckpt:
        handle = ckpt.save(1, {"model": model})
        for parameter in model.parameters():
            parameter.data.zero_()
    assert handle.deferred_bytes >= sum(shards)


def test_frozen_shards_and_those_made_by_to_empty_are_guarded(cluster, directory):
    cluster.run(save_late_and_frozen, directory, nodes="aa")
    assert [bool((weight == 1).all()) for weight in flashckpt.read(directory)["model"].values()] == [
        True,
        True,
    ]
