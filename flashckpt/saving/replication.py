"""Copying the parts that few nodes hold into other nodes' memory, so that a step outlives a node."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate, islice, zip_longest
from typing import Any, NamedTuple

from msgspec.structs import replace

from flashckpt.arguments import checked_count
from flashckpt.cluster.channel import Channel, Lane
from flashckpt.cluster.topology import Topology
from flashckpt.errors import DamagedError, UsageError, ranks_named
from flashckpt.format.checksums import checksum
from flashckpt.format.parts import PAGE, chunks, round_up
from flashckpt.format.schema import Attempt, Holding, Part, Snapshot
from flashckpt.format.snapshots import read_blob
from flashckpt.memory.launch import Published
from flashckpt.memory.slots import PooledSlot, SlotPool
from flashckpt.saving.launch import Launch

log = logging.getLogger("flashckpt")

_CHUNK = 2 << 20
_CHUNKS_IN_FLIGHT = 2

Streams = dict[int, list[memoryview]]
"""The chunks for, or from, each other rank."""


class Delivery(NamedTuple):
    part: Part
    sender: int
    receiver: int


def holders_of(snapshot: Snapshot) -> dict[Part, list[int]]:
    """The ranks that have each part in their slots."""
    holders = defaultdict(list)
    for record in snapshot.records:
        holding = read_blob(snapshot, record.holding, Holding)
        for number in holding.held:
            holders[holding.parts[number]].append(record.rank)
    return holders


def plan_deliveries(holders: dict[Part, list[int]], topology: Topology, replicas: int) -> list[Delivery]:
    """What puts every part on `replicas` + 1 nodes, or on all of them. Each node serves the next ones."""
    deliveries = []
    count = len(topology.nodes)
    for turn, (part, ranks) in enumerate(holders.items()):
        nodes = {topology.node_of[rank] for rank in ranks}
        sender = ranks[turn % len(ranks)]
        home = topology.node_of[sender]
        onward = (node % count for node in range(home + 1, home + count) if node % count not in nodes)
        for node in islice(onward, max(0, replicas + 1 - len(nodes))):
            receivers = topology.nodes[node]
            place = topology.nodes[home].index(sender)
            deliveries.append(Delivery(part, sender, receivers[place % len(receivers)]))
    return deliveries


def _swap(channel: Channel, outgoing: Streams, incoming: Streams) -> list[int]:
    """Returns the ranks whose bytes arrived damaged.

    Each round moves one chunk of every stream and waits only for an earlier round, so no ranks wait in
    a circle. A stream's last message is the checksums of its chunks.
    """
    sent = {peer: bytearray(8 * len(stream)) for peer, stream in outgoing.items()}
    promised = {peer: bytearray(8 * len(stream)) for peer, stream in incoming.items()}
    received: dict[int, bytes] = defaultdict(bytes)
    streams = [
        [(peer, chunk, is_send) for chunk in (*stream, memoryview(checksums[peer]))]
        for is_send, checksums, side in ((False, promised, incoming), (True, sent, outgoing))
        for peer, stream in side.items()
    ]
    in_flight: deque[list[tuple[Any, int, memoryview | None]]] = deque()

    def finish_round() -> None:
        for work, peer, chunk in in_flight.popleft():
            channel.finish(work)
            if chunk is not None:
                received[peer] += checksum(chunk)

    for number, messages in enumerate(zip_longest(*streams)):
        in_flight.append(posted := [])
        for peer, chunk, is_send in filter(None, messages):
            is_data = number < len((outgoing if is_send else incoming)[peer])
            if is_send and is_data:
                sent[peer][8 * number : 8 * number + 8] = checksum(chunk)
            post = channel.post_send if is_send else channel.post_receive
            posted.append((post(chunk, peer, Lane.BYTES), peer, chunk if is_data and not is_send else None))
        if len(in_flight) == _CHUNKS_IN_FLIGHT:
            finish_round()
    while in_flight:
        finish_round()
    return [peer for peer in incoming if received[peer] != promised[peer]]


class Replication:
    """Collective. An attempt's replicas are held and released along with the rank's own slot."""

    def __init__(self, launch: Launch, replicas: int) -> None:
        checked = partial(checked_count, "replicas", replicas, may_be_zero=True)
        if len(choices := launch.channel.everywhere("Checkpointer()", checked, int)) > 1:
            found = "; ".join(f"{ranks_named(ranks)}: {choice}" for choice, ranks in choices)
            raise UsageError(f"all ranks must pass the same replicas= ({found})")
        self._launch = launch
        self._replicas = min(checked(), len(launch.topology.nodes) - 1)
        if self._replicas < replicas and launch.topology.rank == 0:
            log.warning("replicas=%d needs %d nodes; keeping %d", replicas, replicas + 1, self._replicas)
        self._pool = SlotPool(launch.folder, len(launch.topology.local_ranks))
        self._slots: dict[Attempt, PooledSlot] = {}

    def spread(self, whole: Snapshot, own: Published, view: memoryview, why_busy: Callable[[], str]) -> None:
        """Return once every rank has published its replicas of `whole`; if any cannot, raise on all.

        They are published with this rank's record alone. So a node that describes the whole attempt knows
        it to be replicated, which lets its saver pass over older ones.
        """
        channel, rank = self._launch.channel, self._launch.topology.rank
        if not self._replicas or not (
            deliveries := plan_deliveries(holders_of(whole), self._launch.topology, self._replicas)
        ):
            return
        purpose = f"replicating step {whole.step}"
        arrivals = [delivery for delivery in deliveries if delivery.receiver == rank]
        *starts, size = accumulate((round_up(part.size, PAGE) for part, _, _ in arrivals), initial=0)
        own_starts = dict(own.parts)
        outgoing: Streams = defaultdict(list)
        incoming: Streams = defaultdict(list)
        for part, sender, receiver in deliveries:
            if sender == rank:
                outgoing[receiver] += chunks(view[own_starts[part] :][: part.size], _CHUNK)

        def reserve() -> bool:
            if arrivals:
                slot = self._pool.acquire(size, why_busy)
                others = {key: held for key, held in self._slots.items() if held.holds and held is not slot}
                self._slots = others | {whole.attempt: slot}
                slot.require()
                for (part, sender, _), start in zip(arrivals, starts, strict=True):
                    incoming[sender] += chunks(slot.view[start : start + part.size], _CHUNK)
            return True

        def publish() -> bool:
            if damaged:
                raise DamagedError(f"the replicas from {ranks_named(damaged)} fail their checksums")
            if slot := self._slots.get(whole.attempt):
                parts = [(arrival.part, start) for arrival, start in zip(arrivals, starts, strict=True)]
                slot.publish(replace(own, slot=slot.name, parts=parts))
            return True

        channel.everywhere(purpose, reserve, bool)
        with channel.guarded(purpose, Lane.BYTES):
            damaged = _swap(channel, outgoing, incoming)
        channel.everywhere(purpose, publish, bool)

    def hold(self, attempt: Attempt) -> None:
        if slot := self._slots.get(attempt):
            self._pool.hold(slot)

    def release(self, attempt: Attempt) -> None:
        if slot := self._slots.get(attempt):
            self._pool.release(slot)

    def prepare(self, newest: Attempt) -> None:
        """Start reserving what the save after `newest` will need."""
        if slot := self._slots.get(newest):
            self._pool.prepare(slot.size)

    def close(self, *, keep_published: bool) -> None:
        self._pool.close(keep_published=keep_published)
