"""Sums up what became of a dataset's samples, from the headers of its shards."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.references import ColumnName
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.stages.base import WHOLE
from embedding_assets.stages.export import ExportStage
from embedding_assets.store.decisions import Tally
from embedding_assets.versions.history import Version


class NothingUsableError(EmbeddingAssetsError):
    """Raised when no sample is kept in the shards that are built so far."""


@dataclass
class Summary:
    """The totals of a dataset, or of some of its shards, and the version that a run recorded."""

    shards: int = 0
    pending: list[str] = field(default_factory=list)
    """Shards whose selection is not up to date. Their samples are not in `tally`."""
    tally: Tally = field(default_factory=Tally)
    to_retry: int = 0
    """The number of web addresses that the next run will try again."""
    stored: Counter[ColumnName] = field(default_factory=Counter)
    """The number of samples that have arrays, for each stored column."""
    truncated: Counter[ColumnName] = field(default_factory=Counter)
    tiled: Counter[ColumnName] = field(default_factory=Counter)
    rotated: int = 0
    version: Version | None = None
    """The dataset's version, set only if the whole dataset is up to date."""
    is_new_version: bool = False

    def changes(self) -> dict[str, int] | None:
        """Return how many kept samples this run added, removed and changed, or None if unknown."""
        if self.version is None or self.version.changes is None:
            return None
        return {kind: n * self.is_new_version for kind, n in self.version.changes.items()}

    def refuse_if_nothing_succeeded(self) -> None:
        failures = [reason for reason in self.tally.reasons.values() if reason.status == "failed"]
        if failures and not self.tally.usable:
            commonest = max(failures, key=lambda reason: reason.count)
            raise NothingUsableError(
                f"No sample succeeded. {commonest.count} of {self.tally.samples} failed like "
                f"{commonest.key!r}: {commonest.reason}. Fix that, in the source or the pipeline "
                "file, and run again."
            )


def summarise(
    graph: Graph, shards: Iterable[str] | None = None, state: Freshness | None = None
) -> Summary:
    summary, state = Summary(), state or Freshness(graph.store)
    late = [stage for stage in graph.encoders.values() if stage.is_late]
    for shard in graph.store.shards() if shards is None else shards:
        summary.shards += 1
        summary.to_retry += graph.downloads.facts(shard).to_retry if graph.downloads else 0
        for stage in graph.encoders.values():
            for name in stage.columns if state.version(stage, shard) else ():
                facts = stage.column(name).facts(shard)
                summary.stored[name] += facts.samples
                summary.truncated[name] += facts.remarks.get("truncated", 0)
                summary.tiled[name] += facts.remarks.get("tiled", 0)
        if not all(state.shard_version(stage, shard) for stage in (graph.last_filter, *late)):
            summary.pending.append(shard)
            continue
        tally = graph.last_filter.tally(shard)
        if late:
            with graph.dataset.open(shard) as reader:
                final = Tally.of(reader.decisions.values())
            # A late failure of every sample that was left is no success either.
            final.usable = 0 if final.failed > tally.failed and not final.kept else tally.usable
            tally = final
        summary.tally.add(tally)
        if graph.spec.source.media_fields:
            summary.rotated += graph.preprocess.metadata(shard)["rotated"]
    return summary


def refuse_to_empty(graph: Graph, stage: ExportStage, partition: str, state: Freshness) -> None:
    """Raise an error if a build would remove exported samples while no shard keeps any sample."""
    may_be_empty = graph.spec.limits.max_lost_share == 1

    def works(shard: str) -> bool:
        tally = summarise(graph, [shard] if shard != WHOLE else [], state).tally
        return (tally.usable if may_be_empty else tally.kept) > 0

    if works(partition) or not stage.would_remove_samples(partition):
        return
    if any(map(works, graph.store.shards())):
        return
    summary = summarise(graph, state=state)
    if summary.pending:
        raise NothingUsableError(
            f"No sample is kept in the shards built so far, so {stage.name} keeps its files. Run "
            "the whole pipeline, which looks at the other shards first."
        )
    summary.refuse_if_nothing_succeeded()
    if summary.tally.reasons and not may_be_empty:
        example = max(summary.tally.reasons.values(), key=lambda reason: reason.count)
        raise NothingUsableError(
            f"No sample would be kept, such as {example.key!r} ({example.reason}), so the exports "
            "keep their files. Check `source:` and the filters. If the loss is meant, set "
            "`limits: {max_lost_share: 1}`."
        )
