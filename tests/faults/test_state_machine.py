"""Guarantees 2, 3, 4, 6 and 8 under any order of saves, lags, crashes, losses, resizes and rewinds."""

import itertools
import os
import shutil

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import flashckpt
from support.states import assert_same, stored_steps
from tests.faults.simulation import Simulation

NODES = "abc"
node_names = st.sampled_from(NODES)
running = precondition(lambda self: self.simulation.checkpointers)
stopped = precondition(lambda self: not self.simulation.checkpointers)


def state_of(serial, rank):
    """Every value says which save it is from."""
    shared = {f"tensor{number}": torch.full((150_000,), float(serial)) for number in range(3)}
    return {"shared": shared, "serial": serial, "own": torch.tensor([serial, rank])}


class Machine(RuleBasedStateMachine):
    def __init__(self, directory, memory):
        super().__init__()
        self.patches = pytest.MonkeyPatch()
        self.simulation = Simulation(memory, self.patches)
        self.directory = directory
        self.serials = itertools.count(1)
        self.forget_everything()

    def forget_everything(self):
        self.saves = {}  # serial: step and world size, for each save that all ranks made
        self.persisted = 0  # survives anything
        self.staged = 0  # survives the trainers

    @initialize(keep_last=st.sampled_from([None, 1, 2]), nodes=st.text(NODES, min_size=1, max_size=3))
    def begin(self, keep_last, nodes):
        self.keep_last = keep_last
        self.start(nodes)

    @stopped
    @rule(nodes=st.text(NODES, min_size=1, max_size=3))
    def start(self, nodes):
        self.simulation.launch(
            self.directory, nodes, keep_last=self.keep_last, replicated="shared", per_rank="own"
        )
        self.pending, self.is_lagging, self.holders = [], False, getattr(self, "holders", set())
        if not self.holders <= set(nodes):  # memory that the new job cannot see
            self.staged = self.persisted
        serial = self.restore()
        assert serial >= max(self.staged, self.persisted)

    def restore(self, step=None):
        states = [state_of(0, rank) for rank in range(len(self.simulation.nodes))]
        results = self.simulation.on_ranks(
            lambda rank: self.simulation.checkpointers[rank].restore(states[rank], step=step)
        )
        serial = states[0]["serial"]
        self.step, world = self.saves[serial] if serial else (0, 0)
        for rank, (state, restored) in enumerate(zip(states, results, strict=True)):
            assert (restored.step if restored else 0) == self.step
            assert_same(
                state, state_of(serial, rank) | ({} if rank < world else {"own": torch.tensor([0, rank])})
            )
        return serial

    def save_on(self, ranks, advance, persist):
        serial, self.step = next(self.serials), self.step + advance

        def save(rank):
            handle = self.simulation.checkpointers[rank].save(
                self.step, state_of(serial, rank), persist=persist
            )
            handle.staged.result()
            return handle

        return serial, self.simulation.on_ranks(save, ranks)

    @running
    @rule(advance=st.integers(0, 2), persist=st.booleans())
    def save(self, advance, persist):
        persist = persist and not self.pending  # a second stuck upload would make saves wait
        serial, handles = self.save_on(None, advance, persist)
        self.saves[serial] = (self.step, len(handles))
        self.staged, self.holders = serial, set(self.simulation.nodes)
        self.pending += [(serial, handles)] if persist else []
        if not self.is_lagging:
            self.catch_up()

    @running
    @rule(node=node_names)
    def lag(self, node):
        self.is_lagging = True
        self.simulation.set_lagging(node)

    @running
    @rule()
    def catch_up(self):
        self.simulation.set_lagging("")
        for serial, handles in self.pending:
            assert all(handle.persisted.result() for handle in handles)
            self.persisted = serial
        self.pending, self.is_lagging = [], False

    @running
    @rule(ranks_that_save=st.integers(0, 2))
    def crash(self, ranks_that_save):
        if ranks := range(min(ranks_that_save, len(self.simulation.nodes) - 1)):
            self.save_on(ranks, 1, persist=False)
        self.simulation.crash()

    @running
    @rule()
    def close(self):
        self.catch_up()
        self.simulation.on_ranks(lambda rank: self.simulation.checkpointers[rank].close())
        if self.saves and self.simulation.checkpointers[0]._sequence:
            self.persisted = self.staged
        self.simulation.checkpointers = []

    @running
    @rule()
    def go_back(self):
        self.catch_up()
        if steps := stored_steps(self.directory):
            self.restore(min(steps))
            self.save(1, persist=False)
            assert self.restore() == self.staged

    @rule(node=node_names)
    def late_saver(self, node):
        self.simulation.flush(node)

    @stopped
    @rule()
    def every_saver_flushes(self):
        for node in NODES:
            self.simulation.flush(node)
        if self.staged:
            assert flashckpt.read(self.directory, keys="serial")["serial"] >= self.staged
        self.persisted = self.staged

    @stopped
    @rule(node=node_names)
    def lose(self, node):
        shutil.rmtree(self.simulation.memory / node, ignore_errors=True)
        if node in self.holders:
            self.staged = self.persisted

    @stopped
    @rule()
    def delete_the_directory(self):
        shutil.rmtree(self.directory, ignore_errors=True)
        self.forget_everything()

    def teardown(self):
        try:
            self.simulation.crash()
            stored_steps(self.directory)
        finally:
            self.patches.undo()
            shutil.rmtree(self.simulation.memory, ignore_errors=True)


@pytest.mark.timeout(3600)
def test_the_guarantees_hold_in_any_order_of_events(cluster, tmp_path):
    runs = itertools.count()
    run_state_machine_as_test(
        lambda: Machine(tmp_path / str(next(runs)), cluster.memory_dir("simulated")),
        settings=settings(
            max_examples=int(os.environ.get("FLASHCKPT_TEST_EXAMPLES", 30)), stateful_step_count=30
        ),
    )
