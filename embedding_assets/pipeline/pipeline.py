"""`Pipeline`, a validated pipeline file together with the locations that it names."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from embedding_assets.exports.base import Export
from embedding_assets.pipeline.spec import Spec
from embedding_assets.sources.hub_datasets import HubDatasets
from embedding_assets.sources.source_images import SourceImages
from embedding_assets.store.locations import Location, Locator
from embedding_assets.store.store import Store


@dataclass(frozen=True)
class Pipeline:
    """A loaded pipeline file. Resolves its paths to the store, the source and export folders."""

    spec: Spec
    file: Path
    digest: str
    """The digest of the file's content."""
    text: str
    parse_again: Callable[[], "Pipeline"]
    cache_share: float = 1
    """This process's share of `compute.cache_gb`."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the file's content, so that a worker imports the plugins and needs no file."""
        return self.parse_again, ()

    @property
    def base(self) -> Path:
        return self.file.parent

    @property
    def place(self) -> str:
        """The file's path as the store records it: relative to a local store, so both can move."""
        root = self.locate(self.spec.store)
        return os.path.relpath(self.file, root) if root.is_local else str(self.file)

    @cached_property
    def hub(self) -> HubDatasets:
        return HubDatasets(self.store)

    @cached_property
    def locate(self) -> Locator:
        return Locator(self.base, self.spec.compute.cache_gb * self.cache_share, hf=self.hub)

    def store(self) -> Store:
        others = map(self.locate, self.spec.reuse or ())
        return Store(self.locate(self.spec.store), self.spec.name, others)

    def folder_of(self, export: Export) -> Location:
        if export.folder is None:
            return self.spec.source.root(self.locate)
        return self.locate(export.folder)

    def own_folders(self) -> frozenset[Location]:
        """Return the folders that the pipeline writes. A scan skips any inside the source."""
        exports = [self.folder_of(e) for e in self.spec.exports.values() if e.folder is not None]
        return frozenset([self.store().root, self.locate("dagster_home"), *exports])

    def images(self) -> SourceImages:
        return SourceImages(partial(self.spec.source.reader, self.locate), self.store().packs)
