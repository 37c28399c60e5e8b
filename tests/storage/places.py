"""A checkpoint directory on some store, and a way to its files that does not go through flashckpt."""

import fsspec
import torch

import flashckpt
from flashckpt.storage.backends import open_store
from flashckpt.storage.limits import Limits
from support.states import stored_steps


def state_at(step, elements=1000):
    return {"weight": torch.arange(elements, dtype=torch.int32) + step, "step": step}


class Place:
    def __init__(self, url, options, filesystem):
        self.url = url
        self.options = options
        self.fs = filesystem
        self.root = filesystem._strip_protocol(url)

    def store(self, **limits):
        return open_store(self.url, self.options, Limits(**limits))

    def checkpointer(self, **settings):
        return flashckpt.Checkpointer(self.url, **{"storage_options": self.options} | settings)

    def save(self, *steps, **settings):
        with self.checkpointer(**settings) as ckpt:
            for step in steps:
                ckpt.save(step, state_at(step))

    def read(self, **what):
        return flashckpt.read(self.url, storage_options=self.options, **what)

    def steps(self):
        return stored_steps(self.url, self.options)

    def files(self, containing=""):
        paths = (path.removeprefix(f"{self.root}/") for path in self.fs.find(self.root))
        return sorted(path for path in paths if containing in path)

    def get(self, path):
        return self.fs.cat_file(f"{self.root}/{path}")

    def put(self, path, data):
        self.fs.pipe_file(f"{self.root}/{path}", data)

    def remove(self, path):
        self.fs.rm_file(f"{self.root}/{path}")


class LocalPlace(Place):
    def __init__(self, path):
        super().__init__(str(path), None, fsspec.filesystem("file", auto_mkdir=True))


class BlobPlace(Place):
    """flashckpt reaches it through the proxy."""

    def __init__(self, server, proxy):
        super().__init__(server.new_url(), server.options(proxy.port), server.filesystem())
        self.server = server
        self.proxy = proxy

    def open_uploads(self):
        if self.server.protocol != "s3":
            return []
        bucket, prefix = self.root.split("/", 1)
        return [one["Key"] for one in self.fs.list_multipart_uploads(bucket) if one["Key"].startswith(prefix)]
