"""Every wait in the CUDA path is needed: with any one of them ignored, some scenario fails."""

import ast
import re
from pathlib import Path

import pytest

import flashckpt
from tests.cuda import scenarios
from tests.cuda.simulator import simulated_gpus

PACKAGE = Path(flashckpt.__file__).parent
WAIT = re.compile(r"""\.(synchronize|wait_stream|wait_event|_?hold_\w*streams)$|^'cu\w*(Wait|Synchronize)""")

# By the function that waits, in the order of its waits: the scenario that needs each.
NEEDED_BY = {
    "bounce.move": [scenarios.staged],  # the self-test fails
    "bounce._buffer": [scenarios.restoring],
    "driver.hold_streams": [scenarios.staged, scenarios.old_driver, scenarios.graph_on_another_thread],
    "driver._hold_torch_streams": [scenarios.old_driver],
    "mover.__init__": [scenarios.staged, scenarios.failure_while_queueing, scenarios.eager],
    "mover._queue": [scenarios.staged],
    "mover._hold_for_watched": [scenarios.watched],
    "mover.complete": [scenarios.staged],
    "selftest._run": [scenarios.staged],
    "targets._uploader": [scenarios.restoring],
    "targets.finish": [scenarios.restoring],
}


def find_waits(node, path, function=None):
    if isinstance(node, ast.Call) and any(
        WAIT.search(ast.unparse(part)) for part in [node.func, *node.args[:1]]
    ):
        yield f"{path.stem}.{function}", (str(path), node.lineno)
    for child in ast.iter_child_nodes(node):
        yield from find_waits(child, path, node.name if isinstance(node, ast.FunctionDef) else function)


def waits_by_function():
    found = {}
    for path in [*PACKAGE.glob("capture/cuda/*.py"), *PACKAGE.glob("restore/targets.py")]:
        for function, place in find_waits(ast.parse(path.read_text()), path):
            found.setdefault(function, []).append(place)
    return found


def play(scenario, directory, caplog, ignored_wait=None, seed=None):
    with simulated_gpus(seed) as gpu:
        gpu.ignored_wait = ignored_wait
        scenario(gpu, directory)
    assert "cuda:0" not in caplog.text


def test_each_wait_has_a_scenario():
    counts = {function: len(places) for function, places in waits_by_function().items()}
    assert counts == {function: len(needing) for function, needing in NEEDED_BY.items()}


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_scenario_passes_in_any_order_and_fails_without_each_of_its_waits(scenario, tmp_path, caplog):
    for seed in (None, 1):
        play(scenario, tmp_path / f"seed {seed}", caplog, seed=seed)
    for function, places in waits_by_function().items():
        for place, needing in zip(places, NEEDED_BY[function], strict=True):
            if needing is scenario:
                with pytest.raises(AssertionError):
                    play(scenario, tmp_path / f"{function} {place[1]}", caplog, ignored_wait=place)
                    print(f"the wait at {place} is not needed")
                caplog.clear()
