"""What the UI shows of each asset and each materialised shard."""

from typing import Any

import dagster as dg

from embedding_assets.execution.graph import Graph
from embedding_assets.execution.model_time import ModelTime
from embedding_assets.execution.observer import Outcome
from embedding_assets.orchestration import previews
from embedding_assets.orchestration.provenance import key_of
from embedding_assets.stages.base import Stage
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.stages.generate import GenerateStage
from embedding_assets.stages.select import SelectStage


def shard_metadata(graph: Graph, stage: Stage, outcome: Outcome) -> dict[str, Any]:
    """Counts are numbers, so that Dagster plots them over the shards."""
    stats, facts = outcome.stats, dict(outcome.metadata)
    done = stats.done if stats else 0
    metadata: dict[str, Any] = {}
    if isinstance(stage, EmbedStage):
        done = sum(rows.computed for rows in stats.rows.values()) if stats else 0
        metadata = {"rows computed": done, "rows reused": facts.pop("samples") - done}
    elif isinstance(stage, ExportStage):
        metadata = {"files written or removed": done}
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
    for name, value in facts.items():
        metadata[name] = dg.MetadataValue.path(value) if name == "path" else value
    if isinstance(stage, SelectStage):
        found = previews.of_selection(graph, outcome.partition, thumbnails=not outcome.worker)
        metadata |= {name: dg.MetadataValue.md(text) for name, text in found.items()}
    return metadata


def model_metadata(time: ModelTime) -> dict[str, Any]:
    """Of the whole run, up to now."""
    if (share := time.share()) is None:
        return {}
    waits = {
        f"run: seconds waited for {cause}": round(s, 2) for cause, s in share.waited_for.items()
    }
    return {"run: model busy share": round(share.busy_share, 3), **waits}


def asset_metadata(graph: Graph, stage: Stage) -> dict[str, Any]:
    """The asset's columns, and the upstream columns that each comes from."""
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
"""A type, a description, and where it comes from."""


def _columns(graph: Graph, stage: Stage) -> dict[str, _Column]:
    spec = graph.spec
    texts, images = spec.source.text_columns, spec.source.image_fields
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
        origins: list[tuple[Stage, str]] = [(preprocess, f) for f in (field.origin.name, own) if f]
        origins += [(manifest, "row")] * bool(field.origin.quoted)
        return {field.name: ("utf-8", "The generated text.", origins)}
    if isinstance(stage, EmbedStage):
        about = stage.options.dtype, ", ".join(stage.options.array_names)
        return {f: (*about, [(graph.captioners.get(f, preprocess), f)]) for _, f in stage.columns}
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
