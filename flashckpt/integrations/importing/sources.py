"""Other programs' checkpoints as nested dicts. None of their code runs, and tensors are read on demand."""

import io
import json
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from flashckpt.errors import DamagedError, UsageError
from flashckpt.integrations import torchfile
from flashckpt.integrations.trees import unflatten
from flashckpt.state.values import TORCH_DTYPES

DCP_METADATA = ".metadata"
_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class OnDisk(Tensor):
    """A tensor on the meta device, with the means to read its values."""

    read: Callable[[], Tensor]


def values_of(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, OnDisk) else tensor


def open_source(path: Path) -> Any:
    if (path / DCP_METADATA).is_file():
        return _dcp(path)
    if path.is_dir():
        if not (name := next((name for name in _IN_A_FOLDER if (path / name).is_file()), None)):
            raise UsageError(f"{path} has none of {', '.join((DCP_METADATA, *_IN_A_FOLDER))}")
        path /= name
    if not path.name.endswith(".index.json"):
        return _file(path)
    names = dict.fromkeys(json.loads(path.read_bytes())["weight_map"].values())
    return {key: value for name in names for key, value in _file(_inside(path.parent, name)).items()}


def _inside(folder: Path, name: str) -> Path:
    if Path(name).name != name:
        raise DamagedError(f"the checkpoint in {folder} names a file outside it: {name!r}")
    return folder / name


def _file(path: Path) -> Any:
    if path.suffix != ".safetensors":
        return torchfile.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return load_file(path)  # it maps the file


class _InertUnpickler(pickle.Unpickler):
    """DCP's metadata is a pickle. Whatever class or function it names becomes a mere holder of attributes."""

    def find_class(self, module: str, name: str) -> Any:
        class Inert:
            def __init__(self, *args: Any) -> None:
                self.args = args

            def __setstate__(self, state: Any) -> None:
                vars(self).update(state if isinstance(state, dict) else {"fields": state})

        if module == "torch" and name in TORCH_DTYPES:
            return TORCH_DTYPES[name]
        return (lambda sizes: tuple(sizes)) if (module, name) == ("torch", "Size") else Inert


def _dcp(folder: Path) -> dict[Any, Any]:
    metadata = _InertUnpickler(io.BytesIO((folder / DCP_METADATA).read_bytes())).load()
    places = {
        (index.fqn, getattr(index, "offset", None)): place for index, place in metadata.storage_data.items()
    }
    leaves = []
    for name, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            chunks = {
                chunk.offsets: places[name, chunk.offsets] for chunk in entry.chunks if all(chunk.sizes)
            }
            value = torch.empty(entry.size, dtype=entry.properties.fields[0], device="meta").as_subclass(
                OnDisk
            )
            value.read = partial(_assemble, folder, name, entry.size, value.dtype, chunks)
        else:
            value = _read_item(folder, places[name, None])
        leaves.append(((metadata.planner_data or {}).get(name, (name,)), value))
    return unflatten(leaves)


def _read_item(folder: Path, place: Any) -> Any:
    if getattr(place, "transform_descriptors", None):
        raise UsageError(f"{folder} was written with DCP extensions, which flashckpt cannot read")
    with open(_inside(folder, place.relative_path), "rb") as file:
        file.seek(place.offset)
        return torch.load(io.BytesIO(file.read(place.length)), "cpu", weights_only=True)


def _assemble(
    folder: Path, name: str, shape: tuple[int, ...], dtype: torch.dtype, chunks: dict[tuple[int, ...], Any]
) -> Tensor:
    whole, covered = torch.empty(shape, dtype=dtype, device="cpu"), 0
    for offsets, place in chunks.items():
        chunk = _read_item(folder, place)
        whole[box(offsets, chunk.shape)] = chunk
        covered += chunk.numel()
    if covered != whole.numel():
        raise DamagedError(f"the pieces of {name!r} in {folder} do not tile it")
    return whole


def box(offset: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
