"""A short form of `python -m chaos`, and proof that its oracle objects to what it should."""

import pytest

from chaos.campaign import run_campaign
from chaos.history import History
from chaos.oracle import Violation, check_launch, check_stored
from chaos.reports import START, Report, Setup


@pytest.mark.parametrize(("seed", "faults"), [(0, 8), (2, 8), (7, 4)])
def test_a_few_random_faults(tmp_path, seed, faults):
    counts = run_campaign(tmp_path, setup=Setup.of(seed), storage="disk", seed=seed, faults=faults)
    assert any(name.startswith("restores checked") for name in counts)


def launch(number, nodes, restored=START, values=None):
    """A launch of two ranks. `values` is the save whose values rank 1 has, if it is not `restored`."""
    stamps = [restored, values or restored]
    return [Report("launched", 0, number, nodes=list(nodes))] + [
        Report("restored", 0, number, rank, restored, f"digest {stamp}", (*restored, rank))
        for rank, stamp in enumerate(stamps)
    ]


def save(stamp, outcome):
    kinds = ("saving", outcome)
    return [Report(kind, 0, stamp[0], rank, stamp, f"digest {stamp}") for kind in kinds for rank in (0, 1)]


def two_saves(outcome="persisted"):
    return launch(1, "ab") + save((1, 1), "persisted") + save((1, 2), outcome)


WENT_BACK = two_saves() + launch(2, "ab", (1, 1)) + save((2, 2), "persisted")
ROLLED_BACK = [*two_saves(), Report("rolled back", 0, 2, stamp=(1, 1))]


@pytest.mark.parametrize(
    ("mode", "before", "nodes", "right", "wrong", "complaint"),
    [
        ("fsdp", two_saves("staged"), "ab", (1, 2), (1, 1), "lost"),
        ("ddp", two_saves("agreed"), "ac", (1, 2), (1, 1), "lost"),
        ("fsdp-replicas", two_saves("agreed"), "ac", (1, 2), (1, 1), "lost"),
        ("fsdp", two_saves("agreed"), "ac", (1, 1), START, "lost"),
        ("fsdp", two_saves(), "cd", (1, 2), (1, 1), "lost"),
        ("ddp", WENT_BACK, "cd", (2, 2), (1, 2), "lost"),
        ("ddp", ROLLED_BACK, "ab", (1, 1), (1, 2), "abandoned"),
    ],
)
def test_the_oracle_objects_to_the_wrong_step(mode, before, nodes, right, wrong, complaint):
    check_launch(before + launch(3, nodes, right), mode, 3)
    with pytest.raises(Violation, match=complaint):
        check_launch(before + launch(3, nodes, wrong), mode, 3)


@pytest.mark.parametrize(
    ("reports", "number", "complaint"),
    [
        (two_saves() + launch(2, "ab", (1, 2), values=(1, 1)), 2, "torn"),
        (two_saves() + launch(2, "ab", (1, 2))[:2] + launch(2, "ab", (1, 1))[2:], 2, "torn"),
        (WENT_BACK + save((1, 3), "persisted"), 1, "two writers"),
        (ROLLED_BACK + save((1, 3), "persisted"), 1, "two writers"),
        (two_saves("wrongly accepted"), 1, "wrong save"),
    ],
)
def test_the_oracle_objects_to_what_a_launch_did(reports, number, complaint):
    with pytest.raises(Violation, match=complaint):
        check_launch(reports, "ddp", number)


@pytest.mark.parametrize(
    ("retention", "stored", "complaint"),
    [
        ({}, {(1, 1): False, (1, 2): False}, "wrong mark"),
        ({}, {(1, 1): True, (1, 2): True}, "wrong mark"),
        ({"keep_last": 1}, {(1, 2): True}, "lost"),
        ({}, {(1, 1): False, (1, 3): True}, "refused"),
    ],
)
def test_the_oracle_objects_to_what_is_stored(retention, stored, complaint):
    history = History(ROLLED_BACK, "ddp")
    check_stored(history, retention, {(1, 1): False, (1, 2): True})
    with pytest.raises(Violation, match=complaint):
        check_stored(history, retention, stored)
