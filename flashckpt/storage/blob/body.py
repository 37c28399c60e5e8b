"""Request and response bodies that go between sockets and our memory with no whole copy."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from flashckpt.format.parts import chunks

T = TypeVar("T")

_SEND_SIZE = 1 << 20
STALL_SECONDS = 60.0


class Body:
    """The SDKs hash it as a file. aiohttp iterates over it; a true file it would copy in a thread."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0
        self.deadline: asyncio.Timeout | None = None

    def __len__(self) -> int:
        return len(self._data)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, len(self))[whence] + offset
        return self._position

    def _take(self, size: int) -> memoryview:
        taken = self._data[self._position :][: size if size >= 0 else None]
        self._position += len(taken)
        return taken

    def read(self, size: int = -1) -> bytes:
        self._made_progress()
        return bytes(self._take(size))

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for piece in chunks(self._take(-1), _SEND_SIZE):
            self._made_progress()
            yield piece

    def _made_progress(self) -> None:
        if self.deadline and not self.deadline.expired():
            self.deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)


async def send(data: memoryview, request: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
    """Make a request with this body. aiohttp alone would wait for ever on a peer that stops reading."""
    body = Body(data)
    try:
        async with asyncio.timeout(STALL_SECONDS) as body.deadline:
            return await request(body if data else b"")
    finally:
        body.deadline = None


async def receive(pieces: AsyncIterable[bytes], buffer: memoryview) -> int:
    done = 0
    async for piece in pieces:
        buffer[done : done + len(piece)] = piece
        done += len(piece)
    return done
