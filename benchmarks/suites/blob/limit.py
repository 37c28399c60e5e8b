"""What the server can take: bare HTTP requests to signed URLs, with no SDK, checksum, copy or commit."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

import fsspec
from azure.storage.blob import generate_container_sas

from benchmarks.sandbox import CannotRun
from benchmarks.system import milliseconds
from support.servers import AZURE_KEY, BUCKET

_OBJECT = 32 << 20
_CONNECTIONS = (4, 16)


def _targets(url: str, method: str, names: list[str]) -> list[str]:
    fs, root = fsspec.url_to_fs(url)
    if url.startswith("s3"):
        signed = (
            urlsplit(fs.url(f"{root}/{name}", client_method=f"{method.lower()}_object")) for name in names
        )
        return [f"{one.path}?{one.query}" for one in signed]
    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas("test", BUCKET, account_key=AZURE_KEY, permission="rw", expiry=expiry)
    return [f"/test/{root}/{name}?{token}" for name in names]


def _move(port: int, method: str, target: str, data: memoryview) -> None:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request(method, target, data if method == "PUT" else None, {"x-ms-blob-type": "BlockBlob"})
    reply = connection.getresponse()
    if reply.status >= 300 or (method == "GET" and reply.readinto(data) != len(data)):
        raise CannotRun(f"a bare {method} was answered with {reply.status} {reply.reason}")
    connection.close()


def server_limit(url: str, repeats: int, port: int, nbytes: int) -> dict[str, list[float]]:
    """The samples of whichever number of connections is fastest."""
    memory = memoryview(bytearray(os.urandom(1 << 20)) * -(-nbytes // (1 << 20)))[:nbytes]
    pieces = [memory[at : at + _OBJECT] for at in range(0, nbytes, _OBJECT)]

    def timed(method: str, connections: int, repeat: int) -> float:
        targets = _targets(url, method, [f"{connections}-{repeat}-{number}" for number in range(len(pieces))])
        with ThreadPoolExecutor(connections) as pool:
            return milliseconds(lambda: list(pool.map(partial(_move, port, method), targets, pieces)))

    return {
        name: min(
            ([timed(method, count, repeat) for repeat in range(repeats)] for count in _CONNECTIONS), key=sum
        )
        for name, method in (("upload", "PUT"), ("restore", "GET"))
    }
