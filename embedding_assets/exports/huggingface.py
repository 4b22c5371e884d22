"""A folder that `datasets.load_dataset` reads: Parquet files for each split, and a dataset card."""

import io
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import PositiveInt

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import LocationText
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.source_columns import ColumnType
from embedding_assets.exports.base import Output, Scope
from embedding_assets.exports.dataset_card import Card
from embedding_assets.exports.gathering import Gatherer
from embedding_assets.exports.ordering import OrderedExport, Packing
from embedding_assets.exports.parquet import plain_values
from embedding_assets.exports.table_rows import Rows
from embedding_assets.images.decode import Picture
from embedding_assets.store.reader import KeptSample

_IMAGES_IN_A_GROUP = 100
"""As `datasets` writes them. A reader holds a row group at a time."""


class HuggingFaceExport(OrderedExport):
    summary = "A Hugging Face dataset of the kept samples: images, texts, vectors and a card."
    file_format = "parquet"
    needs = ("embedding",)
    holds_images = True
    describes_pipeline = True

    path: LocationText
    arrays: dict[str, ArrayRef] = {}
    """Per feature, a column of pooled vectors. Unset, all of those."""
    columns: list[str] | None = None
    """Of the source. Unset, all but those named as a field or the key."""
    repack: PositiveInt = 1000
    """The most samples in a file. A sample keeps its file."""

    @property
    def spans_shards(self) -> bool:
        return True

    @property
    def is_packed(self) -> bool:
        return True

    @property
    def follows_splits(self) -> bool:
        return True

    @property
    def source_columns(self) -> tuple[str, ...]:
        return tuple(self.columns or ())

    def completed(self, vectors: list[ColumnName]) -> Self:
        arrays = {f"{name.encoder}_{name.field}": ArrayRef(name) for name in vectors}
        is_set = "arrays" in self.model_fields_set
        return self if is_set else self.model_copy(update={"arrays": arrays})

    def outputs(self, scope: Scope) -> Iterator[Output]:
        card, types = Card(scope.origin, self.arrays), defaultdict[str, ColumnType](ColumnType)
        shard_of: dict[str, str] = {}
        splits: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for shard in scope.dataset.shards():
            card.add(scope.dataset.shard(shard))
            for kept in scope.kept(shard):
                cells = self._cells(scope, kept)
                for column, value in cells.items():
                    types[column].add(value)
                shard_of[kept.key] = shard
                splits[scope.split_of(kept)][kept.key] = self._digest(kept, cells)
        typed = {column: types[column].arrow for column in self.columns or sorted(types)}
        group = _IMAGES_IN_A_GROUP if scope.origin.has_images else Rows.group
        rows = Rows(self.arrays, self.captions == "all", typed, None, _image, group)
        gatherer = Gatherer(scope, shard_of, rows.read, self.shuffle)
        schema = [(column, str(kind)) for column, kind in typed.items()], list(self.arrays)
        named = _named(splits, scope)
        for split, digests in named.items():
            packing = Packing(scope.ledger, f"{split}/{self.seed if self.shuffle else ''}")
            for number, members in enumerate(packing.pack(self.in_order(digests), self.repack)):
                if keys := self.in_order(gatherer.by_shard(members)):
                    content = self.content(schema, [digests[key] for key in keys])
                    path = f"data/{split}-{number:05d}.parquet"
                    output = gatherer.output(path, content, keys, rows.write)
                    yield output._replace(parts=packing.parts(number, members))
        text = card.text({split: len(digests) for split, digests in named.items()}).encode()

        def write_card(file: Any, _: object) -> None:
            file.write(text)

        yield Output("README.md", digest_bytes(text), write_card, samples=0)

    def _cells(self, scope: Scope, kept: KeptSample) -> dict[str, Any]:
        sample, row = kept.sample, kept.sample.row
        if self.columns is not None:
            return {column: row.get(column) for column in self.columns}
        # The source's own `split` would contradict the files'.
        own = {"key", *sample.texts, *sample.images, *["split"] * bool(scope.origin.splits)}
        return {column: value for column, value in row.items() if column not in own}

    def _digest(self, kept: KeptSample, cells: Mapping[str, Any]) -> str:
        images = [ref.digest for ref in kept.sample.images.values()]
        arrays = [self.checksum(kept, ref) for ref in self.arrays.values()]
        return digest_of(plain_values(kept), kept.order(), images, arrays, cells)


def _named(splits: Mapping[str, dict[str, str]], scope: Scope) -> dict[str, dict[str, str]]:
    """Under names that `datasets` takes, in the order of the pipeline file."""
    options = scope.origin.splits
    order = [name for name in (options and options.names) or sorted(splits) if name in splits]
    names = {split: re.sub(r"\W", "_", split) or "unassigned" for split in order}
    if options is None:
        return dict.fromkeys(["train"] * len(splits), splits.get("", {}))
    counts = Counter(name.casefold() for name in names.values())
    for split, name in names.items():
        if counts[name.casefold()] > 1 or name.casefold() == "all":
            raise PipelineError(
                f"The split {split!r} cannot be named {name!r} in a Hugging Face dataset, as that "
                "name is taken. Rename it; `source.values` maps a column to other names."
            )
    return {name: splits[split] for split, name in names.items()}


def _image(kept: KeptSample, field: str) -> bytes:
    """The original bytes; or a PNG of what Pillow would not open."""
    data = kept.shard.read_image(kept.sample.images[field])
    if kept.shard.image_header(kept.key, field).extension not in ("npy", "heic"):
        return data
    if (picture := Picture(data, sys.maxsize)).tensor is not None:
        raise PipelineError(
            f"The image of {kept.key!r} is a normalised tensor, which `datasets` cannot "
            "show. Export it with `kind: webdataset`, or its vectors with `kind: parquet`."
        )
    picture.pixels("apply", None).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
