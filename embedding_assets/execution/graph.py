"""A pipeline's stages in order: which partitions are fresh, and bringing one up to date."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Self

from embedding_assets.core.errors import EmbeddingAssetsError, SourceChangedError
from embedding_assets.exports.base import Export
from embedding_assets.filters.base import Filter
from embedding_assets.pipeline.pipeline import Workspace
from embedding_assets.stages.base import WHOLE, BuildStats, Stage
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.stages.manifest import ManifestStage
from embedding_assets.stages.preprocess import PreprocessStage
from embedding_assets.stages.select import SelectStage
from embedding_assets.stages.select_dataset import DatasetSelectStage

if TYPE_CHECKING:
    from embedding_assets.execution.summary import Summary


class StaleInputsError(EmbeddingAssetsError):
    """A stage was asked for before those that it reads."""


@dataclass(frozen=True)
class Outcome:
    """A partition that is up to date, and what that took. `work` is None if it already was."""

    stage: Stage
    partition: str
    version: str
    work: BuildStats | None
    seconds: float
    worker: str = ""
    """The Ray worker that built it."""


class Observer:
    """Follows a run. Its methods are called on the thread that runs the stages."""

    def progress(self, stage: str, partition: str, done: int, total: int) -> None: ...

    def waiting(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def planned(self, stages: list[str], partitions: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...

    def summarised(self, summary: "Summary") -> None: ...


class Graph:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.store, spec = workspace, workspace.store, workspace.spec
        self.manifest = ManifestStage(workspace, "raw_manifest", [])
        self.preprocess = PreprocessStage(workspace, "preprocessed_hdf5", [self.manifest])
        self.encoders = {
            name: EmbedStage(workspace, name, self.preprocess)
            for name, encoder in spec.encoders.items()
            if encoder.only == "all"
        }
        self.stages: list[Stage] = [self.manifest, self.preprocess, *self.encoders.values()]
        self.selection = SelectStage(workspace, "selection", self.stages)
        self.stages.append(self.selection)
        self.decided: SelectStage | DatasetSelectStage = self.selection
        """The stage after which no filter runs."""
        if spec.dataset_filters:
            read = self._encoders_of(spec.dataset_filters)
            upstream = [self.manifest, self.preprocess, *read, self.selection]
            self.decided = DatasetSelectStage(workspace, "dataset_selection", upstream)
            self.stages.append(self.decided)
        self.late_encoders = [
            EmbedStage(workspace, name, self.preprocess, self.decided)
            for name in spec.encoders
            if name not in self.encoders
        ]
        self.encoders |= {stage.encoder: stage for stage in self.late_encoders}
        self.exports = []
        for name, export in spec.exports.items():
            # A late encoder can still fail a sample, so every export follows it.
            read = list(dict.fromkeys([*self._encoders_of([export]), *self.late_encoders]))
            upstream = [self.manifest, *read, self.decided]
            self.exports.append(ExportStage(workspace, name, upstream))
        self.exports.sort(key=lambda stage: stage.spans_shards)
        self.stages += [*self.late_encoders, *self.exports]
        self._settled: dict[tuple[str, str], str | None] = {}
        """`dataset_selection`'s version, so that each shard after it need not judge all shards."""

    def _encoders_of(self, readers: Sequence[Filter | Export]) -> list[EmbedStage]:
        read = {r.target.partition("/")[0] for reader in readers for r in reader.references()}
        return [stage for name, stage in self.encoders.items() if name in read]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.workspace.close()

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def phases(self) -> list[list[Stage]]:
        """Runs of stages that are all per shard, or all span shards. Each waits for the last."""
        return [list(run) for _, run in groupby(self.stages, lambda stage: stage.spans_shards)]

    def partitions(self, stage: Stage) -> list[str]:
        return [WHOLE] if stage.spans_shards else self.store.shards()

    def check_models(self) -> None:
        """Find every model, and fetch those that are new, so that a bad name costs no work."""
        for name, stage in self.encoders.items():
            checkpoint = self.workspace.checkpoint(name)
            if not all(stage.column(field).folder.exists() for field in stage.fields):
                checkpoint.folder()

    def _judge(self, stage: Stage, partition: str) -> tuple["Freshness", str]:
        """The digest of the partition's inputs, which must be fresh."""
        if stage in self.phases()[0] or stage is self.decided:
            self._settled = {}
        state = Freshness(self, self._settled)
        inputs = state.inputs(stage, partition)
        if inputs is None:
            raise self._stale_inputs(stage, partition, state)
        if self.decided.spans_shards and self.decided in stage.upstream:
            self._settled = {(self.decided.name, WHOLE): state.version(self.decided, WHOLE)}
        return state, inputs

    def needs_building(self, stage: Stage, partition: str) -> bool:
        return self._judge(stage, partition)[0].version(stage, partition) is None

    def update(self, stage: Stage, partition: str, observer: Observer | None = None) -> Outcome:
        """Make one partition fresh."""
        watcher = observer or Observer()
        self.store.open()
        message = f"Waiting for another job that holds shard {partition} of {self.store.root}."
        with self.store.lock(partition, lambda: watcher.waiting(message)):
            start, work = time.perf_counter(), None
            state, inputs = self._judge(stage, partition)
            if (version := state.version(stage, partition)) is None:
                work = BuildStats(partial(watcher.progress, stage.name, partition), watcher.warning)
                self._build(stage, partition, inputs, work)
                version = stage.version(partition, inputs)
            if version is None:
                raise EmbeddingAssetsError(
                    f"Shard {partition} of {stage.name} changed while it was being built, perhaps by "
                    "another job with other options. Run the pipeline again."
                )
        outcome = Outcome(stage, partition, version, work, time.perf_counter() - start)
        watcher.finished(outcome)
        return outcome

    def _build(self, stage: Stage, partition: str, inputs: str, work: BuildStats) -> None:
        try:
            stage.build(partition, inputs, work)
        except SourceChangedError:
            # Its stamp may not have changed, so forget the digests that the stamps vouch for.
            if partition != WHOLE:
                self.manifest.distrust(partition)
            raise

    def _stale_inputs(self, stage: Stage, partition: str, state: "Freshness") -> StaleInputsError:
        name = self.workspace.spec.name
        behind = {
            earlier: shard
            for earlier in self.stages
            if earlier in set(_ancestors(stage))
            for shard in reversed(
                self.partitions(earlier)
                if partition == WHOLE or earlier.spans_shards
                else [partition]
            )
            if state.version(earlier, shard) is None
        }
        first = ", ".join(f"{name}/{earlier.name}" for earlier in behind) or f"{name}/source_scan"
        shard = next(iter(behind.values()), partition)
        where = "" if shard == WHOLE else f" in shard {shard}"
        return StaleInputsError(
            f"{name}/{stage.name} cannot be built, because its inputs are missing or stale"
            f"{where}. Materialise {first} first, or {name}/refresh for everything."
        )


def _ancestors(stage: Stage) -> Iterator[Stage]:
    for parent in stage.upstream:
        yield parent
        yield from _ancestors(parent)


class Freshness:
    """Which partitions are fresh at one moment."""

    def __init__(
        self, graph: Graph, known: Mapping[tuple[str, str], str | None] | None = None
    ) -> None:
        self._graph = graph
        self._versions = dict(known or {})

    def inputs(self, stage: Stage, partition: str) -> str | None:
        versions = []
        for shard in self._graph.store.shards() if partition == WHOLE else [partition]:
            for parent in stage.upstream:
                if (version := self.shard_version(parent, shard)) is None:
                    return None
                versions.append(version)
        return stage.inputs(partition, versions)

    def version(self, stage: Stage, partition: str) -> str | None:
        if (stage.name, partition) not in self._versions:
            inputs = self.inputs(stage, partition)
            self._versions[stage.name, partition] = inputs and stage.version(partition, inputs)
        return self._versions[stage.name, partition]

    def shard_version(self, stage: Stage, shard: str) -> str | None:
        """A shard's version, also in a stage that spans shards."""
        if not stage.spans_shards:
            return self.version(stage, shard)
        return self.version(stage, WHOLE) and stage.part_version(shard)

    def mark_stale(self, stage: Stage, partition: str) -> None:
        """For a scan that has not been stored."""
        self._versions[stage.name, partition] = None
