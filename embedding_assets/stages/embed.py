"""text_embeddings/<name> and image_embeddings/<name>: one encoder, on each of its fields."""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.threads import in_order
from embedding_assets.core.digests import digest_of, digest_text
from embedding_assets.core.errors import SampleError
from embedding_assets.core.sample import Arrays, Sample
from embedding_assets.encoders.base import ImageEncoder
from embedding_assets.images.decode import Picture
from embedding_assets.pipeline.pipeline import Workspace
from embedding_assets.stages.base import BuildStats, Stage, header_of
from embedding_assets.stages.gates import apply_gates
from embedding_assets.stages.preprocess import (
    FieldColumns,
    PreprocessStage,
    requests_of,
    stored_bytes,
    without_failures,
)
from embedding_assets.store.columns import Column, ColumnReader, ColumnUpdate, ItemRequest
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import ImageHeader, ShardView
from embedding_assets.store.samples import read_samples

if TYPE_CHECKING:
    from embedding_assets.compute.inference import Model

_EMPTY_TEXT = digest_text("")
_TEXTS_SORTED_AT_ONCE = 2048

Inputs = Generator[tuple[str, Prepared], None, None]
"""What the model is fed: each input under its digest."""


class EmbedStage(Stage):
    uses_model = True
    formats = ("pytorch", "hdf5")

    def __init__(
        self, workspace: Workspace, encoder: str, preprocess: PreprocessStage, *after: Stage
    ) -> None:
        self.encoder, self.options = encoder, workspace.spec.encoders[encoder]
        self.fields = workspace.spec.fields_of(self.options)
        self._preprocess = preprocess
        name = f"{self.options.modality}_embeddings/{encoder}"
        super().__init__(workspace, name, [preprocess, *after])

    @property
    def description(self) -> str:
        each = "candidate text" if self.options.modality == "text" else "image"
        return (
            f"`{self.options.model}` on {', '.join(f'`{field}`' for field in self.fields)}. One "
            f"item for each {each}, holding {', '.join(self.options.array_names)}. Only items "
            "whose input changed are computed."
        )

    def settings(self) -> object:
        return self.options.settings()

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        gates = [gate.settings() for gate in self.spec.gates]
        return digest_of(self.options.skips_empty_text, gates, upstream_versions)

    def column(self, field: str) -> Column:
        fingerprint = self.options.fingerprint(self.workspace.checkpoint(self.encoder))
        return Column(self.store.embeddings / self.encoder / field, fingerprint)

    def version(self, partition: str, inputs: str) -> str | None:
        versions = {}
        for field in self.fields:
            column = self.column(field)
            if (header := column.fresh(partition, inputs)) is None or not column.is_current():
                return None
            versions[field] = header.version
        return digest_of(versions)

    def admitted(
        self, shard: str, samples: Sequence[Sample], *, planning: bool = False
    ) -> Mapping[str, Decision] | None:
        """The decisions that are made before any encoder runs. None if there are no gates."""
        if not self.spec.gates:
            return None
        judged = [(sample, Decision.of(sample)) for sample in samples]
        apply_gates(self.spec.gates, judged, shard, self._preprocess.headers(), planning=planning)
        return {sample.key: decision for sample, decision in judged}

    def judged(self, shard: str) -> Mapping[str, Decision]:
        return ShardView(self.store, shard, self.workspace.read_image).judged

    def update(
        self,
        shard: str,
        samples: Sequence[Sample],
        field: str,
        decisions: Mapping[str, Decision] | None,
    ) -> ColumnUpdate:
        requests = requests_of(samples, field)
        if decisions is not None:
            requests = (
                request
                if _survives(request, decisions[request.key], field)
                else request._replace(skip=True)
                for request in requests
            )
        if self.options.skips_empty_text:
            requests = (
                request._replace(skip=True) if request.digest == _EMPTY_TEXT else request
                for request in requests
            )
        elif self.options.modality == "image" and (headers := self._preprocess.headers()[field]):
            requests = without_failures(requests, ColumnUpdate(self.store, headers, shard, ()))
        return ColumnUpdate(self.store, self.column(field), shard, requests)

    def build(self, partition: str, inputs: str, work: BuildStats) -> None:
        samples, _ = read_samples(self.store.manifest(partition))
        layout = self._preprocess.full_layout()
        decisions = (
            self.judged(partition)
            if self.options.only == "kept"
            else self.admitted(partition, samples)
        )
        for field in self.fields:
            with self.update(partition, samples, field, decisions) as update:
                if update.missing:
                    self._compute(
                        _Feed(self, partition, layout[field], update, work), samples, field
                    )
                with work.clock.timing("write"):
                    update.commit(inputs)
            self.column(field).make_current(self.store)
            work.rows[f"{self.encoder}/{field}"] = update.rows()

    def _compute(self, feed: "_Feed", samples: Sequence[Sample], field: str) -> None:
        update, work = feed.update, feed.work
        with work.clock.timing("load"):
            inference = self.workspace.model(self.encoder)
        if self.workspace.compute.device == "auto" and (idle := inference.model.device.other_gpus):
            work.warn(f"{idle} other GPU(s) stay unused. `compute: {{engine: ray}}` uses them all.")
        update.info.update(inference.model.info)
        if isinstance(self.options, ImageEncoder):
            inputs = feed.images(inference.model, self.options, {s.key: s for s in samples}, field)
        else:
            inputs = feed.texts(inference.model)

        def deliver(digest: str, result: Arrays | SampleError, remark: str) -> None:
            if isinstance(result, SampleError):
                update.fail(digest, str(result))
            else:
                update.add(digest, result, remark)

        done = 0
        with closing(inputs), closing(inference.run(inputs, deliver, work.clock)) as batches:
            for size in batches:
                done += size
                work.progress(done, len(update.missing))

    def facts(self, partition: str) -> dict[str, Any]:
        counts: Counter[str] = Counter(bytes=0, samples=0)
        facts: dict[str, Any] = {}
        for field in self.fields:
            stored = header_of(self.column(field).receipt(partition)).facts
            counts.update(stored["notes"], samples=stored["samples"], bytes=stored_bytes(stored))
            for name in ("device", "precision"):
                if used := {segment["info"][name] for segment in stored["segments"].values()}:
                    facts[name] = ", ".join(sorted(used))
        commit = self.workspace.checkpoint(self.encoder).identity
        path = self.store.embeddings / self.encoder
        return {**counts, **facts, "model": self.options.model, "commit": commit, "path": path}


def _survives(request: ItemRequest, decision: Decision, field: str) -> bool:
    return decision.status == "kept" and request.number in (decision.captions.get(field) or [0])


class _Feed:
    """The missing items of one column and shard, in an order that batches well."""

    def __init__(
        self,
        stage: EmbedStage,
        shard: str,
        columns: FieldColumns,
        update: ColumnUpdate,
        work: BuildStats,
    ) -> None:
        self._stage, self._shard, self._columns = stage, shard, columns
        self.update, self.work = update, work

    def texts(self, model: "Model") -> Inputs:
        requests, clock = list(self.update.missing.values()), self.work.clock
        with closing(ColumnReader(self._columns.main, self._shard)) as stored:
            for start in range(0, len(requests), _TEXTS_SORTED_AT_ONCE):
                window = requests[start : start + _TEXTS_SORTED_AT_ONCE]
                with clock.timing("read"):
                    items = (stored.by_key[request.key][request.number] for request in window)
                    texts = [stored.read(item)["text"].tobytes().decode() for item in items]
                with clock.timing("decode"):
                    prepared = zip((w.digest for w in window), model.prepare(texts), strict=True)
                yield from sorted(prepared, key=lambda entry: -entry[1].tokens)

    def images(
        self, model: "Model", options: ImageEncoder, samples: dict[str, Sample], field: str
    ) -> Inputs:
        workspace, clock = self._stage.workspace, self.work.clock
        preparation = options.preparation(workspace.checkpoint(self._stage.encoder))
        assert preparation is not None
        with ExitStack() as stack:
            headers = stack.enter_context(closing(ColumnReader(self._columns.main, self._shard)))
            cache = None
            for column, cached in self._columns.pixels.items():
                if cached.fingerprint == preparation.fingerprint:
                    cache = stack.enter_context(closing(ColumnReader(column, self._shard)))

            def order(request: ItemRequest) -> tuple[object, ...]:
                header = ImageHeader.of(headers.read(headers.by_key[request.key][0]))
                ref = samples[request.key].images[field]
                return preparation.batch_order(*header[:3]), ref.path, ref.offset

            def pixels(request: ItemRequest) -> Arrays | str:
                """The model's input, or the reason why there is none."""
                with clock.timing("read"):
                    if (
                        cache is not None
                        and (item := cache.by_key[request.key][0]).state != "skipped"
                    ):
                        return cache.read(item) if item.state == "done" else item.note
                    data = workspace.read_image(samples[request.key].images[field])
                with clock.timing("decode"):
                    try:
                        picture = Picture(data, workspace.spec.limits.max_image_pixels)
                        return preparation(picture, request.digest)
                    except SampleError as error:
                        return str(error)

            requests = sorted(self.update.missing.values(), key=order)
            results = stack.enter_context(
                closing(in_order(pixels, requests, workspace.compute.threads))
            )
            for request, result in zip(requests, results, strict=True):
                if isinstance(result, str):
                    self.update.fail(request.digest, result)
                else:
                    yield request.digest, model.prepare([result])[0]
