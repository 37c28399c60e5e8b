"""What torch does not offer of the CUDA driver: a private stream, pinning, and one small kernel."""

import ctypes
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import torch

from flashckpt.errors import CheckpointError, UsageError

log = logging.getLogger("flashckpt")

PIN_CHUNK = 512 << 20
"""Memory is pinned in pieces of this size. The driver refuses a transfer that spans two."""
_NON_BLOCKING = 1
_URGENT = -100  # the driver clamps it to the highest priority
_PORTABLE_AND_MAPPED = 3
_RELAXED_CAPTURE = 2
_THREADS_A_BLOCK = 1024
_STREAMS_A_POOL = 32

_HANDLE = POINTER(c_void_p)
_SIGNATURES: dict[str, list[Any]] = {
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxWaitEvent": [c_void_p, c_void_p],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuMemHostGetDevicePointer_v2": [POINTER(c_uint64), c_void_p, c_uint],
    "cuMemHostRegister_v2": [c_void_p, c_uint64, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_uint64, c_void_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuModuleLoadData": [_HANDLE, c_char_p],
    "cuStreamCreateWithPriority": [_HANDLE, c_uint, c_int],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
}


class DriverError(CheckpointError):
    pass


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _function(name: str) -> Any:
    function = getattr(_library(), name)
    function.argtypes = _SIGNATURES[name]
    return function


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        text = c_char_p()
        _function("cuGetErrorName")(status, byref(text))
        raise DriverError(f"{name} failed with {text.value.decode() if text.value else status}")


def _made_by(name: str, *arguments: Any) -> int:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle.value or 0


class Device:
    """Its methods are for use inside `entered`, but for `pin`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.lock = threading.Lock()
        """Held while one save fills the stream."""
        _call("cuDeviceGet", byref(device := c_int()), index)
        self._context = _made_by("cuDevicePrimaryCtxRetain", device)
        with self.entered():
            module = _made_by("cuModuleLoadData", files(__package__).joinpath("copy_rows.ptx").read_bytes())
            self._kernel = _made_by("cuModuleGetFunction", module, b"copy_rows")
            self._pause = _made_by("cuModuleGetFunction", module, b"pause")
            # A stream from torch's pool could be one that the training code uses too.
            self._stream = _made_by("cuStreamCreateWithPriority", _NON_BLOCKING, _URGENT)
            self.stream = torch.cuda.ExternalStream(self._stream, index)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Let any thread call the driver, without spoiling a graph that another is capturing."""
        _call("cuCtxPushCurrent_v2", self._context)
        _call("cuThreadExchangeStreamCaptureMode", byref(mode := c_int(_RELAXED_CAPTURE)))
        try:
            yield
        finally:
            _call("cuThreadExchangeStreamCaptureMode", byref(mode))
            _made_by("cuCtxPopCurrent_v2")

    def copy_rows(self, table: int, rows: int, source_base: int = 0, destination_base: int = 0) -> None:
        """Queue the copies of the table at a pinned address, which must outlive them."""
        if rows:
            values = (c_uint64 * 3)(table, source_base, destination_base)
            first = ctypes.addressof(values)
            pointers = (c_void_p * 3)(first, first + 8, first + 16)
            shape = (rows, 1, 1, _THREADS_A_BLOCK, 1, 1)
            _call("cuLaunchKernel", self._kernel, *shape, 0, self._stream, pointers, None)

    def transfer(self, rows: list[list[int]], source_base: int, destination_base: int) -> None:
        """Queue copies to the host on a copy engine, which leaves the processors to training.

        The engine stays with a stream for as long as it has copies ready, so `loss.item()` would wait for
        all of these. A row of no bytes runs an empty kernel, during which the engine serves other streams.
        """
        for source, destination, size in rows:
            if size:
                addresses = (destination_base + destination, source_base + source)
                _call("cuMemcpyDtoHAsync_v2", *addresses, size, self._stream)
            else:
                _call("cuLaunchKernel", self._pause, 1, 1, 1, 1, 1, 1, 0, self._stream, None, None)

    def mark(self) -> torch.cuda.Event:
        """An event for all that is queued so far. Waiting for it takes no processor time."""
        event = torch.cuda.Event(blocking=True)
        event.record(self.stream)
        return event

    def hold_streams(self, event: torch.cuda.Event) -> None:
        """Make whatever is queued on this device from now on wait for `event`."""
        if hasattr(_library(), "cuCtxWaitEvent"):
            _call("cuCtxWaitEvent", self._context, event.cuda_event)
        else:
            self.hold_torch_streams(event)

    def hold_torch_streams(self, event: torch.cuda.Event) -> None:
        """The best that drivers before CUDA 12.5 allow."""
        for stream in {torch.cuda.current_stream(self.index).cuda_stream, *self._torch_streams}:
            _call("cuStreamWaitEvent", stream, event.cuda_event, 0)

    @cached_property
    def _torch_streams(self) -> set[int]:
        lowest, highest = self.stream.priority_range()
        return {torch.cuda.default_stream(self.index).cuda_stream} | {
            torch.cuda.Stream(self.index, priority).cuda_stream
            for priority in range(highest, lowest + 1)
            for _ in range(_STREAMS_A_POOL)
        }

    def pin(self, address: int, size: int) -> Callable[[], None] | None:
        """Let every device reach this memory. Returns what undoes that, or None if it is refused."""
        try:
            with ExitStack() as undo, self.entered():
                for start in range(address, address + size, PIN_CHUNK):
                    length = min(PIN_CHUNK, address + size - start)
                    _call("cuMemHostRegister_v2", start, length, _PORTABLE_AND_MAPPED)
                    undo.callback(self._unpin, start)
                    _call("cuMemHostGetDevicePointer_v2", byref(mapped := c_uint64()), start, 0)
                    if mapped.value != start:
                        raise DriverError("the device sees host memory at other addresses")
                return undo.pop_all().close
        except DriverError as error:
            log.warning("shared memory cannot be pinned, so save will wait for the device: %s", error)
            return None

    def _unpin(self, address: int) -> None:
        with self.entered():
            _function("cuMemHostUnregister")(address)  # after a device fault this fails, and need not work


def cuda_device(index: int) -> Device | None:
    """None where torch is to do the copying: by choice, on ROCm, or if the kernel cannot be loaded."""
    mode = os.environ.get("FLASHCKPT_CUDA") or "overlapped"
    if mode not in ("blocking", "overlapped"):
        raise UsageError(f"FLASHCKPT_CUDA must be 'blocking' or 'overlapped', not {mode!r}")
    return _opened(index) if mode == "overlapped" and not torch.version.hip else None


@cache
def _opened(index: int) -> Device | None:
    try:
        return Device(index)
    except (OSError, DriverError) as error:
        log.warning("save will wait while torch copies from cuda:%d: %s", index, error)
        return None
