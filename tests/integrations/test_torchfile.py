"""`async_save`, `load` and `wait` against torch.save and torch.load."""

import gc
import glob
import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
import zipfile
from concurrent import futures
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import flashckpt
from flashckpt.errors import StorageError, UsageError, WaitTimeoutError
from flashckpt.integrations import torchfile
from flashckpt.integrations.torchfile import pickling
from flashckpt.memory.root import memory_root
from flashckpt.saver.contact import saver_status
from flashckpt.storage.backends import open_store
from flashckpt.storage.store import Content
from flashckpt.storage.torchzip import PICKLE, Member, write_archive
from support.cluster import die, kill_tree, wait_until
from support.servers import running
from support.states import assert_same, frozen, make_state, train_step
from tests.integrations.support import published_files, saver_paused


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    torchfile.close()


class Subclass(torch.Tensor):
    pass


def oddities():
    base = torch.arange(24.0).reshape(4, 6)
    marked = torch.ones(2)
    marked.note = "kept"
    array = torch.arange(3).numpy()
    return {
        "views": [base, base[1], base.t(), base[:, ::2], base[0, 0].expand(5)],
        "dtypes": [
            torch.ones(3).to(d) for d in (torch.bool, torch.bfloat16, torch.float8_e5m2, torch.uint16)
        ],
        "complex": torch.randn(3, dtype=torch.complex128).conj(),
        "empty": [torch.empty(0), torch.empty(0, 3, dtype=torch.int8), torch.tensor(3)],
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "one address": [torch.from_numpy(array), torch.from_numpy(array)],
        "parameter": nn.Parameter(torch.randn(3)),
        "leaf": torch.ones(2, requires_grad=True),
        "sparse": torch.eye(3).to_sparse(),
        "deep": torch.ones([1] * 65),
        "meta": torch.empty(3, device="meta"),
        "marked": marked,
        "subclass": torch.ones(2).as_subclass(Subclass),
        "module": nn.Linear(2, 2),
        "storage": torch.arange(4, dtype=torch.uint8).untyped_storage(),
        "array": array,
    }


def records(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist() if "/data/" in name}


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_takes_what_torch_save_takes():
    values = oddities()
    torch.save(values, "theirs.pt")
    flashckpt.async_save(values, "ours.pt")
    assert records("ours.pt") == records("theirs.pt")
    for options in ({}, {"mmap": True}):
        ours, theirs = (torch.load(name, weights_only=False, **options) for name in ("ours.pt", "theirs.pt"))
        assert ours.pop("storage").untyped().tolist() == theirs.pop("storage").untyped().tolist()
        assert ours.pop("deep").shape == theirs.pop("deep").shape
        assert repr(ours) == repr(theirs)
        assert [view.stride() for view in ours["views"]] == [view.stride() for view in values["views"]]
        assert len({view.untyped_storage().data_ptr() for view in ours["views"]}) == 1
        assert ours["marked"].note == "kept"
        assert ours["channels_last"].data_ptr() % 64 == 0
    for value in (None, torch.ones(2), "text"):
        flashckpt.async_save(value, Path("plain.pt"))
        assert_same(flashckpt.load("plain.pt"), value)
    flashckpt.async_save([torch.ones(2)], buffer := io.BytesIO())
    assert_same(flashckpt.load(io.BytesIO(buffer.getvalue())), [torch.ones(2)])
    with pytest.raises((pickle.PicklingError, AttributeError)):
        flashckpt.async_save(lambda: None, "never.pt")


def test_load_runs_no_code_and_maps_locations():
    flashckpt.async_save(nn.Linear(2, 2), "module.pt")
    with pytest.raises(pickle.UnpicklingError):
        flashckpt.load("module.pt")
    assert flashckpt.load("module.pt", "meta", weights_only=False).weight.is_meta


def test_holds_the_values_at_the_call_and_defers_the_copy():
    state = make_state(width=512)
    deferred = []
    for step in range(4):
        train_step(state)
        expected = frozen(state)
        with saver_paused(when=step):
            flashckpt.async_save({key: value.state_dict() for key, value in state.items()}, "state.pt")
            deferred += [save.handle.deferred_bytes for save in torchfile._run.pending]
        next(state["model"].parameters()).data.zero_()
        train_step(state)
        assert_same(frozen(flashckpt.load("state.pt")), expected)
    assert max(deferred[1:]) >= 3 * 4 * 4 * 512**2


def via_folder_rename():
    os.rename("sub", "moved")
    return torch.load("moved/file.pt")


def via_rename():
    os.replace("sub/file.pt", "final.pt")
    return torch.load("final.pt")


def via_command():
    subprocess.run(["cp", "sub/file.pt", "copied.pt"], check=True)
    return torch.load("copied.pt")


def via_remove():
    os.remove("sub/file.pt")
    flashckpt.wait()
    return os.listdir("sub") or "new"


NEXT_LINES = [
    via_rename,
    via_folder_rename,
    via_command,
    via_remove,
    lambda: torch.load("sub/file.pt"),
    lambda: torch.load(shutil.copyfile("sub/file.pt", "best.pt")),
    lambda: torch.load(f"{shutil.copytree('sub', 'tree')}/file.pt"),
    lambda: torch.load(io.BytesIO(Path("sub/../sub/file.pt").read_bytes())),
]


def test_the_next_line_sees_the_new_file():
    for next_line in NEXT_LINES:
        os.makedirs("sub", exist_ok=True)
        flashckpt.async_save("old", "sub/file.pt").result()
        with saver_paused(seconds=0.1):
            flashckpt.async_save("new", "sub/file.pt")
            assert next_line() == "new"
    with saver_paused(seconds=0.1):
        flashckpt.async_save("new", "sub/second.pt")
        assert "sub/second.pt" in glob.glob("sub/*.pt")
    with saver_paused(seconds=0.1):
        flashckpt.async_save("newer", "sub/third.pt")
        os.remove("sub/second.pt")
        assert os.path.exists("sub/third.pt")


def test_copies_and_removals_wait_for_nothing():
    flashckpt.async_save(1, "old.pt").result()
    os.chmod("old.pt", 0o640)
    os.symlink("old.pt", "link.pt")
    flashckpt.async_save(2, "link.pt").result()
    assert (torch.load("old.pt"), os.stat("old.pt").st_mode & 0o777) == (2, 0o640)
    with saver_paused():
        flashckpt.async_save(3, "new.pt", also=["best.pt"])
        torchfile.remove("old.pt")
        with pytest.raises(WaitTimeoutError):
            flashckpt.wait(0.05)
        assert os.path.exists("old.pt")
    flashckpt.wait()
    assert sorted(os.listdir()) == ["best.pt", "link.pt", "new.pt"]
    assert torch.load("best.pt") == torch.load("new.pt") == 3
    torchfile.close()
    assert not list(memory_root().glob("v*"))


def test_failures_are_loud_and_delete_nothing():
    with pytest.raises(FileNotFoundError):
        flashckpt.async_save(1, "absent/file.pt")
    with pytest.raises(IsADirectoryError):
        flashckpt.async_save(1, ".")
    flashckpt.async_save(1, "old.pt").result()
    with saver_paused():
        future = flashckpt.async_save(2, "new.pt")
        torchfile.remove("old.pt")
        os.mkdir("new.pt")
    futures.wait([future])
    with pytest.raises(StorageError):
        os.remove("old.pt")
    with pytest.raises(StorageError):
        shutil.copyfile("new.pt", "best.pt")
    with pytest.raises(StorageError, match=r"new\.pt was not saved.*directory"):
        flashckpt.wait()
    assert future.exception()
    assert sorted(os.listdir()) == ["new.pt", "old.pt"]
    flashckpt.async_save(3, "old.pt")
    assert flashckpt.load("old.pt") == 3


def test_a_later_torch_save_is_not_overwritten():
    flashckpt.async_save(1, "last.pt").result()
    with saver_paused():
        flashckpt.async_save(2, "last.pt")
        flashckpt.async_save(3, "last.pt")
    assert flashckpt.load("last.pt") == 3
    with saver_paused():
        flashckpt.async_save(4, "last.pt")
        torch.save(5, "last.pt")
    assert (flashckpt.load("last.pt"), torch.load("last.pt.overtaken")) == (5, 4)


def test_archives_past_four_gigabytes():
    zeros = memoryview(bytes(64 << 20))
    pickled = pickling.dump([torch.empty(65 * len(zeros), dtype=torch.uint8), torch.arange(3)])
    members = [
        Member(PICKLE, len(pickled.data), [pickled.data]),
        Member("data/0", 65 * len(zeros), [zeros] * 65),
        Member("data/1", 24, [torch.arange(3).numpy().tobytes()]),
    ]
    with open("sparse.pt", "wb") as file:
        with_holes = SimpleNamespace(
            write=lambda data: file.seek(len(data), os.SEEK_CUR) if len(data) > 1 << 20 else file.write(data)
        )
        write_archive(with_holes, members)
    large, small = torch.load("sparse.pt", mmap=True)
    assert (len(large), small.tolist(), small.data_ptr() % 64) == (65 << 26, [0, 1, 2], 0)


def save_and_die(folder):
    flashckpt.async_save("old", folder / "old.pt").result()
    saver = saver_status(memory_root()).pid
    os.kill(saver, signal.SIGSTOP)
    flashckpt.async_save(torch.arange(1 << 20), folder / "new.pt", also=folder / "best.pt")
    torchfile.remove(folder / "old.pt")
    wait_until(lambda: published_files() == 2)
    (folder.parent / "saver").write_text(str(saver))
    die()


def after_a_kill(cluster, folder):
    """The saver is still stopped, so the trainer has had no part in the writing."""
    folder.mkdir()
    assert cluster.run(save_and_die, folder) == [signal.SIGKILL]
    assert not (folder / "new.pt").exists()
    return int((folder.parent / "saver").read_text())


def test_the_saver_finishes_for_a_killed_trainer(cluster, directory):
    os.kill(after_a_kill(cluster, directory), signal.SIGCONT)
    wait_until(lambda: not list(memory_root().glob("v*")))
    assert sorted(os.listdir(directory)) == ["best.pt", "new.pt"]
    check = "import sys, torch; sys.exit(torch.load(sys.argv[1]).tolist() != list(range(1 << 20)))"
    without_us = f"import sys; sys.modules['flashckpt'] = None; {check}"
    subprocess.run([sys.executable, "-c", without_us, directory / "new.pt"], check=True)


def test_a_restart_gets_the_file_although_the_saver_died_too(cluster, directory):
    kill_tree(after_a_kill(cluster, directory))
    assert_same(flashckpt.load(directory / "new.pt"), torch.arange(1 << 20))


def test_a_deleted_folder_gets_no_ghost(cluster, directory):
    kill_tree(after_a_kill(cluster, directory))
    shutil.rmtree(directory)
    directory.mkdir()
    flashckpt.wait()
    assert os.listdir(directory) == []


def save_on_one_rank_and_load_on_all(path):
    if dist.get_rank() == 0:
        flashckpt.async_save("old", path).result()
    with saver_paused(when=dist.get_rank() == 0, seconds=0.3):
        if dist.get_rank() == 0:
            flashckpt.async_save("new", path)
        dist.barrier()
        return flashckpt.load(path)


def test_another_rank_of_the_node_waits_too(cluster, tmp_path):
    assert cluster.run(save_on_one_rank_and_load_on_all, tmp_path / "file.pt", nodes="aa") == ["new", "new"]


@pytest.mark.parametrize("protocol", ["s3", "az"])
def test_urls(protocol, directory):
    values = {"large": torch.arange(7 << 20)}  # several chunks of an upload
    with running(protocol) as server:
        url, options = server.new_url(), {"storage_options": server.options()}
        flashckpt.async_save(values, f"{url}/a.pt", also=["local.pt"], **options)
        assert_same(flashckpt.load(f"{url}/a.pt", **options), values)
        assert_same(torch.load("local.pt"), values)

        def cut_short(sink):
            sink.write(bytes(60 << 20))
            raise StorageError("cut short")

        with pytest.raises(StorageError, match="cut short"):
            open_store(url, server.options()).replace("a.pt", Content(70 << 20, cut_short))
        gc.collect()
        assert_same(flashckpt.load(f"{url}/a.pt", **options), values)

        with flashckpt.Checkpointer(directory) as ckpt:
            ckpt.save(1, {"small": torch.ones(2)})
        flashckpt.export(directory, f"{url}/b.pt", **options)
        assert_same(flashckpt.load(f"{url}/b.pt", **options), {"small": torch.ones(2)})
        torchfile.remove(f"{url}/a.pt", server.options())
        with pytest.raises(FileNotFoundError):
            flashckpt.load(f"{url}/a.pt", **options)
    with pytest.raises(UsageError):
        flashckpt.async_save(1, "memory://file.pt")
