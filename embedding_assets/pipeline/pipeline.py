"""A pipeline with what it holds open while it works: its store, its source and its models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from embedding_assets.compute.options import Compute
from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import SourceChangedError
from embedding_assets.core.sample import ImageRef
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.exports.base import Export
from embedding_assets.pipeline.spec import Spec
from embedding_assets.sources.base import ImageReader
from embedding_assets.store import tables
from embedding_assets.store.locations import Location, Locator
from embedding_assets.store.reader import DatasetView
from embedding_assets.store.store import Store

if TYPE_CHECKING:
    from embedding_assets.compute.inference import Inference


@dataclass(frozen=True)
class Pipeline:
    """A validated pipeline file."""

    spec: Spec
    file: Path
    digest: str
    """Of the file's content."""
    parse_again: Callable[[], "Pipeline"]

    def __reduce__(self) -> tuple[object, ...]:
        """It travels as its text: a worker needs no copy of the file, and imports its plugins."""
        return self.parse_again, ()

    @property
    def base(self) -> Path:
        return self.file.parent

    @cached_property
    def locate(self) -> Locator:
        return Locator(self.base, self.spec.compute.cache_gb)

    def store(self) -> Store:
        return Store(self.locate(self.spec.store), self.spec.name)

    def folder_of(self, export: Export) -> Location:
        if export.folder is None:
            return self.spec.source.root(self.locate)
        return self.locate(export.folder)

    def own_folders(self) -> frozenset[Location]:
        """What we write, which a scan passes over if it lies inside the source."""
        exports = [self.folder_of(e) for e in self.spec.exports.values() if e.folder is not None]
        return frozenset([self.store().root, self.locate("dagster_home"), *exports])


class Workspace:
    """Making one touches no file. A model is found when first needed, and loaded at most once."""

    def __init__(self, pipeline: Pipeline, compute: Compute | None = None) -> None:
        self.pipeline, self.spec = pipeline, pipeline.spec
        self.compute = compute or self.spec.compute
        self.store = pipeline.store()
        self.scanned_samples: int | None = None
        self._checkpoints: dict[str, Checkpoint] = {}
        self._loaded: dict[str, Inference] = {}

    def sample_count(self) -> int:
        if self.scanned_samples is None:
            header = tables.read_header(self.store.order)
            self.scanned_samples = header.facts["samples"] if header else 0
        return self.scanned_samples

    def checkpoint(self, encoder: str) -> Checkpoint:
        if encoder not in self._checkpoints:
            options = self.spec.encoders[encoder]
            self._checkpoints[encoder] = options.resolve(self.pipeline.base, self.store)
        return self._checkpoints[encoder]

    def model(self, encoder: str) -> "Inference":
        if encoder not in self._loaded:
            options = self.spec.encoders[encoder]
            self._loaded[encoder] = options.load(self.checkpoint(encoder), self.compute)
        return self._loaded[encoder]

    @cached_property
    def images(self) -> ImageReader:
        return self.spec.source.reader(self.pipeline.locate)

    def read_image(self, ref: ImageRef) -> bytes:
        """An image's bytes, which are never other than those that its digest stands for."""
        try:
            data = self.images.read(ref)
        except FileNotFoundError:
            data = b""
        if digest_bytes(data) != ref.digest:
            raise SourceChangedError(self.images.root / ref.path)
        return data

    def view(self) -> DatasetView:
        return DatasetView(self.store, self.read_image)

    def close(self) -> None:
        self._loaded.clear()
        if "images" in self.__dict__:
            self.images.close()
        self.store.close()
