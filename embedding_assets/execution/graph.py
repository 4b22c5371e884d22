"""Makes a pipeline's stages, and orders each after the stages that write what it reads."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Self

from embedding_assets.compute.options import Compute
from embedding_assets.encoders.base import Encoder
from embedding_assets.encoders.measures import Measurer
from embedding_assets.encoders.precomputed import Precomputed
from embedding_assets.filters.linear_head import LinearHead
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.serving.models import Models
from embedding_assets.serving.pool import ServerPool
from embedding_assets.stages.base import WHOLE, Stage
from embedding_assets.stages.chunking import Chunker
from embedding_assets.stages.clipping import Clipper
from embedding_assets.stages.download import DownloadStage
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.examples import Examples
from embedding_assets.stages.exclusions import Exclusions
from embedding_assets.stages.export import ExportStage
from embedding_assets.stages.generate import GenerateStage
from embedding_assets.stages.manifest import ManifestStage
from embedding_assets.stages.measure import MeasureStage
from embedding_assets.stages.precomputed import PrecomputedStage
from embedding_assets.stages.preprocess import PreprocessStage
from embedding_assets.stages.queries import Queries
from embedding_assets.stages.reference_vectors import ReferenceVectors
from embedding_assets.stages.select import SelectStage
from embedding_assets.stages.select_dataset import DatasetSelectStage
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.reuse_index import ReuseIndex
from embedding_assets.video import require_pyav


class Graph:
    """Holds a pipeline's stages in build order, with the store and the models that they share.

    Making a graph touches no file. Leaving its `with` block closes what its stages have opened.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        compute: Compute | None = None,
        servers: ServerPool | None = None,
        index: ReuseIndex | None = None,
    ) -> None:
        """Make the stages. A worker's process passes the driver's `servers` and `index`."""
        spec = self.spec = pipeline.spec
        self.pipeline, self.compute = pipeline, compute or spec.compute
        self.store, self.images = pipeline.store(), pipeline.images()
        dataset = self.dataset = DatasetReader(
            self.store, spec.fields, self.images.read, self.images.open_large
        )
        models = self.models = Models(pipeline, self.store, self.compute, servers)
        self.index = index or ReuseIndex(self.store)

        vectors = ReferenceVectors(dataset, models, self.index, self.compute.threads)
        self.exclusions = Exclusions(pipeline, dataset, vectors)
        self.examples = Examples(pipeline, dataset, vectors)
        erased = self.erased = self.store.erased = self.exclusions.erased

        queries, threads = Queries(spec, models), self.compute.threads
        self.downloads = (
            DownloadStage(spec, dataset, queries, erased, threads) if spec.download else None
        )
        self.manifest = ManifestStage(
            spec.source, dataset, self.images, self.downloads, Chunker(models), Clipper(spec)
        )
        self.preprocess = PreprocessStage(spec, dataset, models, erased)
        shared = spec, dataset, models, self.preprocess.pixel_cache, self.index, erased
        self.captioners = {name: GenerateStage(name, *shared) for name in spec.generated_texts}
        self.encoders = self.captioners | {
            name: _stage_type(e)(name, *shared) for name, e in spec.encoders.items()
        }
        """The stages of all captioners and encoders."""
        self.selection = SelectStage(spec, dataset, queries, erased)
        self.last_filter: SelectStage | DatasetSelectStage = (
            DatasetSelectStage(spec, dataset, self.exclusions, self.examples, self.compute.device)
            if spec.dataset_filters
            else self.selection
        )
        exports = (
            ExportStage(name, spec, dataset, pipeline.folder_of, self.filter_commits)
            for name in spec.exports
        )
        self.exports = sorted(exports, key=lambda stage: stage.spans_shards)
        first = *filter(None, [self.downloads]), self.manifest, self.preprocess
        last = self.selection, self.last_filter, *self.exports
        self.stages = _connected([*first, *self.encoders.values(), *last])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.downloads:
            self.downloads.close()
        self.models.servers.close()
        self.images.close()
        self.store.close()

    def cached_listings(self) -> AbstractContextManager[None]:
        """Cache folder listings, for looking at every shard while this process builds none."""
        return self.store.cached_listings(
            *(s.destination.folder for s in self.exports if not s.spans_shards)
        )

    def write_indexes(self) -> None:
        for stage in self.exports:
            stage.destination.write_index()

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def phases(self) -> list[list[Stage]]:
        """Group the stages into phases, each of which waits for the one before.

        The stages of a phase are either all built per shard, or all span shards.
        """
        return [list(run) for _, run in groupby(self.stages, lambda stage: stage.spans_shards)]

    def partitions(self, stage: Stage) -> list[str]:
        return [WHOLE] if stage.spans_shards else self.store.shards()

    def filter_commits(self) -> dict[str, str]:
        """Return the commit of each score head from the hub, keyed as in a version's options."""
        heads = (entry for entry in self.spec.filters if isinstance(entry, LinearHead))
        commits = ((head.label, head.commit(self.selection.context)) for head in heads)
        return {f"filters.{name}.commit": commit for name, commit in commits if commit}

    def expect_new_models(self) -> None:
        """If an encoder has never run, have its server start now, while the source is scanned."""
        stages = (stage for stage in self.encoders.values() if stage.uses_model)
        homes = (self.store.embeddings(name) for stage in stages for name in stage.columns)
        if self.compute.engine == "local" and not all(map(self.store.followed, homes)):
            self.models.servers.import_libraries()

    def check_models(self) -> None:
        """Find every model and fetch the new ones, so that a bad name costs no work.

        Also check the source columns and the files that filters name.
        """
        if self.spec.source.video_fields:
            require_pyav()
        self.selection.check()
        self.exclusions.lists()
        self.examples.lists()
        self.fetch_new_models()

    def fetch_new_models(self) -> None:
        for name, stage in self.encoders.items():
            is_new = not all(stage.column(column).folder.exists() for column in stage.columns)
            if is_new and stage.uses_model:
                self.models.checkpoint(name).folder()


def _stage_type(encoder: Encoder) -> type[EmbedStage]:
    if isinstance(encoder, Precomputed):
        return PrecomputedStage
    return MeasureStage if isinstance(encoder, Measurer) else EmbedStage


def with_ancestors(stages: Iterable[Stage]) -> list[Stage]:
    """Return the stages and all they depend on, each after its parents and otherwise as given."""
    ordered: list[Stage] = []
    for stage in stages:
        ordered += [*with_ancestors(stage.upstream), stage]
    return list(dict.fromkeys(ordered))


def _connected(stages: list[Stage]) -> list[Stage]:
    writers = {product: stage for stage in stages for product in stage.writes}
    for stage in stages:
        stage.upstream = list(dict.fromkeys(writers[product] for product in stage.reads))
    return with_ancestors(stages)
