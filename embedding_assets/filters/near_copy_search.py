"""An incremental search for near copies, which resumes from its last result in the store."""

from contextlib import suppress

import msgspec
import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import digest_bytes, digest_file, digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.hashes import joined, places_in
from embedding_assets.core.sample import Array
from embedding_assets.filters import near_copies
from embedding_assets.filters.near_copies import KEPT, UNDECIDED, ApproximateIndex
from embedding_assets.filters.stored_vectors import StoredVectors
from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header

_MOST_GROWTH = 4
"""The index is rebuilt once the vectors grow by this factor, because its cells get crowded."""
_MOST_NEW = 0.5
"""The index is rebuilt if a larger share of rows is new, as after a change of model, because its
cells no longer fit."""


class _Facts(msgspec.Struct):
    index: str = ""
    """The digest of the file of the approximate index, if there is one."""
    trained_for: int = 0
    """The number of vectors when the index was built."""


class NearCopySearch:
    """Finds near copies, and stores the result so that the next run can reuse it.

    With an approximate index, only new vectors and the copies of removed vectors are searched. An
    exact search starts over whenever anything has changed, so its result equals a clean build's.
    """

    def __init__(
        self, store: Store, name: str, threshold: float, *, exact: bool, device: str
    ) -> None:
        self._store, self._threshold, self._exact = store, threshold, exact
        self._device = device
        self._result = store.censuses / name / "copies.parquet"

    def update(self, ids: Array, vectors: StoredVectors) -> tuple[Array, Array]:
        """Return each row's original and cosine, as `find_originals` does.

        Each id identifies a vector together with its sample's rank.
        """
        is_exact = self._exact or len(ids) <= near_copies.EXACT_UP_TO
        inputs, version = digest_of(self._threshold, is_exact), digest_bytes(ids.tobytes())
        originals, cosines = np.full(len(ids), UNDECIDED), np.zeros(len(ids))
        with suppress(DamagedFileError):
            table, header = tables.read_table(self._result, _Facts)
            facts = header.facts
            if header.inputs == inputs and (header.version == version or facts.index):
                gone = _carry_over(table, ids, originals, cosines)
                del table
                if header.version == version:
                    return originals, cosines
                is_mostly_known = np.mean(originals == UNDECIDED) <= _MOST_NEW
                if is_mostly_known and len(ids) <= _MOST_GROWTH * facts.trained_for:
                    with near_copies.approximate_index(ids) as index:
                        self._load(index, facts.index)
                        index.call("remove", gone)
                        _fetch_candidates(index, vectors, np.flatnonzero(originals == UNDECIDED))
                        return self._search(
                            index, ids, vectors, originals, cosines, Header(inputs, version, facts)
                        )
        originals[:] = UNDECIDED
        vectors.fetch(np.arange(len(ids)))
        about = vectors, ids, self._threshold
        with near_copies.new_index(*about, exact=is_exact, device=self._device) as fresh:
            header = Header(inputs, version, _Facts(trained_for=len(ids)))
            return self._search(fresh, ids, vectors, originals, cosines, header)

    def _index_file(self, digest: str) -> Location:
        return self._result.parent / f"{digest}.faiss"

    def _load(self, index: ApproximateIndex, digest: str) -> None:
        if not (file := self._index_file(digest)).exists() or file.digest() != digest:
            raise DamagedFileError(file)
        with file.on_disk() as path:
            index.call("load", str(path), self._threshold)

    def _search(
        self,
        index: near_copies.Index,
        ids: Array,
        vectors: StoredVectors,
        originals: Array,
        cosines: Array,
        header: Header[_Facts],
    ) -> tuple[Array, Array]:
        """Decide the undecided rows, then store the index and the result.

        The index is stored before the result that names it, so a kill loses neither.
        """
        vectors.fetch(np.flatnonzero(originals == UNDECIDED))
        near_copies.decide(vectors, self._threshold, index, originals, cosines)
        if isinstance(index, ApproximateIndex):
            index.call("remove", ids[originals != KEPT])
            index.call("save", str(temporary := self._store.temporary()))
            header.facts.index = digest_file(temporary)
            self._index_file(header.facts.index).publish(temporary)
        theirs = np.where(originals >= 0, ids[originals], KEPT)
        table = pa.table(
            {"id": ids, "original": theirs, "cosine": np.where(originals >= 0, cosines, 0)}
        )
        self._store.write_table(self._result, table, header)
        for name in self._result.parent.names():
            if name.endswith(".faiss") and name != f"{header.facts.index}.faiss":
                (self._result.parent / name).unlink()
        return originals, cosines


def _fetch_candidates(index: ApproximateIndex, vectors: StoredVectors, rows: Array) -> None:
    """Read the vectors that these rows will be compared with, opening each shard only once."""
    vectors.fetch(rows)
    found = [index.candidates(vectors[block])[1] for block in near_copies.in_blocks(rows)]
    vectors.fetch(joined(found, np.int64))


def _carry_over(table: pa.Table, ids: Array, originals: Array, cosines: Array) -> Array:
    """Copy the last result into `originals` and `cosines`. Return the ids that have gone."""
    before, theirs = table["id"].to_numpy(), table["original"].to_numpy()
    now = places_in(before, ids)
    found = np.where(theirs == KEPT, KEPT, UNDECIDED)
    rows = places_in(theirs[(is_copy := theirs != KEPT)], ids)
    found[is_copy] = np.where(rows >= 0, rows, UNDECIDED)
    originals[now[now >= 0]], cosines[now[now >= 0]] = (
        found[now >= 0],
        table["cosine"].to_numpy()[now >= 0],
    )
    return np.asarray(before[now < 0])
