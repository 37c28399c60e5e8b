"""An object as torch.save would pickle it, and the tensors whose bytes belong beside the pickle."""

import copyreg
import io
import pickle
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _rebuild_tensor_v2, _rebuild_tensor_v3
from torch.serialization import location_tag, normalize_storage_type
from torch.storage import TypedStorage, UntypedStorage, _dtype_to_storage_type_map

from flashckpt.format.schema import MOST_DIMENSIONS

_STORAGE_CLASSES = {dtype: getattr(torch, name) for dtype, name in _dtype_to_storage_type_map().items()}


class StorageName(tuple[Any, ...]):
    """What torch.load is told of a storage: its class, its member of the archive, its device and length."""

    __slots__ = ()


def recipe(
    key: int,
    size: int,
    location: str,
    dtype: torch.dtype,
    view: tuple[int, tuple[int, ...], tuple[int, ...], bool],
) -> tuple[Any, ...]:
    """The reduction of a tensor. `view` is its offset, shape, strides and `requires_grad`."""
    if kind := _STORAGE_CLASSES.get(dtype):
        name = StorageName(("storage", kind, str(key), location, size // dtype.itemsize))
        return _rebuild_tensor_v2, (name, *view, None)
    return _rebuild_tensor_v3, (
        StorageName(("storage", UntypedStorage, str(key), location, size)),
        *view,
        None,
        dtype,
    )


@cache
def _location(device: torch.device) -> str:
    return location_tag(UntypedStorage(device=device))


class Pickled(NamedTuple):
    data: bytes
    storages: list[Tensor]
    """By key, a contiguous tensor that spans each storage."""


class _Storages:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._known: dict[int, tuple[int, torch.dtype]] = {}

    def key(self, storage: UntypedStorage, dtype: torch.dtype, spanning: Tensor | None) -> int:
        key, first_dtype = self._known.setdefault(storage._cdata, (len(self.tensors), dtype))
        if key == len(self.tensors):
            if spanning is None:
                spanning = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self.tensors.append(spanning)
        elif first_dtype != dtype and storage.nbytes():
            raise RuntimeError(
                "Cannot save multiple tensors or storages that view the same data as different types"
            )
        return key

    def reduce(self, tensor: Tensor, protocol: int) -> Any:
        """For a plain tensor this is several times faster than torch's own, and lets it be guarded."""
        if (
            tensor.__dict__
            or not (tensor.is_cpu or tensor.is_cuda)
            or tensor.layout != torch.strided
            or tensor.is_quantized
            or tensor.is_nested
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            return tensor.__reduce_ex__(protocol)
        storage, dtype = tensor.untyped_storage(), tensor.dtype
        size = storage.nbytes()
        spans_it = size == tensor.nbytes and tensor.is_contiguous() and tensor.dim() <= MOST_DIMENSIONS
        key = self.key(storage, dtype, tensor if spans_it else None)
        view = (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.requires_grad)
        return recipe(key, size, _location(tensor.device), dtype, view)

    def name(self, value: TypedStorage | UntypedStorage) -> tuple[Any, ...]:
        if isinstance(value, TypedStorage):
            storage, dtype, kind = value._untyped_storage, value.dtype, _STORAGE_CLASSES[value.dtype]
        else:
            storage, dtype, kind = value, torch.uint8, normalize_storage_type(type(value))
        key = self.key(storage, dtype, None)
        return "storage", kind, str(key), location_tag(storage), storage.nbytes() // dtype.itemsize


def dump(
    obj: object, reducers: dict[type, Any] | None = None, module: Any = pickle, protocol: int = 2
) -> Pickled:
    storages = _Storages()
    named = frozenset({StorageName, *torch._storage_classes})

    class Pickler(module.Pickler):
        @staticmethod
        def persistent_id(value: Any) -> tuple[Any, ...] | None:
            if type(value) in named:
                return tuple(value) if type(value) is StorageName else storages.name(value)
            return None

    pickler = Pickler(buffer := io.BytesIO(), protocol=protocol)
    if module is pickle:
        pickler.dispatch_table = {
            **copyreg.dispatch_table,
            Tensor: lambda tensor: storages.reduce(tensor, protocol),
            **(reducers or {}),
        }
    pickler.dump(obj)
    # The class keeps `storages` until the next collection, and a second holder would forbid a guard.
    tensors, storages.tensors = storages.tensors, []
    return Pickled(buffer.getvalue(), tensors)
