"""Signals, and `should_stop`."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import flashckpt
from support.states import stored_steps


def run_until_stopped(directory, number):
    chained = []
    signal.signal(number, lambda *_: chained.append(True))
    with flashckpt.Checkpointer(directory, persist_every=10**6) as ckpt:
        for step in range(1, 10**6):
            dist.all_reduce(torch.ones(1))
            ckpt.save(step, {"step": step})
            if step == 5 and dist.get_rank() == 1:
                os.kill(os.getpid(), number)
            if ckpt.should_stop():
                return step, chained


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_stops_all_at_one_step(cluster, directory, number):
    steps, chained = zip(*cluster.run(run_until_stopped, directory, number, nodes="aab"), strict=True)
    assert len(set(steps)) == 1
    assert steps[0] in (5, 6)
    assert chained == ([], [True], [])
    assert stored_steps(directory) == [steps[0]]
    assert list(cluster.root("b").glob("*/*.snapshot"))


def never_ask(directory):
    flashckpt.Checkpointer(directory).save(1, {}).staged.result()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def test_a_script_that_never_asks_still_ends_on_sigterm(cluster, directory):
    assert cluster.run(never_ask, directory) == [signal.SIGTERM]


def terminate_a_child_then_self(directory):
    first, second = (flashckpt.Checkpointer(directory / name) for name in "12")
    assert not (first.should_stop() or second.should_stop())
    if not (child := os.fork()):
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    first.close()
    second.close()
    os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_still_ends_forked_children_and_a_script_that_has_closed(cluster, directory):
    assert cluster.run(terminate_a_child_then_self, directory) == [signal.SIGTERM]
