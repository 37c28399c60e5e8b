"""The model holds for the product, and objects to each of these faults when it is put in."""

import itertools
import os
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from support.servers import running
from tests.faults import simulation
from tests.faults.model import Machine
from tests.faults.planted import FAULTS
from tests.storage.places import BlobPlace, LocalPlace

EXAMPLES = int(os.environ.get("FLASHCKPT_TEST_EXAMPLES", 0))


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Otherwise every simulated rank starts a thread pool of its own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run_histories(cluster, tmp_path, count, server=None):
    runs = itertools.count()

    @seed(int(os.environ.get("FLASHCKPT_TEST_SEED", 0)))
    def machine():
        shutil.rmtree(folder := tmp_path / "history", ignore_errors=True)
        folder.mkdir()
        place = (
            BlobPlace(server, SimpleNamespace(port=server.port))
            if server
            else LocalPlace(folder / str(next(runs)))
        )
        return Machine(place, folder / "files", cluster.memory_dir("simulated"))

    # Threads make a history too unsteady to shrink.
    run_state_machine_as_test(
        machine, settings=settings(max_examples=count, stateful_step_count=30, phases=[Phase.generate])
    )


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("store", "count"), [("disk", EXAMPLES or 25), ("s3", EXAMPLES // 4 or 3)])
def test_the_guarantees_hold_in_any_order_of_events(cluster, tmp_path, store, count):
    with ExitStack() as stack:
        run_histories(cluster, tmp_path, count, stack.enter_context(running("s3")) if store == "s3" else None)


@pytest.mark.skipif(not EXAMPLES, reason="slow: set FLASHCKPT_TEST_EXAMPLES")
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_the_model_finds_a_planted_fault(cluster, tmp_path, monkeypatch, fault):
    fault(monkeypatch)
    monkeypatch.setattr(simulation, "HANG_SECONDS", 8)
    with pytest.raises((Exception, pytest.fail.Exception)) as found:
        run_histories(cluster, tmp_path, EXAMPLES)
    print(fault.__name__, "was found:", found.exconly()[:200], found.traceback[-1])
