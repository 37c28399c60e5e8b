"""Each way of copying, the self-test that chooses among them, and restoring to a simulated GPU."""

import math
import os
import subprocess
import sys

import pytest
import torch

import flashckpt
from flashckpt.capture.cuda import upload
from flashckpt.cli._doctor.gpus import check_gpus
from flashckpt.cli._doctor.report import NodeReport
from support.states import assert_same, frozen
from tests.cuda.scenarios import checkpointer
from tests.cuda.simulator import simulated_gpus
from tests.cuda.training import permuted_tensors

STAGED = {("kernel", "device", "device"), ("engine", "device", "shared")}
DIRECT = {("kernel", "device", "shared")}
BOUNCED_OUT, BOUNCED_IN = {("kernel", "device", "buffer")}, {("kernel", "buffer", "device")}
STRAIGHT_IN = {("engine", "shared", "device")}


def odd_state(seed):
    torch.manual_seed(seed)
    raw = torch.randint(256, (1 << 20,), dtype=torch.uint8, device="cuda")
    return {
        "bytes": [raw[: start + size].clone()[start:] for start in range(3) for size in (5, 299_999)],
        "small": [torch.randn(size * 7 % 97, device="cuda", dtype=torch.bfloat16) for size in range(20)],
        "on the host": torch.randn(1000),
        "with gaps": torch.randn(30, 50, device="cuda")[:, :20],
        "conjugate": torch.randn(30, 7, dtype=torch.complex64, device="cuda").conj(),
        "scalar": torch.randn((), device="cuda"),
        "large": torch.randn(1_500_001, device="cuda"),
        **permuted_tensors(seed),
    }


def round_trip(gpu, ckpt):
    """Returns the routes that most of the bytes took."""
    state, expected, restored = odd_state(0), odd_state(0), odd_state(1)
    ckpt.save(1, state)
    state["large"].zero_()
    state["channels last"].zero_()
    assert ckpt.restore(restored).source == "memory"
    assert_same(restored, expected)
    return {route for route, size in gpu.moved.items() if size > 5 << 20}


def garbling(*routes):
    return {"garbles": lambda route: route in routes}


def refusing(function, when=lambda *arguments: True):
    return {"refuses": lambda name, arguments: name == function and when(*arguments)}


FLAWS = {
    "none": ({}, STAGED | STRAIGHT_IN, None),
    "staging": (garbling(("kernel", "device", "device")), DIRECT | STRAIGHT_IN, "staging in spare"),
    "copy engine": (garbling(("engine", "device", "shared")), BOUNCED_OUT | STRAIGHT_IN, "saving straight"),
    "kernel to slot": (garbling(*DIRECT), BOUNCED_OUT | STRAIGHT_IN, "saving straight"),
    "straight in": (garbling(*STRAIGHT_IN), STAGED | BOUNCED_IN, "restoring straight"),
    "read-only pins": (
        refusing("cuMemHostRegister_v2", lambda address, size, flags: flags & 8),
        STAGED | BOUNCED_IN,
        "restoring straight",
    ),
    "all pins": (refusing("cuMemHostRegister_v2"), BOUNCED_OUT | BOUNCED_IN, "saving straight"),
    "slots' pins": (
        refusing("cuMemHostRegister_v2", lambda address, size, flags: size > 1 << 20 and flags < 8),
        BOUNCED_OUT | STRAIGHT_IN,
        "cannot be pinned",
    ),
    "snapshots' pins": (
        refusing("cuMemHostRegister_v2", lambda address, size, flags: size > 1 << 20 and flags & 8),
        STAGED | BOUNCED_IN,
        "restore goes on",
    ),
    "buffers, out": (garbling(*BOUNCED_OUT), set(), "torch does the copying"),
    "buffers, in": (garbling(*BOUNCED_IN), set(), "torch does the copying"),
    "kernels": (refusing("cuModuleLoadData"), set(), "torch does the copying"),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_way_gives_way_to_the_next_with_one_warning(directory, caplog, flaw):
    settings, routes, warning = FLAWS[flaw]
    with simulated_gpus() as gpu:
        vars(gpu).update(settings)
        with checkpointer(directory) as ckpt:
            assert round_trip(gpu, ckpt) == routes
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in message for message in warnings] == ([True] if warning else [])
    assert not gpu.pins


@pytest.mark.parametrize(("room", "pins"), [(None, True), (0, True), (0, False)])
def test_permuted_tensors_need_no_launch_of_their_own(directory, room, pins):
    with simulated_gpus(generated_kernels=True) as gpu, checkpointer(directory, room) as ckpt:
        gpu.refuses = lambda name, arguments: name == "cuMemHostRegister_v2" and not pins
        round_trip(gpu, ckpt)
        state = {"weights": [torch.rand(8, 4, 3, 3, device="cuda").permute(0, 3, 1, 2) for _ in range(100)]}
        expected = frozen(state)
        gpu.moved.clear()
        launches = gpu.calls["cuLaunchKernel"]
        ckpt.save(2, state)
        torch._foreach_zero_(state["weights"])
        ckpt.restore(state)
        assert_same(state, expected)
        assert gpu.calls["cuLaunchKernel"] == launches + 2
        assert [size for route, size in gpu.moved.items() if "permuted" in route] == [100 * 288 * 4] * 2


@pytest.mark.parametrize("flaw", ["permuting", "loading"])
def test_flawed_generated_kernels_give_way(directory, caplog, flaw):
    with simulated_gpus(generated_kernels=True) as gpu, checkpointer(directory) as ckpt:
        gpu.garbles = lambda route: "permuted" in route
        gpu.refuses = lambda name, given: (
            flaw == "loading" and name == "cuModuleLoadData" and b"NVVM" in given[1]
        )
        assert round_trip(gpu, ckpt) == STAGED | STRAIGHT_IN
    assert caplog.text.count("slower ways are used") == 1


def test_the_generated_kernels_are_off_unless_gpu_check_asks():
    environment = {name: value for name, value in os.environ.items() if "FLASHCKPT" not in name}
    code = "from flashckpt.capture.cuda import opening; print(opening._USE_GENERATED_KERNELS)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"False\n"


def test_the_blocking_mode_never_calls_the_driver(directory, monkeypatch):
    with simulated_gpus() as gpu, checkpointer(directory) as ckpt:
        monkeypatch.setenv("FLASHCKPT_CUDA", "blocking")
        round_trip(gpu, ckpt)
        assert not gpu.calls
        monkeypatch.setenv("FLASHCKPT_CUDA", "fast")
        with pytest.raises(flashckpt.CheckpointError, match="'blocking' or 'overlapped', not 'fast'"):
            ckpt.save(2, odd_state(0))


@pytest.mark.parametrize(("bounce_speed", "pinned_parts"), [(0, 3), (math.inf, 1)])
def test_restore_stops_pinning_if_buffers_would_be_faster(directory, monkeypatch, bounce_speed, pinned_parts):
    monkeypatch.setattr("flashckpt.format.parts.LARGEST_PART", 4 << 20)
    monkeypatch.setattr(upload, "_ENOUGH_TO_JUDGE", 1)
    monkeypatch.setattr(upload, "_BOUNCE_SPEED_PER_THREAD", bounce_speed)
    monkeypatch.setattr(upload, "_BEST_BOUNCE_SPEED", bounce_speed)
    with simulated_gpus() as gpu, checkpointer(directory) as ckpt:
        expected = frozen(state := {"values": torch.rand(3 << 20, device="cuda")})
        ckpt.save(1, state)
        state["values"].zero_()
        gpu.moved.clear()
        ckpt.restore(state)
        assert_same(state, expected)
    assert round(gpu.moved["engine", "shared", "device"] / (4 << 20)) == pinned_parts


@pytest.mark.parametrize("generated_kernels", [False, True])
def test_odd_tensors_in_many_parts_come_back_from_storage(cluster, directory, monkeypatch, generated_kernels):
    monkeypatch.setattr("flashckpt.format.parts.LARGEST_PART", 400_000)
    with simulated_gpus(seed=1, generated_kernels=generated_kernels):
        with flashckpt.Checkpointer(directory) as ckpt:
            ckpt.save(1, odd_state(0))
        cluster.evict()
        with flashckpt.Checkpointer(directory) as ckpt:
            state = odd_state(1)
            assert ckpt.restore(state).source == "storage"
        assert_same(state, odd_state(0))


def test_the_doctor_runs_the_self_test_on_each_gpu():
    with simulated_gpus() as gpu:
        gpu.refuses = lambda name, arguments: name == "cuMemHostRegister_v2" and gpu.device == 1
        check_gpus(report := NodeReport("node", "version"))
    healthy, flawed = report.findings
    assert (healthy.level, flawed.level) == ("ok", "warning")
    assert "cuda:1" in flawed.message and "cuMemHostRegister_v2 failed" in flawed.message
