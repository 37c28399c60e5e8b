"""The self-test of each GPU, as a trainer runs it."""

import ctypes
import time

from flashckpt.cli._doctor.report import NodeReport


def check_gpus(report: NodeReport) -> None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return  # without spending seconds on importing torch
    import torch

    from flashckpt.capture.cuda.opening import is_blocking, open_and_test

    if not torch.cuda.is_available():
        fix = "To train on one, install a CUDA build of torch, and check CUDA_VISIBLE_DEVICES."
        return report.add("gpu", "warning", "a CUDA driver is installed, but torch sees no GPU", fix)
    if is_blocking():
        fix = "Unset FLASHCKPT_CUDA, unless this driver is known to be troublesome."
        return report.add("gpu", "warning", "torch does the copying, and save waits for it", fix)
    for index in range(torch.cuda.device_count()):
        name, started = f"cuda:{index} ({torch.cuda.get_device_name(index)})", time.perf_counter()
        _, failures = open_and_test(index)
        if failures:
            fix = "Checkpoints stay correct, but are slower. Free some GPU memory, or try a newer driver."
            report.add("gpu", "warning", f"on {name}, {'; '.join(failures)}", fix)
        else:
            milliseconds = (time.perf_counter() - started) * 1e3
            report.add("gpu", "ok", f"{name} opened and passed the self-test in {milliseconds:.0f} ms")
