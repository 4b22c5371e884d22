"""preprocessed_hdf5: texts, image sizes and decode errors, and pixels while they are small."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from embedding_assets.compute.threads import in_order
from embedding_assets.core.digests import digest_of, digest_text
from embedding_assets.core.errors import SampleError
from embedding_assets.core.sample import Arrays, ImageRef, Sample
from embedding_assets.images.decode import DecodeError, Picture, reads_heic
from embedding_assets.images.preparation import Preparation
from embedding_assets.stages.base import BuildStats, Stage, header_of
from embedding_assets.store.columns import Column, ColumnUpdate, ItemRequest
from embedding_assets.store.reader import HEADERS
from embedding_assets.store.samples import read_samples

_CODE_VERSION = 1
_AUTO_CACHE_BYTES = 2 << 30


def requests_of(samples: Sequence[Sample], field: str) -> Iterator[ItemRequest]:
    """A field's items. A sample with no text has one item, the empty text."""
    for sample in samples:
        gated = sample.status != "kept"
        if field in sample.images:
            ref = sample.images[field]
            yield ItemRequest(sample.key, 0, ref.digest, gated or bool(ref.problem))
        else:
            for number, text in enumerate(sample.texts[field] or [""]):
                yield ItemRequest(sample.key, number, digest_text(text), gated)


def without_failures(
    requests: Iterator[ItemRequest], earlier: ColumnUpdate
) -> Iterator[ItemRequest]:
    return (
        request._replace(skip=request.skip or earlier.has_failed(request.digest))
        for request in requests
    )


class FieldColumns(NamedTuple):
    main: Column
    """The texts, or the images' headers."""
    pixels: dict[Column, Preparation]
    decodes: bool
    """False leaves decoding, and the errors that only it can find, to the encoders."""


class PreprocessStage(Stage):
    formats = ("hdf5",)
    description = (
        "One item for each text and image of the shard: the text, or the image's size and any "
        "decode error. While the dataset is small, also uint8 pixels for each distinct transform."
    )

    def settings(self) -> object:
        return self.spec.preprocess.settings(), self.spec.limits.max_image_pixels

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        return digest_of(upstream_versions)  # The options are in each column's fingerprint.

    def layout(self, *, may_import: bool = True) -> dict[str, FieldColumns] | None:
        """Each field's columns. None only without `may_import`, while a transform is unknown."""
        wanted = self._preparations(may_import)
        if wanted is None:
            return None
        home = self.store.preprocessed
        layout = {
            field: FieldColumns(Column(home / "texts" / field, f"v{_CODE_VERSION}"), {}, False)
            for field in self.spec.source.text_columns
        }
        encoded = {c.partition("/")[2] for c, e in self.spec.columns.items() if e.only == "all"}
        for field, preparations in wanted.items():
            decodes = bool(preparations) or field not in encoded
            rules = _CODE_VERSION, decodes, self.spec.limits.max_image_pixels, reads_heic()
            pixels = {Column(home / "pixels" / field, p.fingerprint[:16]): p for p in preparations}
            headers = Column(home / HEADERS / field, digest_of(rules)[:16])
            layout[field] = FieldColumns(headers, pixels, decodes)
        return layout

    def _preparations(self, may_import: bool) -> dict[str, list[Preparation]] | None:
        """Per image field, the distinct preparations whose pixels are to be cached."""
        mode = self.spec.preprocess.cache_pixels
        found: dict[str, dict[str, Preparation]] = {f: {} for f in self.spec.source.image_fields}
        for name, encoder in self.spec.image_embeddings.items() if mode else ():
            if encoder.only == "kept":  # Most of its pixels might never be used.
                continue
            preparation = encoder.preparation(
                self.workspace.checkpoint(name), may_import=may_import
            )
            if preparation is None:
                return None
            for field in self.spec.fields_of(encoder) if preparation.nbytes else ():
                found[field][preparation.fingerprint] = preparation
        each = sum(p.nbytes or 0 for distinct in found.values() for p in distinct.values())
        cache = mode is True or each * self.workspace.sample_count() <= _AUTO_CACHE_BYTES
        return {
            field: list(distinct.values()) if cache else [] for field, distinct in found.items()
        }

    def headers(self) -> dict[str, Column | None]:
        """Each image field's column of headers, found without importing torch."""
        layout, home = self.layout(may_import=False), self.store.preprocessed / HEADERS
        return {
            field: layout[field].main if layout else Column.current(home / field)
            for field in self.spec.source.image_fields
        }

    def full_layout(self) -> dict[str, FieldColumns]:
        layout = self.layout()
        assert layout is not None
        return layout

    def version(self, partition: str, inputs: str) -> str | None:
        layout = self.layout(may_import=False)
        if layout is None:
            return None
        versions = {}
        for field, (main, pixels, _) in layout.items():
            header = main.fresh(partition, inputs)
            if (
                header is None
                or not main.is_current()
                or not all(c.fresh(partition, inputs) for c in pixels)
            ):
                return None
            versions[field] = header.version  # Pixels are only a cache.
        return digest_of(versions)

    def updates(
        self, shard: str, samples: Sequence[Sample], field: str, columns: FieldColumns
    ) -> tuple[ColumnUpdate, list[tuple[ColumnUpdate, Preparation]]]:
        main = ColumnUpdate(self.store, columns.main, shard, requests_of(samples, field))
        requests = (
            list(without_failures(requests_of(samples, field), main)) if columns.pixels else []
        )
        return main, [
            (ColumnUpdate(self.store, column, shard, requests), preparation)
            for column, preparation in columns.pixels.items()
        ]

    def build(self, partition: str, inputs: str, work: BuildStats) -> None:
        samples, _ = read_samples(self.store.manifest(partition))
        by_key = {sample.key: sample for sample in samples}
        for field, columns in self.full_layout().items():
            main, pixels = self.updates(partition, samples, field, columns)
            updates = [main, *(update for update, _ in pixels)]
            with ExitStack() as stack:
                for update in updates:
                    stack.enter_context(update)
                if field in self.spec.source.text_columns:
                    for key, number, digest, _ in main.missing.values():
                        text = (by_key[key].texts[field] or [""])[number]
                        main.add(digest, {"text": np.frombuffer(text.encode(), np.uint8)})
                else:
                    missing = {d: w for update in updates for d, w in update.missing.items()}
                    refs = [by_key[request.key].images[field] for request in missing.values()]
                    self._decode(refs, main, pixels, columns.decodes, work)
                with work.clock.timing("write"):
                    for update in updates:
                        update.commit(inputs)
            columns.main.make_current(self.store)

    def _decode(
        self,
        refs: list[ImageRef],
        headers: ColumnUpdate,
        pixels: list[tuple[ColumnUpdate, Preparation]],
        decodes: bool,
        work: BuildStats,
    ) -> None:
        """Each image is read and decoded once, for all the columns that lack it."""

        def process(ref: ImageRef) -> dict[ColumnUpdate, Arrays | SampleError | None]:
            with work.clock.timing("read"):
                data = self.workspace.read_image(ref)
            lacking = {update: make for update, make in pixels if ref.digest in update.missing}
            with work.clock.timing("decode"):
                try:
                    picture = Picture(data, self.spec.limits.max_image_pixels)
                    if decodes and not lacking and picture.tensor is None:
                        picture.load()
                    made = {u: _prepared(make, picture, ref.digest) for u, make in lacking.items()}
                    return {headers: picture.header(), **made}
                except DecodeError as error:
                    return {headers: error, **dict.fromkeys(lacking)}

        refs.sort(key=lambda ref: (ref.path, ref.offset))
        with closing(in_order(process, refs, self.workspace.compute.threads)) as results:
            for done, (ref, result) in enumerate(zip(refs, results, strict=True), start=1):
                with work.clock.timing("write"):
                    for update, value in result.items():
                        if value is None:
                            update.skip(ref.digest)
                        elif isinstance(value, SampleError):
                            update.fail(ref.digest, str(value))
                        elif ref.digest in update.missing:
                            rotated = update is headers and value["geometry"][2] != 1
                            update.add(ref.digest, value, "rotated" if rotated else "")
                work.progress(done, len(refs))
        work.done += len(refs)

    def facts(self, partition: str) -> dict[str, Any]:
        facts: Counter[str] = Counter(bytes=0, rotated=0)
        for main, pixels, _ in self.full_layout().values():
            for column in (main, *pixels):
                stored = header_of(column.receipt(partition)).facts
                facts.update(stored["notes"], bytes=stored_bytes(stored))
        return {**facts, "path": self.store.preprocessed}


def stored_bytes(receipt_facts: dict[str, Any]) -> int:
    return sum(segment["bytes"] for segment in receipt_facts["segments"].values())


def _prepared(make: Preparation, picture: Picture, digest: str) -> Arrays | SampleError:
    try:
        return make(picture, digest)
    except DecodeError:
        raise
    except SampleError as error:
        return error
