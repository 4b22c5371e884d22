"""Reads a version's images from where they were, or from wherever the source now has their
bytes."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa

from embedding_assets.core.errors import GoneImageError, PipelineError, SourceChangedError
from embedding_assets.core.sample import Array, ImageRef
from embedding_assets.store.digest_map import prefixes
from embedding_assets.store.locations import Location
from embedding_assets.store.samples import samples_if_any
from embedding_assets.versions.history import History
from embedding_assets.versions.replay import Replay

_UNREADABLE = SourceChangedError, PipelineError  # Such as a broken HDF5 file.


class VersionImages:
    """Reads the images of one version, and finds a moved image by its digest."""

    def __init__(self, history: History, replay: Replay) -> None:
        self._then, self._now = replay.pipeline.images(), history.pipeline.images()
        self._replay, self._store = replay, history.store

    def read(self, ref: ImageRef) -> bytes:
        with suppress(*_UNREADABLE):
            return self._then.read(ref)
        for moved in self._present_like(ref):
            with suppress(*_UNREADABLE):
                return self._now.read(moved)
        raise GoneImageError(self._then.file_of(ref), self._replay.store.version.number)

    def _present_like(self, ref: ImageRef) -> Iterator[ImageRef]:
        keys, order, refs = self._present
        [key] = prefixes([ref.digest])
        for position in order[keys.searchsorted(key) : keys.searchsorted(key, "right")].tolist():
            found = ImageRef(*msgspec.json.decode(refs[position].as_py()))
            if found.digest == ref.digest:
                yield found

    @cached_property
    def _present(self) -> tuple[Array, Array, pa.ChunkedArray]:
        """An index of the last run's images.

        It holds their sorted digest prefixes, the position of each prefix's image, and the images'
        references as JSON.
        """
        parts, encoded = [prefixes([])], []
        for shard in self._store.shards():
            samples = samples_if_any(self._store.manifest(shard))
            refs = [ref for sample in samples for ref in sample.images.values() if ref.digest]
            parts.append(prefixes([ref.digest for ref in refs]))
            values = (msgspec.json.encode(msgspec.structs.astuple(ref)) for ref in refs)
            encoded.append(pa.array(values, pa.binary()))
        order = (keys := np.concatenate(parts)).argsort()
        return keys[order], order, pa.chunked_array(encoded, pa.binary())

    def lacking(self) -> dict[str, Location | str]:
        """Map the key of each kept sample whose image has gone to the image's old location."""
        found = {}
        with self._replay.reader(self.read) as dataset:
            for kept in dataset.kept():
                for ref in (ref for ref in kept.sample.images.values() if ref.digest):
                    try:
                        self.read(ref)
                    except GoneImageError:
                        found[kept.key] = self._then.file_of(ref)
        return found

    def close(self) -> None:
        self._then.close()
        self._now.close()
