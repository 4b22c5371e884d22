"""Takes one shard through its stages. Every way of running a pipeline ends up in `build_shard`."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import NamedTuple

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import EmbeddingAssetsError, SourceChangedError
from embedding_assets.execution.events import Notice, Outcome, Progress, Report, Started
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph, with_ancestors
from embedding_assets.execution.summary import refuse_to_empty
from embedding_assets.stages.base import WHOLE, BuildStats, Stage
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.stages.shard import Shard
from embedding_assets.store.locations import Location

_PROGRESS_SECONDS = 0.2


class StaleInputsError(EmbeddingAssetsError):
    """Raised when a stage cannot be built until an earlier stage has been."""


class Task(NamedTuple):
    """A shard and the stages to take it through. It can be sent to any worker."""

    partition: str
    stages: tuple[str, ...]
    dataset_selection_versions: tuple[str | None, ...] = ()
    """The version of `dataset_selection`, if the stages follow it. It is passed along because each
    shard would have to look at all the others to find it."""
    is_alone: bool = False
    """Whether this is the only shard to build, so that a model can be unloaded once it has run."""

    def __str__(self) -> str:
        return "all shards" if self.partition == WHOLE else f"shard {self.partition}"

    def freshness(self, graph: Graph) -> Freshness:
        return Freshness(
            graph.store,
            dict(zip([(graph.last_filter, WHOLE)], self.dataset_selection_versions, strict=False)),
        )


def build_shard(
    graph: Graph, task: Task, shard: Shard, report: Report, check: Callable[[], None] = lambda: None
) -> None:
    """Bring a shard up to date in each of the task's stages, and report an outcome for each.

    `check` raises once the run is to stop. The stage at work then commits its finished rows.
    """
    store, stages = graph.store, list(map(graph.stage, task.stages))
    waiting = Notice(
        f"Waiting for another job that holds shard {shard.name} of {store.root}.", True
    )
    listings = store.cached_listings() if shard.name == WHOLE else nullcontext()
    with store.holding(shard.name, lambda: report(waiting)), listings, closing(shard):
        state = task.freshness(graph)
        for position, stage in enumerate(stages):
            report(Started(stage.name))
            check()
            stats, start = _stats(stage, shard, stages[position + 1 :], report, check), time.time()
            if is_stale := state.version(stage, shard.name) is None:
                _build(graph, stage, shard, state, stats)
            if task.is_alone and isinstance(stage, EmbedStage):
                graph.models.servers.unload(stage.encoder)
            outcome = Outcome(
                stage.name,
                shard.name,
                version=str(state.version(stage, shard.name)),
                stats=stats.figures() if is_stale else None,
                seconds=(ended := time.time()) - start,
                ended=ended,
                metadata=_plain(stage.metadata(shard.name)),
            )
            report(outcome)


def _build(graph: Graph, stage: Stage, shard: Shard, state: Freshness, stats: BuildStats) -> None:
    """Build one stale stage, and note its new version in `state`."""
    if (inputs := state.inputs(stage, shard.name)) is None:
        raise _stale_inputs(graph, stage, shard.name, state)
    if isinstance(stage, ExportStage):
        refuse_to_empty(graph, stage, shard.name, state)
    if stage.spans_shards:
        stats.by_shard = {
            name: digest_of([state.shard_version(parent, name) for parent in stage.upstream])
            for name in graph.store.shards()
        }
    try:
        stage.build(shard, inputs, stats)
    except SourceChangedError:
        # The image's stamp may not have changed, so forget the digests that the stamps vouch for.
        if shard.name != WHOLE:
            graph.manifest.forget_stamps(shard.name)
        raise
    if (version := stage.version(shard.name, inputs)) is None:
        raise EmbeddingAssetsError(
            f"Shard {shard.name} of {stage.name} changed while it was being built, perhaps "
            "by another job with other options. Run the pipeline again."
        )
    state.mark(stage, shard.name, version)


def _stats(
    stage: Stage, shard: Shard, later: list[Stage], report: Report, check: Callable[[], None]
) -> BuildStats:
    due = 0.0

    def progress(done: int, total: int) -> None:
        """Pass on the last step, and a few of the others each second."""
        nonlocal due
        check()
        if done == total or time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_SECONDS
            report(Progress(stage.name, shard.name, done, total))

    return BuildStats(progress, lambda message: report(Notice(message)), check, later)


def _plain(metadata: dict[str, object]) -> dict[str, object]:
    """Return the metadata with paths as text, as the outcome may be sent to another process."""
    return {name: str(v) if isinstance(v, Location) else v for name, v in metadata.items()}


def _stale_inputs(graph: Graph, stage: Stage, partition: str, state: Freshness) -> Exception:
    name = graph.spec.name
    behind = {
        earlier: shard
        for earlier in with_ancestors(stage.upstream)
        for whole in [partition == WHOLE or earlier.spans_shards]
        for shard in reversed(graph.partitions(earlier) if whole else [partition])
        if state.version(earlier, shard) is None
    }
    first = ", ".join(f"{name}/{earlier.name}" for earlier in behind) or f"{name}/source_scan"
    shard = next(iter(behind.values()), partition)
    where = "" if shard == WHOLE else f" in shard {shard}"
    return StaleInputsError(
        f"{name}/{stage.name} cannot be built, because its inputs are missing or stale"
        f"{where}. Materialise {first} first, or {name}/refresh for everything."
    )
