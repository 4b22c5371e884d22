"""The base classes of the exports whose files hold many samples, and their options."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import pyarrow as pa
from pydantic import NonNegativeInt, model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.options import LocationText, invalid
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.splits import Splits
from embedding_assets.exports.base import Export, Scope
from embedding_assets.exports.table_rows import Rows
from embedding_assets.store.reader import KeptSample


class OrderedExport(Export):
    """The base of the exports whose files hold many samples in an order."""

    shuffle: bool = False
    """Order the samples by a hash of their keys. Without `repack`, each file is shuffled by
    itself."""
    seed: NonNegativeInt = 0
    """Another seed gives another shuffle."""
    captions: Literal["first", "all"] = "first"
    """Whether arrays are written for the `first` caption that the filters kept, or for `all` of
    them."""

    @model_validator(mode="after")
    def _check_seed(self) -> Self:
        if self.seed and not self.shuffle:
            raise invalid("it seeds the shuffle. Set `shuffle: true`, or remove it.", "seed")
        return self

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """Return the keys in the order to write them: as given, or shuffled by a hash.

        The hash differs from that of the splits, or else a file would hold only one split.
        """
        if not self.shuffle:
            return list(keys)
        return sorted(keys, key=self.place_in_the_shuffle)

    def place_in_the_shuffle(self, key: str) -> str:
        return digest_of("shuffle", self.seed, key)

    def has_each_caption(self, kept: KeptSample, ref: ArrayRef) -> bool:
        return self.captions == "all" and ref.field in kept.sample.texts

    def checksum(self, kept: KeptSample, ref: ArrayRef) -> object:
        """Return the checksum, or the list of checksums, of the arrays written for `ref`."""
        checksums = kept.checksums(ref)
        is_list = len(checksums) > 1 and ref.field not in kept.sample.texts
        return checksums if self.captions == "all" or is_list or not checksums else checksums[0]

    def refuse_numbered(self, names: Iterable[str], pattern: str) -> None:
        """Refuse an array name that collides with a numbered name made by `captions: all`.

        `pattern` matches the number in such a name.
        """
        for name in (names := list(names)) if self.captions == "all" else ():
            if (bare := re.sub(pattern, "", name)) != name and bare in names:
                raise invalid(f"a caption of {bare!r} gets this name. Rename it.", "arrays", name)

    def claimed(self, before: Sequence[str], now: Sequence[str]) -> list[str]:
        """Return only the new parts, so that a run after a crash follows the whole new packing."""
        return list(now)


class VectorTable(OrderedExport):
    """The base of the exports that write tables of vectors."""

    file_format = "parquet"
    needs = ("embedding",)

    path: LocationText
    """The folder to write."""
    arrays: dict[str, ArrayRef] = {}
    """For each name in the table, an encoder output of pooled vectors. By default all such outputs
    are written, as `<encoder>_<field>`."""
    per: str | None = None
    """A field of texts, chunks or clips. Each of its items then gets a row of its own."""

    @property
    def follows_splits(self) -> bool:
        return True

    def rows(self, scope: Scope, source_columns: Mapping[str, pa.DataType], **others: Any) -> Rows:
        """Return the `Rows` that converts this export's samples into table rows."""
        every_caption = self.captions == "all"
        return Rows(scope.origin, self.arrays, every_caption, self.per, source_columns, **others)

    def completed(self, vectors: list[ColumnName], splits: Splits | None) -> Self:
        arrays = {f"{name.encoder}_{name.field}": ArrayRef(name) for name in vectors}
        is_set = "arrays" in self.model_fields_set
        return self if is_set else self.model_copy(update={"arrays": arrays})
