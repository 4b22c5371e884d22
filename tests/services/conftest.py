import pytest

from tests.services.bucket import Bucket
from tests.services.servers import KEY, SECRET, Relay, Weed


@pytest.fixture(scope="module")
def weed(tmp_path_factory):
    server = Weed(tmp_path_factory.mktemp("weed"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def relay(weed, monkeypatch):
    with Relay(weed.port) as found:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{found.server_address[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield found
        found.shutdown()


@pytest.fixture
def bucket(tmp_path, models, weed, relay):
    return lambda **sizes: Bucket(tmp_path / "project", models, weed, **sizes)
