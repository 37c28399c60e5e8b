"""A user's own training job, as a TOML file describes it."""

import math
import random
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

import fsspec
import msgspec
import psutil
from fsspec.implementations.local import LocalFileSystem
from msgspec import Meta, Struct

from benchmarks.sandbox import SHARED_MEMORY, CannotRun, Sandbox

DEFAULT_CASE = Path(__file__).parents[2] / "case.toml"

_Seconds = Annotated[float, Meta(gt=0, le=1e7)]
_SHARED_COPIES = 3  # flashckpt's slots
_COPIES_A_RANK = 2.5  # the state, the gradients and a peer's staging buffer


class Case(Struct, forbid_unknown_fields=True):
    parameters: Annotated[float, Meta(ge=1e5, le=1e13)]
    ranks: Annotated[int, Meta(ge=1, le=256)]
    storage: str
    step_seconds: _Seconds
    seconds_between_failures: _Seconds
    seconds_between_persists: _Seconds
    seconds: _Seconds

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            case = msgspec.convert(
                tomllib.loads(DEFAULT_CASE.read_text()) | tomllib.loads(path.read_text("utf-8-sig")), cls
            )
        except (OSError, ValueError) as error:
            raise CannotRun(f"{path} is not a usable case: {error}") from error
        case._check()
        return case

    @property
    def state_bytes(self) -> float:
        return 12 * self.parameters

    @property
    def failures(self) -> int:
        return round(self.seconds / self.seconds_between_failures)

    def _check(self) -> None:
        if self.failures < 1:
            raise CannotRun(
                f"{self.seconds:g} s of training would see no failure. Raise `seconds` to a few times "
                "`seconds_between_failures`, or lower that."
            )
        if self.step_seconds >= self.seconds_between_failures:
            raise CannotRun(
                "`step_seconds` must be below `seconds_between_failures`, or few steps would end."
            )
        for what, copies, free in [
            ("memory", _SHARED_COPIES + _COPIES_A_RANK * self.ranks, psutil.virtual_memory().available),
            ("shared memory", _SHARED_COPIES, shutil.disk_usage(SHARED_MEMORY).free),
        ]:
            if (needed := copies * self.state_bytes) > free:
                raise CannotRun(
                    f"the case needs {needed / 1e9:,.1f} GB of {what}, and {free / 1e9:,.1f} GB is free. "
                    "Lower `parameters` or `ranks`."
                )

    def lifetimes(self) -> list[float]:
        """How long each launch lives: the same for every contender.

        They are evenly spaced quantiles of the exponential distribution, as a few random draws would
        leave the result to luck.
        """
        quantiles = [-math.log(1 - (index + 0.5) / self.failures) for index in range(self.failures)]
        random.Random(0).shuffle(quantiles)
        scale = self.seconds_between_failures * self.failures / sum(quantiles)
        return [scale * quantile for quantile in quantiles]

    @contextmanager
    def directory(self, sandbox: Sandbox) -> Iterator[str]:
        """A new folder in the case's storage, deleted afterwards."""
        if not self.storage:
            yield str(sandbox.storage)
            return
        try:
            fs, root = fsspec.url_to_fs(self.storage, use_listings_cache=False)
            folder = f"{root.rstrip('/')}/{sandbox.name}"
            if is_local := isinstance(fs, LocalFileSystem):
                fs.mkdir(folder, create_parents=False)
            fs.pipe(f"{folder}/probe", b"")
        except Exception as error:  # each storage library has errors of its own
            raise CannotRun(f"cannot write to the case's storage: {type(error).__name__}: {error}") from error
        try:
            yield folder if is_local else fs.unstrip_protocol(folder)
        finally:
            sandbox.stop()
            fs.rm(folder, recursive=True)
