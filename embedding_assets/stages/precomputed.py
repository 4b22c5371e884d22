"""The stage of a `precomputed` encoder: stores the user's own vectors like any encoder's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from embedding_assets.core.digests import digest_of
from embedding_assets.core.dtypes import rounded
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Array, Sample, Stacked
from embedding_assets.encoders.precomputed import Precomputed
from embedding_assets.pipeline.spec import Spec
from embedding_assets.sources.vector_files import VectorFiles
from embedding_assets.stages.base import BuildStats
from embedding_assets.stages.embed import EmbedStage, Role
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.column_update import Rows, publish_segment, segment_name
from embedding_assets.store.columns import Column, ColumnReader, Item
from embedding_assets.store.locations import Locator
from embedding_assets.store.reader import ShardReader
from embedding_assets.store.samples import samples_of
from embedding_assets.store.segments import SegmentFacts, SegmentWriter, checksum

_INFO = {"model": "precomputed", "commit": "precomputed", "is_precomputed": True}
_ROWS_FOR_THE_WIDTH = 100


class Intake(NamedTuple):
    """One shard's vectors, compared with those that are stored."""

    items: list[Item]
    """The receipt's items. A new item has no segment yet, and its `row` is its index in `new`."""
    new: list[Array]
    segments: dict[str, SegmentFacts]

    @property
    def rows(self) -> Rows:
        done = {item.key for item in self.items if item.state == "done"}
        return Rows(len(self.new), len(done) - len(self.new))


class PrecomputedStage(EmbedStage):
    """Copies the user's vectors, from a source column or from files, into a stored column.

    Equal texts may come with different vectors, so nothing is reused by content.
    """

    uses_model = decodes_media = False
    formats = ("hdf5",)
    options: Precomputed
    _files: VectorFiles | None = None

    def _role(self, spec: Spec) -> Role:
        self._option = f"{spec.section_of(self.encoder)}.{self.encoder}"
        where = f"the column `{self.options.column}`" if self.options.column else ".npy files"
        description = f"One vector for each sample, taken from {where}. No model runs."
        return super()._role(spec)._replace(description=description, gates=[], reads_rows=True)

    def column(self, name: ColumnName) -> Column:
        fingerprint = self._models.fingerprint(self.encoder)
        return Column(self.store.embeddings(name), fingerprint, (), self._erased)

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        given = self._vector_files().digest if self.options.files else self._width()
        is_optional = self.dataset.fields[self.columns[0].field].is_optional
        return digest_of(self.options.column, given, is_optional, upstream_versions)

    def _vector_files(self) -> VectorFiles:
        """Return the vector files. Like a model's files, they are looked at only once."""
        if self._files is None:
            files, keys = (
                Locator(self._models.base)(str(p)) for p in (self.options.files, self.options.keys)
            )
            self._files = VectorFiles(
                files, keys, self.options.key_column, self._option, self.store
            )
        return self._files

    @cached_property
    def _widths(self) -> dict[str | None, int]:
        return {}

    def _width(self) -> int:
        """Return the usual width of the source's first vectors, which all must have."""
        for path in map(self.store.listing, self.store.shards()):
            if (version := tables.version_of(path)) and version not in self._widths:
                rows = tables.read_table(path, tables.NoFacts)[0]
                samples = (s for batch in rows.to_batches(64) for s in samples_of(batch))
                self._widths[version] = _usual_width(map(self._cell, samples))
            if width := self._widths.get(version):
                return width
        return 0

    def _cell(self, sample: Sample) -> Array | str:
        return _parsed(sample.row.get(self.options.column or ""))

    def _vectors(self, samples: Sequence[Sample]) -> list[Array | str]:
        """Return each sample's vector as it will be stored, or the reason why it has none."""
        if self.options.files:
            given = self._vector_files().vectors([sample.key for sample in samples])
            return [_checked(_only(found), 0, self.options.dtype) for found in given]
        cells = list(map(self._cell, samples))
        width = self._width() or _usual_width(cells)
        return [_checked(cell, width, self.options.dtype) for cell in cells]

    def intake(self, shard: ShardReader) -> Intake:
        [name], samples = self.columns, list(shard.samples.values())
        column, field, erased = (
            self.column(name),
            shard.fields[name.field],
            self._erased.among(samples),
        )
        with closing(ColumnReader(column, column.receipt(shard.name), missing_ok=True)) as before:
            result = Intake([], [], column.whole_segments(before.header.facts))
            stored = {i.key: i for i in before.all_items() if i.segment in result.segments}
        for sample, vector in zip(samples, self._vectors(samples), strict=True):
            key, is_absent = sample.key, isinstance(vector, str) and vector == _MISSING
            if sample.status != "kept" or key in erased or (is_absent and field.is_optional):
                item = Item(key, 0, "", "skipped")
            elif isinstance(vector, str):
                item = Item(key, 0, "", "failed", vector)
            else:
                item = Item(
                    key, 0, "", "done", "", "", len(result.new), checksum({"embedding": vector})
                )
                if key in stored and stored[key].checksum == item.checksum:
                    item = stored[key]
                else:
                    result.new.append(vector)
            digests = enumerate(field.digests(sample))
            result.items.extend(item._replace(number=n, digest=digest) for n, digest in digests)
        return result

    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        column, file = self.column(name := self.columns[0]), segment_name(shard.name)
        with shard.open(self.dataset) as reader, stats.clock.timing("read"):
            items, new, segments = intake = self.intake(reader)
            erased = self._erased.among(reader.samples.values()).values()
        with stats.clock.timing("write"):
            if new:
                info = _INFO | ({"bfloat16": True} if self.options.dtype == "bfloat16" else {})
                with SegmentWriter.create(self.store.scratch / file, info) as writer:
                    writer.extend(Stacked({"embedding": np.stack(new)}))
                segments[file] = publish_segment(self.store, column, file, len(new), info)
            items = [
                i._replace(segment=i.segment or file) if i.state == "done" else i for i in items
            ]
            column.write_receipt(
                self.store, shard.name, items, inputs, segments, [], erased, keep_earlier=True
            )
        column.make_current(self.store)
        stats.rows[name] = intake.rows


_MISSING = "vector_missing: the sample has no vector"


def _parsed(cell: Any) -> Array | str:
    """Return a cell's vector, or the reason why it has none.

    A cell is a list of numbers, or such a list as JSON or NumPy prints it.
    """
    if isinstance(cell, str):
        cell = cell.strip().strip("[](){}").replace(",", " ").split()
    if cell is None or cell == []:
        return _MISSING
    with suppress(ValueError, TypeError, OverflowError):
        if (vector := np.array(cell, np.float64)).ndim == 1:
            return vector
    return "bad_vector: it is not a list of numbers, or was printed with some left out"


def _only(found: list[Array]) -> Array | str:
    if any(not np.array_equal(found[0], other) for other in found[1:]):
        return "bad_vector: the files give its key several different vectors"
    return found[0] if found else _MISSING


def _usual_width(cells: Iterable[Array | str]) -> int:
    widths = islice((len(cell) for cell in cells if not isinstance(cell, str)), _ROWS_FOR_THE_WIDTH)
    return next((width for width, _ in Counter(widths).most_common(1)), 0)


def _checked(vector: Array | str, width: int, dtype: str) -> Array | str:
    if isinstance(vector, str):
        return vector
    if width and len(vector) != width:
        return f"bad_vector: it has {len(vector)} numbers, and the source's first have {width}"
    with np.errstate(over="ignore"):
        vector = rounded(vector, dtype)
    return (
        vector if np.isfinite(vector).all() else f"not_finite: it holds NaN or infinity as {dtype}"
    )
