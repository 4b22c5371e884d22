"""Keeps requests away from private addresses (SSRF), and chooses their proxy.

A stranger's list of URLs may point into the user's own network.
"""

import errno
import ipaddress
import re
import socket
from typing import Any
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import ada_url
from yarl import URL

from embedding_assets.download.failures import DownloadError

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_LOCAL_NAME = re.compile(r"[^.]*|.*\.(localhost|local|localdomain|internal|lan|home\.arpa|svc)")


class PrivateAddressError(OSError):
    """A connection was refused because its IP address is not public."""

    def __init__(self) -> None:
        super().__init__(errno.EACCES, "The address is not public")


def web_address(text: str, base: URL | None = None) -> URL:
    """Return the address that a browser would request, for a row or a redirect from `base`."""
    try:
        # A header's bytes that are not UTF-8 come as lone surrogates.
        spelt = re.sub("[\udc80-\udcff]", lambda found: f"%{ord(found[0]) & 255:02X}", text)
        url = URL(ada_url.URL(spelt, str(base) if base else None).href, encoded=True)
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    except ValueError:
        pass
    what = "it redirects to" if base else "it is"
    raise DownloadError("download_bad_url", f"{what} {text[:100]!r}, not an http or https address")


def is_public(address: str) -> bool:
    """Return whether an IP address is public. A spelling that only the operating system reads, such
    as `2130706433`, counts as not public."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        if inner := ip.ipv4_mapped or ip.sixtofour or translated:
            return is_public(str(inner))
        if ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def public_socket(target: tuple[Any, ...]) -> socket.socket:
    """Create a connection's socket, or raise if the target IP address is not public.

    The check sees the exact address that will be connected to. So neither a redirect nor a name
    that resolves differently the second time (DNS rebinding) gets around it.
    """
    family, kind, protocol, _, address = target
    if not is_public(address[0]):
        raise PrivateAddressError
    return socket.socket(family, kind, protocol)


def proxy_for(url: URL, proxies: dict[str, str]) -> str | None:
    """Return the proxy that `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` give for an address."""
    proxy = proxies.get(url.scheme)
    if not proxy or proxy_bypass_environment(f"{url.host}:{url.port}", proxies):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def refuse_private(host: str) -> None:
    """Raise if a host has a private address. This check runs before a request through a proxy,
    because the proxy makes the connection itself."""
    try:
        is_allowed = all(is_public(str(found[4][0])) for found in socket.getaddrinfo(host, None))
    except socket.gaierror:  # Behind a proxy, often only the local network's names resolve.
        is_allowed = not _LOCAL_NAME.fullmatch(host.rstrip("."))
    if not is_allowed:
        raise PrivateAddressError
