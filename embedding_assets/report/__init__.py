"""Writes the report: one offline HTML file that shows what a pipeline kept and dropped."""

import math
import uuid
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.split_copies import NEAR_IN_A_REPORT, split_copies
from embedding_assets.execution.summary import summarise
from embedding_assets.filters.overrides import Overrides
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.report.cards import Cards
from embedding_assets.report.clusters import cluster_sections
from embedding_assets.report.findings import Findings
from embedding_assets.report.page import render
from embedding_assets.report.sections import across_splits, sections
from embedding_assets.scan.scan import source_has_changed
from embedding_assets.store import files
from embedding_assets.store.locations import local
from embedding_assets.store.order import shards_of
from embedding_assets.versions.history import History
from embedding_assets.versions.warnings import last_run_by_another, sharing_warning


def write_report(pipeline: Pipeline, path: Path, *, thorough: bool = False) -> list[str]:
    """Write the HTML report to `path`, and return the warnings that the page shows.

    The report covers the shards that are up to date with the last scan.
    """
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise PipelineError(f"{path} is not an HTML file. Give `-o` a name that ends in .html.")
    with Graph(pipeline) as graph:
        graph.store.check()
        state = Freshness(graph.store)
        pending = set(summarise(graph, state=state).pending)
        shards = [shard for shard in graph.store.shards() if shard not in pending]
        if not shards:
            raise EmbeddingAssetsError(
                f"No shard is up to date with {pipeline.file.name}, so there is nothing to report. "
                f"Run `embedding-assets run {pipeline.file}` first."
            )
        findings = Findings(pipeline.spec.filters_in_order)
        for name in shards:
            with graph.dataset.open(name) as shard:
                for key, decision in shard.decisions.items():
                    passed = decision.status == "kept" or shard.filtered[key].status == "kept"
                    findings.add(name, decision, passed=passed)
        cards = Cards([entry.label for entry in pipeline.spec.exclusions])
        most = math.inf if thorough else NEAR_IN_A_REPORT
        copies = split_copies(graph, shards, near_up_to=most) if pipeline.spec.splits else None
        data: dict[str, Any] = {
            "splitCopies": copies and across_splits(copies, cards),
            "clusters": cluster_sections(findings, graph.dataset, cards),
            "overrides": _lists(pipeline.spec.overrides),
        }
        data |= sections(findings, cards, partial(shards_of, graph.store))
        cards.fill(graph.dataset, pipeline.spec.limits)
        problems = {
            "shard(s) are not up to date, and are left out": len(pending),
            "image(s) have changed or gone since the run, and are not shown": cards.unreadable,
        }
        remedy = "Run the pipeline, then report again."
        warnings = [f"{n:,} {problem}. {remedy}" for problem, n in problems.items() if n]
        warnings += _source_warnings(graph)
        if other := last_run_by_another(history := History(pipeline, graph.store)):
            warnings.append(sharing_warning(history, other, "Only what the two share is shown."))
        data |= {
            "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            "name": pipeline.spec.name,
            "shards": len(shards),
            "warnings": warnings,
            "columns": _columns(graph, shards),
            "exports": _exports(graph, state),
        }
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    files.replace(local(path), render(data, cards), draft)
    return warnings


def _lists(overrides: Overrides | None) -> dict[str, Any]:
    """Return the user's keep and drop lists. The page starts from them, so saving loses no key."""
    return {
        option: {
            "file": Path(path or f"{option}.txt").name,
            "isNamed": bool(path),
            "keys": sorted(overrides.listed(option)) if overrides else [],
        }
        for option in ("keep", "drop")
        for path in [getattr(overrides, option, None)]
    }


def _source_warnings(graph: Graph) -> list[str]:
    try:
        changed = source_has_changed(graph.pipeline, graph.store)
    except (EmbeddingAssetsError, OSError) as error:
        return [f"This shows the last run. The source could not be compared with it: {error}"]
    return [
        "The source has changed since the last run. Run the pipeline, then report again."
    ] * changed


def _columns(graph: Graph, shards: list[str]) -> list[dict[str, Any]]:
    return [
        {
            "name": str(column),
            "model": stage.options.model,
            "commit": graph.models.checkpoint(name).identity,
            "samples": sum(facts.samples for facts in receipts),
            "bytes": sum(facts.bytes for facts in receipts),
        }
        for name, stage in graph.encoders.items()
        for column in stage.columns
        for receipts in [[stage.column(column).facts(s) for s in shards]]
    ]


def _exports(graph: Graph, state: Freshness) -> list[dict[str, Any]]:
    rows = []
    for stage in graph.exports:
        partitions = graph.partitions(stage)
        fresh = [
            stage.metadata(partition) for partition in partitions if state.version(stage, partition)
        ]
        totals = {name: sum(facts[name] for facts in fresh) for name in ("files", "bytes")}
        rows.append({"name": stage.name, "behind": len(fresh) < len(partitions), **totals})
    return rows
