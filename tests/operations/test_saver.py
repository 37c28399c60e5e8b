import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import flashckpt
from flashckpt.memory.folder import LaunchFolder
from flashckpt.saver import client
from flashckpt.saver.protocol import Reply, Request, Status, Wire, Write
from support.cluster import die, wait_until
from support.servers import free_port
from support.states import stored_steps
from tests.operations.support import (
    FLASHCKPT,
    NEVER,
    assert_stored,
    command,
    job_of,
    save_and_hang,
    state_at,
    train_until_stopped,
    wait_for_hang,
    wait_for_job,
)


@pytest.fixture
def standalone(cluster, spawn):
    def start(*flags):
        saver = spawn(*FLASHCKPT, "saver", *flags)
        wait_until(lambda: cluster.saver_pid() == saver.pid)
        return saver

    return start


def test_sigterm_stops_every_job_and_stores_its_last_step(cluster, standalone, tmp_path):
    saver = standalone()
    jobs = {
        tmp_path / "alone": cluster.start(train_until_stopped, tmp_path / "alone"),
        tmp_path / "ranks": cluster.start(train_until_stopped, tmp_path / "ranks", nodes="ab"),
    }
    for directory in jobs:
        wait_for_job(cluster, directory)
    for writer in psutil.Process(saver.pid).children():  # as Slurm does
        writer.terminate()
    saver.terminate()
    assert saver.wait(100) == 0, saver.output()
    for directory, job in jobs.items():
        (step,) = set(job.outcomes())
        assert_stored(directory, step)
        assert stored_steps(directory)[-1] == step
        assert f"{directory}: step {step} is in storage" in saver.output()


def test_a_slow_job_holds_up_no_other_and_fails_the_exit_status(cluster, standalone, tmp_path):
    saver, slow, quick = standalone("--grace", 1), tmp_path / "slow", tmp_path / "quick"
    cluster.start(save_and_hang, slow, 1, 100, (1,))
    wait_for_job(cluster, slow, lambda job: job.upload_bytes and job.staged_step == 2)
    (writer,) = psutil.Process(saver.pid).children()
    writer.suspend()  # as a hung mount would
    try:
        with flashckpt.Checkpointer(quick) as ckpt:
            assert ckpt.save(1, state_at(1)).persisted.result(100)
        saver.terminate()
        assert saver.wait(100) == 1
    finally:
        writer.kill()
    assert f"{slow}: step 2 is not in storage" in saver.output()


def test_the_newest_step_overtakes_an_upload_when_the_saver_is_told_to_go(cluster, directory):
    with flashckpt.Checkpointer(directory, upload_limit=16e6) as ckpt:
        saver = psutil.Process(cluster.saver_pid())
        (writer,) = wait_until(saver.children)
        wait_until(lambda: writer.num_threads() > 1)
        writer.suspend()  # so that the older upload cannot get far
        ckpt.save(1, state_at(1, 16))
        ckpt.save(2, state_at(2, 16), persist=False).staged.result()
        time.sleep(0.2)
        saver.terminate()
        wait_until(lambda: ckpt.status().flushing)
        writer.resume()
        wait_until(lambda: ckpt.status().durable)
        assert ckpt.should_stop()
    first = min(directory.glob("*/*manifest.json"), key=lambda path: path.stat().st_mtime_ns)
    assert first.parent.name.endswith("2")
    assert stored_steps(directory) == [1, 2]


def _die_between_write_and_commit(directory):
    ckpt = flashckpt.Checkpointer(directory, keep_last=1)
    ckpt.save(1, state_at(1)).persisted.result()
    call, has_newer = client.SaverClient.call, threading.Event()

    def write_but_never_commit(self, task):
        if isinstance(task, Write):
            return call(self, task)
        has_newer.wait()
        die()

    client.SaverClient.call = write_but_never_commit
    ckpt.save(2, state_at(2))
    ckpt.save(3, state_at(3), persist=False).staged.result()
    has_newer.set()
    time.sleep(NEVER)


def test_a_flush_keeps_the_written_parts_of_an_older_step(cluster, directory):
    assert cluster.run(_die_between_write_and_commit, directory) == [signal.SIGKILL]
    wait_for_job(cluster, directory, lambda job: job.durable and not job.flushing)
    assert stored_steps(directory) == [2, 3]


def _die_after_memory_was_emptied(directory, root):
    ckpt = flashckpt.Checkpointer(directory, persist_every=NEVER)
    ckpt.save(1, state_at(1))
    ckpt.wait()
    shutil.rmtree(LaunchFolder.all(root)[0].path)
    ckpt.save(2, state_at(2)).staged.result()
    die()


def test_a_lease_that_is_made_again_is_watched_again(cluster, directory):
    assert cluster.run(_die_after_memory_was_emptied, directory, cluster.root()) == [signal.SIGKILL]
    wait_until(lambda: list(directory.glob("*2/*manifest.json")))
    assert_stored(directory, 2)


def test_a_flush_outlasts_a_storage_fault_and_shows_it(cluster, directory):
    job = cluster.start(save_and_hang, directory)
    wait_for_hang(cluster, directory)
    (obstacle := directory / "step-000000002").touch()
    job.processes[0].kill()
    failing = wait_for_job(cluster, directory, lambda job: job.last_error)
    assert (failing.durable, failing.flushing) == (False, True)
    shown = command("status", "--check")
    assert shown.returncode == 1
    assert f"error: {directory}: cannot" in shown.stdout
    obstacle.unlink()
    assert not wait_for_job(cluster, directory, lambda job: job.durable and not job.flushing).last_error
    assert_stored(directory, 2)


def test_a_standalone_saver_takes_over_from_an_on_demand_one_only(cluster, standalone, directory):
    job = cluster.start(save_and_hang, directory)
    wait_for_hang(cluster, directory)
    saver = standalone()
    refused = command("saver")
    assert refused.returncode == 3
    assert f"already has a standalone saver: pid {saver.pid}" in refused.stderr
    job.processes[0].kill()
    wait_for_job(cluster, directory, lambda job: job.persisted_step == 2)
    assert_stored(directory, 2)


_IMPATIENT_SAVER = """
from flashckpt.memory.root import memory_root
from flashckpt.saver.daemon import Saver

saver = Saver.take_root(memory_root(), memory_root() / "log")
input()
saver.serve(idle_seconds=0.5)
"""


def test_a_dead_jobs_memory_is_freed_while_another_job_lives(cluster, tmp_path):
    dead, live = tmp_path / "dead", tmp_path / "live"
    with subprocess.Popen([sys.executable, "-c", _IMPATIENT_SAVER], stdin=subprocess.PIPE) as saver:
        try:
            wait_until((cluster.root() / "saver2.sock").exists)
            jobs = [cluster.start(save_and_hang, directory) for directory in (dead, live)]
            wait_until(lambda: len(list(cluster.root().glob("*/settings.json"))) == 2)
            saver.stdin.write(b"\n")
            saver.stdin.close()
            for directory in (dead, live):
                wait_for_hang(cluster, directory)
            jobs[0].processes[0].kill()
            wait_until(lambda: not LaunchFolder.saving_to(cluster.root(), str(dead)))
            assert_stored(dead, 2)
            assert job_of(cluster, live).staged_step == 2
            jobs[1].processes[0].kill()
            assert saver.wait(100) == 0
        finally:
            saver.kill()
    assert_stored(live, 2)
    assert not LaunchFolder.all(cluster.root())


def test_garbage_is_refused(cluster, standalone):
    standalone()
    with closing(client.connect(cluster.root())) as wire:
        wire.socket.sendall(b"\3\0\0\0\xc1\xc1\xc1")
        with pytest.raises(ConnectionError):
            wire.receive(Reply)
    assert cluster.saver_pid()


def _ask_as_nobody(path):
    connection = socket.socket(socket.AF_UNIX)
    os.chdir(path.parent)
    os.seteuid(65534)
    try:
        connection.connect(path.name)
        wire = Wire(connection)
        wire.send(Request(0, Status()))
        return wire.receive(Reply)
    finally:
        os.seteuid(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_refused_even_if_the_permissions_are_opened(cluster, standalone):
    standalone()
    path = cluster.root() / "saver2.sock"
    assert isinstance(cluster.start(_ask_as_nobody, path).outcomes()[0], PermissionError)
    cluster.root().chmod(0o755)
    path.chmod(0o666)
    assert isinstance(cluster.start(_ask_as_nobody, path).outcomes()[0], ConnectionError)


def test_metrics_status_and_the_checkpointer_give_the_same_figures(cluster, tmp_path, monkeypatch):
    directory = tmp_path / 'a"b\\c\nd'
    monkeypatch.setenv("FLASHCKPT_METRICS_PORT", str(port := free_port()))
    with flashckpt.Checkpointer(directory, persist_every=10) as ckpt:
        for step in (10, 13):
            ckpt.save(step, state_at(step))
        ckpt.wait()
        own = ckpt.status()
        shown = json.loads(command("status", "--json").stdout)
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(shown["metrics"]).read()
        listening = psutil.Process(shown["pid"]).net_connections("tcp")
    assert {each.laddr for each in listening if each.status == "LISTEN"} == {("127.0.0.1", port)}
    samples = {
        sample.name.removeprefix("flashckpt_").removesuffix("_total"): sample.value
        for family in text_string_to_metric_families(page.decode())
        for sample in family.samples
        if sample.labels.get("directory") == str(directory)
    }
    expected = {
        "staged_step": 13,
        "persisted_step": 10,
        "lag_steps": 3,
        "durable": False,
        "commits": 1,
        "trainers": 1,
        "written_bytes": sum(path.stat().st_size for path in directory.glob("*10/*.safetensors")),
    }
    for name, value in expected.items():
        assert (getattr(own, name), shown["jobs"][0][name], samples[name]) == (value,) * 3, name
    assert "step 10 is committed" in Path(shown["log"]).read_text()


def _persisted_step(directory):
    with flashckpt.Checkpointer(directory) as ckpt:
        ckpt.save(5, state_at(5))
        ckpt.wait()
        return ckpt.status().persisted_step, ckpt.status().commits


def test_every_node_knows_the_persisted_step(cluster, directory):
    assert cluster.run(_persisted_step, directory, nodes="abb") == [(5, 1)] * 3


def test_a_busy_metrics_port_is_reported_and_training_goes_on(directory, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("FLASHCKPT_METRICS_PORT", str(taken.getsockname()[1]))
        assert "cannot serve metrics" in command("saver").stderr
        with flashckpt.Checkpointer(directory) as ckpt:
            assert ckpt.save(1, state_at(1)).persisted.result(100)
    assert "cannot serve metrics" in caplog.text
