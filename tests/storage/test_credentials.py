import base64
import os
import subprocess
import sys
import traceback

import psutil
import pytest

import flashckpt
from flashckpt.errors import CheckpointError, StorageError, UsageError
from flashckpt.storage.blob.requests import redacted
from support import servers
from support.cluster import wait_until
from tests.storage.places import state_at

WRONG = base64.b64encode(b"not-the-secret").decode()


def printed(caught):
    return "".join(traceback.format_exception(caught.value))


def test_a_missing_bucket_and_wrong_credentials_are_errors_from_the_constructor(blob):
    with pytest.raises(StorageError, match="Create the bucket or container"):
        flashckpt.Checkpointer(f"{blob.server.protocol}://mistyped/run", storage_options=blob.options)
    assert not blob.fs.exists("mistyped")
    with pytest.raises(StorageError, match="Check the credentials") as caught:
        blob.checkpointer(storage_options=blob.server.options(secret=WRONG))
    assert WRONG not in printed(caught)
    blob.proxy.fail("AccessDenied", lambda request: request.method == "PUT")
    with pytest.raises(StorageError, match=r"cannot write.*Check the credentials"):
        blob.checkpointer()


def test_a_missing_extra_is_named_and_a_path_needs_no_fsspec(tmp_path):
    script = """if True:
        import sys, flashckpt.cli, flashckpt.cli.gc, flashckpt.saver.writer
        from flashckpt.storage.backends import open_store
        open_store(sys.argv[1]).create()
        assert "fsspec" not in sys.modules
        sys.modules.update(s3fs=None, adlfs=None)
        for url in ("s3://bucket/run", "az://bucket/run"):
            try:
                open_store(url)
            except ValueError as error:
                print(str(error).split("Run: ")[1])
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.splitlines() == ["pip install 'flashckpt[s3]'", "pip install 'flashckpt[azure]'"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://key:hun/ter2@bucket/run", "password or a query"),
        ("s3:/key:hunter2@bucket/run", "password or a query"),
        ("az://container/run?sv=1&sig=hunter2", "password or a query"),
        ("s3://", "names no bucket"),
        ("memory://run", "another process"),
        ("simplecache::s3://bucket/run", "chain"),
        ("nosuch://bucket/run", "no protocol 'nosuch'"),
    ],
)
def test_unusable_urls_are_refused_and_their_secrets_not_repeated(url, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        flashckpt.Checkpointer(url)
    assert "ter2" not in str(caught.value)


def test_options_that_are_not_plain_data_are_refused(s3):
    with pytest.raises(UsageError, match=r"storage_options\['client_kwargs'\]\['verify'\] is a object"):
        s3.checkpointer(storage_options=s3.options | {"client_kwargs": {"verify": object()}})
    assert s3.proxy.requests == []


def test_secrets_are_struck_from_messages(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-environment")
    options = {
        "connection_string": "AccountName=me;AccountKey=c2VjcmV0==;",
        "inner": {"secret": "line\nbreak"},
    }
    text = (
        "c2VjcmV0== 'line\\nbreak' from-the-environment http://me:pw@proxy/ https://host/me?sv=1&sig=abc&se=2"
    )
    assert redacted(text, options) == "*** '***' *** http://***@proxy/ https://host/me?sv=1&sig=***&se=2"


def _save_with_environment(url, environment):
    os.environ.update(environment)
    with flashckpt.Checkpointer(url) as ckpt:
        ckpt.save(1, state_at(1))


def test_the_saver_uses_each_trainer_s_credentials_and_writes_them_nowhere(cluster, blob, local, monkeypatch):
    for name, value in blob.server.environment(secret=WRONG).items():
        monkeypatch.setenv(name, value)
    local.save(1)  # another job starts the saver
    saver = psutil.Process(cluster.saver_pid())
    cluster.run(_save_with_environment, blob.url, blob.server.environment())
    with blob.checkpointer(storage_timeout=0.3) as ckpt:
        blob.proxy.fail("AccessDenied", lambda request: ".safetensors" in request.target)
        ckpt.save(2, state_at(2))
        with pytest.raises(CheckpointError, match="Check the credentials"):
            ckpt.wait()
        blob.proxy.heal()
        texts = [" ".join(process.cmdline()).encode() for process in (saver, *saver.children())]
        texts += [path.read_bytes() for path in cluster.root().rglob("*") if path.is_file()]
    texts += map(blob.get, blob.files())
    assert (blob.steps(), cluster.saver_pid()) == ([1, 2], saver.pid)
    secrets = [secret.encode() for secret in (servers.SECRET, servers.AZURE_KEY, WRONG)]
    assert [secret for secret in secrets for text in texts if secret in text] == []


def test_expired_credentials_are_read_again_from_their_file(s3, tmp_path, monkeypatch):
    def write_credentials(key, secret):
        new = tmp_path / "new"
        new.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
        new.replace(tmp_path / "credentials")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    write_credentials(servers.KEY, servers.SECRET)
    with s3.checkpointer(storage_options={"endpoint_url": s3.options["endpoint_url"]}) as ckpt:
        ckpt.save(1, state_at(1)).persisted.result()
        write_credentials("expired", WRONG)
        s3.proxy.fail("ExpiredToken")
        handle = ckpt.save(2, state_at(2))
        wait_until(lambda: "Credential=expired" in s3.proxy.requests[-1].head)
        s3.proxy.fail("ExpiredToken", lambda request: "Credential=expired" in request.head)
        write_credentials(servers.KEY, servers.SECRET)
        assert handle.persisted.result()
    assert s3.steps() == [1, 2]


def test_credentials_that_the_trainer_renews_reach_the_saver(blob):
    options = dict(blob.options)
    with blob.checkpointer(storage_options=options) as ckpt:
        options |= blob.server.options(secret=WRONG)
        ckpt.save(1, state_at(1))
        with pytest.raises(StorageError, match="Check the credentials"):
            ckpt.wait()
        options |= blob.options
        ckpt.save(2, state_at(2))
    assert blob.steps() == [2]
