"""The `webdataset` export: a tar for each shard, or tars repacked to a number of samples."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Annotated, Any, BinaryIO, Self
from urllib.parse import quote

import numpy as np
from msgspec.structs import replace as replace_struct
from pydantic import Field, PositiveInt, model_validator

from embedding_assets.core.digests import digest_of, digest_text
from embedding_assets.core.options import LocationText, invalid
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.sample import Sample, field_and_number
from embedding_assets.exports.base import (
    Output,
    Scope,
)
from embedding_assets.exports.clips import clip_files, place_of
from embedding_assets.exports.gathering import Gatherer
from embedding_assets.exports.ordering import OrderedExport
from embedding_assets.exports.packing import Described, Packer
from embedding_assets.exports.tar import npy_bytes, write_tar
from embedding_assets.store.fields import clip_captions, fallbacks
from embedding_assets.store.reader import KeptSample, ShardReader
from embedding_assets.store.samples import SourceFacts

_LONGEST_NAME = 220
"""The longest escaped key. It leaves room for an extension within a file name's 255 bytes."""


def escape_key(key: str) -> str:
    """Percent-encode a key, so that it has no dot or slash.

    `urllib.parse.unquote` reverses this, except for a name that is too long to extract. Such a name
    is cut short, and ends in the key's digest.
    """
    name = quote(key, safe="").replace(".", "%2E")
    return name if len(name) <= _LONGEST_NAME else f"{name[:150]}~{digest_text(key)}"


class WebDatasetExport(OrderedExport):
    """Writes a WebDataset tar for each shard, and a `sizes.json` with the number of samples in each
    tar."""

    summary = "WebDataset tars of the kept samples, with sizes.json."
    file_format = "file"
    holds_images = True
    index = "sizes.json"

    path: LocationText
    """The folder to write."""
    arrays: dict[str, ArrayRef] = {}
    """For each member, such as `dino.npy`, the encoder output to write into it."""
    image_extension: Annotated[str, Field(pattern=r"^[a-z0-9]+$")] | None = None
    """The extension of every image. By default it is the format of the source's first images if
    they share one, and otherwise `jpg`. The bytes are always the originals."""
    columns: list[str] | None = None
    """The source columns to write into each sample's JSON. By default all are written."""
    scores: bool = False
    """Add the filters' scores to each sample's JSON."""
    digits: PositiveInt = 5
    """The number of digits in a tar's name."""
    repack: PositiveInt | None = None
    """Fill each tar with this many samples, whatever their shards. A sample stays in its tar from
    run to run."""
    per: str | None = None
    """A field of clips. Each clip is then a sample of its own in the tar, with its own MP4 file."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.arrays:
            if not re.fullmatch(r"[a-z0-9_.-]+\.npy", name):
                hint = "must be in lower case and end in .npy, so that webdataset decodes it."
                raise invalid(hint, "arrays", name)
        if self.per and self.repack:
            problem = "it counts videos, so it cannot be used with `per`. Set `shard_size` instead."
            raise invalid(problem, "repack")
        self.refuse_numbered(self.arrays, r"\.[0-9]+(?=\.npy$)")
        return self

    @property
    def spans_shards(self) -> bool:
        return self.repack is not None

    @property
    def is_packed(self) -> bool:
        return self.spans_shards

    @property
    def source_columns(self) -> tuple[str, ...]:
        return tuple(self.columns or ())

    def written_columns(self, present: Sequence[str], source: SourceFacts) -> Sequence[str]:
        return present if self.columns is None else self.columns

    def outputs(self, scope: Scope) -> Iterator[Output]:
        usual, scope = scope.origin.source.extensions, replace(scope, per=self.per)
        clusters = scope.origin.clusters
        record = partial(self._record, usual, clusters)

        def describe(_: ShardReader | None, samples: list[KeptSample]) -> Described:
            order = samples[0].order() if samples and self.scores else ""
            digests = [self._digest(kept, usual) for kept in samples]
            if clusters:
                digests = list(
                    map(digest_of, digests, (_clusters_of(k, clusters) for k in samples))
                )
            return Described(digests, [""] * len(samples), {"order": order})

        if self.repack is not None:
            packer = Packer(self, scope, describe)
            gatherer = Gatherer(scope, packer.samples_at, record, self.shuffle)
            for file in packer.files("", f"shuffle/{self.seed}" * self.shuffle, self.repack):
                content = self.content(file.digests)
                output = gatherer.output(self._name(file.number), content, file.rows, _write)
                order = packer.facts_at(file.rows.min())["order"] if len(file.rows) else ""
                yield output._replace(basis=order, parts=file.parts)
        elif (samples := scope.kept()) or self.split is None:  # Most shards may lack a split.
            digests, _, facts = describe(None, samples)
            row_of = {kept.key: row for row, kept in enumerate(samples)}
            rows = np.array([row_of[key] for key in self.in_order(row_of)], int)
            gatherer = Gatherer(scope, partial(map, samples.__getitem__), record, self.shuffle)
            content = self.content([digests[row] for row in rows])
            output = gatherer.output(self._name(int(scope.shard)), content, rows, _write)
            count = sum(
                len(kept.decision.captions[self.per]) if self.per else 1 for kept in samples
            )
            yield output._replace(basis=facts["order"], samples=count)

    def _name(self, number: int) -> str:
        return f"{number:0{self.digits}d}.tar"

    def _digest(self, kept: KeptSample, usual: Mapping[str, str]) -> str:
        arrays = [self.checksum(kept, ref) for ref in self.arrays.values()]
        images = [(field, ref.digest) for field, ref in kept.sample.images.items()]
        captions = [(field, _captions(kept, field)) for field in kept.sample.texts]
        scores = (kept.decision.scores, kept.sample.texts) if self.scores else None
        row = kept.sample.row_json if self.columns is None else self._row(kept.sample)
        names = [own for name in kept.sample.images if (own := self._renamed(kept, name, usual))]
        names += [name] if "~" in (name := escape_key(kept.key)[150:]) else []
        if per := self.per:
            places = [place_of(kept.sample, per, number) for number in kept.decision.captions[per]]
            names.append(digest_of(places, [kept.checksums(ref) for ref in self.arrays.values()]))
        return digest_of(kept.key, images, captions, row, scores, arrays, *names)

    def _row(self, sample: Sample) -> dict[str, Any]:
        row = sample.row
        return row if self.columns is None else {c: row[c] for c in self.columns if c in row}

    def _renamed(self, kept: KeptSample, name: str, usual: Mapping[str, str]) -> str | None:
        """Return the field's extension, if an image gets it in place of its own format's."""
        if self.image_extension or not (extension := usual.get(field_and_number(name)[0])):
            return None
        if not kept.sample.images[name].digest:  # It is optional, and absent.
            return None
        own = kept.shard.image_header(kept.key, name).extension
        return None if own in (extension, "npy", "heic") else extension

    def _record(
        self, usual: Mapping[str, str], clusters: Sequence[str], kept: KeptSample
    ) -> list[tuple[str, bytes]]:
        key, added = escape_key(kept.key), _clusters_of(kept, clusters)
        if self.per is not None:
            return list(self._clip_members(kept, self.per, key, added))
        members = *self._files(kept, usual), *self._other_members(kept, added)
        return [(f"{key}.{extension}", data) for extension, data in members]

    def _clip_members(
        self, kept: KeptSample, per: str, key: str, added: Mapping[str, Any]
    ) -> Iterator[tuple[str, bytes]]:
        """Yield each clip's tar members: its MP4 file, its texts and arrays, and the video's."""
        file_of, sample = clip_files(kept, per), kept.sample
        own = [per, *clip_captions(kept.shard.fields.values()).get(per, ())]
        for number in kept.decision.captions[per]:
            only = {field: [number] for field in own}
            decision = replace_struct(kept.decision, captions=kept.decision.captions | only)
            place = dict(zip(("item", "start", "end"), place_of(sample, per, number), strict=True))
            members = self._other_members(kept._replace(decision=decision), {**added, **place})
            for extension, data in (("mp4", file_of(number)), *members):
                yield f"{key}_{number:05d}.{extension}", data

    def _files(self, kept: KeptSample, usual: Mapping[str, str]) -> Iterator[tuple[str, bytes]]:
        """Yield the extension and the bytes of each of a sample's images or videos.

        The first gets a bare extension. Later ones have their field's name before the extension.
        """
        sample = kept.sample
        for position, (name, ref) in enumerate(sample.images.items()):
            if not ref.digest:
                continue
            extension = self.image_extension or self._renamed(kept, name, usual)
            extension = extension or kept.shard.image_header(kept.key, name).extension
            member = f"{name.replace('#', '.')}.{extension}" if position else extension
            yield member, kept.shard.read_image(ref)

    def _other_members(
        self, kept: KeptSample, added: Mapping[str, Any]
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the texts, the JSON and the arrays. The JSON also holds what is `added`."""
        sample = kept.sample
        for position, field in enumerate(sample.texts):
            lines = [" ".join(text.splitlines()) for text in _captions(kept, field)]
            lines = lines if self.captions == "all" else list(dict.fromkeys(lines))
            yield f"{field}.txt" if position else "txt", "\n".join(lines).encode()
        row = self._row(sample) | {"source_key": kept.key, **added}
        if self.scores:
            row["scores"] = {
                name: dict(zip(sample.texts[field], scores, strict=True))
                for scored, scores in kept.decision.scores.items()
                for name, field in [scored.split("/")]
                if field in sample.texts
            }
        yield "json", json.dumps(row, ensure_ascii=False, allow_nan=False).encode()
        for name, array in self.arrays.items():
            if kept.numbers(array) and not self.has_each_caption(kept, array):
                yield name, npy_bytes(kept.array(array))
                if array.field in sample.texts or len(kept.numbers(array)) == 1:
                    continue
            for line, values in enumerate(kept.each_array(array)):
                yield f"{name.removesuffix('npy')}{line}.npy", npy_bytes(values)


def _clusters_of(kept: KeptSample, names: Sequence[str]) -> dict[str, int | None]:
    scores = kept.decision.best_scores() if names else {}
    return {name: int(scores[name]) if name in scores else None for name in names}


def _write(samples: Iterator[list[tuple[str, bytes]]], file: BinaryIO) -> None:
    write_tar(file, chain.from_iterable(samples))


def _captions(kept: KeptSample, field: str) -> list[str]:
    """Return a field's surviving captions, or its fallback's if the sample has no text there.

    The fallback is needed because trainers read `txt` whatever the fields are.
    """
    if not kept.sample.texts[field]:
        field = fallbacks(kept.shard.fields.values()).get(field, [field])[0]
    return kept.captions(field)
