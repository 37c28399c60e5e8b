"""Who writes a directory, and which of its steps lead to the newest. Both are read from the claims.

Each claim names the attempt that it goes on from. Followed back from the latest claim, they make one
line of history, and whatever lies off that line is abandoned.
"""

import time
from bisect import bisect_right
from collections.abc import Iterable

from flashckpt.errors import DirectoryMissingError
from flashckpt.format.files import LAUNCH_FOLDER, Claim, Marker, parse_claim, parse_marker
from flashckpt.format.schema import Attempt
from flashckpt.storage.store import Store


def next_generation(latest: int = 0) -> int:
    """Above `latest`. It follows the clock, so launches are ordered even if a stale listing hides one."""
    return max(latest + 1, time.time_ns() // 1_000_000)


class History:
    def __init__(self, claims: Iterable[Claim] = (), markers: Iterable[Marker] = ()) -> None:
        self.markers = list(markers)
        self.claims = sorted(set(claims), key=lambda claim: claim[:3])
        binding = {claim[:2]: claim for claim in self.claims if claim.is_binding}
        self._line: list[Claim] = []
        """Oldest first."""
        claim = binding[max(binding)] if binding else None
        while claim:
            self._line.insert(0, claim)
            base = claim.base
            claim = (
                binding.get((base.generation, base.launch)) if base and claim.is_later_than(base) else None
            )

    @classmethod
    def of(cls, store: Store) -> "History":
        names = store.names(LAUNCH_FOLDER)
        return cls(filter(None, map(parse_claim, names)), filter(None, map(parse_marker, names)))

    @property
    def latest_generation(self) -> int:
        return self.claims[-1].generation if self.claims else 0

    def overtaker(self, attempt: Attempt) -> Claim | None:
        """The latest claim, if it came after this attempt's."""
        return self._line[-1] if self._line and self._line[-1].is_later_than(attempt) else None

    def passes_over(self, attempt: Attempt, step: int) -> bool:
        """Whether history went on from an earlier attempt, or from another line."""
        place = bisect_right(self._line, (attempt.generation, attempt.launch), key=lambda claim: claim[:2])
        following = self._line[place] if place < len(self._line) else None
        return bool(following and (not following.base or attempt > following.base or step > following.floor))

    def rules_out_later(self, attempt: Attempt, step: int) -> bool:
        """Whether no attempt after this one can lie at or below `step`, which is below its own."""
        return any(claim.covers(attempt) for claim in self.claims) and all(
            step < claim.floor for claim in self.claims if claim.is_later_than(attempt)
        )

    def record(self, store: Store, claim: Claim) -> None:
        """Make `claim` durable, unless it is already."""
        if claim not in self.claims and not store.exists(claim.path):
            store.write(claim.path, memoryview(b""))
        # A saver whose launch has no binding claim would apply its retention to the new steps too.
        # It does nothing once that launch's file is gone.
        store.delete(old.path for old in self.claims if not old.is_binding and old[:2] < claim[:2])


def check_directory(store: Store, marker: Marker) -> None:
    if not store.exists(marker.path):
        raise DirectoryMissingError(
            f"{store.url} was deleted, emptied or unmounted after the run started. Mount it again, or "
            "restart the run."
        )
