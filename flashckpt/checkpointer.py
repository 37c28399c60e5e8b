"""The object that a training loop uses."""

import logging
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal, Self

import torch
import torch.distributed as dist

from flashckpt.arguments import checked_amount, checked_step
from flashckpt.capture.capturer import Capturer, Forecast
from flashckpt.capture.fence import fence
from flashckpt.capture.layout import Split
from flashckpt.cgroup import cores_per_rank
from flashckpt.cluster.channel import Channel, resolve_group
from flashckpt.collector import collector_paused
from flashckpt.elastic.stop import StopSwitch
from flashckpt.elastic.torchrun import warn_about_launcher
from flashckpt.errors import CheckpointError, StateError, UsageError, sized
from flashckpt.format.keys import Patterns
from flashckpt.format.schema import Snapshot
from flashckpt.memory.slots import SlotPool
from flashckpt.restore.best import stored_scores
from flashckpt.restore.origin import Origin, Resume, Step, check_resume
from flashckpt.restore.read import Keys
from flashckpt.restore.select import Selection
from flashckpt.restore.session import B, Restored, Session
from flashckpt.restore.subset import matcher
from flashckpt.restore.targets import Targets
from flashckpt.restore.view import View
from flashckpt.saver.access import access_for
from flashckpt.saver.client import SaverClient
from flashckpt.saver.protocol import Settings
from flashckpt.saver.status import LaunchStatus
from flashckpt.saver.upload import lift_upload_limit
from flashckpt.saving.handle import SaveHandle
from flashckpt.saving.hook import OnCommit, commit_hook
from flashckpt.saving.launch import Launch, current_umask
from flashckpt.saving.pipeline import Pipeline, Save
from flashckpt.saving.replication import Replication
from flashckpt.saving.schedule import Schedule, checked_metrics
from flashckpt.saving.summary import log_first_save
from flashckpt.state.kinds import Declared
from flashckpt.state.walk import check_is_state
from flashckpt.storage.backends import open_store
from flashckpt.storage.limits import Limits
from flashckpt.storage.retention import Retention
from flashckpt.storage.store import Directory, is_local

log = logging.getLogger("flashckpt")

_BRIEF_SECONDS = 1.0
_AT_EXIT_SECONDS = 15.0


class Checkpointer:
    """Saves a training state to shared memory, from where a saver process stores it.

    Every rank of `group` makes one, and makes the same calls on it, from one thread.

    Args:
        directory: A path or an fsspec URL. It is created if it is missing.
        persist_every: The first save at or past each multiple of this goes to storage.
            The default is 1, unless `persist_seconds` is given.
        persist_seconds: So does the first save this long after the last that did.
        keep_last: Delete all but this many of the newest steps, those kept below, and pinned ones.
        keep_every: Keep the first stored step at or past each multiple of this.
        keep_best: Store and keep this many steps with the best `best_metric`, one of `save`'s metrics.
        best_mode: Whether its "min" or its "max" is best.
        on_commit: Called on rank 0, from a background thread, with each step that this run commits.
        replicated: Patterns of keys whose values are equal on all ranks.
        per_rank: Patterns of keys that belong to one rank, and that new ranks do not get after a resize.
        replicas: How many other nodes keep a copy, in memory, of what only one node holds, such as shards.
        capture: "auto" copies parameters and optimizer state in the background; "eager" copies inside `save`.
        storage_options: For the fsspec file system.
        upload_limit: The most bytes a second that each node writes to storage.
        storage_timeout: Seconds for which a failing request to a blob store is tried again.
        group: By default the default process group, if there is one.
        timeout: Seconds to wait for another rank to join a call.
    """

    def __init__(
        self,
        directory: Directory,
        *,
        persist_every: int | None = None,
        persist_seconds: float | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        on_commit: OnCommit = None,
        replicated: str | Iterable[str] = (),
        per_rank: str | Iterable[str] = (),
        replicas: int = 0,
        capture: Literal["auto", "eager"] = "auto",
        storage_options: dict[str, Any] | None = None,
        upload_limit: float | None = None,
        storage_timeout: float = 600.0,
        group: dist.ProcessGroup | None = None,
        timeout: float = 600.0,
    ) -> None:
        if capture not in ("auto", "eager"):
            raise UsageError(f"capture must be 'auto' or 'eager', not {capture!r}")
        timeout = checked_amount("timeout", timeout, "seconds", most=1e8)
        self._retention = retention = Retention(keep_last, keep_every, keep_best, best_metric, best_mode)
        self._schedule = Schedule(persist_every, persist_seconds, retention)
        limits = Limits(upload_limit, storage_timeout)
        access = access_for(directory, storage_options)
        group = resolve_group(group)
        ranks = frozenset(dist.get_process_group_ranks(group) if group else ())
        self._declared = Declared(Patterns(replicated), Patterns(per_rank), ranks)
        self._sequence = 0
        self._closed = False
        warn_about_launcher(has_group=group is not None)
        with ExitStack() as undo:
            self._channel = channel = Channel(group, timeout)
            undo.callback(channel.close)
            store = channel.together(
                "Checkpointer()", partial(open_store, directory, storage_options, limits)
            )
            committed = commit_hook(on_commit, store, channel.rank)
            settings = Settings(store.url, retention, current_umask(), not is_local(store.url), limits=limits)
            self._launch = launch = Launch(store, channel, settings, os.fspath(directory))
            undo.callback(launch.leave, cleanly=True)
            self._replication = Replication(launch, replicas)
            self._schedule.begin(channel.rank, stored_scores(store, channel, retention))
            self._stop = StopSwitch(channel)
            undo.callback(self._stop.close)
            undo.callback(channel.close)
            self._saver = SaverClient(launch.folder, access, self._stop.request)
            undo.pop_all()
        local = launch.topology.local_ranks
        split = Split(channel.world, local.index(channel.rank), len(local))
        self._capturer = Capturer(
            self._declared, split, cores_per_rank(len(local)), deferred=capture == "auto"
        )
        self._slots = SlotPool(launch.folder, len(local))
        summarise = partial(log_first_save, self._declared) if channel.rank == 0 else lambda save: None
        self._pipeline = Pipeline(launch, self._slots, self._replication, self._saver, summarise, committed)
        # Unlike atexit, this also runs in multiprocessing's workers, and not in forked children.
        self._finalizer = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    @collector_paused()
    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        persist: bool | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> SaveHandle:
        """Take a snapshot. Every rank calls this, and may change the state as soon as it returns.

        `persist` overrides `persist_every` for this save. `metrics` are numbers to store with the step.
        If an earlier save has failed in the background, this one is still taken, and that error is raised.
        """
        started = time.perf_counter()
        self._check_open()
        self._pipeline.raise_if_cut_off()
        launch, step, numbers = self._launch, checked_step(step), checked_metrics(metrics)
        if step < launch.floor:
            raise UsageError(
                f"cannot save step {step}: {launch.store.url} is already at step {launch.floor}. Call "
                "restore() to resume, restore(step=...) to go back, or use a new directory."
            )
        plan = self._capturer.plan(state)
        launch.lease.renew_if_removed()
        self._slots.pinner = self._capturer.pinner
        slot = self._slots.acquire(plan.layout.size, self._pipeline.why_no_slot)
        try:
            capture = self._capturer.start(plan, slot)
        except BaseException:
            self._slots.release(slot)
            raise
        self._sequence += 1
        launch.floor = step
        topology, persist = launch.topology, self._schedule.should_persist(step, persist, numbers)
        attempt = launch.attempt(self._sequence)
        snapshot = Snapshot(
            attempt, step, topology.world, len(topology.nodes), persist, time.time(), numbers, [], {}
        )
        handle = SaveHandle(step, capture.deferred_bytes, capture.hurry)
        self._pipeline.submit(Save(handle, capture, plan.flat.values, launch.marker, snapshot))
        # Last, so that a caller who catches it has skipped no save, and is still in step with other ranks.
        self._pipeline.raise_failure()
        handle.stall_seconds = time.perf_counter() - started
        return handle

    @collector_paused()
    def restore(
        self,
        state: MutableMapping[Any, Any],
        *,
        step: Step = None,
        strict: bool = True,
        keys: Keys = None,
        directory: Directory | None = None,
        storage_options: dict[str, Any] | None = None,
        resume: Resume = "auto",
    ) -> Restored | None:
        """Load the newest complete step, or `step`, into `state` in place. Every rank calls this.

        Returns None if there is no checkpoint, or with `resume="must"` raises. With `strict=False`, keys
        that only one side has are skipped and reported, and tensors are cast to the live dtype. `step` may
        be "best". `keys` are patterns of the only keys to restore. `directory` is another run's, to start
        from: it must have a checkpoint, is only read, and has no bearing on this run's steps.
        """
        started = time.perf_counter()
        check_is_state(state)
        check_resume(resume)
        origin = self._origin(step).at(directory, storage_options)
        session = self._session(origin, matcher(state, keys, strict))
        filled = session.run("restore", origin.step_for(step, self._retention))
        origin.check_found(filled, resume)
        if filled:
            self._channel.together("restore", filled.builder.apply)
        if origin.store is self._launch.store:
            self._launch.resume_from(filled.step if filled else 0, session.inventory.latest_launch)
            self._schedule.resume_from(filled.step if filled else None)
        with suppress(*[StateError] if filled else []):  # a run that only restores needs no storable state
            self._prepare_to_save(
                state, filled.builder.targets if filled and strict and keys is None else None
            )
        if not filled:
            return None
        seconds = time.perf_counter() - started
        size = sized(filled.builder.targets.size)
        log.info("restored step %d from %s: %s in %.3f s", filled.step, filled.source, size, seconds)
        return Restored(filled.step, filled.source, seconds, filled.builder.missing, filled.unexpected)

    @collector_paused()
    def load(self, step: Step = None, keys: Keys = None) -> dict[Any, Any] | None:
        """What `restore` would load, or some `keys` of it, as new CPU values. Every rank calls this."""
        patterns = None if keys is None else Patterns(keys)
        origin = self._origin(step)
        session = self._session(origin, lambda view: Selection(view, patterns))
        filled = session.run("load", origin.step_for(step, self._retention))
        return filled.builder.state if filled else None

    def wait(self, timeout: float | None = None) -> None:
        """Return when every save so far is staged, and committed if it was bound for storage."""
        if not self._closed:
            self._pipeline.wait_committed(timeout)
            fence()
        self._pipeline.raise_failure()

    def status(self) -> LaunchStatus:
        """This node's figures, as `flashckpt status` shows them. Any rank may call this alone."""
        self._check_open()
        return self._saver.status()

    def should_stop(self) -> bool:
        """True on all ranks at the same call, once any has had SIGTERM, SIGUSR1 or an eviction notice.

        Every rank calls this each step. The first call installs the signal handlers.
        """
        self._check_open()
        return self._stop.should_stop()

    def close(self) -> None:
        """Persist the newest snapshot, then free the memory. Every rank calls this."""
        # In a `finally` block with an exception on its way up, the other ranks will not be coming.
        self._close(together=self._channel.world == 1 or not _is_failure(sys.exception()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(together=not _is_failure(error))

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(f"this Checkpointer of {self._launch.store.url} is closed")

    def _origin(self, step: Step) -> Origin:
        self._check_open()
        self._pipeline.wait_agreed()
        if isinstance(step, str):  # the best step is looked for in storage
            self._pipeline.wait_committed()
        fence()
        return Origin(self._launch.store, self._channel, self._launch.topology, self._launch.root)

    def _session(self, origin: Origin, prepare: Callable[[View], B]) -> Session[B]:
        channel = self._channel

        def prepare_snapshot(snapshot: Snapshot) -> B:
            return prepare(View(snapshot, channel.rank, channel.world, self._declared))

        return Session(*origin, prepare_snapshot)

    def _prepare_to_save(self, state: Mapping[Any, Any], restored: Targets | None) -> None:
        """Refuse a state that could not be saved, and start reserving memory for one that can."""
        if self._sequence:
            return
        if restored and self._channel.world == 1 and not torch.cuda.is_initialized():  # no need for a walk
            return self._pipeline.prepare(Forecast.of_own(restored.size, len(restored.tensors)).slot_size(1))
        forecast = self._channel.together("restore", partial(self._capturer.forecast, state))
        groups = self._channel.exchange("restore", forecast.replicated_keys, str)
        alike = next(ranks for _, ranks in groups if self._channel.rank in ranks)
        sharers = [rank for rank in self._launch.topology.local_ranks if rank in alike]
        self._capturer.split = Split(self._channel.world, sharers.index(self._channel.rank), len(sharers))
        self._slots.pinner = self._capturer.pinner
        self._pipeline.prepare(forecast.slot_size(len(sharers)))

    def _close_at_exit(self) -> None:
        try:
            self._close(together=not hasattr(sys, "last_value"), patience=_AT_EXIT_SECONDS)
        except CheckpointError as error:
            log.error("closing at exit: %s", error)

    def _close(self, *, together: bool, patience: float | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        self._finalizer.cancel()
        pipeline, is_done = self._pipeline, False
        if self._stop.requested:
            lift_upload_limit(self._launch.folder)
        try:
            fence()
            if together:
                pipeline.wait_agreed()
                self._channel.gather("close()", timeout=patience)
                pipeline.wait_committed()
                pipeline.persist_newest()
                is_done = not pipeline.newest or pipeline.newest.is_committed
                with suppress(CheckpointError):  # the first rank to hang up may cut this short for others
                    self._channel.gather("close()")
        finally:
            self._release(keep_memory=self._stop.requested or not is_done)
        if together:
            pipeline.raise_failure()

    def _release(self, *, keep_memory: bool) -> None:
        self._pipeline.finish_copy()
        with suppress(TimeoutError):
            self._pipeline.wait_agreed(_BRIEF_SECONDS)
        self._channel.close()
        self._saver.close()
        self._pipeline.close()
        self._stop.close()
        self._slots.close(keep_published=keep_memory)
        self._replication.close(keep_published=keep_memory)
        self._launch.leave(cleanly=not keep_memory)
        del self._capturer  # it refers to the user's modules


def _is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)
