"""One contender's turn at one interface."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import workloads
from benchmarks.system import drop_from_page_cache, median_milliseconds, milliseconds

FLASH, OWN, ASYNCHRONOUS = "flashckpt", "its own save", "its asynchronous save"
SAVES = 4

Times = tuple[list[float], float | None]
"""The stall of each save, and the time of a load."""


@dataclass
class Turn:
    contender: str
    directory: str
    quick: bool
    device: str

    def workload(self) -> workloads.Workload:
        return workloads.build("gpt2-offline", quick=self.quick, device=self.device)

    def stalls(
        self, job: workloads.Workload, save: Callable[[int], object], wait: Callable[[], object]
    ) -> list[float]:
        """Each save follows a training step, and finds the one before it finished."""
        samples = []
        for step in range(1, SAVES + 1):
            job.train_step()
            samples.append(milliseconds(lambda: save(step)))  # noqa: B023
            wait()
        return samples

    def load_time(self, job: workloads.Workload, load: Callable[[], object]) -> float | None:
        """A load that does not bring back every byte is an error."""
        if self.contender == ASYNCHRONOUS:
            return None
        saved = job.digest()

        def spoil() -> None:
            if job.digest() != saved:
                raise RuntimeError("the loaded state differs from the saved one")
            job.scramble()
            drop_from_page_cache(self.directory)

        spoil()
        return median_milliseconds(load, spoil)
