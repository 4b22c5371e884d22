"""A pipeline's stages in order: which units are fresh, and bringing one up to date."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Self

from embedding_assets.core.errors import EmbeddingAssetsError, SourceChangedError
from embedding_assets.exports.base import Export
from embedding_assets.filters.base import Filter
from embedding_assets.stages.base import WHOLE, Stage, Work
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.stages.manifest import ManifestStage
from embedding_assets.stages.preprocess import PreprocessStage
from embedding_assets.stages.select import SelectStage
from embedding_assets.stages.select_dataset import DatasetSelectStage
from embedding_assets.stages.workspace import Workspace

if TYPE_CHECKING:
    from embedding_assets.execution.summary import Summary


class StaleInputsError(EmbeddingAssetsError):
    """A stage was asked for before those that it reads."""


@dataclass(frozen=True)
class Outcome:
    """A unit that is up to date, and what that took. `work` is None if it already was."""

    stage: Stage
    unit: str
    version: str
    work: Work | None
    seconds: float
    worker: str = ""
    """The Ray worker that built it."""


class Observer:
    """Follows a run. Its methods are called on the thread that runs the stages."""

    def progress(self, stage: str, unit: str, done: int, total: int) -> None: ...

    def waiting(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def planned(self, stages: list[str], units: int) -> None: ...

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

    def units(self, stage: Stage) -> list[str]:
        return [WHOLE] if stage.spans_shards else self.store.shards()

    def check_models(self) -> None:
        """Find every model, and fetch those that are new, so that a bad name costs no work."""
        for name, stage in self.encoders.items():
            checkpoint = self.workspace.checkpoint(name)
            if not all(stage.column(field).folder.exists() for field in stage.fields):
                checkpoint.folder()

    def _judge(self, stage: Stage, unit: str) -> tuple["Freshness", str]:
        """The state of things, and the digest of the unit's inputs, which must be fresh."""
        if stage in self.phases()[0] or stage is self.decided:
            self._settled = {}
        state = Freshness(self, self._settled)
        inputs = state.inputs(stage, unit)
        if inputs is None:
            raise self._stale_inputs(stage, unit, state)
        if self.decided.spans_shards and self.decided in stage.upstream:
            self._settled = {(self.decided.name, WHOLE): state.version(self.decided, WHOLE)}
        return state, inputs

    def needs_building(self, stage: Stage, unit: str) -> bool:
        return self._judge(stage, unit)[0].version(stage, unit) is None

    def update(self, stage: Stage, unit: str, observer: Observer | None = None) -> Outcome:
        """Make one unit fresh. Another job at work on the same shard is waited for."""
        watcher = observer or Observer()
        self.store.open()
        message = f"Waiting for another job that holds shard {unit} of {self.store.root}."
        with self.store.lock(unit, lambda: watcher.waiting(message)):
            start, work = time.perf_counter(), None
            state, inputs = self._judge(stage, unit)
            if (version := state.version(stage, unit)) is None:
                work = Work(partial(watcher.progress, stage.name, unit), watcher.warning)
                self._build(stage, unit, inputs, work)
                version = stage.version(unit, inputs)
            if version is None:
                raise EmbeddingAssetsError(
                    f"Shard {unit} of {stage.name} changed while it was being built, perhaps by "
                    "another job with other options. Run the pipeline again."
                )
        outcome = Outcome(stage, unit, version, work, time.perf_counter() - start)
        watcher.finished(outcome)
        return outcome

    def _build(self, stage: Stage, unit: str, inputs: str, work: Work) -> None:
        try:
            stage.build(unit, inputs, work)
        except SourceChangedError:
            # Its stamp may not have changed, so forget the digests that the stamps vouch for.
            if unit != WHOLE:
                self.manifest.distrust(unit)
            raise

    def _stale_inputs(self, stage: Stage, unit: str, state: "Freshness") -> StaleInputsError:
        name = self.workspace.spec.name
        behind = {
            earlier: shard
            for earlier in self.stages
            if earlier in set(_ancestors(stage))
            for shard in reversed(
                self.units(earlier) if unit == WHOLE or earlier.spans_shards else [unit]
            )
            if state.version(earlier, shard) is None
        }
        first = ", ".join(f"{name}/{earlier.name}" for earlier in behind) or f"{name}/source_scan"
        shard = next(iter(behind.values()), unit)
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
    """Which units are fresh at one moment. A unit is fresh only if all that it reads is."""

    def __init__(
        self, graph: Graph, known: Mapping[tuple[str, str], str | None] | None = None
    ) -> None:
        self._graph = graph
        self._versions = dict(known or {})

    def inputs(self, stage: Stage, unit: str) -> str | None:
        versions = []
        for shard in self._graph.store.shards() if unit == WHOLE else [unit]:
            for parent in stage.upstream:
                if (version := self.shard_version(parent, shard)) is None:
                    return None
                versions.append(version)
        return stage.inputs(unit, versions)

    def version(self, stage: Stage, unit: str) -> str | None:
        if (stage.name, unit) not in self._versions:
            inputs = self.inputs(stage, unit)
            self._versions[stage.name, unit] = inputs and stage.version(unit, inputs)
        return self._versions[stage.name, unit]

    def shard_version(self, stage: Stage, shard: str) -> str | None:
        """A shard's version, also in a stage that spans shards."""
        if not stage.spans_shards:
            return self.version(stage, shard)
        return self.version(stage, WHOLE) and stage.part_version(shard)

    def mark_stale(self, stage: Stage, unit: str) -> None:
        """For a scan that has not been stored."""
        self._versions[stage.name, unit] = None
