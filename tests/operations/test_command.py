import json
import os
import pty
import select
import subprocess
import sys

import pytest

import flashckpt
from support.cluster import wait_until
from support.states import flip_byte
from tests.operations.support import FLASHCKPT, command, state_at


def test_ls_and_verify_follow_history_and_name_damage(tmp_path):
    directory = tmp_path / "[bold]run\x1b[2J"
    with flashckpt.Checkpointer(directory) as ckpt:
        for step in (9, 10, 100):
            ckpt.save(step, state_at(step), metrics={"[red]loss": 0.25})
        ckpt.wait()
        ckpt.restore(state_at(0), step=9)
        ckpt.save(11, state_at(11))
    listed = json.loads(command("ls", directory, "--json").stdout)
    assert [each["step"] for each in listed] == [9, 10, 100, 11]
    assert listed[0]["bytes"] == sum(path.stat().st_size for path in directory.glob("*9/*.safetensors"))
    assert "[red]loss=0.25" in command("ls", directory).stdout
    assert command("verify", directory).returncode == 0

    flip_byte(part := next(directory.glob("*010/*.safetensors")))
    flip_byte(next(directory.glob("*100/*manifest.json")), 40)
    done = command("verify", directory, "--json")
    assert done.returncode == 1
    assert [each["step"] for each in json.loads(done.stdout) if not each["ok"]] == [10, 100]
    text = command("verify", directory, "--step", 10).stdout
    assert part.name in text
    assert "[bold]run\\x1b[2J" in text
    assert [bool(each["error"]) for each in json.loads(command("ls", directory, "--json").stdout)] == [
        False,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("arguments", "env", "status", "message"),
    [
        (["ls", "missing"], {}, 3, "there is no directory"),
        (["ls", "."], {"FLASHCKPT_STORAGE_OPTIONS": '["hunter2"]'}, 2, "must be a JSON object"),
        (["verify", "."], {}, 3, "has no checkpoint"),
        (["saver", "--grace", "nan"], {}, 2, "--grace must be"),
        (["saver", "--metrics-port", "70000"], {}, 2, "must be a port number"),
        (["run", "--", "./missing"], {}, 127, "cannot run"),
    ],
)
def test_expected_errors_are_one_clear_message(tmp_path, monkeypatch, arguments, env, status, message):
    monkeypatch.chdir(tmp_path)
    done = command(*arguments, env=env)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "hunter2" not in done.stderr


def test_status_without_a_saver_starts_and_creates_nothing(cluster):
    done = command("status", "--json")
    assert (done.returncode, json.loads(done.stdout)["pid"]) == (0, None)
    assert command("status", "--check").returncode == 1
    assert not cluster.memory_dir().exists()


def test_help_status_and_ls_load_no_torch(tmp_path):
    for arguments in (["--help"], ["status"], ["ls", tmp_path]):
        done = command(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0
        assert "typer" in imported
        assert not imported & {"torch", "numpy", "fsspec", "prometheus_client"}


def test_watch_follows_a_job_in_a_pipe_and_in_a_terminal(cluster, spawn, tmp_path):
    piped = spawn(*FLASHCKPT, "status", "--watch", "--json")
    terminal, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "300"}
    shown = bytearray()

    def screen():
        while select.select([terminal], [], [], 0)[0]:
            shown.extend(os.read(terminal, 1 << 16))
        return shown

    with subprocess.Popen(
        [sys.executable, "-m", "flashckpt", "status", "--watch"], stdout=theirs, env=environment
    ) as live:
        try:
            wait_until(lambda: '"pid": null' in piped.output() and b"no saver" in screen())
            with flashckpt.Checkpointer(tmp_path / "[blue]run") as ckpt:
                ckpt.save(4711, state_at(1))
                wait_until(lambda: '"persisted_step": 4711' in piped.output() and b"4711" in screen())
        finally:
            live.kill()
            os.close(terminal)
            os.close(theirs)
    assert b"[blue]run" in shown
