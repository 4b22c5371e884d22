"""selection: every sample ends kept, filtered or failed, with a reason."""

from collections import Counter
from contextlib import closing
from typing import Any

from embedding_assets.digests import digest_of
from embedding_assets.errors import reason_code
from embedding_assets.sample import Sample
from embedding_assets.stages.base import Stage, Work, header_of, version_of
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.store.decisions import Decision, decisions_table
from embedding_assets.store.tables import Header
from embedding_assets.store.view import HEADERS, ShardView

_CODE_VERSION = 1


class SelectStage(Stage):
    formats = ("parquet",)
    description = (
        "One row for each sample of the shard: kept, filtered or failed, with the reason, its "
        "scores and the captions that survive. It reads stored arrays and loads no model."
    )

    def settings(self) -> object:
        return _CODE_VERSION, [entry.settings() for entry in self.spec.filters]

    def version(self, unit: str, inputs: str) -> str | None:
        return version_of(self.store.selection(unit), inputs)

    def build(self, unit: str, inputs: str, work: Work) -> None:
        encoders = [stage for stage in self.upstream if isinstance(stage, EmbedStage)]
        needed = {field for stage in encoders if stage.skips_empty_text for field in stage.fields}
        with closing(self.workspace.view()) as dataset, work.clock.timing("read"):
            view = dataset.shard(unit)
            failures = self._failures(view)
            decisions = [_decide(s, failures.get(s.key), needed) for s in view.samples.values()]
            usable = sum(decision.status == "kept" for decision in decisions)
            for entry in self.spec.filters:
                for decision in decisions:
                    if decision.status == "kept":
                        entry.judge(view, decision)
        work.done = len(decisions)
        reasons: dict[str, dict[str, Any]] = {}
        for decision in decisions:
            if decision.reason:
                first = {"status": decision.status, "key": decision.key, "reason": decision.reason}
                reasons.setdefault(reason_code(decision.reason), first | {"count": 0})["count"] += 1
        statuses = Counter(decision.status for decision in decisions)
        facts = {
            "samples": len(decisions),
            **{status: statuses[status] for status in ("kept", "filtered", "failed")},
            "usable": usable,
            "reasons": reasons,
            "manifest": header_of(self.store.manifest(unit)).version,
        }
        header = Header(inputs, digest_of(decisions), facts)
        with work.clock.timing("write"):
            self.store.write_table(self.store.selection(unit), decisions_table(decisions), header)

    def _failures(self, view: ShardView) -> dict[str, str]:
        """For each sample that failed in a column, the earliest reason."""
        readers = [
            *(
                view.reader(f"{HEADERS}/{f}", preprocessed=True)
                for f in self.spec.source.image_fields
            ),
            *(view.reader(column) for column in self.spec.columns),
        ]
        failures: dict[str, str] = {}
        for reader in readers:
            for key, items in reader.by_key.items():
                for item in items:
                    if item.state == "failed":
                        failures.setdefault(key, item.note)
        return failures

    def facts(self, unit: str) -> dict[str, Any]:
        path = self.store.selection(unit)
        stored = header_of(path).facts
        counts = {name: stored[name] for name in ("samples", "kept", "filtered", "failed")}
        by_reason = {f"{r['status']}: {code}": r["count"] for code, r in stored["reasons"].items()}
        return {**counts, **by_reason, "bytes": path.stat().st_size, "path": path}


def _decide(sample: Sample, failure: str | None, needed_texts: set[str]) -> Decision:
    captions = {field: list(range(len(texts))) for field, texts in sample.texts.items()}
    decision = Decision(sample.key, captions, sample.status, sample.reason)
    for reason in (*(ref.problem for ref in sample.images.values()), failure):
        if reason:
            decision.reject("failed", reason)
    if any(not sample.texts[field] for field in needed_texts):
        decision.reject("filtered", "no_text")
    return decision
