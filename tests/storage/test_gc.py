import json
import shutil
import signal
import sys

import pytest

import flashckpt
from flashckpt import cli
from flashckpt.format.files import parse_step_file
from flashckpt.memory.folder import LaunchFolder
from flashckpt.memory.root import memory_root
from flashckpt.saver.client import SaverClient
from flashckpt.saver.contact import saver_status
from support.cluster import die, kill_tree
from tests.storage.places import state_at


@pytest.fixture
def command(monkeypatch, capsys):
    def command(place, *words, status=0):
        monkeypatch.setenv("FLASHCKPT_STORAGE_OPTIONS", json.dumps(place.options or {}))
        monkeypatch.setattr(sys, "argv", ["flashckpt", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return json.loads(output.out) if "--json" in words else output.out + output.err

    return command


def reasons(report):
    return {removed["what"]: removed["reason"] for removed in report["removed"]}


def test_debris_goes_once_it_is_old_and_all_else_stays(place, command):
    place.save(1)
    (old_marker,) = place.files("flashckpt-launches")
    place.save(2, 3)
    place.put("step-000000001/eval.json", b"mine")
    first, part, newest = place.files(".safetensors")
    place.remove(place.files("manifest")[0])  # retention was killed here
    attempt, writer = part.split("/")[1].split(".")[:2]
    earlier = attempt.rpartition("-")[0] + "-0"
    debris = {
        part.replace(writer, "0" * 8): "spare copy",
        part.replace(attempt, earlier): "replaced",
        f"step-000000004/{attempt}9.{writer}.manifest.json.tmp": "never committed",
    }
    staying = [path for path in place.files() if path not in (first, old_marker)]
    for path in debris:
        place.put(path, b"debris")
    debris |= {first: "never committed", old_marker: "old launch marker"}
    if place.url.startswith("s3"):
        lost = newest.replace(newest.split(".")[1], "1" * 8)
        bucket, key = f"{place.root}/{lost}".split("/", 1)
        place.fs.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
        debris[lost] = "unfinished upload"

    files = place.files()
    cautious = command(place, "gc", place.url, "--dry-run", "--json")
    assert (set(reasons(cautious).values()), cautious["too_young"]) == ({"replaced"}, len(debris) - 2)
    assert reasons(command(place, "gc", place.url, "--dry-run", "--min-age=0", "--json")) == debris
    assert place.files() == files
    assert "Freed" in command(place, "gc", place.url, "--min-age=0")
    assert (place.files(), place.steps()) == (staying, [2, 3])
    assert reasons(command(place, "gc", place.url, "--min-age=0", "--json")) == {}
    place.save(4)
    assert place.read()["step"] == 4


def test_an_attempt_that_lacks_only_its_manifest_stays(local, command):
    local.save(1, 2)
    manifest = local.files("manifest")[-1]
    local.put(manifest.replace("manifest", "receipt"), local.get(manifest))
    local.remove(manifest)
    assert reasons(command(local, "gc", local.url, "--min-age=0", "--json")) == {}
    with local.checkpointer() as ckpt:
        assert ckpt.restore(state_at(0)).step == 2


def test_steps_that_were_copied_into_one_folder_stay(local, command):
    local.save(1, 2)
    for path in local.files("step-"):
        local.put(f"copies/{path.split('/')[1]}", local.get(path))
    assert reasons(command(local, "gc", f"{local.url}/copies", "--min-age=0", "--json")) == {}


def test_a_live_job_s_files_and_memory_stay_at_any_age(local, command):
    with local.checkpointer(persist_every=100) as ckpt:
        ckpt.save(1, state_at(1), persist=True).persisted.result()
        ckpt.save(2, state_at(2)).persisted.result()
        (part,) = local.files(".safetensors")
        attempt = parse_step_file(1, *part.split("/")).attempt
        local.put(part.replace(str(attempt), f"{attempt}9").replace("001/", "003/"), b"being written")
        report = command(local, "gc", local.url, "--min-age=0", "--json")
        assert (report["removed"], report["too_young"]) == ([], 1)
        assert ckpt.restore(state_at(0)).source == "memory"


def _leave_snapshots(urls):
    checkpointers = [flashckpt.Checkpointer(url, persist_every=100) for url in urls]
    for number, ckpt in enumerate(checkpointers):
        ckpt.save(1, state_at(1), persist=number == 0).persisted.result()
    SaverClient._connect = lambda self: signal.pause()  # so that no other saver is started
    kill_tree(saver_status(memory_root()).pid)
    die()


def test_dead_jobs_memory_is_freed_unless_it_is_the_only_copy(cluster, local, tmp_path, command):
    stored, deleted, only = (str(tmp_path / name) for name in ("stored", "deleted", "only"))
    assert cluster.start(_leave_snapshots, [stored, deleted, only]).outcomes() == [signal.SIGKILL]
    shutil.rmtree(deleted)
    assert reasons(command(local, "gc", "--dry-run", "--json")) == {f"step 1 of {stored}": "stored"}
    assert len(LaunchFolder.all(cluster.root())) == 3
    report = command(local, "gc", "--min-age=0", "--json")
    assert reasons(report) == {f"step 1 of {stored}": "stored", f"step 1 of {deleted}": "directory deleted"}
    assert (report["unstored"], len(LaunchFolder.all(cluster.root()))) == ([f"step 1 of {only}"], 1)
    with flashckpt.Checkpointer(only) as ckpt:
        assert ckpt.restore(state_at(0)).step == 1


def test_the_pin_command(local, command):
    local.save(1, 2)
    assert command(local, "pin", local.url, 1, "--json") == [1]
    assert "no committed step 7" in command(local, "pin", local.url, 7, status=3)
    assert "needs the step" in command(local, "pin", local.url, "--remove", status=2)
    local.save(3, keep_last=1)
    assert (local.steps(), command(local, "pin", local.url)) == ([1, 3], "Pinned: 1\n")
    assert command(local, "pin", local.url, 1, "--remove") == "Pinned: none\n"
