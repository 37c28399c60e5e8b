"""The stored steps' values of one metric."""

import math
from collections.abc import Mapping
from contextlib import suppress

from flashckpt.errors import DamagedError
from flashckpt.format.files import StepFile
from flashckpt.storage import catalog
from flashckpt.storage.store import Store
from flashckpt.threads import each

Scores = dict[int, float]
"""By step."""


def score_of(metrics: Mapping[str, float | None], metric: str | None) -> float | None:
    """A diverged run's NaN or infinity is no score."""
    value = metrics.get(metric) if metric else None
    return value if value is not None and math.isfinite(value) else None


class Scoreboard:
    """Manifests never change, so each is read once."""

    def __init__(self, store: Store, metric: str | None) -> None:
        self._store = store
        self._metric = metric
        self._known: dict[StepFile, float | None] = {}

    def read(self, commits: list[StepFile]) -> tuple[Scores, set[int]]:
        """The scores of one commit per step, and the steps whose manifests cannot be read."""
        if not self._metric:
            return {}, set()
        each(self._read_one, set(commits) - self._known.keys(), self._store.readers)
        self._known = {commit: self._known[commit] for commit in commits if commit in self._known}
        scores = {commit.step: score for commit, score in self._known.items() if score is not None}
        return scores, {commit.step for commit in commits if commit not in self._known}

    def _read_one(self, commit: StepFile) -> None:
        with suppress(DamagedError):
            metrics = catalog.read_manifest(self._store, commit).snapshot.metrics
            self._known[commit] = score_of(metrics, self._metric)
