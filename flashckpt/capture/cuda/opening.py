"""A process's first use of a device: loading the kernels and running the self-test, in the background."""

import atexit
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache, partial

import torch

from flashckpt.capture.cuda.driver import GENERATED, HAND_WRITTEN, Device, DriverError, Way
from flashckpt.capture.cuda.selftest import self_test
from flashckpt.errors import UsageError
from flashckpt.threads import in_background

log = logging.getLogger("flashckpt")

# A fault in a kernel ends the process, so the self-test cannot vouch for a new one. Only scripts/gpu-check
# sets this. Once that has passed on a card, this constant and HAND_WRITTEN go.
_USE_GENERATED_KERNELS = os.environ.get("_FLASHCKPT_GENERATED_KERNELS") == "1"

_EXIT_SECONDS = 10

_opening: dict[int, Future[Device | None]] = {}
_lock = threading.Lock()


def is_blocking() -> bool:
    """Whether torch is to do all copying: by choice, or on ROCm."""
    mode = os.environ.get("FLASHCKPT_CUDA") or "overlapped"
    if mode not in ("blocking", "overlapped"):
        raise UsageError(f"FLASHCKPT_CUDA must be 'blocking' or 'overlapped', not {mode!r}")
    return mode == "blocking" or bool(torch.version.hip)


def open_and_test(index: int) -> tuple[Device | None, list[str]]:
    """The device, unless only torch can copy from it, and a sentence about each way that failed."""
    failures = []
    for kernels in [GENERATED, HAND_WRITTEN] if _USE_GENERATED_KERNELS else [HAND_WRITTEN]:
        try:
            device = Device(index, kernels)
            failures += [f"{way.value} failed: {why}" for way, why in self_test(device).items()]
        except Exception as error:
            failures.append(f"setting up {kernels.file} failed: {error}")
        else:
            if Way.BOUNCE in device.ways:
                return device, failures
    return None, failures


def _open_and_warn(index: int) -> Device | None:
    device, failures = open_and_test(index)
    if failures:
        outcome = "slower ways are used" if device else "torch does the copying, and save waits for it"
        log.warning("on cuda:%d, %s, because %s", index, outcome, "; ".join(failures))
    return device


def start_opening(index: int) -> Future[Device | None]:
    with _lock:
        if index not in _opening:
            _opening[index] = in_background("self-test", partial(_open_and_warn, index))
            atexit.register(wait, [_opening[index]], _EXIT_SECONDS)  # or CUDA could shut down under it
        return _opening[index]


def cuda_device(index: int) -> Device | None:
    """Waits for the self-test. None where torch is to do the copying."""
    return None if is_blocking() else start_opening(index).result()


def pin_slot(index: int, address: int, size: int) -> Callable[[], None] | None:
    """A slot's `Pinner`, given the index."""
    device = start_opening(index).result()
    if device and Way.PINNED_SLOT in device.ways:
        try:
            return device.pin(address, size)
        except DriverError as error:
            _warn_of_refusal(device, str(error))
    return None


@cache  # once, not for each slot
def _warn_of_refusal(device: Device, error: str) -> None:
    log.warning("shared memory cannot be pinned, so save will wait for cuda:%d: %s", device.index, error)
