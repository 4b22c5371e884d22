"""Checks over the whole dataset. They are not partitioned, and most read headers only."""

from collections.abc import Callable
from functools import partial

import dagster as dg

from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.split_copies import split_copies
from embedding_assets.execution.summary import summarise
from embedding_assets.orchestration.provenance import key_of
from embedding_assets.orchestration.resources import RESOURCE_KEYS
from embedding_assets.orchestration.steps import working_on
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.base import Stage
from embedding_assets.store.samples import ScanFacts
from embedding_assets.store.tables import facts_of

_WARN, _ERROR = dg.AssetCheckSeverity.WARN, dg.AssetCheckSeverity.ERROR


def _some(partitions: list[str]) -> str:
    return ", ".join(partitions[:5]) + (
        f" and {len(partitions) - 5} more" if len(partitions) > 5 else ""
    )


def _every_row_accounted_for(graph: Graph) -> dg.AssetCheckResult:
    summary, scanned = summarise(graph), facts_of(graph.store.order, ScanFacts).samples
    counts = {status: summary.tally.counts()[status] for status in ("kept", "filtered", "failed")}
    behind = f" Not up to date: {_some(summary.pending)}." if summary.pending else ""
    return dg.AssetCheckResult(
        passed=sum(counts.values()) == scanned and not summary.pending,
        severity=_WARN if summary.pending else _ERROR,
        description=f"{sum(counts.values()):,} of {scanned:,} samples have an outcome.{behind}",
        metadata={"samples": scanned, **counts, "shards not up to date": len(summary.pending)},
    )


def _failure_share_within_limit(graph: Graph) -> dg.AssetCheckResult:
    summary, limit = summarise(graph), graph.spec.limits.max_failed_share
    share = summary.tally.failed / max(summary.tally.samples, 1)
    failures = {code: r.count for code, r in summary.tally.reasons.items() if r.status == "failed"}
    return dg.AssetCheckResult(
        passed=share <= limit,
        severity=_ERROR,
        description=f"{share:.1%} failed; `limits.max_failed_share` allows {limit:.1%}.",
        metadata={"failed share": share, **{f"failed: {code}": n for code, n in failures.items()}},
    )


def _no_copies_across_splits(graph: Graph) -> dg.AssetCheckResult:
    pending = summarise(graph).pending
    found = split_copies(graph, sorted(set(graph.store.shards()).difference(pending), key=int))
    behind = f" Not up to date, and left out: {_some(pending)}." if pending else ""
    return dg.AssetCheckResult(
        passed=not found.count and not pending,
        severity=_WARN,
        description=f"{found}{behind}",
        metadata={"exact copies": found.exact, "near copies": found.near if found.column else None},
    )


def _export_complete(name: str, graph: Graph) -> dg.AssetCheckResult:
    stage, state = graph.stage(name), Freshness(graph.store)
    partitions = graph.partitions(stage)
    behind = [partition for partition in partitions if state.version(stage, partition) is None]
    return dg.AssetCheckResult(
        passed=not behind,
        severity=_WARN,  # As it is while other runs of a backfill are still at work.
        description=f"Missing or stale: {_some(behind)}." if behind else "Every file is there.",
        metadata={"complete": len(partitions) - len(behind), "missing or stale": len(behind)},
    )


def _check(
    pipeline: Pipeline,
    stage: Stage,
    name: str,
    description: str,
    evaluate: Callable[[Graph], dg.AssetCheckResult],
) -> dg.AssetChecksDefinition:
    @dg.asset_check(
        asset=key_of(stage),
        name=name,
        description=description,
        required_resource_keys=RESOURCE_KEYS,
    )
    def check(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        with working_on(context.op_execution_context, pipeline) as graph, graph.survey():
            return evaluate(graph)

    return check


def dataset_checks(graph: Graph) -> list[dg.AssetChecksDefinition]:
    across_splits = partial(
        _check,
        graph.pipeline,
        graph.last_filter,
        "no_copies_across_splits",
        "No kept sample has an exact or near copy in another split.",
        _no_copies_across_splits,
    )
    return [
        *([across_splits()] if graph.spec.splits else []),
        _check(
            graph.pipeline,
            graph.last_filter,
            "every_row_accounted_for",
            "Kept, filtered and failed samples add up to those that the scan found.",
            _every_row_accounted_for,
        ),
        _check(
            graph.pipeline,
            graph.last_filter,
            "failure_share_within_limit",
            "No more samples failed than `limits.max_failed_share` allows.",
            _failure_share_within_limit,
        ),
        *(
            _check(
                graph.pipeline,
                stage,
                "export_complete",
                "Every file is up to date and there at its full size.",
                partial(_export_complete, stage.name),
            )
            for stage in graph.exports
        ),
    ]
