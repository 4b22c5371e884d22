"""Builds the metadata that Dagster's UI shows for each asset and each materialised shard."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import dagster as dg

from embedding_assets.core.errors import reason_code
from embedding_assets.execution.events import Outcome
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.model_time import ModelTime
from embedding_assets.execution.summary import Summary
from embedding_assets.orchestration.provenance import key_of
from embedding_assets.stages.base import Stage
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.stages.generate import GenerateStage
from embedding_assets.stages.select import SelectStage

_MOST_FAILURES = 50
_LONGEST_TEXT = 300
_QUOTING = "bad_value", "bad_path", "encoder_error", "download_bad_url", "download_failed"
_SHOWN_AS: dict[str, Any] = {"path": dg.MetadataValue.path, "histogram": dg.MetadataValue.md}


def shard_metadata(graph: Graph, stage: Stage, outcome: Outcome) -> dict[str, Any]:
    """Return the metadata of one outcome. Counts are numbers, so that Dagster plots them."""
    stats, facts = outcome.stats, dict(outcome.metadata)
    done = stats.done if stats else 0
    metadata: dict[str, Any] = {}
    if isinstance(stage, EmbedStage):
        done = sum(rows.computed for rows in stats.rows.values()) if stats else 0
        metadata = {"rows computed": done, "rows reused": facts.pop("samples") - done}
    elif isinstance(stage, ExportStage):
        metadata = {"files written or removed": done}
    if not stage.spans_shards:  # An asset's overview shows its last event as if it were the whole.
        metadata = {"shard": outcome.partition, **metadata}
    if outcome.worker:
        metadata["worker"] = outcome.worker
    if "samples" in facts:
        metadata["dagster/partition_row_count"] = facts.pop("samples")
    if stats is not None:
        seconds = stats.clock.seconds
        if done and not isinstance(stage, ExportStage):
            working = max(outcome.seconds - seconds.get("load", 0), 1e-6)
            metadata["samples per second"] = round(done / working, 1)
        facts |= {f"seconds: {activity}": round(spent, 3) for activity, spent in seconds.items()}
    failed = facts.get("failed")
    for name, value in facts.items():
        if isinstance(stage, SelectStage) and name.startswith(("kept", "filtered", "failed")):
            name = f"this shard: {name}"
        shown = _SHOWN_AS.get(name.partition(":")[0])
        metadata[name] = shown(value) if shown else value
    if failed and isinstance(stage, SelectStage):
        metadata["this shard: failures"] = _failures(graph, [outcome.partition], failed, False)
    return metadata


def total_metadata(summary: Summary) -> dict[str, Any]:
    pending = {"shards not up to date": len(summary.pending)} if summary.pending else {}
    return {**summary.tally.by_outcome(), "shards": summary.shards, **pending}


def failures_metadata(graph: Graph, summary: Summary) -> dict[str, Any]:
    """Return a table of the first samples that failed. `summary` must cover all shards."""
    if not summary.tally.failed:
        return {}
    pending, late = set(summary.pending), bool(graph.spec.late_columns)
    shards = (
        shard
        for shard in graph.store.shards()
        if shard not in pending and (late or graph.last_filter.tally(shard).failed)
    )
    return {"failures": _failures(graph, shards, summary.tally.failed, True)}


def _failures(
    graph: Graph, shards: Iterable[str], count: int, final: bool
) -> dg.MetadataValue[Any]:
    """Return the failed samples as a table, whose cells the UI shows as plain text.

    `final` includes the failures in the stages after `selection`.
    """

    def of(name: str) -> list[tuple[str, str, str]]:
        with graph.dataset.open(name) as shard:
            decisions = (shard.decisions if final else shard.selected).values()
            return [
                (d.key, name, _without_content(d.reason)) for d in decisions if d.status == "failed"
            ]

    rows = list(islice((row for name in shards for row in of(name)), min(count, _MOST_FAILURES)))
    if count > len(rows):
        rows.append((f"and {count - len(rows):,} more", "", "open_dataset(...).table() has all."))
    columns = "key", "shard", "error"
    records = [
        dg.TableRecord({c: text[:_LONGEST_TEXT] for c, text in zip(columns, row, strict=True)})
        for row in rows
    ]
    return dg.MetadataValue.table(records, dg.TableSchema([*map(dg.TableColumn, columns)]))


def _without_content(reason: str) -> str:
    """Cut a reason down to its code if it may quote a cell or a text.

    Dagster's history cannot be erased, so it must hold no such content.
    """
    code = reason_code(reason)
    return f"{code}: `why` has the details" if code in _QUOTING else reason


def model_metadata(time: ModelTime) -> dict[str, Any]:
    """Return the model's busy share and waits, for the whole run so far."""
    if (share := time.share()) is None:
        return {}
    waits = {
        f"run: seconds waited for {cause}": round(s, 2) for cause, s in share.waited_for.items()
    }
    return {"run: model busy share": round(share.busy_share, 3), **waits}


def asset_description(graph: Graph, stage: Stage) -> str:
    """Return the stage's description. That of `selection` also links to the dataset's totals.

    An asset's overview shows the last shard's event, and nothing else that a run can set.
    """
    if stage is not graph.selection:
        return stage.description
    name = graph.spec.name
    return (
        f"{stage.description}\n\nThe counts on this page are one shard's. **The totals and the "
        f"failed samples are on [{name}/dataset](/assets/{name}/dataset).**"
    )


def asset_metadata(graph: Graph, stage: Stage) -> dict[str, Any]:
    """Return the asset's column schema and column lineage, for Dagster's UI."""
    columns = _columns(graph, stage)
    if not columns:
        return {}
    schema = [dg.TableColumn(name, kind, about) for name, (kind, about, _) in columns.items()]
    lineage = {
        name: [dg.TableColumnDep(key_of(parent), column) for parent, column in parents]
        for name, (_, _, parents) in columns.items()
        if parents
    }
    metadata: dict[str, Any] = {"dagster/column_schema": dg.TableSchema(schema)}
    if lineage:
        metadata["dagster/column_lineage"] = dg.TableColumnLineage(lineage)
    return metadata


_Column = tuple[str, str, list[tuple[Stage, str]]]
"""A column in the UI: its type, its description, and the upstream columns that it comes from."""


def _columns(graph: Graph, stage: Stage) -> dict[str, _Column]:
    spec = graph.spec
    texts, images = spec.source.text_columns, spec.source.media_fields
    manifest, preprocess = graph.manifest, graph.preprocess
    if stage is graph.downloads:
        return {
            "url": ("string", "The web address.", []),
            "digest": ("string", "Of the bytes that the store keeps.", []),
            "reason": ("string", "Why there are none.", []),
        }
    if stage is manifest:
        return {
            "key": ("string", "Unique in the dataset.", []),
            "row": ("json", "The source row.", []),
            **{f"text:{f}": ("list<string>", "The candidates.", []) for f in texts},
            **{f"text:{f}": ("list<string>", "The chunks.", []) for f in spec.chunks},
            **{f"spans:{f}": ("list<list<int64>>", "The clips.", []) for f in spec.clips},
            **{f"image:{f}": ("struct", "Location, size and digest.", []) for f in images},
        }
    if stage is preprocess:
        return {
            **{f: ("utf-8", "Each candidate.", [(manifest, f"text:{f}")]) for f in texts},
            **{
                f: ("arrays", "Size, format and cached pixels.", [(manifest, f"image:{f}")])
                for f in images
            },
        }
    if isinstance(stage, GenerateStage):
        field, own = stage.field, stage.field.fallback_for
        origins: list[tuple[Stage, str]] = [
            (preprocess, f) for f in (field.origin.file_field, own) if f
        ]
        origins += [(manifest, "row")] * bool(field.origin.quoted)
        return {field.name: ("utf-8", "The generated text.", origins)}
    if isinstance(stage, EmbedStage):
        about = stage.options.dtype, ", ".join(stage.options.array_names)
        if stage.columns[0] in spec.precomputed:
            return {f: (*about, [(manifest, "row")]) for _, f in stage.columns}
        chunks: dict[str, tuple[Stage, str]] = {f: (manifest, f"text:{f}") for f in spec.chunks}
        chunks |= {f: (manifest, f"spans:{f}") for f in spec.clips}
        return {
            f: (*about, [chunks.get(f, (graph.captioners.get(f, preprocess), f))])
            for _, f in stage.columns
        }
    if stage is not graph.selection:
        return {}
    columns: dict[str, _Column] = {
        "key": ("string", "Unique in the dataset.", [(manifest, "key")]),
        "status": ("string", "kept, filtered or failed.", []),
        "reason": ("string", "Why it was not kept.", []),
    }
    for entry in graph.selection.filters:
        read = (reference.target.column for reference in entry.references())
        parents: list[tuple[Stage, str]] = [(graph.encoders[name], field) for name, field in read]
        columns[entry.label] = "list<float64>", "A score for each candidate.", parents
    return columns
