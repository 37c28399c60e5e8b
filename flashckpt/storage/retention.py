"""Which commits to keep."""

import msgspec

from flashckpt.arguments import optional_count
from flashckpt.errors import UsageError
from flashckpt.format.files import StepFile
from flashckpt.storage.scores import Scores


class Retention(msgspec.Struct):
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_metric: str | None = None
    best_mode: str = "min"

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            setattr(self, name, optional_count(name, getattr(self, name)))
        if (self.keep_best or self.best_metric is not None) and not (
            type(self.best_metric) is str and self.best_metric
        ):
            raise UsageError(
                f"best_metric must name one of the metrics given to save(), not {self.best_metric!r}"
            )
        if self.best_mode not in ("min", "max"):
            raise UsageError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}")

    @property
    def keeps_all(self) -> bool:
        return self.keep_last is None and self.keep_every is None and self.keep_best is None

    def best(self, scores: Scores) -> list[int]:
        """The best steps, best first. Of equals, the lower step wins."""
        sign = 1 if self.best_mode == "min" else -1
        return sorted(scores, key=lambda step: (sign * scores[step], step))[: self.keep_best or 1]

    def kept(self, commits: list[StepFile], scores: Scores) -> set[StepFile]:
        """Choose among one commit per step, oldest first."""
        last, best = self.keep_last or 1, self.best(scores)
        # A flush may hold the state that caused the crash, so it never displaces a regular step.
        regular = [commit for commit in commits if commit.role == "manifest"]
        kept = {*commits[-last:], *regular[-last:], *(commit for commit in commits if commit.step in best)}
        if self.keep_every:
            highest_first = sorted(regular, key=lambda commit: -commit.step)
            eligible = [
                commit for commit in highest_first if commit.step >= self.keep_every or commit.step == 0
            ]
            kept |= set({commit.step // self.keep_every: commit for commit in eligible}.values())
        return kept
