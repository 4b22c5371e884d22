"""The `preprocessed_hdf5` stage: stores texts, image sizes, decode errors and cached pixels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import SampleError
from embedding_assets.core.sample import Arrays, ImageRef, Stacked
from embedding_assets.core.threads import in_chunks
from embedding_assets.images.decode import DecodeError
from embedding_assets.images.preparation import Preparation, chunk_size
from embedding_assets.images.transform import resize_info
from embedding_assets.legacy.images import corrections_of_media
from embedding_assets.media import MEDIA
from embedding_assets.media.base import Media
from embedding_assets.pipeline.spec import Spec
from embedding_assets.serving.models import Models
from embedding_assets.stages.base import BuildStats, Stage, Table
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column
from embedding_assets.store.erasure import Erased
from embedding_assets.store.fields import Field
from embedding_assets.store.reader import DatasetReader, ShardReader
from embedding_assets.store.samples import ScanFacts

_AUTO_CACHE_BYTES = 2 << 30


class FieldColumns(NamedTuple):
    """The stored columns that preprocessing writes for one field."""

    main: Column
    """The texts, or the images' headers."""
    pixels: dict[Column, Preparation]
    decodes: bool
    """Whether preprocessing decodes the files. If not, the encoders find the decode errors."""


class PreprocessStage(Stage):
    """Stores a shard's texts and media headers, and caches pixels while the dataset is small."""

    code_version = 1
    formats = ("hdf5",)
    description = (
        "One item for each text and image of the shard: the text, or the image's size and any "
        "decode error. While the dataset is small, also uint8 pixels for each distinct transform."
    )

    def __init__(self, spec: Spec, dataset: DatasetReader, models: Models, erased: Erased) -> None:
        super().__init__("preprocessed_hdf5", dataset, [Table.MANIFEST], [Table.PREPROCESSED])
        self._spec, self._models, self._erased = spec, models, erased
        self._layouts: dict[int, dict[Field, FieldColumns]] = {}

    @cached_property
    def dataset_size(self) -> int:
        """The number of samples in the last scan. A newer scan overwrites this value."""
        header = tables.read_header(self.store.order, ScanFacts)
        return header.facts.samples if header else 0

    def settings(self) -> object:
        spec = self._spec
        videos = MEDIA["video"].rules(spec.limits) if spec.source.video_fields else ()
        return spec.preprocess.settings(), spec.limits.max_image_pixels, *videos

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        return digest_of(upstream_versions)  # The options are in each column's fingerprint.

    def layout(self, *, may_import: bool = True) -> dict[Field, FieldColumns]:
        """Return the stored columns of each field.

        Without `may_import`, the result is empty if finding a transform would import torch.
        """
        if self.dataset_size not in self._layouts:
            if (wanted := self._preparations(may_import)) is None:
                return {}
            self._layouts[self.dataset_size] = self._layout(wanted)
        return self._layouts[self.dataset_size]

    def _layout(self, wanted: dict[str, list[Preparation]]) -> dict[Field, FieldColumns]:
        spec, layout = self._spec, {}
        others = {*spec.late_columns, *spec.precomputed}
        fields = self.dataset.fields
        read = (fields.get(name.field) for name in spec.columns if name not in others)
        encoded = {field.file_field for field in read if field}
        for name, field in self.dataset.fields.items():
            if name in spec.span_fields:
                continue
            if not field.is_media:
                texts = Column(self.store.texts(name), f"v{self.code_version}", (), self._erased)
                layout[field] = FieldColumns(texts, {}, False)
                continue
            decodes = bool(wanted.get(name)) or name not in encoded
            rules = self.code_version, decodes, *MEDIA[field.modality].rules(spec.limits)
            home = self.store.headers(name)
            headers = Column(
                home, digest_of(rules)[:16], corrections_of_media(field.modality), self._erased
            )
            pixels = {self._pixel_column(name, entry): entry for entry in wanted.get(name, ())}
            layout[field] = FieldColumns(headers, pixels, decodes)
        return layout

    def _pixel_column(self, field: str, preparation: Preparation) -> Column:
        home = self.store.preprocessed / "pixels" / field
        corrections = corrections_of_media(self.dataset.fields[field].modality)
        return Column(home, preparation.fingerprint[:16], corrections, self._erased)

    def pixel_cache(self, field: str, preparation: Preparation) -> Column | None:
        column = self._pixel_column(field, preparation)
        return column if column in self.layout()[self.dataset.fields[field]].pixels else None

    def _preparations(self, may_import: bool) -> dict[str, list[Preparation]] | None:
        """Return, for each image field, the distinct preparations whose pixels are to be cached."""
        mode = self._spec.preprocess.cache_pixels
        found: dict[str, dict[str, Preparation]] = {}
        for name, encoder in self._spec.columns.items() if mode else ():
            # Most pixels of an `only: kept` encoder might never be used.
            if encoder.modality == "image" and encoder.only == "all":
                made = self._models.preparation(name, may_import=may_import)
                if made is None:
                    return None
                if made.nbytes:
                    found.setdefault(name.field, {})[made.fingerprint] = made
        each = sum(p.nbytes or 0 for distinct in found.values() for p in distinct.values())
        cache = mode is True or each * self.dataset_size <= _AUTO_CACHE_BYTES
        return {field: list(distinct.values()) for field, distinct in found.items() if cache}

    def version(self, partition: str, inputs: str) -> str | None:
        versions = {}
        for field, (main, pixels, _) in self.layout(may_import=False).items():
            cached = all(column.version(partition, inputs, followed=False) for column in pixels)
            versions[field.name] = cached and main.version(partition, inputs)
        return digest_of(versions) if versions and all(versions.values()) else None

    def updates(
        self, shard: ShardReader, field: Field, columns: FieldColumns
    ) -> tuple[ColumnUpdate, dict[ColumnUpdate, Preparation]]:
        requests, read = list(field.requests(shard.samples.values())), shard.inputs_of(field)
        erased = self._erased.among(shard.samples.values())
        main = ColumnUpdate(self.store, columns.main, shard.name, requests, read, erased)
        usable = [r._replace(skip=True) if main.has_failed(r.digest) else r for r in requests]
        return main, {
            ColumnUpdate(self.store, column, shard.name, usable, read, erased): preparation
            for column, preparation in columns.pixels.items()
        }

    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        reader = shard.open(self.dataset)
        for field, columns in self.layout().items():
            main, pixels = self.updates(reader, field, columns)
            with ExitStack() as stack:
                updates = [stack.enter_context(update) for update in (main, *pixels)]
                if not field.is_media:
                    _add_texts(main, reader, field)
                else:
                    missing = {d: r for update in updates for d, r in update.missing.items()}
                    refs = [
                        reader.samples[r.key].refs(field.name)[r.number] for r in missing.values()
                    ]
                    for update, preparation in pixels.items():
                        update.info.update(resize_info(preparation))
                    self._decode(
                        shard, MEDIA[field.modality], refs, main, pixels, columns.decodes, stats
                    )
                with stats.clock.timing("write"):
                    for update in updates:
                        update.commit(inputs)
            columns.main.make_current(self.store)

    def _decode(
        self,
        shard: Shard,
        media: Media,
        refs: list[ImageRef],
        headers: ColumnUpdate,
        pixels: dict[ColumnUpdate, Preparation],
        decodes: bool,
        stats: BuildStats,
    ) -> None:
        """Read and decode each image once, and add the results to all the columns that lack
        them."""

        def process(ref: ImageRef) -> tuple[dict[ColumnUpdate, Arrays | SampleError | None], str]:
            """Return each column's value for one file, and the remark on the file's header."""
            with stats.clock.timing("read"):
                data = shard.content_of(ref) if media.reads_in_pieces else shard.read_image(ref)
            lacking = {u: make for u, make in pixels.items() if ref.digest in u.missing}
            with stats.clock.timing("decode"):
                try:
                    opened = media.open(data, self._spec.limits)
                    made = {u: _prepared(make, opened, ref.digest) for u, make in lacking.items()}
                    header, remark = media.probe(opened, decode=decodes and not lacking)
                    return {headers: header, **made}, remark
                except DecodeError as error:
                    return {headers: error, **dict.fromkeys(lacking)}, ""

        refs.sort(key=lambda ref: (ref.path, ref.offset))
        done, size = 0, min(map(chunk_size, pixels.values()), default=16)
        results = in_chunks(lambda some: list(map(process, some)), refs, shard.threads, size)
        with closing(results), ExitStack() as stack:
            for update in (headers, *pixels):
                stack.enter_context(update.kept_if_interrupted())
            for ref, (result, remark) in zip(refs, results, strict=True):
                with stats.clock.timing("write"):
                    for update, value in result.items():
                        if value is None:
                            update.skip(ref.digest)
                        elif isinstance(value, SampleError):
                            update.fail(ref.digest, str(value))
                        elif ref.digest in update.missing:
                            update.add(ref.digest, value, remark if update is headers else "")
                    for update in (headers, *pixels):
                        update.checkpoint()
                stats.progress(done := done + 1, len(refs))
        stats.done += len(refs)

    def metadata(self, partition: str) -> dict[str, Any]:
        counts: Counter[str] = Counter(bytes=0, rotated=0)
        for main, pixels, _ in self.layout().values():
            for facts in (column.facts(partition) for column in (main, *pixels)):
                counts.update(facts.remarks, bytes=facts.bytes)
        return {**counts, "path": self.store.preprocessed}


def _add_texts(update: ColumnUpdate, reader: ShardReader, field: Field) -> None:
    """Store the missing texts as UTF-8. Those of one length go in as one array."""
    by_length = defaultdict[int, dict[str, bytes]](dict)
    for key, number, digest, _ in update.missing.values():
        text = reader.value(key, field, number).encode()
        by_length[len(text)][digest] = text
    for length, texts in by_length.items():
        rows = np.frombuffer(b"".join(texts.values()), np.uint8).reshape(len(texts), length)
        update.extend(list(texts), Stacked({"text": rows}), [""] * len(texts), {})


def _prepared(make: Preparation, opened: Any, digest: str) -> Arrays | SampleError:
    try:
        return make(opened, digest)
    except DecodeError:
        raise
    except SampleError as error:
        return error
