"""The node's saver was started by a job that had other packages, or saw other files."""

import os
import shutil
import subprocess

import pytest

import flashckpt
from tests.lifecycle.installs import install
from tests.lifecycle.jobs import succeeds
from tests.operations.support import FLASHCKPT

START_SAVER = ("run", "--", "true")


def test_a_package_that_the_savers_environment_lacks(cluster, s3, tmp_path):
    (tmp_path / "s3fs.py").write_text("raise ModuleNotFoundError(\"No module named 's3fs'\")")
    succeeds(*START_SAVER, env={"PYTHONPATH": str(tmp_path)})
    assert cluster.saver_pid()
    s3.save(1)
    assert s3.steps() == [1]


def test_the_savers_environment_is_removed(cluster, local, tmp_path):
    python = install(tmp_path / "environment")
    subprocess.run([python, "-P", "-m", "flashckpt", *START_SAVER], cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "environment")
    assert cluster.saver_pid()
    local.save(1)
    assert local.steps() == [1]


@pytest.mark.parametrize("there", ["nothing", "another run"])
def test_a_directory_that_the_saver_cannot_see_is_an_error_at_the_start(cluster, tmp_path, there):
    directory = tmp_path / "workspace" / "run"
    directory.parent.mkdir()
    other = f"mkdir -p {directory}/flashckpt-launches" if there == "another run" else "true"
    container = [
        "unshare",
        "-m",
        "sh",
        "-c",
        f'mount -t tmpfs tmpfs {directory.parent} && {other} && "$@"',
        "sh",
    ]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("a mount namespace needs root")
    subprocess.run([*container, *FLASHCKPT, *START_SAVER], check=True)
    assert cluster.saver_pid()
    with pytest.raises(flashckpt.CheckpointError, match="saver") as refusal:
        flashckpt.Checkpointer(directory).close()
    assert str(directory) in str(refusal.value)


@pytest.mark.parametrize("name", [b"caf\xe9", b"\xff/run"])
def test_a_directory_name_that_is_not_utf8_is_refused_by_name(tmp_path, name):
    with pytest.raises(flashckpt.CheckpointError, match="UTF-8"):
        flashckpt.Checkpointer(tmp_path / os.fsdecode(name))
    assert not list(tmp_path.iterdir())
