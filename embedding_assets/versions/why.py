"""Gathers everything that a version knows about one sample, for the `why` command."""

import difflib
from contextlib import closing
from itertools import islice
from typing import Any

import pyarrow as pa

from embedding_assets.core.errors import PipelineError, reason_code
from embedding_assets.filters.base import Filter
from embedding_assets.store.decisions import Decision
from embedding_assets.store.downloads import downloads_if_any
from embedding_assets.store.order import keys_in_order, shards_of
from embedding_assets.store.reader import ShardReader
from embedding_assets.versions.history import History, Version
from embedding_assets.versions.replay import Replay
from embedding_assets.versions.snapshot import Snapshot

_KEYS_COMPARED = 20_000


def explain(history: History, key: str, name: str | None = None) -> dict[str, Any]:
    """Return a sample's status, source row, scores, arrays and exported files.

    They come from the named version, or the latest. If the key had gone by then, they come from the
    last version that had it.
    """
    start = history.find(name)
    version: Version | None = start
    gone_since, seen, hint = None, set(), ""
    while version is not None:
        if version.order not in seen:
            seen.add(version.order)
            snapshot = Snapshot(history.store, version)
            for shard in shards_of(snapshot, pa.array([key], pa.string())):
                return _found(Replay(history, version), shard, key, gone_since)
            keys = (k for page, _ in keys_in_order(snapshot) for k in page[:_KEYS_COMPARED])
            near = difflib.get_close_matches(key, list(map(str, islice(keys, _KEYS_COMPARED))), 1)
            hint = hint or "".join(f" Did you mean {other!r}?" for other in near)
        gone_since, version = version.number, history.before(version)
    is_whole = len(numbers := history.numbers()) == numbers[0]
    ended = "" if is_whole else " One that has gone may have been in a version that `gc` ended."
    raise PipelineError(
        f"No sample has the key {key!r}, in version {start.number} or before it.{hint} A sample "
        f"that is new needs a run first.{ended}"
    )


def _found(replay: Replay, name: str, key: str, gone_since: int | None) -> dict[str, Any]:
    pipeline = replay.pipeline
    spec, images = pipeline.spec, pipeline.images()
    with closing(images), replay.reader(images.read, key.__eq__, [name]) as dataset:
        shard = dataset.shard(name)
        sample, decision = shard.samples[key], shard.decisions[key]
        downloads = downloads_if_any(replay.store, name).values() if spec.download else ()
        redirects = {item.url: item.redirect for item in downloads if item.redirect}
        made_by = {
            name: {"model": spec.models[name].model, "prompt": field.origin.prompt_for(sample)}
            for name, field in spec.generated_fields.items()
            if not field.own_texts(sample)
        }
        exports = {
            export: [
                str(pipeline.folder_of(options) / output.path)
                for _, outputs in replay.outputs(export, dataset, pipeline.folder_of(options))
                for output in outputs
                if output.samples
            ]
            for export, options in spec.exports.items()
            if decision.status == "kept"
        }
        return {
            "key": key,
            "version": replay.store.version.number,
            "gone_since": gone_since,
            "shard": name,
            "status": decision.status,
            "reason": decision.reason,
            "split": spec.splits.of_sample(sample, decision.scores) or None
            if spec.splits
            else None,
            "row": sample.row,
            "texts": {
                field: [
                    {"text": text, "kept": decision.keeps(field, number)} | made_by.get(field, {})
                    for number, text in enumerate(texts)
                ]
                for field, texts in sample.texts.items()
            },
            "images": {
                field: {
                    "file": str(images.file_of(ref)),
                    "member": ref.member,
                    "digest": ref.digest,
                    **({"redirect": redirects[ref.address]} if ref.address in redirects else {}),
                }
                for field, ref in sample.images.items()
            },
            "filters": [_verdict(entry, decision) for entry in spec.filters_in_order],
            "arrays": _segments(replay, shard, key),
            "exports": exports,
        }


def _verdict(entry: Filter, decision: Decision) -> dict[str, Any]:
    scores = (s for name, s in decision.scores.items() if name.partition("/")[0] == entry.label)
    return {
        "name": entry.label,
        "scores": next(scores, []),
        "keeps": entry.rule,
        "dropped": decision.status == "filtered" and reason_code(decision.reason) == entry.label,
    }


def _segments(replay: Replay, shard: ShardReader, key: str) -> dict[str, list[str]]:
    readers = {str(name): shard.column(name) for name in replay.pipeline.spec.stored_columns}
    return {
        name: sorted({str(r.column.folder / i.segment) for i in r.items[key] if i.state == "done"})
        for name, r in readers.items()
    }
