from functools import partial

import pytest

from tests.lifecycle.jobs import Job
from tests.storage.conftest import local, make_place, place, s3, server_for  # noqa: F401


@pytest.fixture
def launch(cluster):
    """Starts a `Job`, and returns once its Checkpointer is made."""
    return partial(Job, cluster)


@pytest.fixture
def launch_at(launch):
    """As `launch`, for a `Place`."""
    return lambda where, nodes="a", **options: launch(
        where.url, nodes, storage_options=where.options, **options
    )


@pytest.fixture
def limit_memory(cluster):
    def limit_memory(size, nodes="a"):
        if not all(cluster.limit_memory(node, size) for node in nodes):
            pytest.skip("mounting a tmpfs needs root")

    return limit_memory
