"""Carries one shard's samples and bytes from stage to stage."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from embedding_assets.core.large_file import Content
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.stages.spool import Spool
from embedding_assets.store.reader import DatasetReader, ShardReader


@dataclass
class Shard:
    """Holds what the stages share while a worker builds one shard.

    The manifest is turned into samples once, and each image is read and checked once.
    """

    name: str
    """The shard's name, or `WHOLE` for a stage that spans shards."""
    dataset: DatasetReader
    threads: int = 1
    """How many threads may read and decode for this shard."""
    neighbours: int = 1
    """How many shards this host builds at once, including this one."""
    images: Spool = field(default_factory=Spool)
    """The bytes of the images that were read, by digest."""
    pixels: Spool = field(default_factory=Spool)
    """The pixels that one encoder's decode made for the encoders after it."""
    samples: Mapping[str, Sample] | None = None
    began: float = field(default_factory=time.time)

    def open(self, view: DatasetReader) -> ShardReader:
        """Return a reader of what is stored now, with the fields that a stage may see."""
        reader = view.open(self.name)
        reader.read_image, reader.in_bulk = self.read_image, True
        if not any(seen.column for seen in view.fields.values()):  # Generated texts come later.
            if self.samples is None:
                self.samples = dict(reader.samples.items())
            reader.samples = self.samples
        return reader

    def read_image(self, ref: ImageRef) -> bytes:
        if (data := self.images.get(ref.digest)) is None:
            self.images.put(ref.digest, data := self.dataset.read_image(ref))
        return data

    def content_of(self, ref: ImageRef) -> Content:
        """Return a file's content for a reader that takes it in pieces, such as the video
        reader."""
        open_large = self.dataset.open_large
        return (open_large and open_large(ref)) or self.read_image(ref)

    def close(self) -> None:
        self.images.close()
        self.pixels.close()
