"""Saves among steps, writes, aliases, resizes, signals and a second thread change nothing, and are exact.

Each history is played on two copies of a model. One is saved, and the other never meets flashckpt.
"""

import itertools
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

import flashckpt
from flashckpt.capture import host
from tests.harmless.support import copy_held_back
from tests.harmless.test_signals import signal_at_call

HISTORIES = int(os.environ.get("FLASHCKPT_TEST_INTERLEAVINGS", 100))
WIDTH = 64


class Trainer:
    """Each action takes a number, which says what it acts on."""

    def __init__(self):
        start = torch.linspace(-1, 1, WIDTH * WIDTH).view(WIDTH, WIDTH)
        self.weights = [torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone().t())]
        self.optimizer = torch.optim.SGD(self.weights, lr=0.01, momentum=0.9)
        self.aliases = []
        self.step(0)

    def tensors(self):
        return self.weights + [self.optimizer.state[weight]["momentum_buffer"] for weight in self.weights]

    def step(self, number):
        self.optimizer.zero_grad()
        self.loss = (torch.ones(WIDTH) @ self.weights[0] @ self.weights[1]).tanh().sum()
        self.loss.backward()
        self.optimizer.step()
        if number % 2:
            del self.loss

    def write(self, number):
        self.tensors()[number % 4].data.mul_(0.5)

    def alias(self, number):
        makers = [
            lambda tensor: torch.from_dlpack(torch.to_dlpack(tensor)),
            lambda tensor: torch.from_numpy(tensor.detach().numpy()),
            lambda tensor: tensor.detach()[1:],
        ]
        self.aliases.append(makers[number % 3](self.tensors()[number % 4]))

    def write_aliases(self, number):
        for alias in self.aliases:
            alias.add_(1)

    def drop_aliases(self, number):
        self.aliases.clear()

    def resize(self, number):
        tensor = self.tensors()[number % 4].data
        if not self.aliases and (storage := tensor.untyped_storage()).resizable():
            values = tensor.clone()
            if number % 3:
                storage.resize_(0).resize_(values.nbytes)
            else:
                tensor.data.resize_(storage.nbytes() // 4 + 1)
            tensor.copy_(values)

    def rebind(self, number):
        if not self.aliases:  # torch would leave a DLPack alias dangling
            tensor = self.tensors()[number % 4]
            tensor.data = tensor.detach() + 1


WRITES = ["step", "step", "write", "alias", "write_aliases", "drop_aliases", "resize", "rebind"]
ACTIONS = [*WRITES, "save", "save", "save", "signal", "elsewhere", "bystander", "wait"]


class History:
    def __init__(self, name, ckpt, pool, steps):
        self._name = name
        self.saved, self.plain = Trainer(), Trainer()
        self.deferred_bytes = 0
        self._ckpt, self._pool, self._steps = ckpt, pool, steps
        self._expected = None
        self._held_back, self._threads = ExitStack(), ExitStack()

    def play(self, action, number):
        if action in WRITES:
            getattr(self.saved, action)(number)
            getattr(self.plain, action)(number)
        else:
            getattr(self, action)(number)

    def save(self, number):
        self.check_last_save()
        self._step = next(self._steps)
        if number % 2:
            self._held_back.enter_context(copy_held_back())
        self._save()

    def _save(self):
        self._expected = [tensor.detach().clone() for tensor in self.plain.tensors()]
        state = {"tensors": self.saved.tensors(), self._name: 0}  # a new layout forgets which tensors moved
        self.deferred_bytes += self._ckpt.save(self._step, state).deferred_bytes

    def signal(self, number):
        """A handler saves in the middle of a save."""
        self.check_last_save()
        self._step = next(self._steps)
        signal.signal(signal.SIGUSR2, lambda *_: self._save())
        signal_at_call(number % 250, self._save)

    def elsewhere(self, number):
        """Another thread writes, while this one waits for the save."""
        writing = self._pool.submit(self.play, WRITES[number % len(WRITES)], number // len(WRITES))
        self.wait(0)
        writing.result()

    def bystander(self, number):
        """Meanwhile, another thread trains a model of its own."""
        self._threads.close()
        done = threading.Event()

        def train():
            unrelated = Trainer()
            for _ in range(10):
                if not done.wait(0.0002):
                    unrelated.step(number)

        self._threads.callback(self._pool.submit(train).result)
        self._threads.callback(done.set)

    def wait(self, number):
        self._held_back.close()
        self._ckpt.wait()

    def check_last_save(self):
        self._held_back.close()
        if self._expected:
            assert all(map(torch.equal, self._ckpt.load()["tensors"], self._expected))

    def end(self):
        self._threads.close()
        self.check_last_save()
        assert all(map(torch.equal, self.saved.tensors(), self.plain.tensors()))


def _play_histories(directory, seeds):
    host._SMALLEST_DEFERRED = host._SMALLEST_GUARDED = 0  # small tensors make for many more histories
    deferring, steps = 0, itertools.count(1)
    with flashckpt.Checkpointer(directory, persist_every=10**9) as ckpt, ThreadPoolExecutor(2) as pool:
        for seed in seeds:
            history, chance = History(f"history {seed}", ckpt, pool, steps), random.Random(seed)
            actions = ["save", *chance.choices(ACTIONS, k=6)]
            try:
                for action in actions:
                    history.play(action, chance.randrange(10**6))
                history.end()
            except Exception as error:
                history._threads.close()
                error.add_note(f"history {seed}: {actions}")
                raise
            deferring += bool(history.deferred_bytes)
    return deferring


def test_any_interleaving_is_exact_and_leaves_training_alone(cluster, directory):
    [deferring] = cluster.start(_play_histories, directory, range(HISTORIES)).outcomes(
        timeout=200 + HISTORIES
    )
    assert not isinstance(deferring, Exception | signal.Signals), deferring
    assert deferring > HISTORIES * 0.9
