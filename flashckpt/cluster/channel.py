"""The ranks' own gloo group. It never touches the training group, so background threads can use it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from flashckpt.cluster.handshake import agree_on_launch, new_launch_id
from flashckpt.errors import Failure, RankError, UsageError, ranks_named
from flashckpt.threads import in_background

T = TypeVar("T")

FOREVER = 3e8
"""For waits that last as long as a run. A dead peer still ends them."""
_FAN_OUT = 4
_ROLL_CALL_SECONDS = 1.5
_HEARTBEAT_SECONDS = 2.0


class Lane(IntEnum):
    """An ordered stream of messages. One thread at a time uses each."""

    CALLS = 1
    COMMITS = 2
    STOP_SIGNAL = 3
    STOP_VOTE = 4
    BYTES = 5
    SILENT = 6


class _Gathered(msgspec.Struct, array_like=True):
    purposes: dict[str, list[int]]
    payloads: dict[bytes, list[int]]

    def absorb(self, other: "_Gathered") -> None:
        for purpose, ranks in other.purposes.items():
            self.purposes.setdefault(purpose, []).extend(ranks)
        for payload, ranks in other.payloads.items():
            self.payloads.setdefault(payload, []).extend(ranks)


class Channel:
    """With no group, it is a channel of one."""

    def __init__(self, group: dist.ProcessGroup | None = None, timeout: float = FOREVER) -> None:
        self.rank, self.world = (group.rank(), group.size()) if group else (0, 1)
        self.timeout = timeout
        self._broken: str | None = None
        self._gloo: Any = None
        if not group or self.world == 1:
            self.launch = new_launch_id()
            return
        store = dist.PrefixStore("flashckpt", group.get_group_store())
        try:
            self.launch = agree_on_launch(store, self.rank, self.world, timeout)
            self._store: Any = dist.PrefixStore(self.launch, store)
            self._gloo = dist.ProcessGroupGloo(self._store, self.rank, self.world, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise RankError(
                f"rank {self.rank} cannot reach the others: {error}. Check GLOO_SOCKET_IFNAME."
            ) from error

    @property
    def is_broken(self) -> bool:
        return self._broken is not None

    def check(self) -> None:
        if self._broken:
            raise RankError(self._broken)

    def all_gather_bytes(
        self, purpose: str, *payloads: bytes, lane: Lane = Lane.CALLS, timeout: float | None = None
    ) -> dict[bytes, list[int]]:
        """Every distinct payload, with the ranks that gave it. Equal payloads travel once."""
        gathered = _Gathered({purpose: [self.rank]}, {payload: [self.rank] for payload in payloads})
        if self.world > 1:
            with self.guarded(purpose, lane):
                gathered = self._up_and_down(gathered, lane, time.monotonic() + (timeout or self.timeout))
        if len(gathered.purposes) > 1:
            calls = "; ".join(f"{ranks_named(ranks)}: {call}" for call, ranks in gathered.purposes.items())
            self._broken = (
                f"the ranks are out of step ({calls}). All must make the same calls, with the same steps."
            )
            raise RankError(self._broken)
        return gathered.payloads

    def all_gather(self, purpose: str, value: T, kind: Any, **options: Any) -> list[tuple[T, list[int]]]:
        """Every distinct value with its ranks, the lowest rank's first."""
        if self.world == 1:
            return [(value, [0])]
        payloads = self.all_gather_bytes(purpose, msgspec.json.encode(value), **options)
        groups = [(msgspec.json.decode(data, type=kind), sorted(ranks)) for data, ranks in payloads.items()]
        return sorted(groups, key=lambda group: group[1][0])

    def run_and_gather(
        self, purpose: str, work: Callable[[], T], kind: Any, **options: Any
    ) -> list[tuple[T, list[int]]]:
        """Every rank's result of `work`. If it raises on any rank, this raises on all."""
        if self.world == 1:
            return [(work(), [0])]
        cause = None
        try:
            outcome: tuple[T | None, Failure | None] = (work(), None)
        except Exception as error:
            outcome, cause = (None, Failure.of(error)), error
        groups = self.all_gather(purpose, outcome, tuple[kind | None, Failure | None], **options)
        for (_, failure), ranks in groups:
            if failure:
                raise failure.error(f"on {ranks_named(ranks)}: ") from cause
        return [(result, ranks) for (result, _), ranks in groups]  # type: ignore[misc]

    def run_and_vote(self, purpose: str, work: Callable[[], T], **options: Any) -> T:
        """This rank's result of `work`. If it raises on any rank, this raises on all."""
        results: list[T] = []
        self.run_and_gather(purpose, lambda: results.append(work()), bool, **options)
        return results[0]

    def run_patiently(
        self, purpose: str, work: Callable[[], T], kind: Any, lane: Lane
    ) -> list[tuple[T, list[int]]]:
        """As `run_and_gather`, for work that may take any time. A rank that freezes still times out."""
        if self.world > 1:
            running = in_background("commit", work)
            is_done = False
            while not is_done:
                wait([running], min(_HEARTBEAT_SECONDS, self.timeout / 4))
                is_done = all(done for done, _ in self.all_gather(purpose, running.done(), bool, lane=lane))
            work = running.result
        return self.run_and_gather(purpose, work, kind, lane=lane)

    def post_send(self, data: memoryview, rank: int, lane: Lane) -> Any:
        return self._gloo.send([torch.frombuffer(data, dtype=torch.uint8)], rank, lane)

    def post_receive(self, buffer: memoryview, rank: int, lane: Lane) -> Any:
        return self._gloo.recv([torch.frombuffer(buffer, dtype=torch.uint8)], rank, lane)

    def finish(self, work: Any, timeout: float | None = None) -> None:
        work.wait(timedelta(seconds=max(0.001, self.timeout if timeout is None else timeout)))

    @contextmanager
    def guarded(self, purpose: str, lane: Lane) -> Iterator[None]:
        """Turn gloo's errors into one that names the ranks at fault."""
        self.check()
        try:
            yield
        except RuntimeError as error:
            if not self._broken:
                self._hang_up()  # so that no rank is left waiting for this one
                self._broken = f"{purpose} failed on rank {self.rank}: {self._roll_call(lane)}"
            raise RankError(self._broken) from error

    def close(self) -> None:
        """Ends every wait, on this rank and on its neighbours."""
        self._broken = self._broken or "the checkpointer was closed before the other ranks answered"
        if self._gloo:
            self._hang_up()

    def release(self) -> None:
        """End gloo's threads, once it is closed and no other thread uses it."""
        self._gloo = None

    def _hang_up(self) -> None:
        # gloo has no abort, but a wait that times out closes all of a group's connections.
        # Any peer may be dead, and a wait for that one fails without timing out, so all are tried.
        for peer in set(range(self.world)) - {self.rank}:
            with suppress(RuntimeError):
                self.finish(self.post_receive(memoryview(bytearray(1)), peer, Lane.SILENT), 0)

    def _roll_call(self, lane: Lane) -> str:
        key = f"waiting/{lane}"
        try:
            self._store.append(key, f"{self.rank} ")
            time.sleep(_ROLL_CALL_SECONDS)
            absent = sorted(set(range(self.world)) - set(map(int, self._store.get(key).split())))
        except RuntimeError:
            return "the process group's store is gone, so rank 0 or its node has probably died."
        if not absent:
            return "the other ranks gave up waiting for this one, or the network failed."
        return f"{ranks_named(absent)} died, or did not make this call within {self.timeout:g} s."

    def _children(self) -> range:
        return range(self.rank * _FAN_OUT + 1, min(self.world, (self.rank + 1) * _FAN_OUT + 1))

    def _up_and_down(self, gathered: _Gathered, lane: Lane, deadline: float) -> _Gathered:
        for child in self._children():
            gathered.absorb(msgspec.msgpack.decode(self._receive(child, lane, deadline), type=_Gathered))
        data = bytearray(msgspec.msgpack.encode(gathered))
        if self.rank:
            parent = (self.rank - 1) // _FAN_OUT
            self._send(data, [parent], lane, deadline)
            data = self._receive(parent, lane, deadline)
        self._send(data, list(self._children()), lane, deadline)
        return msgspec.msgpack.decode(data, type=_Gathered)

    def _send(self, data: bytearray, ranks: list[int], lane: Lane, deadline: float) -> None:
        messages = (bytearray(len(data).to_bytes(8, "little")), data)
        for work in [
            self.post_send(memoryview(message), rank, lane) for rank in ranks for message in messages
        ]:
            self.finish(work, deadline - time.monotonic())

    def _receive(self, rank: int, lane: Lane, deadline: float) -> bytearray:
        def read(size: int) -> bytearray:
            self.finish(
                self.post_receive(memoryview(data := bytearray(size)), rank, lane),
                deadline - time.monotonic(),
            )
            return data

        return read(int.from_bytes(read(8), "little"))


def resolve_group(group: Any) -> dist.ProcessGroup | None:
    if group is None:
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group must be a process group that this rank belongs to, not {group!r}")
    return group
