"""The gates of one shard. Encoders skip by them and `selection` reports them, so both agree."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Sample
from embedding_assets.filters.base import Gate
from embedding_assets.store.columns import Column, ColumnReader
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import ImageHeader


def apply_gates(
    gates: Sequence[Gate],
    judged: Iterable[tuple[Sample, Decision]],
    shard: str,
    headers: Mapping[str, Column | None],
    *,
    planning: bool = False,
) -> None:
    """While `planning`, an image whose header is not stored yet passes."""
    known: dict[str, ImageHeader] = {}
    wanted = any(mention.what == "image field" for gate in gates for mention in gate.mentions())
    for column in filter(None, headers.values()) if wanted else ():
        with (
            suppress(*[DamagedFileError] * planning),
            closing(ColumnReader(column, shard)) as reader,
        ):
            done = (item for item, *_ in reader.by_key.values() if item.segment)
            known |= {item.digest: ImageHeader.of(reader.read(item)) for item in done}
    for sample, decision in judged:
        sizes = {f: known[ref.digest] for f, ref in sample.images.items() if ref.digest in known}
        for gate in gates:
            if decision.status == "kept":
                gate.admit(sample, sizes, decision)
