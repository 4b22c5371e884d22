"""Generates keys for rows that hold their image and have no id.

Such a key follows the image, not the row's position.
"""

import re
from collections import Counter
from functools import cached_property

from embedding_assets.core.digests import digest_of
from embedding_assets.core.sample import Sample
from embedding_assets.sources.base import Found
from embedding_assets.sources.listing import natural
from embedding_assets.store.samples import samples_if_any
from embedding_assets.store.store import Store

_MADE = re.compile(r"(?s)[0-9a-f]{32}(-[0-9]+)?|.*/[0-9]{7,}")
TO_MAKE = "\x01"
"""A placeholder for the key, until the rows of all files have been seen in order."""


def _content(sample: Sample) -> str:
    image = next(iter(sample.images.values()))
    return image.digest or digest_of(image.path, sample.row_json)


class MadeUpKeys:
    """Replaces each `TO_MAKE` key with the image's digest, plus a number for each further copy.

    A row keeps the key that the last scan gave it. In a store of an earlier release, that key is
    the row's file and position.
    """

    def __init__(self, store: Store | None) -> None:
        self._store, self._copies = store, Counter[str]()

    @cached_property
    def _earlier(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for shard in self._store.shards() if self._store else ():
            assert self._store is not None
            listed = samples_if_any(self._store.listing(shard))
            for sample in listed or samples_if_any(self._store.manifest(shard)):
                if sample.images and _MADE.fullmatch(sample.key):
                    keys.setdefault(_content(sample), []).append(sample.key)
        return {content: sorted(found, key=natural) for content, found in keys.items()}

    def give(self, found: Found) -> Found:
        if (sample := found.sample).key == TO_MAKE:
            content = _content(sample)
            copy, earlier = self._copies[content], self._earlier.get(content, [])
            self._copies[content] += 1
            new = f"{content}-{copy + 1}" if copy else content
            sample.key = earlier[copy] if copy < len(earlier) else new
        return found
