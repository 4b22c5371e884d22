"""WebDataset tars: one for each shard, or repacked to a number of samples."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Annotated, BinaryIO, Self
from urllib.parse import quote

from pydantic import Field, PositiveInt, model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.options import LocationText, invalid
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.exports.base import (
    Existing,
    Export,
    Output,
    Scope,
    array_references,
)
from embedding_assets.exports.tar import npy_bytes, write_tar
from embedding_assets.store.ledger import Entry
from embedding_assets.store.reader import KeptSample


def escape_key(key: str) -> str:
    """A key with no dot or slash. `urllib.parse.unquote` reverses it."""
    return quote(key, safe="").replace(".", "%2E")


class WebDatasetExport(Export):
    summary = "WebDataset tars of the kept samples, with sizes.json."
    file_format = "file"
    holds_images = True
    index = "sizes.json"

    path: LocationText
    arrays: dict[str, ArrayRef] = {}
    """Per member, such as `dino.npy`, its column."""
    image_extension: Annotated[str, Field(pattern=r"^[a-z0-9]+$")] | None = None
    """Unset, each image's true format. The bytes are the originals either way."""
    scores: bool = False
    """Add every caption's score to the JSON."""
    digits: PositiveInt = 5
    repack: PositiveInt | None = None
    """Fill tars with up to this many samples, whatever their shards. A sample keeps its tar."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.arrays:
            if not re.fullmatch(r"[a-z0-9_.-]+\.npy", name):
                hint = "must be in lower case and end in .npy, so that webdataset decodes it."
                raise invalid(hint, "arrays", name)
        return self

    @property
    def folder(self) -> str:
        return self.path

    @property
    def spans_shards(self) -> bool:
        return self.repack is not None

    def references(self) -> list[Reference]:
        return array_references(self.arrays)

    def outputs(self, scope: Scope) -> Iterator[Output]:
        if self.repack is None:
            members = {kept.key: (scope.shard, self._digest(kept)) for kept in scope.kept()}
            yield self._tar(scope, int(scope.shard), members)
            return
        members = {kept.key: (kept.shard.name, self._digest(kept)) for kept in scope.all_kept()}
        for number, keys in enumerate(_pack(members, packing_of(scope.ledger), self.repack)):
            tar = self._tar(scope, number, {key: members[key] for key in keys})
            yield tar._replace(parts=keys)

    def _tar(self, scope: Scope, number: int, members: dict[str, tuple[str, str]]) -> Output:
        """`members` gives each key's shard and digest."""
        shard_keys = sorted((int(shard), key, shard) for key, (shard, _) in members.items())
        content = self.content([members[key][1] for _, key, _ in shard_keys])
        write = partial(self._write, scope, [(shard, key) for _, key, shard in shard_keys])
        first = (scope.dataset.shard(shard).kept_sample(key) for _, key, shard in shard_keys[:1])
        order = "".join(kept.order() for kept in first) if self.scores else ""
        return Output(f"{number:0{self.digits}d}.tar", content, write, len(members), order)

    def _digest(self, kept: KeptSample) -> str:
        arrays = [kept.checksums(ref)[0] for ref in self.arrays.values()]
        images = [(field, ref.digest) for field, ref in kept.sample.images.items()]
        captions = [(field, kept.captions(field)) for field in kept.sample.texts]
        scores = (kept.decision.scores, kept.sample.texts) if self.scores else None
        return digest_of(kept.key, images, captions, kept.sample.row_json, scores, arrays)

    def _write(
        self, scope: Scope, shard_keys: list[tuple[str, str]], file: BinaryIO, _: Existing | None
    ) -> None:
        members = (
            (f"{escape_key(key)}.{extension}", data)
            for shard, key in shard_keys
            for extension, data in self._members(scope.dataset.shard(shard).kept_sample(key))
        )
        write_tar(file, members)

    def _members(self, kept: KeptSample) -> Iterator[tuple[str, bytes]]:
        """The first image and text field get bare extensions, and later ones their field's name."""
        sample = kept.sample
        for position, (field, ref) in enumerate(sample.images.items()):
            extension = self.image_extension or kept.shard.image_header(kept.key, field).extension
            yield f"{field}.{extension}" if position else extension, kept.shard.read_image(ref)
        for position, field in enumerate(sample.texts):
            lines = dict.fromkeys(" ".join(text.splitlines()) for text in kept.captions(field))
            yield f"{field}.txt" if position else "txt", "\n".join(lines).encode()
        row = sample.row | {"source_key": kept.key}
        if self.scores:
            row["scores"] = {
                name: dict(zip(sample.texts[field], scores, strict=True))
                for scored, scores in kept.decision.scores.items()
                for name, field in [scored.split("/")]
                if field in sample.texts
            }
        yield "json", json.dumps(row, ensure_ascii=False, allow_nan=False).encode()
        for name, array in self.arrays.items():
            yield name, npy_bytes(kept.array(array))


def packing_of(ledger: Mapping[str, Entry]) -> list[list[str]]:
    """The keys of each repacked tar."""
    return [
        ledger[path].parts for path in sorted(ledger, key=lambda p: int(p.removesuffix(".tar")))
    ]


def _pack(keys: Iterable[str], earlier: list[list[str]], size: int) -> list[list[str]]:
    """Keys stay in their tar. New ones fill the last tar and then open new ones."""
    waiting = dict.fromkeys(keys)
    tars = []
    for before in earlier:
        tars.append([key for key in before if key in waiting][:size])
        for key in tars[-1]:
            del waiting[key]
    while tars and not tars[-1]:
        tars.pop()
    for key in waiting:
        if not tars or len(tars[-1]) >= size:
            tars.append([])
        tars[-1].append(key)
    return tars
