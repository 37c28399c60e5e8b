"""The GPU benchmark and scripts/gpu-check, as far as they can run without a GPU."""

import runpy
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from benchmarks.results import Measure, Report, Result, Target
from benchmarks.suites import cuda
from benchmarks.workloads import DESCRIPTIONS, state_bytes
from tests.cuda.simulator import simulated_gpus

SCRIPT = str(Path(__file__).parents[2] / "scripts" / "gpu-check")


@pytest.mark.parametrize("workload", ["gpt2-xl", "llama-1b", "llama-8b-lora", "resnet50-ema"])
def test_a_workload_is_as_large_as_it_is_said_to_be(workload):
    assert DESCRIPTIONS[workload].endswith(f" {state_bytes(workload) / 1e9:.1f} GB")


@pytest.mark.parametrize(
    ("contender", "workload"), [("flashckpt", "resnet50-ema"), ("by hand", "llama-8b-lora")]
)
def test_a_turn_runs_on_a_simulated_gpu(directory, monkeypatch, contender, workload):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device, dtype: autocast("cpu", dtype))
    monkeypatch.setattr(cuda, "_FIRST_SAVES", 2)
    with simulated_gpus() as gpu:
        gpu.free_memory = 12 << 30
        samples = cuda.whole_turn(contender, workload, str(directory), quick=True)[contender]
    expected = {cuda._FIRST_STALL, cuda._LOST_AT_FIRST, cuda._STALL, cuda._STAGED, cuda._LOST_LONG}
    assert samples.keys() - expected == ({cuda._FROM_MEMORY} if contender == "flashckpt" else set())
    assert all(samples[name] for name in expected)


def test_gpu_check_refuses_to_pass_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", [SCRIPT])
    with pytest.raises(SystemExit, match="no CUDA device"):
        runpy.run_path(SCRIPT, run_name="__main__")


def test_gpu_check_judges_its_parts_together(tmp_path, monkeypatch):
    measure = Measure("lost", "ms", Target(times=20))
    rows = {"gpt2-xl": ("flashckpt", "flashckpt", 10), "gpt2-xl-blocking": ("DCP tuned", "peer", 430)}

    def run(command, environment, log):
        log.write_text(f"kernels {environment['_FLASHCKPT_GENERATED_KERNELS']}\n")
        if log.stem not in rows:
            return "FAILED"
        report = Report({"gpu": "a card"}, False, [Result("cuda", "gpt2-xl", measure, *rows[log.stem])])
        Path(command[-1].removeprefix("--json=")).write_bytes(msgspec.json.encode(report))
        return "passed"

    main = runpy.run_path(SCRIPT)["main"]
    main.__globals__["run_within_limit"] = run
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for parts, status in [(["gpt2-xl", "tests-hand-written"], 1), (["gpt2-xl-blocking"], 0)]:
        monkeypatch.setattr(sys, "argv", [SCRIPT, f"--out={tmp_path}", *parts])
        assert main() == status
    report = (tmp_path / "report.md").read_text()
    for text in ("a card", "43x", "1 of 1 targets met", "lora | not run", "FAILED", "kernels 0", "kernels 1"):
        assert text in report
