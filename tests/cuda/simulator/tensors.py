"""CPU tensors that pass for CUDA ones, and whose in-place operations are queued on the current stream."""

from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from flashckpt.capture.references import tensors_on
from tests.cuda.simulator.runtime import index_of

_QUERIES = {
    Tensor.get_device: lambda index: index,
    Tensor.device.__get__: lambda index: torch.device("cuda", index),
    Tensor.is_cuda.__get__: lambda index: True,
    Tensor.is_cpu.__get__: lambda index: False,
}
_NOT_QUEUED = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}


@contextmanager
def _plain_torch():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _device_of(tensor):
    """None for the host."""
    with torch._C.DisableTorchFunction():
        stream = torch._C._has_storage(tensor) and getattr(tensor.untyped_storage(), "stream", None)
    return stream.device if stream else None


def _place(machine, tensor, index):
    with torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
    if index is None:
        storage.kind = storage.stream = None
        machine.storages.discard(storage)
    else:
        machine.contexts.add(index)
        machine.add_storage(storage, "device", machine.current_stream(index))
    return tensor


def device_storage(machine, size, device):
    machine.unsafe_call()
    machine.add_storage(storage := torch.UntypedStorage(size), "device", machine.current_stream(device.index))
    return storage


def reuse_freed_memory(machine):
    """Overwrite what the current stream has freed, as its next allocations may."""
    stream = machine.current_stream()
    machine.run(machine.queue(stream))  # so that queued operations let go of their operands
    with _plain_torch():
        for storage in machine.device_memory():
            if storage.stream is stream and not tensors_on(storage):
                storage.fill_(0xEE)


class _Placement(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in _QUERIES and (index := _device_of(args[0])) is not None:
            return _QUERIES[function](index)
        if function in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE  # as `with torch.device(...)` sets it
        if function is Tensor.pin_memory or kwargs.pop("pin_memory", False):
            return self._pinned(
                args[0].clone() if function is Tensor.pin_memory else function(*args, **kwargs)
            )
        if function is Tensor.cpu:
            return self._moved(args[0], torch.device("cpu"))
        if function is Tensor.to:
            device, dtype, _, layout = torch._C._nn._parse_to(
                *args[1:], **{k: kwargs[k] for k in kwargs.keys() - {"copy"}}
            )
            tensor = args[0].to(dtype or args[0].dtype, memory_format=layout, copy=kwargs.get("copy", False))
            return self._moved(tensor, device) if device else tensor
        if (device := kwargs.get("device")) is not None and function is not torch._C._nn._parse_to:
            if torch.device(device).type == "meta":
                return function(*args, **kwargs)
            made = function(*args, **{**kwargs, "device": "cpu"})
            return _place(self._machine, made, self._index(torch.device(device)))
        return function(*args, **kwargs)

    def _index(self, device):
        return index_of(self._machine, device) if device.type == "cuda" else None

    def _moved(self, tensor, device):
        index = self._index(device)
        return tensor if index == _device_of(tensor) else _place(self._machine, tensor.clone(), index)

    def _pinned(self, tensor):
        self._machine.unsafe_call()
        self._machine.add_storage(tensor.untyped_storage(), "buffer")
        return tensor


class _Operand:
    """It keeps a tensor's memory, but unlike an alias does not count as another holder."""

    def __init__(self, tensor):
        tensor = tensor.clone() if _device_of(tensor) is None else tensor
        self._dtype = tensor.dtype
        self._view = (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        return torch.empty(0, dtype=self._dtype).set_(*self._view)


def _run_later(function, operands):
    with _plain_torch():
        args, kwargs = tree_map_only(_Operand, _Operand.tensor, operands)
        function(*args, **kwargs)


class _Ordering(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        machine, kwargs = self._machine, kwargs or {}
        with torch._C.DisableTorchFunction():
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            index = next((index for index in map(_device_of, tensors) if index is not None), None)
            if index is None or function.is_view:
                return function(*args, **kwargs)
            stream = machine.current_stream(index)
            if self._can_be_queued(function, args, tensors):
                action = partial(_run_later, function, tree_map_only(Tensor, _Operand, (args, kwargs)))
                stream.graph.actions.append(action) if stream.graph else machine.queue(stream, action)
                return args[0] if function._schema.returns else None
            machine.run(machine.queue(stream))
            result = function(*args, **kwargs)
            for made in tree_leaves(result):
                if isinstance(made, Tensor) and not any(made is tensor for tensor in tensors):
                    _place(machine, made, index)
            return result

    @staticmethod
    def _can_be_queued(function, args, tensors):
        return (
            function._schema.name.endswith("_")
            and not _NOT_QUEUED.intersection(function.tags)
            and all(_device_of(written) is not None for written in tree_leaves(args[0]))
            and not any(tensor.is_conj() or tensor.is_neg() for tensor in tensors)
        )


@contextmanager
def device_tensors(machine):
    with _Placement(machine), _Ordering(machine):
        yield
