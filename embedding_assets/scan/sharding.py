"""Which shard each sample is in. A key keeps its shard, and so does a renamed sample."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array, Sample
from embedding_assets.pipeline.spec import Spec
from embedding_assets.scan.spool import Spool
from embedding_assets.sources.base import ImageReader
from embedding_assets.store import tables
from embedding_assets.store.samples import samples_if_any
from embedding_assets.store.store import Store, shard_name

UNASSIGNED = -1
_SIZES = (1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)
_TEXTS_IN_A_SHARD = 20_000
"""About as much work as 1,000 images. A shard's fixed cost is then about a twentieth."""
_MOST_SHARDS = 5000
"""Dagster gets slow with many more partitions."""


def shard_size_for(spec: Spec, samples: int) -> int:
    """Choose a new store's shard size, by the work in each sample and by their number."""
    is_light = not spec.source.image_fields and all(
        encoder.array_names == ("embedding",) for encoder in spec.encoders.values()
    )
    least = max(_TEXTS_IN_A_SHARD * is_light, samples / _MOST_SHARDS)
    return next((size for size in _SIZES if size >= least), _SIZES[-1])


def earlier_shards(store: Store) -> dict[str, int]:
    """Each key's shard number after the last scan. A manifest stands in for a lost listing."""
    assigned: dict[str, int] = {}
    for shard in store.shards():
        for path in (store.listing(shard), store.manifest(shard)):
            try:
                keys = tables.read_table(path, tables.NoFacts, ["key"])[0]["key"].to_pylist()
            except DamagedFileError:
                continue
            assigned.update(dict.fromkeys(keys, int(shard)))
            break
    return assigned


def _identities(sample: Sample, digests: Sequence[str]) -> list[str]:
    """What a renamed sample is known by, the surest first."""
    whole = digest_of(digests, sample.texts)
    return [whole, digest_of(digests)] if any(digests) else [whole]


def _sizes(sample: Sample) -> tuple[int, ...]:
    return tuple(0 if ref.address else ref.size for ref in sample.images.values())


def follow_renames(
    store: Store, images: ImageReader, spool: Spool, shards: Array, gone: Mapping[str, int]
) -> set[str]:
    """Put new keys that hold a gone key's content in that key's shard. Returns those gone keys."""
    new = np.flatnonzero(shards == UNASSIGNED).tolist()
    known: defaultdict[str, list[str]] = defaultdict(list)
    sizes = set()
    for number in sorted(set(gone.values())) if new else ():
        for sample in reversed(samples_if_any(store.manifest(shard_name(number)))):
            if sample.key in gone:
                sizes.add(_sizes(sample))
                digests = [ref.address or ref.digest for ref in sample.images.values()]
                for identity in _identities(sample, digests):
                    known[identity].append(sample.key)
    followed: set[str] = set()
    for position in new if known else ():
        sample = spool.sample(position)
        if _sizes(sample) not in sizes:  # Only a file of the same size is worth hashing.
            continue
        try:
            refs = sample.images.values()
            digests = [ref.address or ("" if ref.problem else images.digest(ref)) for ref in refs]
        except (FileNotFoundError, PermissionError):
            continue
        for identity in _identities(sample, digests):
            keys = known.get(identity, [])
            while keys and keys[-1] in followed:
                keys.pop()
            if keys:
                followed.add(keys[-1])
                shards[position] = gone[keys[-1]]
                break
    return followed


def fill_in_order(shards: Array, existing: int, size: int) -> None:
    """New keys fill the last shard, and then open new ones."""
    new = np.flatnonzero(shards == UNASSIGNED)
    room = max(0, size - int((shards == existing - 1).sum())) if existing else 0
    shards[new[:room]] = existing - 1
    shards[new[room:]] = existing + np.arange(len(new[room:])) // size


def fill_by_part(shards: Array, existing: int, starts: Iterable[int]) -> None:
    """New keys join the others of their tar, or open a shard for it. `starts` parts the tars."""
    for part in np.split(shards, list(starts)[1:]):
        if (new := part == UNASSIGNED).any():
            if new.all():
                part[:], existing = existing, existing + 1
            else:
                part[new] = Counter(part[~new].tolist()).most_common(1)[0][0]
