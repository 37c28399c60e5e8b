"""The files that an export makes."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flashckpt.errors import StateError, listed
from flashckpt.format.dtypes import DTYPES
from flashckpt.format.parts import Box, lay_out
from flashckpt.integrations.exporting.reading import StoredStep, Unread
from flashckpt.integrations.torchfile import pickling
from flashckpt.saver import outputs
from flashckpt.saver.outputs import Options
from flashckpt.saver.torchzip import PICKLE, Member, storage_member, write_archive
from flashckpt.state.values import DTYPE_NAMES

Advance = Callable[[int], None]
SUFFIX = ".safetensors"


class TorchFile:
    def __init__(self, step: StoredStep, state: Any, location: str) -> None:
        self.tensors: list[Unread] = []
        self._step = step
        self._location = location
        self._pickle = pickling.dump(state, {Unread: self._reduce}).data

    def _reduce(self, tensor: Unread) -> tuple[Any, ...]:
        self.tensors.append(tensor)  # pickle asks once for each object
        strides = tuple(math.prod(tensor.shape[dim + 1 :]) for dim in range(len(tensor.shape)))
        view = (0, tensor.shape, strides, False)
        return pickling.recipe(len(self.tensors) - 1, tensor.size, "cpu", tensor.dtype, view)

    def write(self, options: Options, advance: Advance) -> list[str]:
        def members() -> Iterator[Member]:
            yield Member(PICKLE, len(self._pickle), [self._pickle])
            for key, chunks in enumerate(self._step.contents(self.tensors, advance)):
                yield Member(storage_member(key), self.tensors[key].size, chunks)

        with outputs.replacing(self._location, options) as sink:
            write_archive(sink, members())
        return [self._location]


def _named(value: Any, name: str = "") -> Iterator[tuple[str, Unread]]:
    if isinstance(value, Unread):
        yield name or "tensor", value
    elif isinstance(value, Mapping | list | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(child, f"{name}.{key}" if name else str(key))


class Safetensors:
    """One file, or numbered files and an index as Hugging Face reads them. Tied tensors have one name."""

    def __init__(self, step: StoredStep, state: Any, location: str, largest_file: int) -> None:
        self._names: dict[Unread, str] = {}
        for name, tensor in _named(state):
            self._names.setdefault(tensor, name)
        self.tensors = list(self._names)
        self._step = step
        self._location = location
        self._check()
        self._files: list[list[Box]] = []
        room = -1
        for number, (tensor, name) in enumerate(self._names.items()):
            if tensor.size > room:
                self._files.append([])
                room = largest_file
            self._files[-1].append(
                Box(number, name, DTYPE_NAMES[tensor.dtype], (), tensor.shape, tensor.size)
            )
            room -= tensor.size

    def _check(self) -> None:
        if not self.tensors:
            raise StateError(f"the chosen part of step {self._step.step} has no tensors")
        if len({*self._names.values(), "__metadata__"}) <= len(self.tensors):
            raise StateError("two tensors would have one name in safetensors. Export a torch file instead.")
        odd = [
            name for tensor, name in self._names.items() if not DTYPES[DTYPE_NAMES[tensor.dtype]].safetensors
        ]
        if odd:
            raise StateError(f"safetensors lacks the dtype of {listed(odd)}. Export a torch file instead.")

    def write(self, options: Options, advance: Advance) -> list[str]:
        index = f"{self._location}.index.json"
        if (count := len(self._files)) == 1:
            self._write_file(self._location, self._files[0], options, advance)
            outputs.remove(index, options)
            return [self._location]
        stem = self._location.removesuffix(SUFFIX)
        files = {f"{stem}-{n:05d}-of-{count:05d}{SUFFIX}": boxes for n, boxes in enumerate(self._files, 1)}
        # Without its index, an export that is cut short cannot pass for whole with an earlier one's files.
        outputs.remove(index, options)
        for location, boxes in files.items():
            self._write_file(location, boxes, options, advance)
        weights = {
            box.name: location.rpartition("/")[2] for location, boxes in files.items() for box in boxes
        }
        metadata = {"total_size": sum(tensor.size for tensor in self.tensors)}
        with outputs.replacing(index, options) as sink:
            sink.write(json.dumps({"metadata": metadata, "weight_map": weights}, indent=2).encode())
        outputs.remove(self._location, options)  # readers would prefer an earlier export's single file
        return [*files, index]

    def _write_file(self, location: str, boxes: list[Box], options: Options, advance: Advance) -> None:
        layout = lay_out(boxes)
        with outputs.replacing(location, options) as sink:
            sink.write(layout.header)
            for chunks in self._step.contents([self.tensors[box.tensor] for box in layout.boxes], advance):
                for chunk in chunks:
                    sink.write(chunk)
