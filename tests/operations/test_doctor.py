import json
import os
import signal
import subprocess
import time

import pytest

from flashckpt.cli._doctor.compare import compare
from flashckpt.cli._doctor.report import LINK, NodeReport
from support.cluster import wait_until
from support.metadata import metadata_service
from support.servers import free_port, running
from tests.operations.support import FLASHCKPT, command


def _found(report, level):
    return {(each["check"], each["node"]): each for each in report["findings"] if each["level"] == level}


def _checks(done, level):
    return {check: each for (check, _), each in _found(json.loads(done.stdout), level).items()}


def test_a_healthy_node_passes_and_the_directory_is_left_as_it_was(tmp_path):
    (tmp_path / "mine").touch()
    with metadata_service("gcp") as metadata:
        done = command("doctor", tmp_path, "--state-size=0.01", env=metadata.environment())
    assert done.returncode == 0, done.stdout
    assert "gcp answers" in done.stdout
    assert "STORAGE WRITE" in done.stdout
    assert os.listdir(tmp_path) == ["mine"]


def test_each_fault_comes_with_its_fix(tmp_path):
    (tmp_path / "file").touch()
    with metadata_service("aws") as metadata:
        metadata.forced_reply = (403, "")
        environment = {**metadata.environment(), "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        done = command("doctor", tmp_path / "file" / "run", "--state-size=1e6", "--json", env=environment)
    faults = _checks(done, "fault")
    assert done.returncode == 1
    assert "2e+03 TB is needed" in faults["memory"]["message"]
    assert "Not a directory" in faults["storage"]["message"]
    assert "hop limit" in faults["notices"]["fix"]
    assert "flashckpt run" in _checks(done, "warning")["saver"]["fix"]


def test_a_default_containers_shared_memory_is_a_fault(tmp_path):
    (small := tmp_path / "shm").mkdir()
    script = 'mount -t tmpfs -o size=64m none "$FLASHCKPT_MEMORY_DIR" && exec "$@"'
    done = subprocess.run(
        ["unshare", "-Urm", "sh", "-c", script, "sh", *FLASHCKPT, "doctor", tmp_path, "--json"],
        env={**os.environ, "FLASHCKPT_MEMORY_DIR": str(small)},
        capture_output=True,
    )
    if done.stderr.startswith((b"unshare:", b"mount:")):
        pytest.skip("mount namespaces are not allowed here")
    assert "--shm-size" in _checks(done, "fault")["memory"]["fix"]


def test_a_bucket_is_checked_with_the_environments_credentials():
    with running("s3") as server:
        url = server.new_url()

        def examine(**changes):
            options = json.dumps(server.options(**changes))
            return command("doctor", url, "--json", env={"FLASHCKPT_STORAGE_OPTIONS": options})

        assert "storage" in _checks(examine(), "ok")
        refused = examine(secret="wrong-secret")
    assert "storage" in _checks(refused, "fault")
    assert "wrong-secret" not in refused.stdout + refused.stderr


def test_slow_links_and_other_versions_are_named():
    reports = [NodeReport(name, "1", speeds={LINK: 1e9}, sees_directory=True) for name in "abc"]
    assert [each.level for each in compare(reports)] == ["ok"]
    reports[2].speeds[LINK], reports[0].version = 1e8, "2"
    faults = {each.check: each for each in compare(reports) if each.level == "fault"}
    assert (faults["version"].node, faults["link"].node) == ("a", "c")
    assert "link to a" in faults["link"].message


def _throttle(process, is_due, until):
    """Let a process run for a twentieth of the time, as a container at its processor quota would."""
    while not until():
        if is_due() and process.poll() is None:
            process.send_signal(signal.SIGSTOP)
        time.sleep(0.095)
        process.send_signal(signal.SIGCONT)
        time.sleep(0.005)


def test_a_slowed_node_and_an_unshared_directory_are_named(cluster, spawn, tmp_path):
    shared, own = tmp_path / "shared", tmp_path / "own"
    shared.mkdir()
    job = {"GROUP_WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, slow, last = (
        spawn(*FLASHCKPT, "doctor", path, "--json", node=node, env={**job, "GROUP_RANK": str(number)})
        for number, (node, path) in enumerate(zip("abc", (shared, shared, own), strict=True))
    )
    _throttle(slow, cluster.root("b").exists, until=lambda: first.poll() is not None)
    assert (first.wait(), last.wait(100)) == (1, 0), first.output()
    report = json.loads(first.output().splitlines()[-1])
    _, second, third = report["speeds"]
    assert ("straggler", second) in _found(report, "fault")
    assert f"not shared with {third}," in _found(report, "warning")["sharing", None]["message"]
    assert all(LINK in speeds for speeds in report["speeds"].values())
    assert not os.listdir(shared)


def test_under_torchrun_every_node_is_checked(spawn, torchrun, tmp_path):
    (directory := tmp_path / "run").mkdir()
    doctor = ("--nnodes=2", "--nproc-per-node=2", "-m", "flashckpt", "doctor", directory, "--json")
    nodes = [spawn(*torchrun, *doctor, node=node) for node in "ab"]
    wait_until(lambda: any('"speeds"' in node.output() for node in nodes), 200)
    (line,) = (line for node in nodes for line in node.output().splitlines() if line.startswith('{"ok"'))
    report = json.loads(line)
    assert len(report["speeds"]) == 2
    assert ("sharing", None) in _found(report, "ok")
    fixes = [each["fix"] for each in report["findings"] if each["check"] == "torchrun"]
    assert sum("--max-restarts" in fix for fix in fixes) == 2
