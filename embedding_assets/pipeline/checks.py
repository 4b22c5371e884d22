"""Validates the names and references that span several sections of a pipeline file."""

from pathlib import Path
from typing import Any, Self, get_args

from pydantic import ValidationInfo, model_validator

from embedding_assets.core.errors import unknown
from embedding_assets.core.options import (
    invalid,
)
from embedding_assets.core.references import ColumnName, Reference
from embedding_assets.core.sample import Modality
from embedding_assets.core.splits import split_problem
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.encoders.vae import FRAMES_IN_3D, VideoVae
from embedding_assets.exports.caption_files import CaptionFiles
from embedding_assets.exports.ordering import VectorTable
from embedding_assets.exports.sample_list import CsvExport
from embedding_assets.exports.table_rows import ITEM_COLUMNS
from embedding_assets.exports.webdataset import WebDatasetExport
from embedding_assets.filters.base import DatasetFilter
from embedding_assets.filters.exclude import Exclude
from embedding_assets.filters.resembles import Resembles
from embedding_assets.pipeline.completion import complete, with_the_buckets_of_musubi
from embedding_assets.pipeline.spec import Spec
from embedding_assets.plugins._adapters import Adapter

_OWN_ASSETS = (
    "source_scan",
    "refresh",
    "dataset",
    "raw_manifest",
    "preprocessed_hdf5",
    "selection",
    "dataset_selection",
    "text_embeddings",
    "image_embeddings",
    "video_embeddings",
)
_TABLE_COLUMNS = ("key", "shard", "status", "reason")


class CheckedSpec(Spec):
    """A pipeline file in which no two names clash, and every reference names something real."""

    @model_validator(mode="before")
    @classmethod
    def _follow_the_trainer(cls, data: Any) -> Any:
        if isinstance(data, dict) and "clusters" in data:
            example = "`- {kind: clusters, column: ENCODER/FIELD, count: 20}`"
            raise invalid(f"it is a filter. List it under `filters`, as {example}.", "clusters")
        return with_the_buckets_of_musubi(data)

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        self._check_clips()
        self._check_captioners()
        complete(self, info.context["base"] if info.context else Path.cwd())
        self._check_chunks()
        self._check_names()
        for name, encoder in self.encoders.items():
            section = f"{encoder.modality}_embeddings"
            what, valid = f"{encoder.modality} field", self.field_names(encoder.modality)
            if not valid:
                raise invalid(f"the source has no {what} to encode.", section, name)
            for field in (field for field in encoder.fields or () if field not in valid):
                raise invalid(unknown(what, field, valid), section, name, "fields")
        self._check_what_is_optional()
        vectors = [name for name, e in self.columns.items() if "embedding" in e.array_names]
        self.exports.update(
            {name: e.completed(vectors, self.splits) for name, e in self.exports.items()}
        )
        self._check_windows()
        for owner, reference in self.references():
            self._check_reference(reference, *owner, *reference.option_path)
        self._check_mentions()
        if self.download and not (self.source.names_addresses and self.source.media_fields):
            raise invalid("it needs a table whose `images` give web addresses.", "download")
        for name, export in self.exports.items():
            if export.split is not None and (problem := split_problem(self.splits, export.split)):
                raise invalid(problem, "exports", name, "split")
            texts = self.field_names("text")
            if isinstance(export, VectorTable | WebDatasetExport) and export.per is not None:
                self._check_per(name, export)
            if isinstance(export, CsvExport):
                export.check(name, texts)
            if isinstance(export, CaptionFiles) and export.text not in texts:
                raise invalid(unknown("text field", export.text, texts), "exports", name, "text")
        return self

    def _check_per(self, name: str, export: VectorTable | WebDatasetExport) -> None:
        texts = self.field_names("text") if isinstance(export, VectorTable) else []
        if export.per not in (valid := [*texts, *self.clips]):
            what = "text field or field of clips" if texts else "field of clips"
            raise invalid(unknown(what, export.per, valid), "exports", name, "per")
        for taken in ITEM_COLUMNS & {*texts, *(entry.label for entry in self.filters)}:
            problem = f"it adds the column {taken!r}. Rename the field or filter of that name."
            raise invalid(problem, "exports", name, "per")

    def _check_clips(self) -> None:
        source, videos = self.source, self.source.video_fields
        others = *source.text_columns, *source.media_fields, *self.generated_texts, *self.chunks
        for name in self.clips:
            if name in (*others, *_TABLE_COLUMNS, "split"):
                raise invalid(f"the name {name!r} is taken. Choose another.", "clips", name)
            if (field := self.cut_from(name)) not in videos:
                remedy = " Give the source `media: video`, or `videos`." * (not videos)
                problem = unknown("video field", field, videos) + remedy
                raise invalid(problem, "clips", name, "field")

    def _check_windows(self) -> None:
        """Refuse an autoencoder that would take other frames than a window was cut for."""
        for (name, field), encoder in self.columns.items():
            windows = self.clips[field].windows if field in self.clips else None
            if windows and isinstance(encoder, VideoVae):
                frames, longest = encoder.frames or FRAMES_IN_3D, max(windows.frames)
                if frames.fps != windows.fps or (frames.max or longest) < longest:
                    raise invalid(
                        f"the clips of {field!r} have up to {longest} frames at {windows.fps:g} a "
                        f"second. Set `frames: {{fps: {windows.fps:g}, max: {longest}}}`.",
                        "video_embeddings",
                        name,
                    )

    def _check_chunks(self) -> None:
        texts = self.source.text_columns
        for name, chunks in self.chunks.items():
            others = *texts, *self.source.media_fields, *self.generated_texts
            if name in (*others, *_TABLE_COLUMNS, "split"):
                raise invalid(f"the name {name!r} is taken. Choose another.", "chunks", name)
            if (field := self.cut_from(name)) not in texts:
                raise invalid(unknown("text field", field, texts), "chunks", name, "field")
            encoders = [e for column, e in self.columns.items() if column.field == name]
            if not chunks.tokenizer and not any(isinstance(e, TextEncoder) for e in encoders):
                raise invalid("set `tokenizer` to the model whose tokens count.", "chunks", name)
        for column in self.precomputed:
            if column.field in self.span_fields or column.field in self.generated_texts:
                problem = "a precomputed vector belongs to a field of the source. Name one."
                raise invalid(problem, self.section_of(column.encoder), column.encoder, "fields")

    def _check_what_is_optional(self) -> None:
        fields = [*self.source.text_columns, *self.source.media_fields]
        for field in self.source.optional or ():
            if field not in fields:
                raise invalid(unknown("field", field, fields), "source", "optional")
            for name, export in self.exports.items() if field in self.source.media_fields else ():
                if export.folder is None:
                    problem = f"it writes beside images, so {field!r} cannot be optional."
                    raise invalid(problem, "exports", name)

    def _check_use(self, column: ColumnName, section: str | int, entry: str | int) -> None:
        """Refuse a filter or an export that could not do its job with this column."""
        user = self.filters[int(entry)] if section == "filters" else self.exports[str(entry)]
        if column.field in self.optional_fields and not isinstance(
            user, VectorTable | WebDatasetExport
        ):
            raise invalid(
                f"it needs {column} of every sample. Remove that field from `source.optional`, or "
                "name another output.",
                section,
                entry,
            )
        if isinstance(user, DatasetFilter | Exclude) and column.field in self.span_fields:
            part = "chunk" if column.field in self.chunks else "clip"
            raise invalid(
                f"it compares one vector for each sample, and {column} has one for each {part}. "
                f"Encode {self.cut_from(column.field)!r} too, and name that.",
                section,
                entry,
            )
        encodes = isinstance(user, Exclude) or (isinstance(user, Resembles) and user.images)
        if encodes and column in self.precomputed:
            problem = (
                f"it must encode the listed images, so it cannot use the precomputed {column}."
            )
            raise invalid(f"{problem} Name another output, or none.", section, entry)

    def _check_captioners(self) -> None:
        texts, images = self.source.text_columns, [field.name for field in self.media_fields]
        for name, captioner in self.generated_texts.items():
            path = "generated_texts", name
            if not images:
                raise invalid("the source has no image field to describe.", *path)
            if name in (*texts, *images, *self.encoders, *_TABLE_COLUMNS, "split"):
                remedy = f", and set `fallback_for: {name}`" * (name in texts)
                raise invalid(f"the name {name!r} is taken. Choose another{remedy}.", *path)
            if captioner.image not in (None, *images):
                raise invalid(unknown("image field", str(captioner.image), images), *path, "image")
            if (own := captioner.fallback_for) is not None and own not in texts:
                raise invalid(unknown("text field", own, texts), *path, "fallback_for")
            origin = self.generated_fields[name].origin
            if own is not None and origin.is_of_clips:
                problem = "each clip gets a text of its own, so no text of the video can stand in."
                raise invalid(f"{problem} Remove it.", *path, "fallback_for")
            if captioner.frames and origin.modality != "video":
                raise invalid("applies only to a field of videos or clips.", *path, "frames")
            for quoted in self.generated_fields[name].origin.quoted:
                if quoted in self.generated_texts:
                    raise invalid(
                        f"{quoted!r} is a generated text. Quote only the source.", *path, "prompt"
                    )

    def _check_mentions(self) -> None:
        valid = {f"{modality} field": self.field_names(modality) for modality in get_args(Modality)}
        valid["image or video field"] = [field.name for field in self.media_fields]
        valid["score"] = []
        for entry in (entry for entry in self.filters_in_order if entry is not self.overrides):
            option_path = "filters", self.filters.index(entry)
            for option, column in entry.source_columns().items():
                if column in self.cluster_names and column not in valid["score"]:
                    raise invalid(
                        f"put the filter {column!r} before this one.", *option_path, option
                    )
            for option, what, name in entry.mentions():
                if name is None and not valid[what]:
                    raise invalid(f"the source has no {what}.", *option_path)
                if name is not None and name not in valid[what]:
                    raise invalid(unknown(what, name, valid[what]), *option_path, option)
            valid["score"].append(entry.label)

    def _check_names(self) -> None:
        texts, own = self.field_names("text"), [*_TABLE_COLUMNS, *["split"] * bool(self.splits)]
        for field in texts:
            if field in (*self.source.media_fields, *own):
                raise invalid(
                    f"the field name {field!r} is taken. Choose another.", "source", "texts"
                )
        owners = dict.fromkeys(self.measurers, "what a filter measures")
        for modality in get_args(Modality):
            for name in getattr(self, section := f"{modality}_embeddings"):
                if name in owners:
                    raise invalid(f"{owners[name]} has this name. Choose another.", section, name)
                owners[name] = f"{'an' if modality == 'image' else 'a'} {modality} encoder"
        taken = {*texts, *own, *["overrides"] * bool(self.overrides)}
        for number, entry in enumerate(self.filters):
            if entry.label in taken:
                raise invalid(f"the name {entry.label!r} is taken. Set `name:`.", "filters", number)
            taken.add(entry.label)
        assets = *_OWN_ASSETS, *["generated_texts"] * bool(self.generated_texts)
        seen: dict[tuple[object, ...], str] = {}
        for name, export in self.exports.items():
            if name in assets or (self.download and name == "downloaded_images"):
                raise invalid("an asset has this name. Choose another.", "exports", name)
            if export.folder is None and not self.source.media_fields:
                raise invalid("it writes beside images, and the source has none.", "exports", name)
            if export.folder is None and self.download:
                raise invalid(
                    "it writes beside image files, and downloads have none.", "exports", name
                )
            if (other := seen.setdefault(export.identity, name)) != name:
                raise invalid(f"it writes where {other!r} does. Change its path.", "exports", name)

    def _check_reference(self, reference: Reference, *option_path: str | int) -> None:
        ref = reference.target
        valid = {
            column: encoder
            for column, encoder in self.columns.items()
            if encoder.modality in (reference.modality or encoder.modality).split(" or ")
        }
        if ref.column not in valid:
            problem = unknown("encoder output", str(ref.column), map(str, valid))
            if not valid:
                problem += f" The pipeline has no {reference.modality or 'such'} encoder."
            raise invalid(problem, *option_path)
        if option_path[0] == "filters" and valid[ref.column].only == "kept":
            raise invalid(
                f"{ref.column} has `only: kept`, so it is computed after the filters. Remove that "
                "option, or filter on another output.",
                *option_path,
            )
        self._check_use(ref.column, *option_path[:2])
        if isinstance(encoder := valid[ref.column], Adapter) and encoder.has_lost_its_code:
            return  # The version was checked when it was made.
        arrays = encoder.array_names
        if ref.array is not None and ref.array not in arrays:
            raise invalid(unknown("array", ref.array, arrays), *option_path)
        if not set(reference.needs) <= set(arrays):
            raise invalid(
                f"needs an output with {' and '.join(reference.needs)}, and {ref.column} has "
                f"{', '.join(arrays)}. Change that encoder's `output` or `kind`.",
                *option_path,
            )
        if wrong := reference.unmet_by(valid[ref.column]):
            need = f"needs the encoder {ref.column.encoder!r} to have {wrong}."
            raise invalid(f"{need} {reference.remedy}".strip(), *option_path)
