"""What a commit costs, counted in the names that it lists."""

import pytest

from support import nfs
from support.states import stored_steps

COMMITS = 40


def save_each(rank, steps):
    for step in steps:
        rank.save(step, metrics={"loss": 1 / step})


@pytest.mark.parametrize(
    "retention", [{"keep_every": 1}, {"keep_last": 10_000}, {"keep_best": 10_000, "best_metric": "loss"}]
)
def test_it_does_not_grow_with_the_steps_that_are_kept(launch, directory, tmp_path, retention):
    def names_listed_from(first):
        before = server.names_listed()
        job.call(save_each, range(first, first + COMMITS))
        return server.names_listed() - before

    with nfs.export(directory, tmp_path / "caches", seconds=0) as server:
        job = launch(directory, **retention)
        job.call(save_each, range(1, 10))
        few = names_listed_from(10)
        job.call(save_each, range(10 + COMMITS, 150))
        many = names_listed_from(150)
    assert 0 < many < 2.5 * few
    assert len(stored_steps(directory)) == 149 + COMMITS
