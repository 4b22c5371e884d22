"""Formats the results of `run` and `plan`, as JSON objects and as lines of text."""

import shlex
from collections.abc import Sequence
from typing import Any

from embedding_assets.cli.progress import RunProgress
from embedding_assets.cli.terminal import aligned, changes_text, counted, shown, size
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.plan import Plan
from embedding_assets.execution.summary import Summary, summarise
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.export import ExportStage
from embedding_assets.versions.diff import KINDS

_STATUSES = ("kept", "filtered", "failed")
_ACTIVITIES = {
    "load": "loading",
    "read": "read",
    "decode": "decode",
    "model": "model",
    "starved": "model idle",
    "write": "write",
}


def run_object(pipeline: Pipeline, run: RunProgress) -> dict[str, Any]:
    summary = run.summary
    downloads = {"requested": run.written["downloaded_images"], "to_retry": summary.to_retry}
    return {
        **summary.tally.counts(),
        "shards": summary.shards,
        "version": summary.version and summary.version.number,
        **(summary.changes() or dict.fromkeys(KINDS)),
        "columns": {
            str(name): {"computed": run.computed[name], "reused": run.reused(name)}
            for name in pipeline.spec.stored_columns
        },
        **({"downloads": downloads} if pipeline.spec.download else {}),
        "reasons": {code: reason.count for code, reason in summary.tally.reasons.items()},
        "seconds": {
            stage: {activity: round(seconds, 3) for activity, seconds in spent.items()}
            for stage, spent in run.seconds.items()
        },
        "model": _model_object(run),
    }


def _model_object(run: RunProgress) -> dict[str, Any] | None:
    if (share := run.model_time.share()) is None:
        return None
    return {
        "busy_share": round(share.busy_share, 3),
        "busy_seconds": round(share.busy_seconds, 3),
        "run_seconds": round(share.run_seconds, 3),
        "waited_for": {cause: round(seconds, 3) for cause, seconds in share.waited_for.items()},
    }


def run_lines(pipeline: Pipeline, run: RunProgress, *, timings: bool = False) -> list[str]:
    """Return the closing summary: the outcome, the exports, the work done, and any problems."""
    summary, spec = run.summary, pipeline.spec
    outcomes = ", ".join(f"{summary.tally.counts()[status]:,} {status}" for status in _STATUSES)
    where = f"{counted(summary.tally.samples, 'sample')} in {counted(summary.shards, 'shard')}"
    rows = []
    for name, export in spec.exports.items():
        written = counted(run.written[name], "file") + " changed"
        if export.kind == "lance":
            written = counted(run.written[name], "row") + " added or deleted"
        rows.append([name, f"{written} in {shown(pipeline.folder_of(export))}"])
    if spec.download:
        requested = counted(run.written["downloaded_images"], "URL")
        rows.append(["downloaded_images", f"{requested} requested"])
    for column in spec.stored_columns:
        work = f"{run.computed[column]:,} computed, {run.reused(column):,} reused"
        if column.field in spec.span_fields and run.computed_items[column]:
            part = "new chunk" if column.field in spec.chunks else "new clip"
            work += f" ({counted(run.computed_items[column], part)})"
        rows.append([str(column), work])
    if summary.pending and len(summary.pending) == summary.shards:
        where, outcomes = counted(summary.shards, "shard"), "not yet filtered or exported"
    lines = [f"{spec.name}: {where}: {outcomes}.", *aligned(rows)]
    if (version := summary.version) is not None:
        changes = changes_text(version.changes) if summary.is_new_version else "as before"
        lines.append(f"Version {version.number}: {changes}.")
    lines += _reasons(pipeline, summary) + _remarks(pipeline, summary)
    share = run.model_time.share()
    return lines + _times(run) if timings or (share and share.was_starved) else lines


def _reasons(pipeline: Pipeline, summary: Summary) -> list[str]:
    if not summary.tally.reasons:
        return []
    rows = []
    for code, found in sorted(
        summary.tally.reasons.items(), key=lambda e: (e[1].status, -e[1].count)
    ):
        detail = " ".join(found.reason.partition(":")[2].split())[:200]
        example = f"such as {found.key!r}" + (f": {detail}" if detail else "")
        rows.append([f"{found.count:,} {found.status}", code, example])
    table = f"embedding_assets.open_dataset({shown(pipeline.file)!r}).table()"
    return ["Not kept:", *aligned(rows), f"  To list them all: {table}.query(\"status != 'kept'\")"]


def _remarks(pipeline: Pipeline, summary: Summary) -> list[str]:
    lines = [
        f"{name}: {counted(count, 'text')} cut short by `max_new_tokens`."
        if name.encoder in pipeline.spec.generated_texts
        else f"{name}: {counted(count, 'text')} truncated to the encoder's `max_length`."
        for name, count in summary.truncated.items()
        if count
    ]
    lines += [
        f"{name}: {counted(count, 'item')} had to be encoded in tiles to fit the device. "
        "Such latents differ a little from those of the whole picture."
        for name, count in summary.tiled.items()
        if count
    ]
    if summary.rotated:
        lines.append(
            f"{counted(summary.rotated, 'image')} carried an EXIF rotation, which an encoder "
            "applies unless its transform has `exif: ignore`."
        )
    if summary.to_retry:
        lines.append(f"A later run tries {counted(summary.to_retry, 'failed download')} again.")
    if pipeline.spec.download and summary.tally.failed > summary.to_retry:
        lines.append("To try every failed download again, run with --retry-failed.")
    limit = pipeline.spec.limits.max_failed_share
    if summary.tally.failed > limit * summary.tally.samples:
        lines.append(f"warning: over {limit:.0%} of the samples failed (limits.max_failed_share).")
    if summary.pending:
        why = "A filter needs every shard. " if pipeline.spec.dataset_filters else ""
        lines.append(
            f"The samples of {counted(len(summary.pending), 'shard')} are not counted yet. {why}"
            f"To finish: embedding-assets run {shlex.quote(shown(pipeline.file))}"
        )
    return lines


def _times(run: RunProgress) -> list[str]:
    rows = [
        [
            stage,
            f"{spent['total']:.1f} s",
            ", ".join(
                f"{word} {spent[name]:.1f}" for name, word in _ACTIVITIES.items() if name in spent
            ),
        ]
        for stage, spent in run.seconds.items()
        if spent["total"] >= 0.5 or "model" in spent
    ]
    title = "Time (stages overlap, and activities are summed over threads):"
    lines = [title, *aligned(rows)] if rows else []
    return [*lines, str(share)] if (share := run.model_time.share()) else lines


def plan_object(graph: Graph, plan: Plan) -> dict[str, Any]:
    """Return the object that `plan --json` prints.

    The kept, filtered and failed counts are None unless every shard's selection is up to date.
    """
    summary = summarise(graph, plan.shards, plan.freshness)
    return {
        "samples": plan.samples,
        **{
            status: None if summary.pending else summary.tally.counts()[status]
            for status in _STATUSES
        },
        "shards": len(plan.shards),
        "stale_shards": plan.stale,
        **({"downloads": {"requested": plan.to_download}} if graph.downloads else {}),
        "columns": {
            str(name): {"computed": c.computed, "reused": c.reused, "why": c.why, "bytes": c.bytes}
            for name, c in plan.columns.items()
        },
        **({"excluded_images": plan.excluded_images} if plan.excluded_images else {}),
        "store_bytes": plan.store_bytes,
        "export_columns": {stage.name: _columns_of(stage, plan) for stage in graph.exports},
        "export_bytes": {stage.name: plan.export_bytes[stage.name] for stage in graph.exports},
    }


def _columns_of(stage: ExportStage, plan: Plan) -> Sequence[str]:
    return stage.export.written_columns(plan.source_columns, stage.source)


def plan_lines(graph: Graph, plan: Plan) -> list[str]:
    where = f"{counted(plan.samples, 'sample')} in {counted(len(plan.shards), 'shard')}"
    fetched = f"{counted(plan.to_download, 'URL')} to request"
    rows = [[graph.downloads.name, fetched, ""]] if graph.downloads else []
    for name, column in plan.columns.items():
        why = column.why
        if column.computed and graph.spec.stored_columns[name].only == "kept":
            why += "; fewer if the filters drop some"
        rows.append([str(name), f"{column.computed:,} to compute, {column.reused:,} to reuse", why])
    for label, count in plan.excluded_images.items():
        rows.append([label, f"{counted(count, 'excluded image')} to encode", ""])
    for stage in graph.exports:
        partitions = graph.partitions(stage) if stage.spans_shards else plan.shards
        behind = any(plan.freshness.version(stage, partition) is None for partition in partitions)
        most = plan.export_bytes[stage.name]
        written = f", up to {size(most)}" if most else ""
        columns = ", ".join(_columns_of(stage, plan))
        holds = f"holds the source columns {columns}" if columns else ""
        rows.append([stage.name, f"to update{written}" if behind else "up to date", holds])
    lines = [f"{graph.spec.name}: {where}, {len(plan.stale):,} stale.", *aligned(rows)]
    if plan.store_bytes:
        lines.append(f"The store would grow by about {size(plan.store_bytes)}.")
    return lines
