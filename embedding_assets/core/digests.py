"""Content digests. They are stored, so their algorithm and encoding are part of the format."""

import os
from collections.abc import Iterable

import msgspec
import xxhash

_canonical = msgspec.json.Encoder(order="sorted")


def digest_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_large(data: memoryview) -> str:
    """As `digest_bytes`, and other threads run meanwhile."""
    hasher = xxhash.xxh3_128()
    hasher.update(data)
    return hasher.hexdigest()


def digest_text(text: str) -> str:
    return digest_bytes(text.encode())


def digest_of(*values: object) -> str:
    """The digest of JSON-like values. The order of a mapping's keys does not count."""
    return digest_bytes(_canonical.encode(values))


def bumped_versions(**code_versions: int) -> dict[str, int]:
    """Those above 1. A digest that gains these stays as it was stored until one is raised."""
    return {name: version for name, version in code_versions.items() if version > 1}


def orders_that_matter(*orders: Iterable[str]) -> list[list[str]]:
    """Those with more than one name. A digest that gains these stays as it was for the rest."""
    return [names for names in map(list, orders) if len(names) > 1]


def unsorted_orders(*orders: Iterable[str]) -> list[list[str]]:
    """The orders of names that a digest of their mappings would not show, to add to it."""
    return [names for names in map(list, orders) if names != sorted(names)]


def digest_file(path: str | os.PathLike[str]) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()
