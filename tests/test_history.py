"""Which steps are stored, which is the newest, and what happens when it is damaged."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import flashckpt
from flashckpt import CheckpointError
from support.states import assert_same, flip_byte, stored_steps


def state_at(step):
    return {"weights": torch.full((100_000,), float(step)), "step": step}


def save_steps(directory, steps, **options):
    with flashckpt.Checkpointer(directory, **options) as ckpt:
        return [ckpt.save(step, state_at(step)) for step in steps]


def newest(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        restored = ckpt.restore(state := state_at(-1))
    if restored:
        assert_same(state, state_at(restored.step))
    return restored and restored.step


def test_the_first_save_at_or_past_each_multiple_is_persisted_and_the_last_at_close(directory):
    handles = save_steps(directory, [3, 6, 9, 12, 15, 20, 21], persist_every=10)
    assert [handle.step for handle in handles if handle.persisted.result()] == [12, 20]
    assert stored_steps(directory) == [12, 20, 21]


def test_persist_overrides_the_schedule(directory):
    with flashckpt.Checkpointer(directory, persist_every=2) as ckpt:
        for step, persist in [(1, True), (2, False), (3, None), (4, None), (5, None)]:
            ckpt.save(step, state_at(step), persist=persist)
        ckpt.wait()
        assert stored_steps(directory) == [1, 3, 4]


def test_retention_deletes_only_its_own_files(directory):
    save_steps(directory, [1])
    foreign = [
        directory / "notes.txt",
        directory / "step-000000001/mine.safetensors",
        directory / "step-000000099",
    ]
    for path in foreign:
        path.write_text("mine")
    save_steps(directory, range(2, 13), keep_last=2, keep_every=5)
    assert stored_steps(directory) == [5, 10, 11, 12]
    assert all(path.read_text() == "mine" for path in foreign)
    assert os.listdir(directory / "step-000000001") == ["mine.safetensors"]
    assert not (directory / "step-000000002").exists()


def test_steps_sort_as_numbers_whatever_their_times(directory):
    save_steps(directory, [9, 10, 100, 10**9, 10**10])
    shuffle = random.Random(0)
    for path in directory.rglob("*"):
        os.utime(path, (shuffle.randrange(10**9),) * 2)
    assert stored_steps(directory) == [9, 10, 100, 10**9, 10**10]
    assert newest(directory) == 10**10


@pytest.mark.parametrize("abandoned", [1, 30])
def test_after_going_back_the_new_branch_is_the_newest(directory, abandoned):
    save_steps(directory, [100, *range(200, 200 + abandoned)])
    with flashckpt.Checkpointer(directory) as ckpt:
        assert ckpt.restore(state_at(0), step=100).step == 100
        with pytest.raises(CheckpointError, match="already at step 100"):
            ckpt.save(99, state_at(99))
        ckpt.save(110, state_at(110))
    assert newest(directory) == 110
    assert flashckpt.read(directory)["step"] == 110
    assert flashckpt.read(directory, 200)["step"] == 200


def test_going_back_within_one_launch(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(step, state_at(step))
        ckpt.wait()
        ckpt.restore(state_at(0), step=1)
        ckpt.save(2, state_at(2))
        assert ckpt.restore(state_at(0)).step == 2
    assert newest(directory) == 2


def test_without_a_restore_saving_below_the_newest_is_refused(directory):
    save_steps(directory, [5])
    with pytest.raises(CheckpointError, match="already at step 5"):
        save_steps(directory, [4])
    assert stored_steps(directory) == [5]


def test_saving_a_step_again_replaces_it(directory):
    save_steps(directory, [5])
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(5, {"version": torch.tensor(2)})
        ckpt.save(5, {"version": torch.tensor(3)})
    assert flashckpt.read(directory, 5) == {"version": 3}
    assert len(os.listdir(directory / "step-000000005")) == 2


def test_a_step_folder_loads_wherever_it_is_copied(directory, tmp_path):
    save_steps(directory, [1, 2])
    shutil.copytree(directory / "step-000000001", tmp_path / "best model")
    shutil.copytree(directory / "step-000000001", tmp_path / "other run/step-000000001")
    shutil.rmtree(directory)
    assert_same(flashckpt.read(tmp_path / "best model"), state_at(1))
    assert newest(tmp_path / "other run") == 1


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


DAMAGE = {
    "flipped tensor": lambda folder: flip_byte(only(folder, "*.safetensors")),
    "flipped header": lambda folder: flip_byte(only(folder, "*.safetensors"), 12),
    "truncated part": lambda folder: os.truncate(only(folder, "*.safetensors"), 5000),
    "missing part": lambda folder: only(folder, "*.safetensors").unlink(),
    "edited manifest": lambda folder: (path := only(folder, "*.json")).write_text(
        path.read_text().replace("float32", "float16")
    ),
    "truncated manifest": lambda folder: os.truncate(only(folder, "*.json"), 100),
    "empty manifest": lambda folder: os.truncate(only(folder, "*.json"), 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_gives_way_to_an_older_one_and_is_never_a_new_run(directory, damage, caplog):
    save_steps(directory, [1, 2])
    DAMAGE[damage](directory / "step-000000002")
    assert newest(directory) == 1
    assert "step 2 is damaged" in caplog.text
    with pytest.raises(CheckpointError, match="step-000000002"):
        flashckpt.read(directory, 2)
    DAMAGE[damage](directory / "step-000000001")
    with pytest.raises(CheckpointError, match="no undamaged checkpoint"):
        newest(directory)


def test_training_resumes_below_a_damaged_step(directory):
    save_steps(directory, [1, 5])
    DAMAGE["flipped tensor"](directory / "step-000000005")
    with flashckpt.Checkpointer(directory) as ckpt:
        assert ckpt.restore(state_at(0)).step == 1
        ckpt.save(2, state_at(2))
    assert newest(directory) == 2


def test_a_fallback_must_cover_what_the_failed_try_overwrote(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(1, {"old": torch.ones(2)})
        ckpt.save(2, {"old": torch.ones(2), "new": torch.ones(2)})
    DAMAGE["flipped tensor"](directory / "step-000000002")
    with flashckpt.Checkpointer(directory) as ckpt, pytest.raises(CheckpointError, match="overwrote new"):
        ckpt.restore({"old": torch.zeros(2), "new": torch.zeros(2)}, strict=False)


def test_a_half_written_step_is_not_a_step(directory):
    save_steps(directory, [1, 2])
    manifest = only(directory / "step-000000002", "*.json")
    manifest.rename(f"{manifest}.tmp")
    assert newest(directory) == 1


def test_a_newer_format_is_an_error_not_a_fallback(directory):
    save_steps(directory, [1, 2])
    manifest = only(directory / "step-000000002", "*.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(CheckpointError, match="Upgrade flashckpt"):
        newest(directory)


@pytest.mark.parametrize(
    "spelling", ["~/my run é文/", "./my run é文", Path("x/../my run é文"), "file://{home}/my run é文"]
)
def test_every_spelling_of_a_path_is_one_directory(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with flashckpt.Checkpointer(
        spelling if isinstance(spelling, Path) else spelling.format(home=tmp_path)
    ) as ckpt:
        monkeypatch.chdir("/")
        ckpt.save(1, state_at(1))
    assert stored_steps(tmp_path / "my run é文") == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ckpt: ckpt.save(-1, {}), "step must be"),
        (lambda ckpt: ckpt.save(1.5, {}), "step must be"),
        (lambda ckpt: ckpt.save({}, 1), "step must be"),
        (lambda ckpt: ckpt.save(1, torch.nn.Linear(1, 1)), "state must be a dict"),
        (lambda ckpt: ckpt.save(1, {}, metrics={"loss": "low"}), "metrics must be"),
        (lambda ckpt: ckpt.restore({}, step=7), "no step 7"),
        (lambda ckpt: (ckpt.close(), ckpt.save(1, {})), "closed"),
        (lambda ckpt: flashckpt.Checkpointer(""), "directory"),
        (lambda ckpt: flashckpt.Checkpointer(Path("s3://bucket/run")), "lost a slash"),
        (lambda ckpt: flashckpt.Checkpointer(f"{__file__}/run"), "Not a directory"),
        (lambda ckpt: flashckpt.Checkpointer("run", keep_last=0), "keep_last"),
        (lambda ckpt: flashckpt.Checkpointer("run", persist_every=0), "persist_every"),
        (lambda ckpt: flashckpt.Checkpointer("run", capture="lazy"), "capture"),
        (lambda ckpt: flashckpt.read("missing"), "no checkpoint in .*missing"),
    ],
)
def test_bad_input_is_named(directory, monkeypatch, tmp_path, call, message):
    monkeypatch.chdir(tmp_path)
    with flashckpt.Checkpointer(directory) as ckpt, pytest.raises(CheckpointError, match=message):
        call(ckpt)
    assert os.listdir(tmp_path) == ["run"]
    assert stored_steps(directory) == []


def test_numpy_numbers_serve_as_options(directory):
    options = {"keep_last": np.int64(1), "persist_every": np.int32(2), "upload_limit": np.float32(1e9)}
    with flashckpt.Checkpointer(directory, **options) as ckpt:
        persisted = [ckpt.save(step, {}).persisted.result() for step in np.arange(1, 5)]
    assert (persisted, stored_steps(directory)) == ([False, True, False, True], [4])
