"""Each adapter's example is killed, resumes, and ends with the very weights of an unbroken run."""

import runpy
import signal
from pathlib import Path

import pytest

from support.states import assert_same
from tests.integrations.support import counted

EXAMPLES = Path(__file__).parents[2] / "examples" / "adapters"
STEPS, KILLED_IN = 12, 7


def run_example(name, folder, die_in=None):
    main = runpy.run_path(str(EXAMPLES / f"with_{name}.py"))["main"]
    return counted(lambda: main(str(folder), STEPS), die_in)


@pytest.mark.parametrize("nodes", [None, "aa"], ids=["one rank", "two ranks"])
@pytest.mark.parametrize("name", ["torch_save", "lightning", "transformers", "dcp", "accelerate"])
def test_a_killed_run_ends_as_an_unbroken_one(cluster, frameworks, tmp_path, name, nodes):
    unbroken = cluster.run(run_example, name, tmp_path / "unbroken", nodes=nodes)
    killed = cluster.run(run_example, name, tmp_path / "broken", KILLED_IN, nodes=nodes)
    assert set(killed) == {signal.SIGKILL}
    resumed = cluster.run(run_example, name, tmp_path / "broken", nodes=nodes)
    for (expected, all_steps), (weights, steps) in zip(unbroken, resumed, strict=True):
        assert (all_steps, steps) == (STEPS, STEPS - KILLED_IN + 1)
        assert_same(weights, expected)


def test_transformers_resumes_on_more_ranks(cluster, frameworks, directory):
    assert cluster.run(run_example, "transformers", directory, KILLED_IN) == [signal.SIGKILL]
    (first, steps), (second, _) = cluster.run(run_example, "transformers", directory, nodes="aa")
    assert steps == STEPS - KILLED_IN + 1
    assert_same(first, second)
