"""Private. One HTML file that shows what a pipeline kept and dropped, and works offline."""

import uuid
from contextlib import closing
from pathlib import Path
from typing import Any

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.execution.graph import Freshness, Graph
from embedding_assets.execution.summary import summarise
from embedding_assets.pipeline.pipeline import Pipeline, Workspace
from embedding_assets.report.cards import Cards
from embedding_assets.report.findings import Findings
from embedding_assets.report.page import render
from embedding_assets.report.sections import sections
from embedding_assets.stages.base import header_of
from embedding_assets.stages.preprocess import stored_bytes
from embedding_assets.store import files
from embedding_assets.store.locations import local


def write_report(pipeline: Pipeline, path: Path) -> list[str]:
    """Covers the shards that are up to date with the last scan. Returns the page's warnings."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise PipelineError(f"{path} is not an HTML file. Give `-o` a name that ends in .html.")
    with Graph(Workspace(pipeline)) as graph:
        graph.store.check()
        state = Freshness(graph)
        pending = set(summarise(graph, state=state).pending)
        shards = [shard for shard in graph.store.shards() if shard not in pending]
        if not shards:
            raise EmbeddingAssetsError(
                f"No shard is up to date with {pipeline.file.name}, so there is nothing to report. "
                f"Run `embedding-assets run {pipeline.file}` first."
            )
        findings = Findings(pipeline.spec.filters_in_order)
        for shard in shards:
            with closing(graph.workspace.view()) as dataset:
                view = dataset.shard(shard)
                for key, decision in view.decisions.items():
                    findings.add(shard, decision, passed=view.judged[key].status == "kept")
        cards = Cards()
        data = sections(findings, cards)
        cards.fill(graph.workspace.view, pipeline.spec.limits.max_image_pixels)
        warnings = [
            f"{count:,} {problem}. Run the pipeline, then report again."
            for count, problem in (
                (len(pending), "shard(s) are not up to date, and are left out"),
                (
                    cards.unreadable,
                    "image(s) have changed or gone since the run, and are not shown",
                ),
            )
            if count
        ]
        data |= {
            "name": pipeline.spec.name,
            "shards": len(shards),
            "warnings": warnings,
            "columns": _columns(graph, shards),
            "exports": _exports(graph, state),
        }
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    files.replace(local(path), render(data, cards), draft)
    return warnings


def _columns(graph: Graph, shards: list[str]) -> list[dict[str, Any]]:
    return [
        {
            "name": f"{name}/{field}",
            "model": stage.options.model,
            "commit": graph.workspace.checkpoint(name).identity,
            "samples": sum(facts["samples"] for facts in receipts),
            "bytes": sum(map(stored_bytes, receipts)),
        }
        for name, stage in graph.encoders.items()
        for field in stage.fields
        for receipts in [[header_of(stage.column(field).receipt(s)).facts for s in shards]]
    ]


def _exports(graph: Graph, state: Freshness) -> list[dict[str, Any]]:
    rows = []
    for stage in graph.exports:
        partitions = graph.partitions(stage)
        fresh = [
            stage.facts(partition) for partition in partitions if state.version(stage, partition)
        ]
        totals = {name: sum(facts[name] for facts in fresh) for name in ("files", "bytes")}
        rows.append({"name": stage.name, "behind": len(fresh) < len(partitions), **totals})
    return rows
