"""Opens a version under its own pipeline file, and works out the files of its exports."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from embedding_assets.exports.base import Output, Scope
from embedding_assets.exports.ordering import VectorTable
from embedding_assets.pipeline.loading import pipeline_from_bytes
from embedding_assets.store.fields import ReadImage
from embedding_assets.store.ledger import Entry, page_parts
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader, KeptSample, ShardReader
from embedding_assets.versions.history import History, Version
from embedding_assets.versions.snapshot import Snapshot


class Replay:
    """A past version's pipeline and snapshot, from which its exports can be made again."""

    def __init__(self, history: History, version: Version) -> None:
        file: Path = history.other_file(version.file) or history.pipeline.file
        name = f"the pipeline file of version {version.number}"
        self.pipeline = pipeline_from_bytes(version.text.encode(), file, name, is_past=True)
        exports = self.pipeline.spec.exports
        for label, export in exports.items():  # The version says which vectors its files had.
            if isinstance(export, VectorTable) and f"exports.{label}.arrays" not in version.options:
                exports[label] = export.model_copy(update={"arrays": {}})
        self.store = Snapshot(history.store, version)

    def reader(
        self,
        read_image: ReadImage,
        wanted: Callable[[str], bool] = lambda key: True,
        shards: Sequence[str] | None = None,
    ) -> "_SomeSamples":
        """Return a reader of the version, in which only the samples that are `wanted` count as
        kept."""
        return _SomeSamples(self.store, read_image, wanted, shards or self.store.shards())

    def outputs(
        self, export: str, dataset: "_SomeSamples", folder: Location
    ) -> Iterator[tuple[str, list[Output]]]:
        """Yield each partition of an export, with the files that the export would write for it."""
        options, memo = self.pipeline.spec.exports[export], dict[str, object]()
        version = self.store.version
        about = self.pipeline.spec.origin(version.options, version.source), options.split, memo
        packing = enumerate(self.store.packing(export))
        ledger = {f"{n}.tar": Entry(f"{n}.tar", parts=page_parts(page)) for n, page in packing}
        for partition in ["all"] if options.spans_shards else dataset.shards():
            with dataset:
                scope = Scope(dataset, partition, folder, ledger, *about)
                yield partition, [*options.outputs(scope)]


class _SomeSamples(DatasetReader):
    def __init__(
        self,
        store: Snapshot,
        read_image: ReadImage,
        wanted: Callable[[str], bool],
        shards: Sequence[str],
    ) -> None:
        super().__init__(store, store.fields, read_image)
        self.wanted, self._shards = wanted, shards

    def open(self, name: str) -> ShardReader:
        return _SomeOfAShard(self, name)

    def shards(self) -> Sequence[str]:
        return self._shards


class _SomeOfAShard(ShardReader):
    def __init__(self, dataset: _SomeSamples, name: str) -> None:
        super().__init__(dataset, name)
        self._wanted = dataset.wanted

    def kept(self) -> list[KeptSample]:
        return [kept for kept in super().kept() if self._wanted(kept.key)]
