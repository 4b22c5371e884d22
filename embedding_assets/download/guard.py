"""Where a request may go. A stranger's list of addresses may aim at the user's own network."""

import errno
import ipaddress
import socket
from typing import Any

from yarl import URL

from embedding_assets.download.failures import DownloadError

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class PrivateAddressError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EACCES, "The address is not public")


def web_address(text: str, base: URL | None = None) -> URL:
    """`text` as a row gives it, or as a redirect from `base` does."""
    try:
        # Quoting an address again could spoil its signature.
        url = URL(text, encoded=text.isascii() and text.isprintable() and " " not in text)
        url = url if base is None else base.join(url)
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    except ValueError:
        pass
    what = "it redirects to" if base else "it is"
    raise DownloadError("download_bad_url", f"{what} {text[:100]!r}, not an http or https address")


def is_public(address: str) -> bool:
    """False also for a spelling that only the system reads, such as `2130706433`."""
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
    """Every connection gets its socket here, for the very address that it will connect to. So
    neither a redirect nor a name that resolves differently the second time gets around it."""
    family, kind, protocol, _, address = target
    if not is_public(address[0]):
        raise PrivateAddressError
    return socket.socket(family, kind, protocol)
