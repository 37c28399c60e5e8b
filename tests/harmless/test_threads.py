"""Other threads, forked children and the garbage collector."""

import gc
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import flashckpt
from flashckpt.collector import collector_paused
from tests.harmless.support import copy_held_back, make_state, stored_weight, train_step, weight_of

is_guarded = torch._C._is_cow_tensor


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@contextmanager
def own_code_running():
    started, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (started.set(), done.wait()))
    thread.start()
    started.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_only_a_tensors_own_optimizer_lifts_its_guard(directory):
    state, other = make_state(), make_state()
    weight = weight_of(state)
    expected, address = weight.detach().clone(), weight.data_ptr()
    with flashckpt.Checkpointer(directory) as ckpt, copy_held_back():
        ckpt.save(1, state)
        train_step(other)
        on_another_thread(lambda: train_step(other))
        assert is_guarded(weight)
        on_another_thread(lambda: train_step(state))
        assert not is_guarded(weight) and weight.data_ptr() == address
    assert torch.equal(stored_weight(directory), expected)


def test_no_guard_is_set_or_lifted_beside_a_thread_that_may_use_the_tensor(directory):
    state = make_state()
    with flashckpt.Checkpointer(directory, persist_every=100) as ckpt:
        with own_code_running():
            assert not ckpt.save(1, state).deferred_bytes
        assert not on_another_thread(lambda: ckpt.save(2, state).deferred_bytes)
        assert ckpt.save(3, state).deferred_bytes
        with own_code_running():
            ckpt.wait()
        assert is_guarded(weight_of(state))
        assert ckpt.save(4, state).deferred_bytes
        ckpt.wait()
        assert not is_guarded(weight_of(state))


def test_a_librarys_idle_thread_does_not_stop_deferring(directory):
    tasks = queue.Queue()
    (thread := threading.Thread(target=tasks.get)).start()
    try:
        with flashckpt.Checkpointer(directory) as ckpt:
            assert ckpt.save(1, make_state()).deferred_bytes
    finally:
        tasks.put(None)
        thread.join()


def exit_status_of_fork(check):
    if not (child := os.fork()):
        try:
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _use_in_a_child(folder):
    state = make_state()
    with flashckpt.Checkpointer(folder / "run") as ckpt, copy_held_back():
        handle, written = ckpt.save(1, state), flashckpt.async_save(torch.zeros(3), folder / "parent.pt")

        def in_child():
            calls = [lambda: ckpt.save(2, state), lambda: ckpt.restore(state), ckpt.load, ckpt.wait]
            calls += [ckpt.status, ckpt.should_stop, handle.staged.result, handle.persisted.exception]
            for call in (*calls, written.result):
                with pytest.raises(flashckpt.CheckpointError, match="forked child"):
                    call()
            ckpt.close()
            train_step(state)

        assert exit_status_of_fork(in_child) == 0
    flashckpt.wait()
    assert handle.persisted.result()
    assert torch.equal(stored_weight(folder / "run"), weight_of(state))

    def save_in_child():
        flashckpt.async_save(torch.ones(3), folder / "child.pt").result()

    assert exit_status_of_fork(save_in_child) == 0
    assert [torch.load(folder / name).sum() for name in ("parent.pt", "child.pt")] == [0, 3]


def test_a_forked_child_gets_errors_from_its_parents_objects_and_disturbs_nothing(cluster, tmp_path):
    cluster.run(_use_in_a_child, tmp_path)


def test_a_pause_that_ends_as_another_begins_leaves_the_collector_on(monkeypatch):
    first, is_enabled = collector_paused(), gc.isenabled
    first.__enter__()

    def end_the_first_after_asking():
        answer = is_enabled()
        first.__exit__(None, None, None)
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", end_the_first_after_asking)
        with collector_paused():
            pass
    assert gc.isenabled()


def _fork_in_a_pause():
    def check():
        assert gc.isenabled()

    with collector_paused():
        return on_another_thread(lambda: exit_status_of_fork(check))


def test_a_child_forked_during_another_threads_pause_has_its_collector_on(cluster):
    assert cluster.run(_fork_in_a_pause) == [0]
