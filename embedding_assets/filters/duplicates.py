"""The `duplicates` filter, which keeps one sample of each group of copies across all shards."""

from collections.abc import Sequence
from contextlib import closing
from typing import Self

import numpy as np
import pyarrow.compute as pc
from pydantic import Field, model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.hashes import among, places_in, repeated
from embedding_assets.core.options import invalid
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import DatasetFilter, Population, Verdicts
from embedding_assets.filters.near_copy_search import NearCopySearch
from embedding_assets.filters.stored_vectors import StoredVectors
from embedding_assets.store.census import digest_halves
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample

_EXACT = 2.0
"""The detail that marks an exact copy in a verdict, where a near copy has its cosine."""
_BEST_FIRST = [("pixels", "descending"), ("bytes", "descending"), ("key", "ascending")]


class Duplicates(DatasetFilter):
    """Keeps one sample of each group of copies.

    Only a dropped sample gets a score, so that new data leaves the kept samples as they are.
    """

    scores_kept_samples = False

    column: ArrayRef | None = None
    """The encoder output in which to find near copies, as `encoder/field`. Without it, only exact
    copies are dropped."""
    threshold: float = Field(0.95, gt=0, lt=1)
    """A sample is a near copy if its cosine with a kept sample is above this."""
    exact: bool = False
    """Compare all pairs, also among more than 50,000 samples. No copy is then missed, but the time
    grows with the square of their number."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for option in sorted({"threshold", "exact"} & self.model_fields_set):
            if self.column is None:
                raise invalid("applies only with `column`, the vectors to compare.", option)
        return self

    @property
    def cut(self) -> float | None:
        return None if self.column is None else self.threshold

    @property
    def rule(self) -> str:
        near = "" if self.column is None else f", where a cosine over {self.threshold:g} is a copy"
        return f"one of each set of copies{near}"

    @property
    def keeps_above(self) -> bool:
        return False

    def references(self) -> list[Reference]:
        return [Reference(("column",), self.column, None, ("embedding",))] if self.column else []

    def original_of(self, decision: Decision) -> str:
        """Return the key of the kept sample that a dropped sample is a copy of."""
        return decision.reason.partition("copy of ")[2]

    def content(self, kept: KeptSample) -> str:
        """Return a digest that is equal for exact copies, which have equal vectors in `column`."""
        sample, field = kept.sample, self.column.field if self.column else ""
        if self.column and kept.info(self.column).get("is_precomputed"):
            parts: list[object] = [kept.checksums(self.column)[0]]
        elif field in sample.texts:
            parts = [*kept.captions(field)[:1]]
        elif sample.images:
            parts = [ref.digest for ref in sample.images.values()]
        else:
            parts = [kept.captions(name) for name in sample.texts]
        return digest_of(parts if any(parts) else sample.key)

    def traits(self, samples: Sequence[KeptSample]) -> dict[str, Array]:
        content, rest = digest_halves(list(map(self.content, samples)))
        sizes = np.array(list(map(_pixels_and_bytes, samples)), np.int64).reshape(-1, 2)
        found = {"content": content, "rest": rest, "pixels": sizes[:, 0], "bytes": sizes[:, 1]}
        if (column := self.column) is not None:
            # A sample whose rank or vector has changed counts as a new one in the search.
            about = zip(samples, sizes.tolist(), strict=True)
            ids = (digest_of(kept.key, size, kept.checksums(column)[0]) for kept, size in about)
            found["id"] = (digest_halves(list(ids))[0] >> np.uint64(1)).astype(np.int64)
            found["item"] = np.array([kept.numbers(column)[0] for kept in samples], np.int32)
        return found

    def judge(self, population: Population) -> Verdicts:
        copies, bests = exact_copies(population, _BEST_FIRST)
        dropped, originals = copies[copies != bests], bests[copies != bests]
        details = np.full(len(dropped), _EXACT)
        is_best = population.is_kept.copy()
        is_best[dropped] = False
        if self.column is not None and is_best.any():
            near, theirs, cosines = self._near_copies(population, np.flatnonzero(is_best))
            at = places_in(originals, near)  # The copies of a near copy go the way that it goes.
            originals[at >= 0], details[at >= 0] = theirs[at[at >= 0]], cosines[at[at >= 0]]
            dropped, originals = np.append(dropped, near), np.append(originals, theirs)
            details = np.append(details, cosines)
        order = np.argsort(dropped)
        return Verdicts(dropped[order], originals[order], details[order])

    def _near_copies(self, population: Population, rows: Array) -> tuple[Array, Array, Array]:
        """Return the near copies among these samples, their originals and their cosines."""
        assert self.column is not None
        table = population.take(rows, "pixels", "bytes", "id", "item")
        order = pc.sort_indices(table, _BEST_FIRST).to_numpy()
        rows, ids, items = (
            rows[order],
            table["id"].to_numpy()[order],
            table["item"].to_numpy()[order],
        )
        del table, order
        store, about = population.dataset.store, (population.census, self.column, rows, items)
        with closing(StoredVectors(population.dataset, *about, population.check)) as vectors:
            search = NearCopySearch(
                store,
                f"near-{self.label}",
                self.threshold,
                exact=self.exact,
                device=population.device,
            )
            originals, cosines = search.update(ids, vectors)
        is_copy = originals >= 0
        return rows[is_copy], rows[originals[is_copy]], cosines[is_copy]

    def drop(self, decision: Decision, original: str, detail: float) -> None:
        decision.scores[f"{self.label}/"] = [min(detail, 1.0)]
        what = "copy" if detail == _EXACT else "near copy"
        decision.reject("filtered", f"{self.label}: {what} of {original}")


def exact_copies(population: Population, best_first: list[tuple[str, str]]) -> tuple[Array, Array]:
    """Return the kept samples that may share their content, and the best sample of that content.

    The filter's traits must have the content's digest, in the halves `content` and `rest`.
    """
    contents, is_kept = population.column("content", np.uint64), population.is_kept
    rows = np.flatnonzero(among(contents, repeated(contents[is_kept])) & is_kept)
    if not len(rows):
        return rows, rows
    table = population.take(rows, "content", "rest", *(n for n, _ in best_first if n != "key"))
    order = pc.sort_indices(table, [("content", "ascending"), ("rest", "ascending"), *best_first])
    rows, digests = (
        rows[order],
        [table[half].take(order).to_numpy() for half in ("content", "rest")],
    )
    is_first = np.append(True, (np.diff(digests[0]) | np.diff(digests[1])) > 0)
    return rows, rows[is_first][is_first.cumsum() - 1]


def _pixels_and_bytes(kept: KeptSample) -> tuple[int, int]:
    if not (images := kept.sample.images):
        return 0, 0
    headers = (kept.shard.image_header(kept.key, field) for field in images if images[field].digest)
    return sum(h.width * h.height for h in headers), sum(ref.size for ref in images.values())
