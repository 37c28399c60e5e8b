from contextlib import ExitStack

import pytest

from support.proxy import Proxy
from support.servers import running
from tests.storage.places import BlobPlace, LocalPlace


@pytest.fixture(scope="package")
def server_for():
    """Starts each server when it is first needed."""
    with ExitStack() as stack:
        started = {}

        def server_for(protocol):
            if protocol not in started:
                started[protocol] = stack.enter_context(running(protocol))
            return started[protocol]

        yield server_for


@pytest.fixture
def make_place(server_for, tmp_path):
    with ExitStack() as stack:

        def make_place(kind):
            if kind == "local":
                return LocalPlace(tmp_path / "run")
            server = server_for(kind)
            return BlobPlace(server, stack.enter_context(Proxy(server.port)))

        yield make_place


@pytest.fixture(params=["local", "s3", "az"])
def place(request, make_place):
    return make_place(request.param)


@pytest.fixture(params=["s3", "az"])
def blob(request, make_place):
    return make_place(request.param)


@pytest.fixture
def s3(make_place):
    return make_place("s3")


@pytest.fixture
def local(make_place):
    return make_place("local")
