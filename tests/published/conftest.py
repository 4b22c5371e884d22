import ipaddress
import socket

import pytest

from tests.published.web import Links, Web


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Host names and their addresses. No other name resolves, and nothing but loopback connects."""
    known, resolve, connect = {}, socket.getaddrinfo, socket.socket.connect

    def stubbed(host, port, family=0, type=0, proto=0, flags=0):
        return resolve(known.get(host, host), port, 0, type, proto, socket.AI_NUMERICHOST)

    def on_loopback(self, address):
        assert self.family == socket.AF_UNIX or ipaddress.ip_address(address[0]).is_loopback
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", stubbed)
    monkeypatch.setattr(socket.socket, "connect", on_loopback)
    return known


@pytest.fixture
def web():
    with Web() as server:
        yield server


@pytest.fixture
def links(tmp_path, web):
    return Links(tmp_path / "links", web)
