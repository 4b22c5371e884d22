"""text_embeddings/<name> and image_embeddings/<name>: one encoder, on each of its fields."""

import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import Any, NamedTuple

from embedding_assets.core.corrections import Correction
from embedding_assets.core.digests import digest_of, digest_text, unsorted
from embedding_assets.core.errors import SampleError
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Arrays
from embedding_assets.filters.base import Gate
from embedding_assets.filters.where import Where
from embedding_assets.images.corrections import IMAGE_CORRECTIONS
from embedding_assets.images.preparation import Preparation
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages import feed
from embedding_assets.stages.base import BuildStats, Stage, Table
from embedding_assets.stages.gates import apply_gates, gated_fields
from embedding_assets.stages.models import Models
from embedding_assets.stages.pixels import Pixels
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column
from embedding_assets.store.decisions import Decision
from embedding_assets.store.erasure import Erased
from embedding_assets.store.fields import Field, ItemRequest
from embedding_assets.store.reader import DatasetReader, ShardReader
from embedding_assets.store.reuse import Claim, Reuse

_EMPTY_TEXT = digest_text("")
_WAIT_SECONDS = 0.2


class Role(NamedTuple):
    """A model's place in the graph."""

    asset: str
    description: str
    columns: list[ColumnName]
    gates: list[Gate]
    reads_rows: bool = False


class EmbedStage(Stage):
    uses_model, builds_apart = True, False
    formats = ("pytorch", "hdf5")

    def __init__(
        self,
        encoder: str,
        spec: Spec,
        dataset: DatasetReader,
        models: Models,
        pixels: Pixels,
        pixel_cache: Callable[[str, Preparation], Column | None],
        reuse_of: Callable[[str], Reuse],
        erased: Erased,
    ) -> None:
        self._reuse_of, self._claiming, self._erased = reuse_of, threading.Lock(), erased
        self.encoder, self.options = encoder, spec.models[encoder]
        role = self._role(spec)
        self.columns, self._gates, self.description = role.columns, role.gates, role.description
        self._text_fields = spec.field_names("text")
        self._models, self._pixels, self._pixel_cache = models, pixels, pixel_cache
        self.is_late = self.options.only == "kept"
        fields = [name.field for name in self.columns]
        reads_rows = role.reads_rows or any(isinstance(gate, Where) for gate in spec.gates)
        super().__init__(
            role.asset,
            dataset,
            [Table.PREPROCESSED, *[Table.FILTERED] * self.is_late, *[Table.MANIFEST] * reads_rows],
            self.columns,
            [*fields, *gated_fields(role.gates, dataset.fields.values())],
        )

    def _role(self, spec: Spec) -> Role:
        columns = [name for name in spec.columns if name.encoder == self.encoder]
        each = "candidate text" if self.options.modality == "text" else "image"
        return Role(
            f"{self.options.modality}_embeddings/{self.encoder}",
            f"`{self.options.model}` on {', '.join(f'`{name.field}`' for name in columns)}. One "
            f"item for each {each}, holding {', '.join(self.options.array_names)}. Only items "
            "whose input changed are computed.",
            columns,
            spec.gates,
        )

    def settings(self) -> object:
        return self.options.settings()

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        gates = [gate.fingerprint() for gate in self._gates]
        # A gate that names no field reads the first.
        order = unsorted(self._text_fields) if gates else []
        return digest_of(self.options.skips_empty_text, gates, upstream_versions, *order)

    @cached_property
    def _corrections(self) -> list[Correction]:
        own = self.options.corrections(self._models.checkpoint(self.encoder))
        return [*own, *IMAGE_CORRECTIONS] if self.options.modality == "image" else own

    def column(self, name: ColumnName) -> Column:
        fingerprint = self._models.fingerprint(self.encoder)
        return Column(self.store.embeddings(name), fingerprint, self._corrections, self._erased)

    @property
    def reuse(self) -> Reuse:
        return self._reuse_of(self._models.fingerprint(self.encoder))

    def version(self, partition: str, inputs: str) -> str | None:
        versions = {n.field: self.column(n).version(partition, inputs) for n in self.columns}
        return digest_of(versions) if all(versions.values()) else None

    def admitted(self, shard: ShardReader) -> Mapping[str, Decision] | None:
        """The decisions that are made before any encoder runs. None if there are no gates."""
        if not self._gates:
            return None
        decisions = {key: Decision.of(sample) for key, sample in shard.samples.items()}
        apply_gates(self._gates, shard, decisions)
        return decisions

    def _decisions(self, shard: ShardReader) -> Mapping[str, Decision] | None:
        return shard.filtered if self.is_late else self.admitted(shard)

    def _field(self, shard: ShardReader, name: ColumnName) -> Field:
        return shard.fields[name.field]

    def _requests(
        self, shard: ShardReader, field: Field, decisions: Mapping[str, Decision] | None
    ) -> Iterator[ItemRequest]:
        unusable = {_EMPTY_TEXT} if self.options.skips_empty_text else set()
        if field.modality == "image":
            unusable = shard.undecodable(field.name)
        for request in field.requests(shard.samples.values()):
            wanted = not decisions or decisions[request.key].keeps(field.name, request.number)
            usable = request.digest not in unusable
            yield request if wanted and usable else request._replace(skip=True)

    def update(
        self, shard: ShardReader, name: ColumnName, decisions: Mapping[str, Decision] | None
    ) -> ColumnUpdate:
        field = self._field(shard, name)
        requests = self._requests(shard, field, decisions)
        read, erased = shard.inputs_of(field), self._erased.among(shard.samples.values())
        return ColumnUpdate(self.store, self.column(name), shard.name, requests, read, erased)

    def build(self, partition: str, inputs: str, stats: BuildStats) -> None:
        with self.dataset.open(partition) as shard, ExitStack() as claims:
            with self._claiming:  # So that what two shards share falls to the first.
                decisions = self._decisions(shard)
                updates = {name: self.update(shard, name, decisions) for name in self.columns}
                own = [claims.enter_context(self.reuse.claim(u.missing)) for u in updates.values()]
            for (name, update), claim in zip(updates.items(), own, strict=True):
                with update:
                    with update.kept_if_interrupted():
                        self._fill(shard, name, update, claim, stats)
                    with stats.clock.timing("write"):
                        update.commit(inputs)
                self.reuse.add(update)
                claim.ended.set()
                self.column(name).make_current(self.store)
                stats.rows[name] = update.rows()

    def _fill(
        self,
        shard: ShardReader,
        name: ColumnName,
        update: ColumnUpdate,
        claim: Claim,
        stats: BuildStats,
    ) -> None:
        """Copy what is stored, and compute the rest; but leave to a shard ahead what it claimed."""
        meanwhile = partial(_meanwhile, update, stats)

        def fill(digests: Container[str]) -> None:
            with stats.clock.timing("read"):
                self.reuse.supply(update, meanwhile)
            if requests := [
                r for d, r in update.missing.items() if d in digests and update.lacks(d)
            ]:
                self._compute(shard, name, update, requests, stats)

        if update.missing:
            fill(claim.own)
        for ended in claim.awaited:
            while not ended.wait(_WAIT_SECONDS):
                meanwhile()
        if claim.awaited:
            fill(update.missing)

    def _images(self, missing: feed.Feed, name: ColumnName, stats: BuildStats) -> feed.Inputs:
        preparation, needs = self._preparation(name), feed.LaterNeeds(stats.spool)
        if (cache := self._pixel_cache(name.field, preparation)) is None:
            for stage in stats.upcoming:
                if isinstance(stage, EmbedStage) and stage.is_late == self.is_late:
                    stage._tell_needs(missing.shard.name, name.field, needs)
        return missing.images(self._pixels, preparation, cache, needs)

    def _preparation(self, name: ColumnName) -> Preparation:
        preparation = self._pixels.preparation(name)
        assert preparation is not None
        return preparation

    def _tell_needs(self, partition: str, field: str, needs: feed.LaterNeeds) -> None:
        for name in (name for name in self.columns if name.field == field):
            if (preparation := self._preparation(name)).nbytes:
                with self.dataset.open(partition) as shard:
                    needs.add(preparation, self.update(shard, name, self._decisions(shard)).missing)

    def _compute(
        self,
        shard: ShardReader,
        name: ColumnName,
        update: ColumnUpdate,
        requests: list[ItemRequest],
        stats: BuildStats,
    ) -> None:
        models = self._models
        with stats.clock.timing("load"):
            inference = models.load(self.encoder, stats.check)
        if models.compute.device == "auto" and (idle := inference.model.device.other_gpus):
            stats.warn(
                f"{idle} other GPU(s) stay unused. `compute: {{engine: ray}}` uses them all."
            )
        update.info.update(inference.model.info)
        missing = feed.Feed(
            shard, self._field(shard, name), update, requests, inference, stats.clock
        )
        is_text = self.options.modality == "text"
        inputs = missing.texts() if is_text else self._images(missing, name, stats)

        def deliver(digest: str, result: Arrays | SampleError, remark: str) -> None:
            if isinstance(result, SampleError):
                update.fail(digest, str(result))
            else:
                update.add(digest, result, remark)

        def key_of(digest: str) -> str:
            return update.missing[digest].key

        hand_over = partial(models.thread.iterate, meanwhile=partial(_meanwhile, update, stats))
        done, batches = 0, inference.run(inputs, deliver, stats.clock, key_of, hand_over)
        with closing(batches):
            for size in batches:
                done += size
                update.checkpoint()
                stats.progress(done, len(requests))

    def metadata(self, partition: str) -> dict[str, Any]:
        counts: Counter[str] = Counter(bytes=0, samples=0)
        shown: dict[str, Any] = {}
        for column in self.columns:
            facts = self.column(column).facts(partition)
            counts.update(facts.remarks, samples=facts.samples, bytes=facts.bytes)
            for name in ("device", "precision", "resize", "decoder"):
                if found := {s.info[name] for s in facts.segments.values() if name in s.info}:
                    shown[name] = ", ".join(sorted(found))
        commit = self._models.checkpoint(self.encoder).identity
        path = self.store.embeddings(self.columns[0]).parent
        return {**counts, **shown, "model": self.options.model, "commit": commit, "path": path}


def _meanwhile(update: ColumnUpdate, stats: BuildStats) -> None:
    stats.check()
    update.checkpoint()
