"""What needs a GPU. The copies are slowed down on the device, so that a missing guard loses its race."""

import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import flashckpt
from flashckpt.capture.cuda import driver
from flashckpt.capture.cuda.spare import Spare
from support.cluster import die
from support.states import assert_same, frozen

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")

WIDTH = 1024
WEIGHTS = 3 * WIDTH * WIDTH * 4
MILLISECOND = 2_000_000  # in device cycles, or a little more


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


@pytest.fixture(autouse=True)
def default_mode(monkeypatch):
    monkeypatch.delenv("FLASHCKPT_CUDA", raising=False)


@pytest.fixture
def ckpt(directory):
    with flashckpt.Checkpointer(directory, persist_every=1000) as ckpt:
        yield ckpt


@pytest.fixture
def slow_copies(monkeypatch):
    def slowed(method):
        def run(device, *arguments):
            with torch.cuda.stream(device.stream):
                torch.cuda._sleep(10 * MILLISECOND)
            method(device, *arguments)

        return run

    for name in ("copy_rows", "transfer"):
        monkeypatch.setattr(driver.Device, name, slowed(getattr(driver.Device, name)))


@pytest.fixture(params=["room for all", "room for some", "no room", "old driver"])
def guard(request, monkeypatch, slow_copies):
    if request.param != "room for all":
        room = WEIGHTS // 2 if request.param == "room for some" else 0
        monkeypatch.setattr(Spare, "room", lambda self, wanted: room)
    if request.param == "old driver":
        monkeypatch.setattr(driver.Device, "hold_streams", driver.Device.hold_torch_streams)
    return request.param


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


def step_with_scaler(state):
    scaler = torch.amp.GradScaler(init_scale=4.0)
    with torch.autocast("cuda", torch.float16):
        loss = state["model"](torch.randn(8, WIDTH, device="cuda")).square().mean()
    scaler.scale(loss).backward()
    scaler.step(state["optimizer"])
    scaler.update()


WRITERS = [
    train,
    write_data,
    average,
    write_foreach,
    write_on_another_stream,
    replace_and_reuse_memory,
    reload_optimizer,
    step_with_scaler,
]


def check_writer(ckpt, state, write):
    """Twice, since a kernel's first launch may wait for the whole device."""
    for _ in range(2):
        torch.cuda.synchronize()
        expected = frozen(state)
        handle = ckpt.save(1, state, persist=False)
        write(state)
        torch.cuda.synchronize()
        assert_holds(ckpt, expected)
        assert not torch.equal(moments(state)[0], expected["optimizer"]["state"][0]["exp_avg"])
    return handle


@pytest.mark.parametrize("kind", ["foreach", "fused", "capturable"])
def test_no_writer_changes_a_save(ckpt, guard, kind):
    for write in WRITERS if kind != "capturable" else WRITERS[:2]:
        handle = check_writer(ckpt, train(make_state(**{kind: True})), write)
    watched = 2 * WEIGHTS * (kind != "capturable")
    if guard == "room for all":
        assert handle.deferred_bytes >= 3 * WEIGHTS
    elif guard == "room for some":
        assert watched < handle.deferred_bytes <= watched + WEIGHTS // 2
    else:
        assert handle.deferred_bytes == watched


@pytest.mark.parametrize("fused", [False, True])
def test_no_writer_changes_a_blocking_save(ckpt, monkeypatch, fused):
    monkeypatch.setenv("FLASHCKPT_CUDA", "blocking")
    with torch.cuda.stream(torch.cuda.Stream()):
        for write in WRITERS:
            check_writer(ckpt, train(make_state(fused=fused)), write)


def test_the_race_is_lost_without_the_guards(ckpt, slow_copies, monkeypatch):
    monkeypatch.setattr(driver.Device, "hold_streams", lambda self, event: None)
    with pytest.raises(AssertionError, match="state/"):
        check_writer(ckpt, train(make_state()), write_data)


def test_an_earlier_alias_cannot_change_a_save(ckpt, guard):
    state = train(make_state())
    aliases = [torch.from_dlpack(tensor) for tensor in moments(state)[:2]] + [moments(state)[4].view(-1)]
    check_writer(ckpt, state, lambda state: torch._foreach_add_(aliases, 1))


def test_training_on_a_stream_of_its_own(ckpt, guard):
    with torch.cuda.stream(torch.cuda.Stream()):
        check_writer(ckpt, train(make_state(fused=True)), train)


def test_a_cuda_graph_of_the_whole_step(ckpt, guard):
    state, graph = make_state(capturable=True, fused=True), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        train(state, 3)
    torch.cuda.synchronize()
    state["optimizer"].zero_grad()
    with torch.cuda.graph(graph):
        train(state)
    check_writer(ckpt, state, lambda state: graph.replay())


def test_a_graph_can_be_captured_during_a_save(ckpt, guard):
    state, counter, graph = train(make_state()), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    expected, stream = frozen(state), torch.cuda.Stream()
    counter.add_(0)
    ckpt.save(1, state, persist=False)
    handle = ckpt.save(2, state, persist=False)
    with torch.cuda.stream(stream):
        graph.capture_begin()
        counter.add_(1)
        moments(state)[0].add_(1)
        handle.staged.result()
        with pytest.raises(flashckpt.CheckpointError, match="CUDA graph"):
            ckpt.save(3, state)
        graph.capture_end()
    graph.replay()
    assert counter.item() == 1
    assert_holds(ckpt, expected)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("room", [0, 64 << 20])
def test_compiled_training(ckpt, slow_copies, monkeypatch, mode, room):
    monkeypatch.setattr(Spare, "room", lambda self, wanted: room)
    torch.compiler.reset()
    state = make_state(foreach=True)
    model = torch.compile(state["model"], mode=mode)
    optimizer_step = torch.compile(state["optimizer"].step, mode=mode)

    def step(state):
        torch.compiler.cudagraph_mark_step_begin()
        state["optimizer"].zero_grad()
        model(torch.randn(8, WIDTH, device="cuda")).square().mean().backward()
        optimizer_step()

    for _ in range(3):
        step(state)
    check_writer(ckpt, state, step)


def test_save_follows_queued_work_without_waiting_for_it(ckpt, guard):
    state = train(make_state(fused=True))
    write_data(state)
    for _ in range(2):
        ckpt.save(1, state, persist=False).staged.result()
    ckpt.wait()
    torch.cuda._sleep(500 * MILLISECOND)
    write_data(state)
    (queued := torch.cuda.Event()).record()
    ckpt.save(2, state, persist=False)
    assert not queued.query()
    assert_holds(ckpt, frozen(state))


def test_reading_a_loss_does_not_wait_for_the_transfer(ckpt):
    state, loss = {"values": torch.rand(1 << 29, device="cuda")}, torch.ones((), device="cuda")
    for _ in range(2):
        ckpt.save(1, state, persist=False).staged.result()
    ckpt.wait()
    ckpt.save(2, state, persist=False)
    assert loss.item() == loss.item() == 1
    assert not driver.cuda_device(0).stream.query()


def test_saves_in_a_row_do_not_share_a_buffer(directory, guard):
    state, expected = train(make_state()), {}
    with flashckpt.Checkpointer(directory) as ckpt:
        for step in range(5):
            expected[step] = frozen(train(state))["model"]
            ckpt.save(step, state)
    for step, model in expected.items():
        assert_same(dict(flashckpt.read(directory, step)["model"]), model)


def _take_all_memory_during_a_save(directory):
    state = {"values": torch.rand(1 << 28, device="cuda")}
    expected = state["values"].cpu()
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(0, {"values": state["values"][:1]}, persist=False).staged.result()
        free = torch.cuda.mem_get_info()[0]
        handle = ckpt.save(1, state, persist=False)
        ballast = torch.empty(free - (128 << 20), dtype=torch.uint8, device="cuda").fill_(1)
        assert handle.deferred_bytes == expected.nbytes
        assert torch.equal(ckpt.load()["values"], expected)
        assert ckpt.save(2, state, persist=False).deferred_bytes == 0
        state["values"].zero_()
        assert ckpt.restore(state).step == 2
        assert torch.equal(state["values"].cpu(), expected)
        return ballast[-1].item()


@pytest.mark.parametrize("settings", ["expandable_segments:False", "expandable_segments:True"])
def test_borrowed_memory_is_given_up_to_training(directory, settings):
    """In a new interpreter, since the allocator reads its settings once."""
    code = (
        f"import sys, {__name__} as tests; sys.exit(tests._take_all_memory_during_a_save(sys.argv[1]) != 1)"
    )
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": settings}
    subprocess.run(
        [sys.executable, "-c", code, directory], env=environment, cwd=Path(__file__).parents[1], check=True
    )


def odd_tensors(seed):
    torch.manual_seed(seed)
    raw = torch.randint(256, (5 << 20,), dtype=torch.uint8, device="cuda")
    complex_values = torch.randn(300, 7, dtype=torch.complex64, device="cuda")
    return {
        "bytes": [
            raw[start : start + size].clone()[start:] for start in range(5) for size in (5, 21, 999_999)
        ],
        "small": [torch.randn(size % 97, device="cuda", dtype=torch.bfloat16) for size in range(3000)],
        "mixed": [torch.randn(100_000, device=device) for device in ("cuda", "cpu") * 4],
        "channels last": torch.randn(64, 32, 3, 3, device="cuda").to(memory_format=torch.channels_last),
        "strided": torch.randn(9000, 9000, device="cuda").t(),
        "conjugate": complex_values.conj(),
        "scalar": torch.randn((), device="cuda"),
        "flags": torch.rand(33, device="cuda") > 0.5,
        "large": torch.randn(70_000_001, device="cuda"),
    }


@pytest.mark.parametrize("way", ["auto", "eager", "pinning refused", "blocking"])
def test_odd_tensors_come_back_from_memory_and_storage(cluster, directory, monkeypatch, caplog, way):
    if way == "pinning refused":
        monkeypatch.setattr(driver, "_PORTABLE_AND_MAPPED", 1 << 20)  # which the driver rejects
    if way == "blocking":
        monkeypatch.setenv("FLASHCKPT_CUDA", "blocking")
    state, expected = odd_tensors(0), odd_tensors(0)
    with flashckpt.Checkpointer(directory, capture="eager" if way == "eager" else "auto") as ckpt:
        ckpt.save(1, state)
        state["large"].zero_()
        state["strided"].zero_()
        state = odd_tensors(1)
        assert ckpt.restore(state).source == "memory"
        assert_same(state, expected)
    assert ("cannot be pinned" in caplog.text) == (way == "pinning refused")
    cluster.evict()
    with flashckpt.Checkpointer(directory) as ckpt, torch.cuda.stream(torch.cuda.Stream()):
        state = odd_tensors(2)
        torch.cuda._sleep(200 * MILLISECOND)
        state["large"].zero_()
        assert ckpt.restore(state).source == "storage"
        assert_same(state, expected)


def test_restore_takes_no_device_memory(ckpt):
    state = train(make_state(fused=True))
    expected = frozen(state)
    ckpt.save(1, state)
    train(state)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ckpt.restore(state)
    assert torch.cuda.max_memory_allocated() == before
    assert_same(frozen(state), expected)


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("mode", ["blocking", "overlapped"])
def test_a_checkpoint_moves_between_devices(ckpt, monkeypatch, mode, source, target):
    monkeypatch.setenv("FLASHCKPT_CUDA", mode)
    saved = train(make_state(0, source, fused=source == "cuda"))
    ckpt.save(1, saved)
    ckpt.restore(state := make_state(1, target, fused=target == "cuda"))
    assert {tensor.device.type for tensor in everything(state)} == {target}
    assert_same(everything(state), everything(saved))
    ckpt.save(2, train(state))
    assert_holds(ckpt, frozen(state))


def _train_under_nccl(directory, wrapper, die_at):
    store = dist.HashStore()
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device("cuda", 0))
    Spare.room = lambda self, wanted: 0
    model = make_state()["model"]
    model = fully_shard(model) if wrapper == "fsdp" else nn.parallel.DistributedDataParallel(model)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": flashckpt.RNG()}
    with flashckpt.Checkpointer(directory, persist_every=1000) as ckpt:
        restored = ckpt.restore(state)
        for step in range(restored.step + 1 if restored else 1, 6):
            handle = ckpt.save(step, train(state))
            assert handle.deferred_bytes == 2 * WEIGHTS
            if step == die_at:
                handle.staged.result()
                die()
        weights = {name: value.tolist()[:4] for name, value in ckpt.load()["model"].items()}
    dist.destroy_process_group()
    return restored and (restored.step, restored.source), weights


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_killed_job_resumes_bit_for_bit_under_nccl(cluster, tmp_path, monkeypatch, wrapper):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    unbroken = cluster.start(_train_under_nccl, tmp_path / "unbroken", wrapper, None)
    assert cluster.run(_train_under_nccl, tmp_path / "run", wrapper, 3) == [signal.SIGKILL]
    [(resumed, weights)] = cluster.run(_train_under_nccl, tmp_path / "run", wrapper, None)
    assert resumed == (3, "memory")
    assert unbroken.outcomes() == [(None, weights)]
    assert "libcuda" not in Path(f"/proc/{cluster.saver_pid()}/maps").read_text()
