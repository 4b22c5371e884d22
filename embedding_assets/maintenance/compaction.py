"""Copies the rows that are still needed out of a shard's segments."""

from collections.abc import Iterable
from itertools import groupby

from embedding_assets.core.digests import digest_of
from embedding_assets.store.column_update import publish_segment, segment_name
from embedding_assets.store.columns import ColumnReader, Item
from embedding_assets.store.segments import SegmentFacts, SegmentWriter
from embedding_assets.store.store import Store

Row = tuple[ColumnReader, Item]


class Copies:
    """Copies rows of one column and shard into new segments, one for each device and precision."""

    def __init__(self, store: Store, shard: str, rows: Iterable[Row]) -> None:
        self.segments: dict[str, SegmentFacts] = {}
        self._moved: dict[tuple[str, int], tuple[str, int]] = {}

        def maker(row: Row) -> str:
            return digest_of(row[0].info(row[1]))

        for _, run in groupby(sorted(rows, key=maker), maker):
            group, name = list(run), segment_name(shard)
            column, info = group[0][0].column, group[0][0].info(group[0][1])
            with SegmentWriter.create(store.scratch / name, info) as writer:
                for reader, item in group:
                    self._moved[item.segment, item.row] = name, writer.add(reader.read(item))
            self.segments[name] = publish_segment(store, column, name, len(group), info)

    def followed(self, items: Iterable[Item]) -> list[Item]:
        """Return the items, with each copied item pointing to its new segment and row."""
        return [Item(*i[:5], *self._moved.get(i[5:7], i[5:7]), i.checksum) for i in items]
