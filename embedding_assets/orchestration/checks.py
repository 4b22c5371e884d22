"""Checks over the whole dataset. They are not partitioned, and most read headers only."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import dagster as dg

from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.split_copies import split_copies
from embedding_assets.execution.summary import summarise
from embedding_assets.orchestration.metadata import failures_metadata
from embedding_assets.orchestration.provenance import key_of
from embedding_assets.orchestration.steps import working_on
from embedding_assets.orchestration.wiring import Wiring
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
    failures = {n: c for n, c in summary.tally.by_outcome().items() if n.startswith("failed: ")}
    return dg.AssetCheckResult(
        passed=share <= limit,
        severity=_ERROR,
        description=f"{share:.1%} failed; `limits.max_failed_share` allows {limit:.1%}.",
        metadata={"failed share": share, **failures, **failures_metadata(graph, summary)},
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


class _Check(NamedTuple):
    stage: Stage
    name: str
    description: str
    evaluate: Callable[[Graph], dg.AssetCheckResult]


def _checks(graph: Graph) -> list[_Check]:
    across_splits = _Check(
        graph.last_filter,
        "no_copies_across_splits",
        "No kept sample has an exact or near copy in another split.",
        _no_copies_across_splits,
    )
    return [
        *([across_splits] if graph.spec.splits else []),
        _Check(
            graph.last_filter,
            "every_row_accounted_for",
            "Kept, filtered and failed samples add up to those that the scan found.",
            _every_row_accounted_for,
        ),
        _Check(
            graph.last_filter,
            "failure_share_within_limit",
            "No more samples failed than `limits.max_failed_share` allows.",
            _failure_share_within_limit,
        ),
        *(
            _Check(
                stage,
                "export_complete",
                "Every file is up to date and there at its full size.",
                partial(_export_complete, stage.name),
            )
            for stage in graph.exports
        ),
    ]


def _definition(wiring: Wiring, described: _Check) -> dg.AssetChecksDefinition:
    @dg.asset_check(
        asset=key_of(described.stage),
        name=described.name,
        description=described.description,
        required_resource_keys=wiring.resource_keys,
    )
    def check(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        with working_on(context.op_execution_context, wiring.pipeline) as graph, graph.survey():
            return described.evaluate(graph)

    return check


def dataset_checks(wiring: Wiring, graph: Graph) -> list[dg.AssetChecksDefinition]:
    return [_definition(wiring, check) for check in _checks(graph)]


def evaluations(graph: Graph) -> list[dg.AssetCheckEvaluation]:
    """The checks' results, for a step that cannot launch a run of them."""
    with graph.survey():
        results = [(check, check.evaluate(graph)) for check in _checks(graph)]
    return [
        dg.AssetCheckEvaluation(
            asset_key=key_of(check.stage),
            check_name=check.name,
            passed=result.passed,
            metadata=result.metadata,
            severity=result.severity,
            description=result.description,
        )
        for check, result in results
    ]
