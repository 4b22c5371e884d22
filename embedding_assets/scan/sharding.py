"""Assigns each sample to a shard. A key keeps its shard, and so does a renamed sample."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.hashes import among, hashes_of, joined, places_in
from embedding_assets.core.sample import Array, Sample
from embedding_assets.pipeline.spec import Spec
from embedding_assets.scan.signature import LastScan, stored_digest
from embedding_assets.sources.base import ImageReader
from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.order import page_file, shards_by_page
from embedding_assets.store.samples import samples_if_any
from embedding_assets.store.store import Store, shard_name

UNASSIGNED, NO_SAMPLE = -1, -2
"""Stand-ins for a shard number. UNASSIGNED marks a new row. NO_SAMPLE marks a row that repeats a
key, and is no sample of its own."""
_SIZES = (100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)
_TEXTS_IN_A_SHARD = 20_000
"""About as much work as 1,000 images. A shard's fixed cost is then about a twentieth."""
_MOST_SHARDS = 5000
"""Dagster gets slow with many more partitions."""


def shard_size_for(spec: Spec, samples: int) -> int:
    """Choose a new store's shard size, by the work in each sample and by their number."""
    has_large_rows = spec.chunks or spec.vector_columns or spec.source.kind == "documents"
    is_light = not (spec.source.media_fields or has_large_rows) and all(
        encoder.array_names == ("embedding",) for encoder in spec.encoders.values()
    )
    usual = _TEXTS_IN_A_SHARD if is_light else 100 if spec.source.video_fields else 1000
    least = max(usual, samples / _MOST_SHARDS)
    return next((size for size in _SIZES if size >= least), _SIZES[-1])


class RemovedKeys:
    """The keys that the last scan listed and this scan does not, held as hashes."""

    def __init__(self, keys: Array, shards: Array) -> None:
        self._keys, self.shards = np.sort(keys), np.unique(shards).tolist()
        self.renamed: set[str] = set()
        """The keys whose content is still there under another key. They do not count as gone."""

    def __len__(self) -> int:
        return len(self._keys) - len(self.renamed)

    def __contains__(self, key: str) -> bool:
        (wanted,) = hashes_of([key])
        at = self._keys.searchsorted(wanted)
        return wanted in self._keys[at : at + 1] and key not in self.renamed


def keep_earlier_shards(
    store: Store, keys: Array, pages: Mapping[str, slice], shards: Array
) -> RemovedKeys:
    """Give each key the shard that it had. `pages` says which rows each page of the order has now.

    A page whose keys are as they were takes its shards as a whole. Only the keys of other pages
    are looked up one by one.
    """
    try:
        earlier_keys, earlier_shards = _from_the_order(store, pages, shards)
    except DamagedFileError:
        shards[shards != NO_SAMPLE] = UNASSIGNED
        earlier_keys, earlier_shards = _from_the_listings(store)
    open_rows = np.flatnonzero(shards == UNASSIGNED) if len(earlier_keys) else np.empty(0, int)
    places = places_in(keys[open_rows], earlier_keys)
    shards[open_rows[places >= 0]] = earlier_shards[places[places >= 0]]
    is_gone = ~among(earlier_keys, keys[open_rows])
    return RemovedKeys(earlier_keys[is_gone], earlier_shards[is_gone])


def _from_the_order(store: Store, pages: Mapping[str, slice], shards: Array) -> tuple[Array, Array]:
    """Fill in the unchanged pages, and return the keys and shards of the last scan's others."""
    order, keys, numbers = tables.read_table(store.order, tables.NoFacts)[0], [], []
    if "page" not in order.column_names or LastScan.of(store).stored != stored_digest(store):
        raise DamagedFileError(store.order)  # A scan that was killed has left it behind.
    for page, earlier in shards_by_page(order):
        if page in pages:
            rows = shards[pages[page]]
            rows[rows != NO_SAMPLE] = earlier
        else:
            keys.append(_hashed_keys(page_file(store, page)))
            numbers.append(earlier)
    return joined(keys, np.uint64), joined(numbers, np.int32)


def _from_the_listings(store: Store) -> tuple[Array, Array]:
    """Return every listed key's hash and shard. A manifest stands in for a lost listing."""
    keys, numbers = [], []
    for shard in store.shards():
        for path in (store.listing(shard), store.manifest(shard)):
            with suppress(DamagedFileError):
                keys.append(_hashed_keys(path))
                numbers.append(np.full(len(keys[-1]), int(shard), np.int32))
                break
    return joined(keys, np.uint64), joined(numbers, np.int32)


def _hashed_keys(path: Location) -> Array:
    return hashes_of(tables.read_table(path, tables.NoFacts, ["key"])[0]["key"].to_pylist())


def _identities(sample: Sample, digests: Sequence[str]) -> list[str]:
    """Return the digests by which a renamed sample is recognized, the surest first."""
    whole = digest_of(digests, sample.source_texts)
    return [whole, digest_of(digests)] if any(digests) else [whole]


def _sizes(sample: Sample) -> tuple[int, ...]:
    return tuple(0 if ref.address else ref.size for ref in sample.images.values())


def follow_renames(
    store: Store,
    images: ImageReader,
    samples_at: Callable[[Array], Iterable[Sample]],
    shards: Array,
    gone: RemovedKeys,
) -> None:
    """Put each new key that holds a gone key's content in that key's shard."""
    if not gone or not len(new := np.flatnonzero(shards == UNASSIGNED)):
        return
    known: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
    sizes = set()
    for number in gone.shards:
        for sample in reversed(samples_if_any(store.manifest(shard_name(number)))):
            if sample.key in gone:
                sizes.add(_sizes(sample))
                digests = [ref.address or ref.digest for ref in sample.images.values()]
                for identity in _identities(sample, digests):
                    known[identity].append((sample.key, number))
    for position, sample in zip(new, samples_at(new), strict=True) if known else ():
        if _sizes(sample) not in sizes:  # Only a file of the same size is worth hashing.
            continue
        try:
            refs = sample.images.values()
            digests = [ref.address or ("" if ref.problem else images.digest(ref)) for ref in refs]
        except (FileNotFoundError, PermissionError):
            continue
        for identity in _identities(sample, digests):
            keys = known.get(identity, [])
            while keys and keys[-1][0] in gone.renamed:
                keys.pop()
            if keys:
                key, shards[position] = keys[-1]
                gone.renamed.add(key)
                break


def fill_in_order(shards: Array, existing: int, size: int) -> None:
    """Assign new keys to the last shard until it is full, and then to new shards."""
    new = np.flatnonzero(shards == UNASSIGNED)
    room = max(0, size - int((shards == existing - 1).sum())) if existing else 0
    shards[new[:room]] = existing - 1
    shards[new[room:]] = existing + np.arange(len(new[room:])) // size


def fill_by_part(shards: Array, existing: int, starts: Iterable[int]) -> None:
    """Assign new keys to the shard that has most of their tar, or else to a new shard for it.

    `starts` gives the position of each tar's first row.
    """
    for part in np.split(shards, list(starts)[1:]):
        if (new := part == UNASSIGNED).any():
            if len(placed := part[part >= 0]):
                part[new] = Counter(placed.tolist()).most_common(1)[0][0]
            else:
                part[new], existing = existing, existing + 1
