"""Tensors that are not one block of memory: sparse, quantized, and subclasses that wrap other tensors."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from flashckpt.state.containers import Unstorable

_LAYOUT, _IS_QUANTIZED = attrgetter("layout"), attrgetter("is_quantized")
_CONTEXT = "__context__"


def are_dense(tensors: Collection[Tensor]) -> bool:
    """For instances of `Tensor` or `Parameter` itself."""
    return set(map(_LAYOUT, tensors)) <= {torch.strided} and not any(map(_IS_QUANTIZED, tensors))


def has_own_dispatch(cls: Any) -> bool:
    return issubclass(cls, Tensor) and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def split_sparse(tensor: Tensor) -> dict[str, Any]:
    tensor, parts = tensor.detach(), {"layout": tensor.layout, "shape": tensor.shape}
    if tensor.layout is torch.sparse_coo:
        return parts | {
            "is_coalesced": tensor.is_coalesced(),
            "indices": tensor._indices(),
            "values": tensor._values(),
        }
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        compressed, plain = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        compressed, plain = tensor.ccol_indices(), tensor.row_indices()
    else:
        raise Unstorable(f"a tensor of layout {tensor.layout}", "Convert it with to_dense().")
    return parts | {"compressed_indices": compressed, "indices": plain, "values": tensor.values()}


def join_sparse(parts: dict[str, Any]) -> Tensor:
    # Unchecked indices would let a malformed checkpoint write outside the tensor.
    arguments = parts["indices"], parts["values"], parts["shape"]
    if parts["layout"] is torch.sparse_coo:
        return torch.sparse_coo_tensor(*arguments, is_coalesced=parts["is_coalesced"], check_invariants=True)
    return torch.sparse_compressed_tensor(
        parts["compressed_indices"], *arguments, layout=parts["layout"], check_invariants=True
    )


def split_quantized(tensor: Tensor) -> dict[str, Any]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise Unstorable(f"a tensor of {tensor.dtype}", "Convert it with dequantize().")
    parts = {"shape": tensor.shape, "values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return parts | {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def join_quantized(parts: dict[str, Any]) -> Tensor:
    arguments = parts["values"], parts["scale"], parts["zero_point"]
    if "axis" in parts:
        return torch._make_per_channel_quantized_tensor(*arguments, parts["axis"])
    return torch._make_per_tensor_quantized_tensor(*arguments)


def split_subclass(tensor: Any) -> dict[str, Any]:
    if tensor.is_nested or not hasattr(tensor, "__tensor_flatten__"):
        raise Unstorable(f"a {type(tensor).__name__} that cannot be flattened", "Save its inner tensors.")
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    return inner | {"shape": tensor.shape, "stride": tensor.stride(), _CONTEXT: context}


def inner_tensors(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if name not in ("shape", "stride", _CONTEXT)}


def join_subclass(parts: dict[str, Any], cls: Any) -> Tensor:
    return cls.__tensor_unflatten__(inner_tensors(parts), parts[_CONTEXT], parts["shape"], parts["stride"])
