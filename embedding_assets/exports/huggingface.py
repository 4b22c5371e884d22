"""The `huggingface` export: Parquet files for each split and a card, for `load_dataset`."""

import io
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from pydantic import PositiveInt, PrivateAttr

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Sample
from embedding_assets.core.source_columns import ColumnType
from embedding_assets.core.splits import Splits
from embedding_assets.exports.base import Output, Scope, checked_path_length
from embedding_assets.exports.dataset_card import Card, facts_for_the_card
from embedding_assets.exports.features import arrow_type, is_class_label
from embedding_assets.exports.gathering import Gatherer
from embedding_assets.exports.ordering import VectorTable
from embedding_assets.exports.packing import Described, Packer
from embedding_assets.exports.parquet import plain_values
from embedding_assets.exports.table_rows import Rows
from embedding_assets.images.decode import Picture
from embedding_assets.store.reader import KeptSample, ShardReader
from embedding_assets.store.samples import SourceFacts

_IMAGES_IN_A_GROUP = 100
"""The rows in a row group with images, as in `datasets`. A reader holds one group at a time."""
_VIDEOS_IN_A_GROUP = 10


class HuggingFaceExport(VectorTable):
    """Writes a folder that `datasets.load_dataset` reads, with images, splits and a dataset card.

    Nothing is uploaded.
    """

    summary = "A Hugging Face dataset of the kept samples: images, texts, vectors and a card."
    holds_images = True
    describes_pipeline = True

    columns: list[str] = []
    """The source columns to publish. Class labels are always published, and nothing else is unless
    you list it."""
    repack: PositiveInt = 1000
    """The most samples in a file. A sample stays in its file from run to run."""
    _splits: Splits | None = PrivateAttr(None)

    @property
    def spans_shards(self) -> bool:
        return True

    @property
    def is_packed(self) -> bool:
        return True

    @property
    def source_columns(self) -> tuple[str, ...]:
        return tuple(self.columns)

    def written_columns(self, present: Sequence[str], source: SourceFacts) -> Sequence[str]:
        labels = (name for name, feature in source.features.items() if is_class_label(feature))
        return list(dict.fromkeys([*self.columns, *labels]))

    def completed(self, vectors: list[ColumnName], splits: Splits | None) -> Self:
        self._splits = splits
        return super().completed(vectors, splits)

    @property
    def claims_paths(self) -> bool:
        """Whether split names come from the data, and so must be checked as parts of paths."""
        return self._splits is None or self._splits.names is None

    def claim(self, sample: Sample) -> None:
        split = _split_of(self._splits, sample, {})
        checked_path_length(re.sub(r"\W", "_", split), len("-00000.parquet"))

    def outputs(self, scope: Scope) -> Iterator[Output]:
        source, scope = scope.origin.source, replace(scope, per=self.per)
        items = self.rows(scope, {}) if self.per else None
        columns = self.written_columns((), source)

        def describe(shard: ShardReader, samples: list[KeptSample]) -> Described:
            rows = (kept.sample.row if columns else {} for kept in samples)
            cells = [{column: row.get(column) for column in columns} for row in rows]
            kinds = {c: ColumnType((own[c] for own in cells), structs=True) for c in columns}
            return Described(
                list(map(partial(self._digest, items), samples, cells)),
                [
                    _split_of(scope.origin.splits, kept.sample, kept.decision.scores)
                    for kept in samples
                ],
                {
                    "examples": {column: kind.examples() for column, kind in kinds.items()},
                    "card": facts_for_the_card(shard, scope.origin),
                },
            )

        packer = Packer(self, scope, describe)
        facts = packer.census.facts
        card = Card(scope.origin, self.arrays, [own["card"] for own in facts])
        types = {
            column: ColumnType((v for own in facts for v in own["examples"][column]), structs=True)
            for column in columns
        }
        features = {
            c: f for c, f in source.features.items() if c in types and arrow_type(f) is not None
        }
        typed = {c: arrow_type(features[c]) if c in features else types[c].arrow for c in types}
        group = _IMAGES_IN_A_GROUP if scope.origin.has_images else Rows.group
        group = _VIDEOS_IN_A_GROUP if scope.origin.videos else group
        rows = self.rows(scope, typed, read_image=_image, group=group, features=features)
        gatherer = Gatherer(scope, packer.samples_at, rows.read, self.shuffle)
        schema = (
            [(column, str(kind)) for column, kind in typed.items()],
            list(self.arrays),
            features,
            source.lists,
            *scope.origin.optional,
        )
        named = _named(packer.groups, scope)
        for name, split in named.items():
            for file in packer.files(
                split, f"{name}/{self.seed if self.shuffle else ''}", self.repack
            ):
                if len(file.rows):
                    path = f"data/{name}-{file.number:05d}.parquet"
                    content = self.content(schema, file.digests)
                    yield gatherer.output(path, content, file.rows, rows.write)._replace(
                        parts=file.parts
                    )
        text = card.text({name: packer.groups[split] for name, split in named.items()}).encode()

        def write_card(file: Any, _: object) -> None:
            file.write(text)

        yield Output("README.md", digest_bytes(text), write_card, samples=0)

    def _digest(self, items: Rows | None, kept: KeptSample, cells: Mapping[str, Any]) -> str:
        images = [ref.digest for ref in kept.sample.images.values()]
        arrays = [self.checksum(kept, ref) for ref in self.arrays.values()]
        each = items.digests(kept) if items else ()
        return digest_of(plain_values(kept), kept.order(), images, arrays, cells, *each)


def _split_of(splits: Splits | None, sample: Sample, scores: Mapping[str, Any]) -> str:
    """Return a sample's split. Without `splits`, this is the value of its source column `split`."""
    if splits is not None:
        return splits.of_sample(sample, scores)
    split = sample.row.get("split") if '"split":' in sample.row_json else None
    return split.strip() if isinstance(split, str) else ""


def _named(splits: Mapping[str, int], scope: Scope) -> dict[str, str]:
    """Return the splits by names that `datasets` accepts, in the order of the pipeline file."""
    options = scope.origin.splits
    order = [name for name in (options and options.names) or sorted(splits) if name in splits]
    names = {split: re.sub(r"\W", "_", split) or "unassigned" for split in order}
    if options is None and splits.keys() <= {""}:
        return dict.fromkeys(["train"] * len(splits), "")
    counts = Counter(name.casefold() for name in names.values())
    for split, name in names.items():
        if counts[name.casefold()] > 1 or name.casefold() == "all":
            raise PipelineError(
                f"The split {split!r} cannot be named {name!r} in a Hugging Face dataset, as that "
                "name is taken. Rename it; `source.values` maps a column to other names."
            )
    return {name: split for split, name in names.items()}


def _image(kept: KeptSample, field: str) -> bytes:
    """Return an image's original bytes, or a PNG if Pillow could not open that format."""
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
