"""A checkpoint directory behind a URL."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from flashckpt.errors import StorageError
from flashckpt.format.files import LAUNCH_FOLDER
from flashckpt.format.parts import chunks
from flashckpt.storage.blob.client import ChunkedClient, Client, Upload
from flashckpt.storage.blob.connect import client_for
from flashckpt.storage.blob.requests import Requests
from flashckpt.storage.limits import Limits
from flashckpt.storage.store import Stat, Store, too_large
from flashckpt.threads import each

T = TypeVar("T")
R = TypeVar("R")

CHUNK_SIZE = 16 << 20
_REQUESTS_AT_ONCE = 16
_CLEANUP_SECONDS = 5.0


def chunk_size(size: int, most_chunks: int) -> int:
    """Larger chunks cost less CPU time, and smaller ones let more connections share a file."""
    return max(CHUNK_SIZE, min(-(-size // 8), 2 * CHUNK_SIZE), -(-size // most_chunks))


def _each(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    return each(work, items, _REQUESTS_AT_ONCE)


class BlobStore(Store):
    read_size = 16 << 20
    readers = 12
    writers = 4

    def __init__(self, url: str, options: dict[str, Any], limits: Limits) -> None:
        super().__init__(url, limits)
        self._kind, connect = client_for(url, options)
        self._requests = Requests(self._kind, connect, options, limits.storage_timeout)
        self._lanes = threading.Semaphore(_REQUESTS_AT_ONCE)
        if not issubclass(self._kind, ChunkedClient):
            self.writers = 2  # each holds its file system's buffer

    def _request(self, verb: str, path: str, request: Callable[[Any], T], **how: Any) -> T:
        return self._requests.make(f"{verb} {self.locate(path)}", request, **how)

    def prepare_to_write(self) -> None:
        self._requests.has_answered = True
        with suppress(StorageError):
            self._request("connect to", "", lambda client: None, timeout=0)

    @contextmanager
    def briefly(self) -> Iterator[None]:
        usual = self._requests.timeout
        self._requests.timeout = min(usual, _CLEANUP_SECONDS)
        try:
            yield
        finally:
            self._requests.timeout = usual

    def create(self) -> None:
        """There is nothing to make, but the bucket must exist."""
        self.names(LAUNCH_FOLDER)

    def names(self, folder: str = "") -> list[str]:
        return self._request("list", folder, lambda client: client.names(folder))

    def names_in_folders(self, prefix: str) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self._request("list", "", lambda client: client.paths(prefix)):
            if path.count("/") == 1:
                folder, name = path.split("/")
                found[folder].append(name)
        return dict(found)

    def stat(self, path: str) -> Stat | None:
        with suppress(FileNotFoundError):
            return self._request("look up", path, lambda client: client.stat(path), may_be_missing=True)
        return None

    def read(self, path: str, most: int = sys.maxsize) -> bytes:
        data = self._request("read", path, lambda client: client.get(path, most), may_be_missing=True)
        if data is None:
            raise too_large(self.locate(path), most)
        return data

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        if not buffer:  # an empty range means the whole object to S3
            return 0
        return self._request(
            "read", path, lambda client: client.get_into(path, start, buffer), may_be_missing=True
        )

    def write(self, path: str, data: memoryview) -> None:
        if len(data) <= CHUNK_SIZE:
            self._send(path, data, lambda client: client.put(path, data))
        elif issubclass(self._kind, ChunkedClient):
            self._write_in_chunks(path, data, chunk_size(len(data), self._kind.most_chunks))
        else:
            self._request("write", path, lambda client: client.stream(path, data, self.throttle.wait_to_send))

    def _send(self, path: str, data: memoryview, request: Callable[[Any], T]) -> T:
        def paced(client: Client) -> T:
            self.throttle.wait_to_send(len(data))
            return request(client)

        with self._lanes:
            return self._request("write", path, paced)

    def _write_in_chunks(self, path: str, data: memoryview, size: int) -> None:
        tries: list[None] = []

        def begin(client: ChunkedClient) -> str:
            tries.append(None)
            return client.begin(path)

        def put(numbered: tuple[int, memoryview]) -> Any:
            return self._send(path, numbered[1], lambda client: client.put_chunk(path, upload, *numbered))

        upload = self._request("write", path, begin)
        try:
            self._finish(path, upload, _each(put, enumerate(chunks(data, size), 1)))
        except StorageError:
            with suppress(StorageError):
                self._abort((path, upload), _CLEANUP_SECONDS)
            raise
        if len(tries) > 1:  # a try whose answer was lost began an upload too
            with suppress(StorageError):
                self.abort_uploads([path])

    def _finish(self, path: str, upload: str, receipts: list[Any]) -> None:
        try:
            self._request(
                "write", path, lambda client: client.finish(path, upload, receipts), may_be_missing=True
            )
        except FileNotFoundError:
            # A try whose answer was lost has ended the upload. No name is written twice, so the file is ours.
            if not self.exists(path):
                raise StorageError(f"cannot write {self.locate(path)}: its upload was aborted") from None

    def publish(self, path: str, data: bytes) -> None:
        self._request("write", path, lambda client: client.put(path, memoryview(data)))

    def delete(self, paths: Iterable[str]) -> None:
        def delete(batch: list[str]) -> None:
            with suppress(FileNotFoundError):
                self._request("delete", batch[0], lambda client: client.delete(batch), may_be_missing=True)

        paths, size = list(paths), self._kind.deletes_at_once
        _each(delete, [paths[at : at + size] for at in range(0, len(paths), size)])

    def remove_if_empty(self, folder: str) -> None:
        with suppress(StorageError):
            self._request("delete", folder, lambda client: client.remove_if_empty(folder), timeout=0)

    def _open_uploads(self) -> list[Upload]:
        return self._request("list the uploads to", "", lambda client: client.open_uploads())

    def open_uploads(self) -> dict[str, float]:
        return {upload.path: upload.begun for upload in self._open_uploads()}

    def abort_uploads(self, paths: Iterable[str]) -> None:
        if paths := set(paths):
            _each(
                partial(self._abort, timeout=None),
                [one[:2] for one in self._open_uploads() if one[0] in paths],
            )

    def _abort(self, upload: tuple[str, str], timeout: float | None) -> None:
        with suppress(FileNotFoundError):
            self._request(
                "abort the upload to",
                upload[0],
                lambda client: client.abort(*upload),
                may_be_missing=True,
                timeout=timeout,
            )
