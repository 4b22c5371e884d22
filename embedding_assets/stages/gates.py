"""Applies gates, the filters that decide before any encoder runs, to one shard.

Encoders skip samples by this code and `selection` reports them by it, so the two agree.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

import pyarrow as pa

from embedding_assets.filters.base import Gate
from embedding_assets.filters.where import Where
from embedding_assets.store.decisions import Decision
from embedding_assets.store.fields import Field, linked_fields
from embedding_assets.store.reader import ImageHeader, ShardReader
from embedding_assets.store.samples import samples_of


def check_columns(gates: Sequence[Gate], listings: Callable[[], Iterable[pa.Table]]) -> None:
    """Refuse a `where` filter that fits no row, as that mistake must not empty the exports."""
    for gate in gates:
        if isinstance(gate, Where):
            gate.check(sample for table in listings() for sample in samples_of(table))


def gated_fields(gates: Sequence[Gate], fields: Iterable[Field]) -> list[str]:
    """Return the names of the fields that any of the gates may read."""
    fields = list(fields)
    first_text = next((f.name for f in fields if f.modality == "text"), None)
    mentioned = {
        (what, first_text if name is None and what == "text field" else name)
        for gate in gates
        for _, what, name in gate.mentions()
    }
    return [
        f.name for f in fields if mentioned & {(f"{f.modality} field", n) for n in (f.name, None)}
    ]


def gates_without(
    gates: Sequence[Gate], fields: Sequence[Field], later: Container[str]
) -> list[Gate]:
    """Return the gates that read none of the fields in `later`, and so can decide before them."""
    return [g for g in gates if not any(name in later for name in gated_fields([g], fields))]


def apply_gates(
    gates: Sequence[Gate], shard: ShardReader, decisions: Mapping[str, Decision]
) -> None:
    """Apply the gates to `decisions`, in place.

    An image whose header is not stored passes: either the image has failed, or this is a plan.
    """
    known: dict[str, ImageHeader] = {}
    gated = gated_fields(gates, (f for f in shard.fields.values() if f.is_media))
    file_fields = {name: shard.fields[name].file_field for name in gated}
    for field in dict.fromkeys(file_fields.values()):
        reader = shard.headers(field)
        whole = reader.column.whole_segments(reader.header.facts)
        stored = (item for item in reader.all_items() if item.segment in whole)
        known |= {item.digest: ImageHeader.of(reader.read(item)) for item in stored}
    shared = linked_fields(shard.fields.values())
    for key, decision in decisions.items() if gates else ():
        sample = shard.samples[key]
        sizes = {f: known[ref.digest] for f, ref in sample.images.items() if ref.digest in known}
        sizes |= {f: sizes[whole] for f, whole in file_fields.items() if whole in sizes}
        for gate in gates:
            if decision.status == "kept":
                gate.admit(sample, sizes, decision)
                decision.share_survivors(shared, sample)
