"""What became of a dataset's samples, read from the headers of its shards."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.execution.graph import Freshness, Graph
from embedding_assets.stages.base import header_of
from embedding_assets.store.decisions import tally


@dataclass
class Reason:
    status: str
    count: int
    key: str
    """An example."""
    reason: str


@dataclass
class Summary:
    shards: int = 0
    pending: list[str] = field(default_factory=list)
    """Shards whose selection is not up to date. Their samples are not in `counts` or `reasons`."""
    counts: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, Reason] = field(default_factory=dict)
    stored: Counter[str] = field(default_factory=Counter)
    """Per column, the samples that have arrays."""
    truncated: Counter[str] = field(default_factory=Counter)
    rotated: int = 0

    def refuse_if_nothing_succeeded(self) -> None:
        failures = [reason for reason in self.reasons.values() if reason.status == "failed"]
        if failures and not self.counts["usable"]:
            commonest = max(failures, key=lambda reason: reason.count)
            raise EmbeddingAssetsError(
                f"No sample succeeded. {commonest.count} of {self.counts['samples']} failed like "
                f"{commonest.key!r}: {commonest.reason}. Fix that, in the source or the pipeline "
                "file, and run again."
            )


def summarise(
    graph: Graph, shards: Iterable[str] | None = None, state: Freshness | None = None
) -> Summary:
    summary, state = Summary(), state or Freshness(graph)
    for shard in graph.store.shards() if shards is None else shards:
        summary.shards += 1
        for stage in graph.encoders.values():
            for name in stage.fields if state.version(stage, shard) else ():
                stored = header_of(stage.column(name).receipt(shard)).facts
                summary.stored[f"{stage.encoder}/{name}"] += stored["samples"]
                summary.truncated[f"{stage.encoder}/{name}"] += stored["notes"].get("truncated", 0)
        if not all(state.shard_version(s, shard) for s in (graph.decided, *graph.late_encoders)):
            summary.pending.append(shard)
            continue
        facts = header_of(graph.decided.table(shard)).facts
        if graph.late_encoders:
            final = tally(graph.workspace.view().shard(shard).decisions.values())
            # A late failure of every sample that was left is no success either.
            spoilt = final["failed"] > facts["failed"] and not final["kept"]
            facts = final | {"usable": 0 if spoilt else facts["usable"]}
        summary.counts.update(
            {n: facts[n] for n in ("samples", "kept", "filtered", "failed", "usable")}
        )
        for code, reason in facts["reasons"].items():
            summary.reasons.setdefault(code, Reason(**reason | {"count": 0})).count += reason[
                "count"
            ]
        if graph.workspace.spec.source.image_fields:
            summary.rotated += graph.preprocess.facts(shard)["rotated"]
    return summary
