"""`Spec`, the model of a whole pipeline file, and the fields and columns derived from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PlainValidator, PositiveInt, ValidationInfo, model_validator

from embedding_assets.chunks.options import Chunks
from embedding_assets.compute.options import Compute
from embedding_assets.core.digests import orders_that_matter
from embedding_assets.core.options import (
    Limits,
    LocationText,
    Name,
    OneOrMore,
    Options,
    parse_kind,
)
from embedding_assets.core.references import ColumnName, Reference
from embedding_assets.core.splits import Splits
from embedding_assets.download.options import DownloadOptions
from embedding_assets.encoders import IMAGE_KINDS, TEXT_KINDS, VIDEO_KINDS
from embedding_assets.encoders.base import Encoder, ImageEncoder
from embedding_assets.encoders.captioner import CAPTIONER_KINDS, Captioner
from embedding_assets.encoders.measures import MEASURERS
from embedding_assets.encoders.precomputed import Precomputed
from embedding_assets.exports import EXPORT_KINDS
from embedding_assets.exports.base import Export, Origin
from embedding_assets.filters import FILTER_KINDS
from embedding_assets.filters.base import DatasetFilter, Filter, Gate, SampleFilter
from embedding_assets.filters.clusters import Clusters
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.filters.exclude import Exclude
from embedding_assets.filters.measured import MeasureFilter
from embedding_assets.filters.overrides import Overrides
from embedding_assets.filters.split_copies import CopiesAcrossSplits
from embedding_assets.filters.where import Where
from embedding_assets.pipeline.automation import Schedule, Sensor
from embedding_assets.plugins._adapters import (
    Adapter,
    PluginCaptioner,
    PluginExport,
    PluginFilter,
    PluginImageEncoder,
    PluginSource,
    PluginTextEncoder,
    PluginVideoEncoder,
)
from embedding_assets.sources import SOURCE_KINDS
from embedding_assets.sources.base import Source
from embedding_assets.sources.documents import MOST_DOCUMENT_BYTES
from embedding_assets.store.fields import Field, GeneratedField, ImageField, TextField, VideoField
from embedding_assets.store.samples import SourceFacts
from embedding_assets.video.clips import Clips


class Preprocess(Options):
    """Says what is kept of decoding the images."""

    cache_pixels: bool | Literal["auto"] = "auto"
    """Whether resized pixels are stored, so that a later encoder need not decode them again. `auto`
    stores up to 2 GiB for each transform. The results are the same either way."""


def _kind(
    kinds: Mapping[str, type[Options]], adapter: type[Adapter], default: str | None = None
) -> PlainValidator:
    """Return a validator that parses an entry as a built-in kind or as a user's plugin.

    A plugin's module is looked for in the context's `base`, or else in the working folder.
    """

    def parse(data: Any, info: ValidationInfo) -> Options:
        if isinstance(data, Mapping) and ":" in str(data.get("kind")):
            base = info.context["base"] if info.context else Path.cwd()
            is_past = bool(info.context and info.context.get("is_past"))
            return adapter.around({**data, "kind": str(data["kind"])}, base, is_past)
        return parse_kind(kinds, data, default)

    return PlainValidator(parse)


_Text = Annotated[Encoder, _kind(TEXT_KINDS, PluginTextEncoder, "transformers")]
_Image = Annotated[ImageEncoder, _kind(IMAGE_KINDS, PluginImageEncoder, "transformers")]

_Video = Annotated[ImageEncoder, _kind(VIDEO_KINDS, PluginVideoEncoder, "transformers")]
_Captioner = Annotated[Captioner, _kind(CAPTIONER_KINDS, PluginCaptioner, "transformers")]


class Spec(Options):
    """A pipeline file says what to read, what to compute and what to write."""

    name: Name
    """The pipeline's name, which starts every asset key in Dagster."""
    source: Annotated[Source, _kind(SOURCE_KINDS, PluginSource)]
    """What to read."""
    store: LocationText
    """The folder, or the `s3://` address, in which computed arrays are kept."""
    reuse: OneOrMore[LocationText] | None = None
    """Other stores to copy arrays from, so that they are not computed again."""
    shard_size: PositiveInt | None = None
    """The number of samples in a shard. By default each source tar is a shard. Otherwise the
    default is 1,000, or 100 for videos, or 20,000 if the only outputs are pooled text vectors. It
    is larger if that would give over 5,000 shards. A sample keeps its shard, so a new size affects
    only new shards."""
    download: DownloadOptions | None = None
    """Allows images and videos to be fetched from web addresses."""
    preprocess: Preprocess = Preprocess()
    """Whether resized pixels are stored."""
    chunks: dict[Name, Chunks] = {}
    """Text fields that hold the passages of another field, by name."""
    clips: dict[Name, Clips] = {}
    """Video fields that hold the clips of another field, by name."""
    generated_texts: dict[Name, _Captioner] = {}
    """Captioners, by name. Each gives a text field of that name."""
    text_embeddings: dict[Name, _Text] = {}
    """Text encoders, by name."""
    image_embeddings: dict[Name, _Image] = {}
    """Image encoders, by name."""
    video_embeddings: dict[Name, _Video] = {}
    """Video encoders, by name."""
    filters: list[Annotated[Filter, _kind(FILTER_KINDS, PluginFilter)]] = []
    """The filters that score, drop and choose samples."""
    overrides: Overrides | None = None
    """Your own lists of samples to keep and to drop."""
    splits: Annotated[Splits, PlainValidator(Splits.parse)] | None = None
    """Which split each sample is in."""
    exports: dict[Name, Annotated[Export, _kind(EXPORT_KINDS, PluginExport)]] = {}
    """The files to write, by name."""
    limits: Limits = Limits()
    """The largest inputs that are accepted."""
    compute: Compute = Compute()
    """Where and how fast the work runs."""
    schedule: Schedule | None = None
    """Runs the pipeline at set times."""
    sensor: Sensor | None = None
    """Runs the pipeline when its source changes."""

    @model_validator(mode="before")
    @classmethod
    def _complete_sections(cls, data: Any) -> Any:
        """Normalise the raw sections: expand switches, and drop sections that are null or off.

        A section whose entries are all commented out reads as null. A `documents` source also gets
        its larger default for `max_text_bytes` here.
        """
        if not isinstance(data, dict):
            return data
        switches: dict[str, Any] = {"sensor": {}} if data.get("sensor") is True else {}
        switches |= {"download": {}} if data.get("download", False) in (None, True) else {}
        off: list[object] = [("sensor", False), ("download", False), ("reuse", [])]
        kept = {k: v for k, v in data.items() if v is not None and (k, v) not in off}
        source, limits = data.get("source"), kept.get("limits", {})
        if (
            isinstance(source, dict)
            and source.get("kind") == "documents"
            and isinstance(limits, dict)
        ):
            kept["limits"] = {"max_text_bytes": MOST_DOCUMENT_BYTES} | limits
        return kept | switches

    @property
    def encoders(self) -> dict[str, Encoder]:
        """All encoders by name: those in the pipeline file, followed by the `measurers`."""
        listed = {**self.text_embeddings, **self.image_embeddings, **self.video_embeddings}
        return listed | self.measurers

    @cached_property
    def measurers(self) -> dict[str, Encoder]:
        """The implicit encoders that measure pixels for `image_quality` and `motion` filters."""
        fields: dict[str, dict[str, None]] = {}
        for entry in (entry for entry in self.filters if isinstance(entry, MeasureFilter)):
            if column := entry.column_among(self.media_fields):
                fields.setdefault(column.encoder, {})[column.field] = None
        return {name: MEASURERS[name](kind=name, fields=(*own,)) for name, own in fields.items()}

    @property
    def models(self) -> dict[str, Encoder]:
        return {**self.generated_texts, **self.encoders}

    def section_of(self, model: str) -> str:
        """Return the section of the pipeline file that lists a captioner or an encoder."""
        is_captioner = model in self.generated_texts
        return "generated_texts" if is_captioner else f"{self.models[model].modality}_embeddings"

    @property
    def gates(self) -> list[Gate]:
        gates = (entry for entry in self.filters if isinstance(entry, Gate))
        return sorted(gates, key=lambda gate: not isinstance(gate, Where))

    @property
    def sample_filters(self) -> list[SampleFilter]:
        return [entry for entry in self.filters if isinstance(entry, SampleFilter)]

    @property
    def exclusions(self) -> list[Exclude]:
        return [entry for entry in self.filters if isinstance(entry, Exclude)]

    @property
    def dataset_filters(self) -> list[Exclude | DatasetFilter | Overrides]:
        """The filters that need every shard, in the order in which they apply."""
        own = [entry for entry in self.filters if isinstance(entry, DatasetFilter)]
        if self.splits and len(self.splits.shares) > 1 and not self._drops_exact_copies:
            own.append(CopiesAcrossSplits(kind="split_copy", splits=self.splits))
        return [*self.exclusions, *own, *filter(None, [self.overrides])]

    @property
    def _drops_exact_copies(self) -> bool:
        images = self.source.media_fields
        return any(
            isinstance(e, Duplicates) and not (images and e.column and e.column.field not in images)
            for e in self.filters
        )

    @property
    def keeps_copies_in_one_split(self) -> bool:
        """Whether the filters leave no exact copy in two splits."""
        drops = bool(self.splits and self.splits.shares) or self._drops_exact_copies
        return drops and not (self.overrides and self.overrides.keep)

    @property
    def filters_in_order(self) -> list[Filter]:
        """All filters, in the order that decides which one gives a dropped sample its reason."""
        last = (entry for entry in self.filters if isinstance(entry, DatasetFilter))
        lists = filter(None, [self.overrides])
        return [*self.exclusions, *self.gates, *self.sample_filters, *last, *lists]

    @property
    def cluster_names(self) -> list[str]:
        return [entry.label for entry in self.filters if isinstance(entry, Clusters)]

    def gate_lists(self) -> list[str]:
        """Return the digests of the lists that decide which samples the gates admit."""
        kept = self.overrides.list_digests("keep") if self.overrides and self.gates else []
        return [*(digest for gate in self.gates for digest in gate.list_digests()), *kept]

    def is_exempt_from_gates(self, key: str) -> bool:
        """Return whether `overrides` keeps this key, which exempts the sample from the gates."""
        return self.overrides is not None and self.overrides.keeps(key)

    @property
    def fields(self) -> list[Field]:
        optional, names = self.optional_fields, (*self.source.text_columns, *self.chunks)
        texts = (TextField(name, is_optional=name in optional) for name in names)
        return [*texts, *self.generated_fields.values(), *self.media_fields]

    @property
    def media_fields(self) -> list[ImageField]:
        """The source's fields of images and videos, and then the fields of clips."""
        source, optional = self.source, self.source.optional or ()
        own = [
            (VideoField if name in source.video_fields else ImageField)(
                name, is_optional=name in optional
            )
            for name in source.media_fields
        ]
        cut = ((name, self.cut_from(name)) for name in self.clips)
        return [
            *own,
            *(VideoField(n, None, whole, is_optional=whole in optional) for n, whole in cut),
        ]

    @property
    def generated_fields(self) -> dict[str, GeneratedField]:
        media = {field.name: field for field in self.media_fields}
        return {
            name: GeneratedField(
                name,
                ColumnName(name, shown),
                captioner.prompt,
                captioner.fallback_for,
                media.get(shown),
                self.source.trigger_word,
                is_optional=shown in media and media[shown].is_optional,
            )
            for name, captioner in self.generated_texts.items()
            for shown in [captioner.image or next(iter(media), "")]
        }

    @property
    def span_fields(self) -> list[str]:
        """The fields whose items are parts of another field's: chunks and clips."""
        return [*self.chunks, *self.clips]

    def cut_from(self, name: str) -> str:
        """Return the field that a field of chunks or of clips is cut from."""
        if name in self.clips:
            return self.clips[name].field or next(iter(self.source.video_fields), "")
        return self.chunks[name].field or next(iter(self.source.text_columns), "")

    @property
    def optional_fields(self) -> list[str]:
        """The fields that a kept sample may lack: the source's, and those made from them."""
        own = self.source.optional or ()
        generated = (name for name, field in self.generated_fields.items() if field.is_optional)
        return [
            *own,
            *(name for name in self.span_fields if self.cut_from(name) in own),
            *generated,
        ]

    def field_names(self, modality: str) -> list[str]:
        return [field.name for field in self.fields if field.modality == modality]

    @property
    def path_columns(self) -> tuple[str, ...]:
        """The extra source columns whose text a scan must keep exactly as it is written."""
        hashes = [self.download.hash_column] if self.download and self.download.hash_column else []
        paths = (column for export in self.exports.values() for column in export.path_columns)
        return *paths, *hashes

    @cached_property
    def columns(self) -> dict[ColumnName, Encoder]:
        """The encoders' stored columns, each with its encoder.

        A field that has a fallback, chunks or clips is encoded only if the encoder's `fields` names
        it.
        """
        return {
            ColumnName(name, field): encoder
            for name, encoder in self.encoders.items()
            for field in encoder.fields or self._usual_fields(encoder)
        }

    def _usual_fields(self, encoder: Encoder) -> list[str]:
        fields = self.field_names(encoder.modality)
        if isinstance(encoder, Precomputed):
            return fields[:1]
        replaced = {captioner.fallback_for for captioner in self.generated_texts.values()}
        return [f for f in fields if f not in {*replaced, *map(self.cut_from, self.span_fields)}]

    @property
    def precomputed(self) -> dict[ColumnName, Precomputed]:
        """The stored columns whose vectors were computed elsewhere."""
        return {name: e for name, e in self.columns.items() if isinstance(e, Precomputed)}

    @property
    def vector_columns(self) -> dict[str, str]:
        """The source columns that hold vectors, each with the option that names it."""
        return {
            encoder.column: f"{self.section_of(name.encoder)}.{name.encoder}.column"
            for name, encoder in self.precomputed.items()
            if encoder.column
        }

    @cached_property
    def stored_columns(self) -> dict[ColumnName, Encoder]:
        """The stored columns of both the captioners and the encoders."""
        backing = (field.column for field in self.generated_fields.values() if field.column)
        return {name: self.models[name.encoder] for name in backing} | self.columns

    @property
    def needed_texts(self) -> list[str]:
        """The text fields that a sample must have, or else be filtered as `no_text`.

        If the pipeline generates texts, a field of the source is needed only if the pipeline file
        names it.
        """
        optional = self.source.text_columns if self.generated_texts else {}
        named = {reference.target.column for _, reference in self.references()}
        columns = ((name, e) for name, e in self.columns.items() if e.skips_empty_text)
        needed = {n.field for n, e in columns if n.field not in optional or e.fields or n in named}
        return sorted(needed.difference(self.optional_fields))

    @property
    def late_columns(self) -> list[ColumnName]:
        """The stored columns that are computed after the filters, because of `only: kept`."""
        return [name for name, encoder in self.columns.items() if encoder.only == "kept"]

    def orders(self) -> list[list[str]]:
        """Return the order of the fields and of the scores, which the exports follow."""
        scores = (entry.label for entry in self.filters_in_order)
        return orders_that_matter(
            self.field_names("text"), [f.name for f in self.media_fields], scores
        )

    def source_columns(self) -> dict[str, str]:
        """Return the source columns that options name, each with one option that names it."""
        named = {c: f"exports.{n}" for n, e in self.exports.items() for c in e.source_columns}
        named |= self.vector_columns
        for entry in self.filters:
            read = entry.source_columns().items()
            named |= {c: f"{entry.label}.{o}" for o, c in read if c not in self.cluster_names}
        for name, field in self.generated_fields.items():
            quoted = set(field.origin.quoted) - {"key", *self.source.text_columns}
            named |= dict.fromkeys(sorted(quoted), f"generated_texts.{name}.prompt")
        if self.splits and self.splits.source_column is not None:
            named[self.splits.source_column] = "splits"
        return named

    def origin(self, commits: Mapping[str, Any], source: SourceFacts) -> Origin:
        """Return the description of how the dataset is made, for the exports.

        `commits` holds the commits of filters from the hub, under `filters.<name>.commit`.
        """

        def options(entry: Filter) -> dict[str, Any]:
            commit = commits.get(f"filters.{entry.label}.commit")
            return entry.public_options() | ({"commit": commit} if commit else {})

        columns = self.stored_columns.items()
        models = {name: e.model for name, e in columns if name.encoder not in self.measurers}
        filters = [(f.label, f.kind, options(f)) for f in self.filters_in_order]
        chunks = {name: self.cut_from(name) for name in self.chunks}
        # A sample may be kept without a score if it lacks a field, or if `overrides` keeps it.
        scorers: Sequence[Filter] = self.gates if self.optional_fields else ()
        is_measured = self.optional_fields and self.measurers
        is_ranked = any("score" in entry.source_columns() for entry in self.filters)
        scorers = self.filters_in_order if self.overrides or is_measured or is_ranked else scorers
        scores = [entry.label for entry in scorers if entry.scores_kept_samples]
        about = (
            models,
            filters,
            self.splits,
            source,
            chunks,
            self.optional_fields,
            scores,
            self.fields,
        )
        return Origin(self.name, bool(self.source.media_fields), *about)

    def read_by(self, readers: Iterable[Filter | Export]) -> list[ColumnName]:
        """Return the stored columns that these filters or exports read, in order of computation."""
        named = {reference.target.column for entry in readers for reference in entry.references()}
        return sorted((c for c in self.columns if c in named), key=self.late_columns.__contains__)

    def references(self) -> Iterator[tuple[tuple[str | int, ...], Reference]]:
        """Yield each reference to a stored array, after its filter's or export's option path."""
        for number, entry in enumerate(self.filters):
            yield from ((("filters", number), reference) for reference in entry.references())
        for name, export in self.exports.items():
            yield from ((("exports", name), reference) for reference in export.references())
