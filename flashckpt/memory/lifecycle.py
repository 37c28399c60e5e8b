"""What becomes of a snapshot in memory. Nothing else decides whether one is kept, stored or freed.

copied -> agreed -> stored -> superseded
   \\-> refused        \\-> abandoned
"""

from collections.abc import Iterable, Iterator
from enum import Enum, IntEnum, StrEnum
from typing import NamedTuple, Protocol


class State(StrEnum):
    """In rising precedence: a snapshot that has been marked with several is in the last of them."""

    COPIED = "copied"
    """Some of this node's ranks have filled their slots."""
    AGREED = "agreed"
    """All ranks have, and the validator has passed it."""
    STORED = "stored"
    REFUSED = "refused"
    ABANDONED = "abandoned"


class Obstacle(StrEnum):
    """Why the last flush did not store it."""

    FAILING = "failing"
    MISSING = "missing"
    """Its directory is not there. That proves nothing, since an unmounted one looks the same."""
    INCOMPLETE = "incomplete"
    """This node's share is in storage, and another node's has not come."""


class Action(Enum):
    KEEP = "keep"
    STORE = "store"
    FREE = "free"


class Worth(IntEnum):
    """What freeing it would lose. When memory is short, the least goes first."""

    NOTHING = 0
    QUICK_RESTART = 1
    PART_OF_A_STEP = 2
    OLDER_STEP = 3
    NEWEST_STEP = 4
    """Of a directory that is missing. It is the most that ever gives way."""
    NEEDED = 5


class Verdict(NamedTuple):
    action: Action
    worth: Worth


def decide(
    state: State, *, persist: bool, superseded: bool, live: bool, obstacle: Obstacle | None = None
) -> Verdict:
    """`persist`: it is bound for storage. `superseded`: a later one is agreed. `live`: its trainers run."""
    if state in (State.REFUSED, State.ABANDONED) or (superseded and (state is State.STORED or not persist)):
        return Verdict(Action.FREE, Worth.NOTHING)
    if live:
        return Verdict(Action.STORE if persist and state is State.AGREED else Action.KEEP, Worth.NEEDED)
    if state is State.STORED:
        return Verdict(Action.KEEP, Worth.QUICK_RESTART)
    if obstacle is Obstacle.INCOMPLETE:
        return Verdict(Action.STORE, Worth.PART_OF_A_STEP)
    if obstacle is Obstacle.MISSING:
        is_newest_whole = state is State.AGREED and not superseded
        return Verdict(Action.STORE, Worth.NEWEST_STEP if is_newest_whole else Worth.OLDER_STEP)
    return Verdict(Action.STORE, Worth.NEEDED)


class Facts(Protocol):
    @property
    def state(self) -> State: ...
    @property
    def persist(self) -> bool: ...
    @property
    def superseded(self) -> bool:
        """By something other than a later snapshot of its launch, such as a restart's."""

    @property
    def obstacle(self) -> Obstacle | None: ...


def judge(newest_first: Iterable[Facts], *, live: bool) -> Iterator[Verdict]:
    """The verdict on each snapshot of one launch."""
    has_later = False
    for one in newest_first:
        superseded = has_later or one.superseded
        yield decide(one.state, persist=one.persist, superseded=superseded, live=live, obstacle=one.obstacle)
        has_later |= one.state in (State.AGREED, State.STORED)
