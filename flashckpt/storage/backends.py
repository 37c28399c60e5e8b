"""Choosing the backend for a directory."""

from flashckpt.errors import UsageError
from flashckpt.storage.limits import Limits
from flashckpt.storage.local import LocalStore
from flashckpt.storage.store import Directory, StorageOptions, Store, canonical_url, is_local, split_location


def open_store(
    directory: Directory, storage_options: StorageOptions = None, limits: Limits | None = None
) -> Store:
    url = canonical_url(directory)
    if not isinstance(storage_options, dict | None):
        raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    if is_local(url):
        return LocalStore(url, limits or Limits())
    from flashckpt.storage.blob.store import BlobStore  # fsspec is slow to import

    return BlobStore(url, storage_options or {}, limits or Limits())


def open_folder_of(location: str, storage_options: StorageOptions = None) -> tuple[Store, str]:
    """The store that holds a single file, and the file's name in it."""
    folder, name = split_location(location)
    return open_store(folder, storage_options), name
