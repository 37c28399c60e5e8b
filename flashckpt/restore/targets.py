"""The tensors that a restore fills, and which bytes of which parts each of them needs."""

import math
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashckpt._native import Copy
from flashckpt.capture.cuda.bounce import Bounce
from flashckpt.capture.cuda.driver import cuda_device
from flashckpt.errors import DamagedError
from flashckpt.format.schema import Part, Piece
from flashckpt.restore.needs import Carrier, Detour, Needs
from flashckpt.restore.view import Stored
from flashckpt.state.values import TORCH_DTYPES

_LARGEST_DETOUR = 16 << 20


def _copy_on_host(table: NDArray[np.int64], threads: int) -> None:
    Copy(table).run(threads)


class Targets:
    def __init__(self) -> None:
        self.parts: dict[str, Needs] = {}
        self.inline: list[tuple[Needs, bytes]] = []
        self.tensors: list[Tensor] = []
        self.size = 0
        self._taken: dict[int, list[Tensor]] = defaultdict(list)
        self._carriers: dict[int, Carrier | None] = {}
        """For each CUDA device that is filled."""

    def add(self, stored: list[Stored], tensor: Tensor, offset: tuple[int, ...] | None = None) -> None:
        """Fill `tensor`, which is the box at `offset` of the stored tensor, or all of it."""
        size, address = tensor.nbytes, tensor.data_ptr()
        if not size or self._is_taken(address, tensor):
            return
        self.tensors.append(tensor)
        self.size += size
        first = stored[0]
        dtype, pieces = TORCH_DTYPES[first.entry.dtype], first.entry.pieces
        carry = _copy_on_host if tensor.is_cpu else self._carrier_to(tensor)
        if tensor.dtype != dtype or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            carry = None
        if carry and offset is None and len(pieces) == 1 and pieces[0].shape == tensor.shape:
            self._needs(first.parts[pieces[0].part]).direct[carry] += (pieces[0].start, address, size)
            return
        offset = offset or (0,) * tensor.dim()
        covered = sum(
            self._add_piece(needs, piece, dtype, tensor, offset, carry)
            for needs, piece in self._pieces(stored, tensor, offset)
        )
        if covered != tensor.numel():
            raise DamagedError(f"the stored pieces of '{first.name}' do not tile it")

    def add_plain(self, part: Part, start: int, tensor: Tensor, address: int, size: int) -> None:
        """A short cut past `add`, for an untied CPU tensor whose bytes are those at `start`."""
        self.tensors.append(tensor)
        self.size += size
        self._needs(part).direct[_copy_on_host] += (start, address, size)

    def _carrier_to(self, tensor: Tensor) -> Carrier | None:
        if not tensor.is_cuda:
            return None
        if (index := tensor.get_device()) not in self._carriers:
            torch.cuda.synchronize(index)  # other threads and streams do the filling
            device = cuda_device(index)
            self._carriers[index] = Bounce(device).upload if device else None
        return self._carriers[index]

    def _is_taken(self, address: int, tensor: Tensor) -> bool:
        """Tied tensors are filled once."""
        others = self._taken[address]
        if any(
            (other.shape, other.dtype, other.stride()) == (tensor.shape, tensor.dtype, tensor.stride())
            for other in others
        ):
            return True
        others.append(tensor)
        return False

    def _needs(self, part: Part) -> Needs:
        return self.parts.get(part.id) or self.parts.setdefault(part.id, Needs(part))

    def _pieces(
        self, stored: list[Stored], tensor: Tensor, offset: tuple[int, ...]
    ) -> list[tuple[Needs, Piece]]:
        """The distinct pieces that overlap the tensor's box."""
        if (data := stored[0].inline) is not None:
            self.inline.append((needs := Needs(Part("0", len(data), 0)), data))
            return [(needs, Piece(0, 0, (0,) * tensor.dim(), stored[0].entry.shape))]
        distinct = {
            piece.offset: (one.parts[piece.part], piece) for one in stored for piece in one.entry.pieces
        }
        return [
            (self._needs(part), piece)
            for part, piece in distinct.values()
            if all(low < high for low, high in _overlap(piece, offset, tensor.shape))
        ]

    def _add_piece(
        self,
        needs: Needs,
        piece: Piece,
        dtype: torch.dtype,
        tensor: Tensor,
        offset: tuple[int, ...],
        carry: Carrier | None,
    ) -> int:
        """Returns how many of the tensor's elements the piece gives."""
        if not piece.shape:
            needs.detours.append(Detour(piece.start, dtype, (), (), tensor.detach()))
            return 1
        (top, bottom), *columns = _overlap(piece, offset, tensor.shape)
        row_size = math.prod(piece.shape[1:]) * dtype.itemsize
        row_zero = piece.start - piece.offset[0] * row_size
        if carry and piece.shape[1:] == tensor.shape[1:] and piece.offset[1:] == offset[1:]:
            address = tensor.data_ptr() + (top - offset[0]) * row_size
            needs.direct[carry] += (row_zero + top * row_size, address, (bottom - top) * row_size)
        else:
            cut = (slice(None), *_slices(columns, piece.offset[1:]))
            for first in range(top, bottom, step := max(1, _LARGEST_DETOUR // row_size)):
                last = min(bottom, first + step)
                target = tensor.detach()[_slices([(first, last), *columns], offset)]
                shape = (last - first, *piece.shape[1:])
                needs.detours.append(Detour(row_zero + first * row_size, dtype, shape, cut, target))
        return (bottom - top) * math.prod(high - low for low, high in columns)

    def check(self) -> None:
        for needs in (*self.parts.values(), *(needs for needs, _ in self.inline)):
            needs.check()

    def finish(self) -> None:
        """Return when all that was delivered is in its tensor."""
        for index in self._carriers:
            torch.cuda.synchronize(index)

    def deliver_inline(self) -> None:
        for needs, data in self.inline:
            needs.deliver(0, memoryview(bytearray(data)))


def _overlap(piece: Piece, offset: tuple[int, ...], shape: tuple[int, ...]) -> list[tuple[int, int]]:
    sides = zip(piece.offset, piece.shape, offset, shape, strict=True)
    return [(max(a, b), min(a + a_size, b + b_size)) for a, a_size, b, b_size in sides]


def _slices(box: list[tuple[int, int]], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(low - zero, high - zero) for (low, high), zero in zip(box, origin, strict=True))
