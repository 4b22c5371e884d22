"""Content digests. They are stored, so their algorithm and encoding are part of the format."""

import os
from collections.abc import Iterable

import msgspec
import xxhash

_canonical = msgspec.json.Encoder(order="sorted")


def digest_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_large(data: memoryview) -> str:
    """Return the same digest as `digest_bytes`, but let other threads run meanwhile."""
    hasher = xxhash.xxh3_128()
    hasher.update(data)
    return hasher.hexdigest()


def digest_text(text: str) -> str:
    return digest_bytes(text.encode())


def digest_of(*values: object) -> str:
    """Return the digest of JSON-like values. The order of a mapping's keys does not count."""
    return digest_bytes(_canonical.encode(values))


def bumped_versions(**code_versions: int) -> dict[str, int]:
    """Return the code versions that are above 1, to add to a digest.

    Version 1 is left out, so stored digests stay valid until a version is raised.
    """
    return {name: version for name, version in code_versions.items() if version > 1}


def orders_that_matter(*orders: Iterable[str]) -> list[list[str]]:
    """Return the lists that have more than one name, to add their order to a digest.

    Shorter lists are left out, so their stored digests stay valid.
    """
    return [names for names in map(list, orders) if len(names) > 1]


def unsorted_orders(*orders: Iterable[str]) -> list[list[str]]:
    """Return the lists of names that are not sorted, to add their order to a digest.

    `digest_of` sorts a mapping's keys, so it would not see that order.
    """
    return [names for names in map(list, orders) if names != sorted(names)]


def digest_file(path: str | os.PathLike[str]) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()
