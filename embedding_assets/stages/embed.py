"""The stage of one text, image or video encoder, which runs on each of its fields."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from embedding_assets.core.corrections import Correction
from embedding_assets.core.digests import digest_of, digest_text, unsorted_orders
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import ImageRef, item_name
from embedding_assets.core.threads import POLL_SECONDS
from embedding_assets.filters.base import Gate
from embedding_assets.images.preparation import Preparation
from embedding_assets.images.transform import resize_info
from embedding_assets.legacy.encoders import corrections_of
from embedding_assets.legacy.images import corrections_of_media
from embedding_assets.pipeline.spec import Spec
from embedding_assets.serving.models import Models
from embedding_assets.stages.agreement import ValueCheck
from embedding_assets.stages.base import BuildStats, Stage, Table
from embedding_assets.stages.encoding import Inputs, Sink, encode_into, while_waiting
from embedding_assets.stages.feed import MediaFeed
from embedding_assets.stages.gates import apply_gates, gated_fields
from embedding_assets.stages.shard import Shard
from embedding_assets.stages.video_feed import VideoFeed, VideoItem
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column, ColumnReader, Item, is_encoder_error
from embedding_assets.store.decisions import Decision
from embedding_assets.store.erasure import Erased
from embedding_assets.store.fields import Field, ImageField, ItemRequest, PromptedImage
from embedding_assets.store.reader import DatasetReader, ShardReader
from embedding_assets.store.reuse import Reuse
from embedding_assets.store.reuse_index import ReuseIndex
from embedding_assets.video import open_video
from embedding_assets.video.base import Timeline, Video

_EMPTY_TEXT = digest_text("")


class Role(NamedTuple):
    """Describes a model's stage: its asset's name, its stored columns and the gates that it
    obeys."""

    asset: str
    description: str
    columns: list[ColumnName]
    gates: list[Gate]
    reads_rows: bool = False


class EmbedStage(Stage):
    """Runs one encoder on a shard, and writes a stored column for each of the encoder's fields.

    Only the items that the store does not hold are computed.
    """

    uses_model = True
    formats: tuple[str, ...] = ("pytorch", "hdf5")

    def __init__(
        self,
        encoder: str,
        spec: Spec,
        dataset: DatasetReader,
        models: Models,
        pixel_cache: Callable[[str, Preparation], Column | None],
        index: ReuseIndex,
        erased: Erased,
    ) -> None:
        self._index, self._erased = index, erased
        self.encoder, self.options = encoder, spec.models[encoder]
        role = self._role(spec)
        self.columns, self._gates, self.description = role.columns, role.gates, role.description
        self._text_fields = spec.field_names("text")
        self._models, self._pixel_cache = models, pixel_cache
        self.agreement = ValueCheck(models, encoder)
        self.is_late = self.options.only == "kept"
        fields = [name.field for name in self.columns]
        reads_rows = role.reads_rows or any(gate.reads_the_row for gate in spec.gates)
        reads_rows |= bool(spec.span_fields)  # Only the manifest holds them.
        super().__init__(
            role.asset,
            dataset,
            [Table.PREPROCESSED, *[Table.FILTERED] * self.is_late, *[Table.MANIFEST] * reads_rows],
            self.columns,
            [*fields, *gated_fields(role.gates, dataset.fields.values())],
        )

    @property
    def decodes_media(self) -> bool:
        return self.options.modality != "text"

    def _role(self, spec: Spec) -> Role:
        columns = [name for name in spec.columns if name.encoder == self.encoder]
        each = "candidate text" if self.options.modality == "text" else self.options.modality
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
        order = unsorted_orders(self._text_fields) if gates else []
        lists = self._models.spec.gate_lists() if gates else []
        return digest_of(self.options.skips_empty_text, gates, upstream_versions, *order, *lists)

    @cached_property
    def _corrections(self) -> list[Correction]:
        own = corrections_of(self.options, self._models.checkpoint(self.encoder))
        return [*own, *corrections_of_media(self.dataset.fields[self.columns[0].field].modality)]

    def column(self, name: ColumnName) -> Column:
        fingerprint = self._models.fingerprint(self.encoder)
        # Generated texts differ from device to device, and do not form one space as vectors do.
        checks = self.agreement.corrections(name) if name in self._models.spec.columns else []
        corrections = [*self._corrections, *checks]
        return Column(self.store.embeddings(name), fingerprint, corrections, self._erased)

    def forget_errors(self, shard: str) -> None:
        """Make the items of a shard that failed as `encoder_error` due again."""
        for column in map(self.column, self.columns):
            path = column.receipt(shard)
            with (
                self.store.lock(shard),
                closing(ColumnReader(column, path, missing_ok=True)) as reader,
            ):
                before, facts = reader.all_items(), reader.header.facts
                items = [Item(*i[:3], "skipped") if is_encoder_error(i) else i for i in before]
                if items != before:
                    rest = facts.segments, facts.corrections, facts.erased
                    column.write_receipt(self.store, shard, items, "", *rest, keep_earlier=True)

    @property
    def reuse(self) -> Reuse:
        return Reuse(self.store, self._index, self._models.fingerprint(self.encoder))

    def version(self, partition: str, inputs: str) -> str | None:
        versions = {n.field: self.column(n).version(partition, inputs) for n in self.columns}
        return digest_of(versions) if all(versions.values()) else None

    def admitted(self, shard: ShardReader) -> Mapping[str, Decision] | None:
        """Return the gates' decisions, made before any encoder runs, or None if there are no
        gates."""
        if not self._gates:
            return None
        decisions = {key: Decision.of(sample) for key, sample in shard.samples.items()}
        passes = self._models.spec.is_exempt_from_gates
        apply_gates(self._gates, shard, {k: d for k, d in decisions.items() if not passes(k)})
        return decisions

    def _decisions(self, shard: ShardReader) -> Mapping[str, Decision] | None:
        return shard.filtered if self.is_late else self.admitted(shard)

    def _field(self, shard: ShardReader, name: ColumnName) -> Field:
        return shard.fields[name.field]

    def _requests(
        self, shard: ShardReader, field: Field, decisions: Mapping[str, Decision] | None
    ) -> Iterator[ItemRequest]:
        unusable = {_EMPTY_TEXT} if self.options.skips_empty_text else set()
        if field.is_media:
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

    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        self.agreement.warn = stats.warn
        with shard.open(self.dataset) as reader:
            decisions = self._decisions(reader)
            for name in self.columns:
                update = self.update(reader, name, decisions)
                with self.reuse.claim(update) as claim, update:
                    with update.kept_if_interrupted():
                        fill = partial(self._fill, shard, reader, name, update, stats)
                        fill(claim.own)
                        if claim.rivals:  # Those shards are computing the rest, to be copied.
                            while not self._index.wait_for(claim.rivals, POLL_SECONDS):
                                while_waiting(update, stats)
                            fill(list(update.missing))
                    with stats.clock.timing("write"):
                        update.commit(inputs)
                    self.reuse.add(update)
                self.column(name).make_current(self.store)
                stats.rows[name] = update.rows()

    def _fill(
        self,
        shard: Shard,
        reader: ShardReader,
        name: ColumnName,
        update: ColumnUpdate,
        stats: BuildStats,
        digests: list[str],
    ) -> None:
        """Copy the missing items that are stored elsewhere, and compute the rest of `digests`."""
        with stats.clock.timing("read"):
            self.reuse.supply(update, partial(while_waiting, update, stats))
        if not (requests := [update.missing[digest] for digest in digests if update.lacks(digest)]):
            return
        decodes_jpeg, sink = self._load(update, stats), cast(Sink, update)
        if not (field := self._field(reader, name)).is_media:
            inputs = ((item, reader.value(item.key, field, item.number)) for item in requests)
        elif (sampling := self._models.sampling(name)) is None:
            feed = self._media_feed(shard, reader, name, update, stats, decodes_jpeg)
            inputs = feed.inputs(requests)
        else:
            update.info.update(resize_info(sampling.prepare), fps=sampling.frames.fps)
            later = list(self._later_videos(shard, name, stats))
            sink = videos = VideoFeed(update, sampling, shard.pixels, stats.clock, later)
            inputs = videos.inputs(self._video_items(reader, name, requests), shard.threads)
        if isinstance(field, PromptedImage):
            inputs = _with_prompts(inputs, field, reader)
        self._encode(sink, inputs, len(requests), shard, stats)

    def _load(self, update: ColumnUpdate, stats: BuildStats) -> bool:
        """Wait until the model is loaded. Return whether its device decodes JPEGs."""
        with stats.clock.timing("load"):
            loaded = self._models.load(self.encoder, stats.check)
        self.agreement.check_probe(loaded)
        update.info.update({"epoch": self.agreement.epoch} if self.agreement.epoch else {})
        return loaded.decodes_jpeg

    def _encode(
        self, sink: Sink, inputs: Inputs, count: int, shard: Shard, stats: BuildStats
    ) -> None:
        encode_into(sink, self._models, self.encoder, inputs, count, shard, stats)

    def _later_stages(self, stats: BuildStats) -> list["EmbedStage"]:
        """Return the upcoming encoders whose needs are known before this one has run."""
        stages = (stage for stage in stats.upcoming if isinstance(stage, EmbedStage))
        return [s for s in stages if s.is_late == self.is_late and s.decodes_media]

    def _video_items(
        self, reader: ShardReader, name: ColumnName, requests: Iterable[ItemRequest]
    ) -> list[VideoItem]:
        field, sampling, items = self._field(reader, name), self._models.sampling(name), []
        assert isinstance(field, ImageField)
        assert sampling is not None

        def opened(request: ItemRequest, ref: ImageRef) -> Video:
            file = (
                field.file_field
                if field.file_field != field.name
                else item_name(field.name, request.number)
            )
            timeline = Timeline.of_header(reader.header_arrays(request.key, file))
            return open_video(reader.content_of(ref), self._models.spec.limits, timeline)

        for request in requests:
            ref, span = field.locate(reader.samples[request.key], request.number)
            about = request, span, ref.digest, partial(opened, request, ref)
            items.append(VideoItem(str(name), sampling, *about))
        return items

    def _later_videos(
        self, shard: Shard, own: ColumnName, stats: BuildStats
    ) -> Iterator[VideoItem]:
        """Yield the items that the columns after this one will need of the shard's videos."""
        rest = [(self, name) for name in self.columns[self.columns.index(own) + 1 :]]
        others = [(stage, name) for stage in self._later_stages(stats) for name in stage.columns]
        for stage, name in (*rest, *others):
            if self._models.sampling(name):
                with shard.open(stage.dataset) as reader:
                    missing = stage.update(reader, name, stage._decisions(reader)).missing
                    yield from stage._video_items(reader, name, missing.values())

    def _media_feed(
        self,
        shard: Shard,
        reader: ShardReader,
        name: ColumnName,
        update: ColumnUpdate,
        stats: BuildStats,
        decodes_jpeg: bool,
    ) -> MediaFeed:
        preparation = self._preparation(name)
        cached = self._pixel_cache(name.field, preparation)
        gpu_decodes = decodes_jpeg and not cached and bool(resize_info(preparation))
        update.info.update(resize_info(preparation))
        later = [
            needs
            for stage in (() if cached else self._later_stages(stats))
            for needs in stage._pixels_needed(shard, name.field)
        ]
        field, cache = self._field(reader, name), reader.reader(cached) if cached else None
        limits = self._models.spec.limits
        return MediaFeed(
            shard, reader, field, preparation, cache, limits, stats.clock, gpu_decodes, later
        )

    def _preparation(self, name: ColumnName) -> Preparation:
        preparation = self._models.preparation(name)
        assert preparation is not None
        return preparation

    def _pixels_needed(
        self, shard: Shard, field: str
    ) -> Iterator[tuple[Preparation, Collection[str]]]:
        """Yield this encoder's preparation for a field, with the digests of the images it lacks."""
        for name in (name for name in self.columns if name.field == field):
            if (preparation := self._preparation(name)).nbytes:
                with shard.open(self.dataset) as reader:
                    yield preparation, self.update(reader, name, self._decisions(reader)).missing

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


def _with_prompts(inputs: Inputs, field: PromptedImage, reader: ShardReader) -> Inputs:
    with closing(inputs):
        for request, shown in inputs:
            prompt = field.prompt_for(reader.samples[request.key])
            yield request, shown if isinstance(shown, str) else (shown, prompt)
