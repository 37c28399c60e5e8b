"""What can happen to a directory of checkpoints, on each store."""

import errno
import os
import random

import pytest
import torch

import flashckpt
from flashckpt.errors import DamagedError, StorageError
from flashckpt.storage.local import LocalStore
from support.states import assert_same
from tests.storage.places import state_at


def test_steps_sort_as_numbers_and_a_half_written_one_is_passed_over(place):
    place.save(9, 10, 100, 10**9, 10**9 + 1)
    place.remove(place.files("manifest")[-1])
    (part,) = place.files("step-1000000001/")
    place.put(part, place.get(part)[:100])
    for path in random.Random(0).sample(files := place.files(), len(files)):  # scrambles the times
        place.put(path, place.get(path))
    assert place.steps() == [9, 10, 100, 10**9]
    assert_same(place.read(), state_at(10**9))


def test_a_flipped_byte_gives_way_to_an_older_step_and_then_to_an_error(place):
    place.save(1, 2)
    for step in (2, 1):
        assert place.read()["step"] == step
        part = place.files(".safetensors")[step - 1]
        place.put(part, place.get(part)[:-1] + b"\xff")
    with pytest.raises(DamagedError, match="checksum"):
        place.read()


def test_a_copy_in_a_bucket_loads_and_so_does_its_copy_on_disk(local, blob):
    local.save(1, 2)
    for source, destination in ((local, blob), (blob, local)):
        for path in source.files("step-000000002"):
            destination.put(path, source.get(path))
        source.fs.rm(source.root, recursive=True)
        assert_same(destination.read(), state_at(2))
    local.save(3, keep_last=1)
    assert local.steps() == [3]


def test_foreign_files_stay(place):
    foreign = [
        "notes.txt",
        "step-000000001/eval.json",
        "step-000000001/deep/x.safetensors",
        "step-old/model.pt",
    ]
    for path in foreign:
        place.put(path, b"mine")
    place.save(1, 2, 3, keep_last=1)
    ours = place.files("step-000000003") + place.files("flashckpt-launches")
    assert (place.steps(), sorted(set(place.files()) - set(ours))) == ([3], sorted(foreign))


def _save_steps(url, options):
    with flashckpt.Checkpointer(url, storage_options=options, keep_last=1) as ckpt:
        for step in range(2, 14):
            ckpt.save(step, state_at(step) | {f"rank{torch.distributed.get_rank()}": torch.rand(100_000)})


def test_two_savers_and_a_reader_meet_while_retention_deletes(cluster, place):
    place.save(1)
    job, seen = cluster.start(_save_steps, place.url, place.options, nodes="ab"), [1]
    while any(process.is_alive() for process in job.processes):
        state = place.read()
        assert_same(state["weight"], state_at(state["step"])["weight"])
        seen.append(state["step"])
    assert job.outcomes() == [None, None]
    assert seen == sorted(seen)
    assert (place.steps(), place.files("step-")) == ([13], place.files("step-000000013"))


def test_a_full_disk_is_an_error_that_leaves_no_file(local, monkeypatch):
    local.save(1)
    files, store = local.files(), local.store()

    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for call in ("write", "fsync"):
        with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"No space left.*keep_last"):
            patch.setattr(os, call, full)
            store.publish("step-000000001/new", b"bytes")
    assert local.files() == files


def test_a_write_that_fails_in_the_saver_surfaces_and_older_steps_stay(local, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/nonexistent")  # nothing passes through it
    local.save(1)
    local.put("step-000000002", b"a file where the folder should go")
    with local.checkpointer(keep_last=1) as ckpt:
        ckpt.save(2, state_at(2))
        with pytest.raises(StorageError, match=r"step 2 was not persisted.*Not a directory"):
            ckpt.wait()
        assert local.steps() == [1]
        ckpt.save(3, state_at(3))
    assert local.steps() == [3]


def _commit_with_blind_listings(url):
    """As on NFS, where a node's listings can lag a minute behind other nodes' writes."""
    LocalStore.names = lambda self, folder="": []
    with flashckpt.Checkpointer(url) as ckpt:
        ckpt.save(1, {f"rank{torch.distributed.get_rank()}": torch.ones(100_000)})


def test_nodes_that_cannot_list_each_other_s_files_still_commit(cluster, local):
    cluster.run(_commit_with_blind_listings, local.url, nodes="ab")
    assert (local.steps(), len(local.files("manifest"))) == ([1], 1)


def test_a_rename_that_reports_failure_after_succeeding_has_published(local, monkeypatch):
    def rename(source, destination, real=os.rename):
        real(source, destination)
        raise FileNotFoundError(errno.ENOENT, "the request was sent twice")

    (store := local.store()).create()
    monkeypatch.setattr(os, "rename", rename)
    store.publish("folder/file", b"whole")
    assert (local.files(), local.get("folder/file")) == (["folder/file"], b"whole")
