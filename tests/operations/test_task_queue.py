from queue import SimpleQueue

import pytest

from flashckpt.format.schema import Attempt
from flashckpt.saver.protocol import Commit, Flush, Reply, Write
from flashckpt.saver.tasks import TaskQueue

OLD, NEW = Attempt(1, "a", 1), Attempt(1, "a", 2)


class Writer:
    """Each task lasts until the test answers it."""

    def __init__(self):
        self.started, self.replies, self.interrupts = SimpleQueue(), SimpleQueue(), []
        self.tasks = TaskQueue(self._run, self.interrupts.append)

    def _run(self, task):
        self.started.put(task)
        return self.replies.get()

    def finish_and_see_next(self, **reply):
        self.replies.put(Reply(**reply))
        return self.started.get(timeout=60)


@pytest.fixture
def writer():
    writer = Writer()
    yield writer
    writer.replies.put(Reply())
    writer.tasks.close()


def test_a_write_is_interrupted_by_one_newer_flush_and_is_repeated(writer):
    written = writer.tasks.submit(Write(OLD))
    writer.started.get(timeout=60)
    same = writer.tasks.flush(OLD)
    assert not writer.interrupts
    assert writer.tasks.flush(NEW) is same
    assert writer.interrupts == [True]
    assert writer.finish_and_see_next(interrupted=True) == Flush()
    assert writer.finish_and_see_next() == Write(OLD)
    assert same.done()
    assert not written.done()


@pytest.mark.parametrize(
    ("flushing", "task", "interrupts"),
    [(NEW, Commit(OLD, []), []), (NEW, Write(NEW), [False]), (OLD, Write(NEW), [True])],
)
def test_a_flush_is_interrupted_only_by_what_is_as_new(writer, flushing, task, interrupts):
    running = writer.tasks.flush(flushing)
    writer.started.get(timeout=60)
    writer.tasks.submit(task)
    assert writer.interrupts == interrupts
    assert writer.finish_and_see_next(interrupted=bool(interrupts)) == task
    assert running.done()


def test_a_closed_job_answers_at_once(writer):
    writer.tasks.close()
    assert writer.tasks.submit(Write(OLD)).result(0).failure
