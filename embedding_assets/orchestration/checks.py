"""Defines the asset checks on the whole dataset. They are unpartitioned; most read only headers."""

from collections.abc import Callable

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


def every_row_accounted_for(graph: Graph, name: str) -> dg.AssetCheckResult:
    """Kept, filtered and failed samples add up to those that the scan found."""
    summary, scanned = summarise(graph), facts_of(graph.store.order, ScanFacts).samples
    counts = {status: summary.tally.counts()[status] for status in ("kept", "filtered", "failed")}
    behind = f" Not up to date: {_some(summary.pending)}." if summary.pending else ""
    return dg.AssetCheckResult(
        passed=sum(counts.values()) == scanned and not summary.pending,
        severity=_WARN if summary.pending else _ERROR,
        description=f"{sum(counts.values()):,} of {scanned:,} samples have an outcome.{behind}",
        metadata={"samples": scanned, **counts, "shards not up to date": len(summary.pending)},
    )


def failure_share_within_limit(graph: Graph, name: str) -> dg.AssetCheckResult:
    """No more samples failed than `limits.max_failed_share` allows."""
    summary, limit = summarise(graph), graph.spec.limits.max_failed_share
    share = summary.tally.failed / max(summary.tally.samples, 1)
    failures = {n: c for n, c in summary.tally.by_outcome().items() if n.startswith("failed: ")}
    return dg.AssetCheckResult(
        passed=share <= limit,
        severity=_ERROR,
        description=f"{share:.1%} failed; `limits.max_failed_share` allows {limit:.1%}.",
        metadata={"failed share": share, **failures, **failures_metadata(graph, summary)},
    )


def no_copies_across_splits(graph: Graph, name: str) -> dg.AssetCheckResult:
    """No kept sample has an exact or near copy in another split."""
    pending = summarise(graph).pending
    found = split_copies(graph, sorted(set(graph.store.shards()).difference(pending), key=int))
    behind = f" Not up to date, and left out: {_some(pending)}." if pending else ""
    return dg.AssetCheckResult(
        passed=not found.count and not pending,
        severity=_WARN,
        description=f"{found}{behind}",
        metadata={"exact copies": found.exact, "near copies": found.near if found.column else None},
    )


def export_complete(graph: Graph, name: str) -> dg.AssetCheckResult:
    """Every file is up to date and there at its full size."""
    stage, state = graph.stage(name), Freshness(graph.store)
    partitions = graph.partitions(stage)
    behind = [partition for partition in partitions if state.version(stage, partition) is None]
    return dg.AssetCheckResult(
        passed=not behind,
        severity=_WARN,  # As it is while other runs of a backfill are still at work.
        description=f"Missing or stale: {_some(behind)}." if behind else "Every file is there.",
        metadata={"complete": len(partitions) - len(behind), "missing or stale": len(behind)},
    )


_Check = Callable[[Graph, str], dg.AssetCheckResult]
"""A check, given the name of the stage to check. Dagster shows the function's name and
docstring."""


def _checks(graph: Graph) -> list[tuple[Stage, _Check]]:
    of_decisions = [no_copies_across_splits] * bool(graph.spec.splits)
    of_decisions += every_row_accounted_for, failure_share_within_limit
    checks: list[tuple[Stage, _Check]] = [(graph.last_filter, check) for check in of_decisions]
    return checks + [(stage, export_complete) for stage in graph.exports]


def _definition(wiring: Wiring, stage: Stage, check: _Check) -> dg.AssetChecksDefinition:
    @dg.asset_check(
        asset=key_of(stage),
        name=check.__name__,
        description=check.__doc__,
        required_resource_keys=wiring.resource_keys,
    )
    def evaluate(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        with (
            working_on(context.op_execution_context, wiring.pipeline) as graph,
            graph.cached_listings(),
        ):
            return check(graph, stage.name)

    return evaluate


def dataset_checks(wiring: Wiring, graph: Graph) -> list[dg.AssetChecksDefinition]:
    return [_definition(wiring, *entry) for entry in _checks(graph)]


def evaluations(graph: Graph) -> list[dg.AssetCheckEvaluation]:
    """Return the checks' results, for `refresh` to record without a run of them."""
    with graph.cached_listings():
        results = [(stage, check, check(graph, stage.name)) for stage, check in _checks(graph)]
    return [
        dg.AssetCheckEvaluation(
            asset_key=key_of(stage),
            check_name=check.__name__,
            passed=result.passed,
            metadata=result.metadata,
            severity=result.severity,
            description=result.description,
        )
        for stage, check, result in results
    ]
