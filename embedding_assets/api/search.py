"""Implements `search` and `neighbors`: encodes the queries, and describes the nearest samples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embedding_assets.api.encoder import Encoder, Input
from embedding_assets.api.matrix import stacked
from embedding_assets.api.nearest import ShardVectors, nearest, ranks_of
from embedding_assets.api.samples import strings
from embedding_assets.core.errors import PipelineError, SampleError, reason_code, unknown
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.exports.clips import place_of
from embedding_assets.filters.base import unit_length
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.serving.models import Models
from embedding_assets.stages.exclusion_match import Exclusion, first_match
from embedding_assets.stages.queries import Queries
from embedding_assets.store.fields import clip_captions
from embedding_assets.store.order import shards_of
from embedding_assets.store.reader import NotStoredError, ShardReader
from embedding_assets.store.shard_arrays import BulkReadContext, ShardArrays
from embedding_assets.store.store import shard_name
from embedding_assets.versions.snapshot import Snapshot

_QUERY_BYTES_AT_ONCE = 128 << 20

Asked = tuple[ColumnName, Array]
"""The column to search, and a vector for each query."""


class Search:
    """Runs similarity searches on one dataset. Loaded models are cached for the next query."""

    def __init__(
        self, pipeline: Pipeline, shards: BulkReadContext, exclusions: list[Exclusion]
    ) -> None:
        """Results omit samples that match `exclusions` or that an `exclude` filter dropped."""
        self._exclusions, self._labels = exclusions, {e.label for e in pipeline.spec.exclusions}
        spec = self._spec = pipeline.spec
        self._pipeline, self._shards, self._dataset = pipeline, shards, shards.dataset
        self._models = Models(pipeline, shards.dataset.store, spec.compute)
        self._queries = Queries(spec, self._models)
        self._pooled = {n: e for n, e in spec.columns.items() if "embedding" in e.array_names}
        self._image_encoders: dict[str, Encoder] = {}

    def by_texts(self, texts: Sequence[str], wanted: str | None) -> Asked:
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise PipelineError("The query is empty. Give a text to search for.")
        fitting = [name for name in self._pooled if self._queries.text_model(name)]
        usable = [name for name in fitting if self._pooled[name].model] or fitting
        images = [name for name in usable if self._pooled[name].modality != "text"]
        column = self._for_a_model(self._choose(wanted, fitting, images or usable, "a text"))
        return column, self._queries.text_vectors(column, texts, searching=True)

    def by_images(self, images: Sequence[Input], wanted: str | None) -> Asked:
        for path in (i for i in images if isinstance(i, str | Path) and not Path(i).is_file()):
            raise PipelineError(f"There is no file {path}. Give the path of an image.")
        usual = [name for name, encoder in self._pooled.items() if encoder.modality != "text"]
        fitting = list(dict.fromkeys([*usual, *self._spec.precomputed]))
        column = self._for_a_model(self._choose(wanted, fitting, usual or fitting, "an image"))
        if (name := column.encoder) not in self._image_encoders:
            self._image_encoders[name] = Encoder(self._pipeline, name, None, "cpu", "image")
        try:
            return column, self._image_encoders[name].encode(images)["embedding"]
        except SampleError as error:
            raise PipelineError(
                f"The query cannot be used ({error}). Give another image."
            ) from None

    def by_keys(self, keys: Sequence[str], wanted: str | None) -> Asked:
        column, found = self.column(wanted, "a key"), dict[str, Array]()
        for name, own in shards_of(self._dataset.store, pa.array(map(str, keys))).items():
            for shard in self._vectors(column, [name], kept_only=False):
                vectors = self._of_each_sample(column, shard)
                found |= {k: vectors[n] for n, k in enumerate(strings(shard.keys)) if k in own}
        for key in (key for key in keys if key not in found):
            raise NotStoredError(f"No sample with the key {key!r} has a vector in {column}.")
        return column, np.stack([found[key] for key in keys])

    def column(self, wanted: str | None, query: str) -> ColumnName:
        """Return the stored column of pooled vectors named `wanted`, or else the only one."""
        return self._choose(wanted, list(self._pooled), list(self._pooled), query)

    def _choose(
        self, wanted: str | None, fitting: list[ColumnName], best: list[ColumnName], query: str
    ) -> ColumnName:
        by_name = {str(name): name for name in fitting}
        if not fitting:
            raise PipelineError(
                f"No output can be searched by {query}. Add an encoder with `output: pooled`; to "
                "find images by text, one of a model such as SigLIP or CLIP."
            )
        if wanted is None and len(best) > 1:
            raise PipelineError(
                f"Several outputs can be searched by {query}. Choose one with `--column` (in "
                f"Python, `column=`): {', '.join(by_name)}."
            )
        if wanted is not None and wanted not in by_name:
            raise PipelineError(f"To search by {query}: {unknown('column', wanted, by_name)}")
        return by_name[wanted] if wanted else best[0]

    def _for_a_model(self, column: ColumnName) -> ColumnName:
        """Refuse a column whose vectors are not what its model would now give."""
        store = self._dataset.store
        if store.followed(store.embeddings(column)) != self._models.fingerprint(column.encoder):
            is_past = isinstance(store, Snapshot)
            remedy = "Put back the model that this version used" if is_past else "Run the pipeline"
            raise NotStoredError(
                f"{column} has not been computed with its present model and options, so a query "
                f"cannot be compared with it. {remedy}."
            )
        return column

    def results(
        self, asked: Asked, count: int, own_keys: Sequence[str] | None, *, kept_only: bool
    ) -> dict[str, list[Any]]:
        """Return the hits as columns. `own_keys` are the samples that the queries come from."""
        column, queries = asked
        _check_count(count)
        if queries.ndim != 2 or not np.isfinite(queries).all() or not queries.any(axis=1).all():
            raise PipelineError("A query vector must be a list of finite numbers, not all zero.")
        shards = self._vectors(column, self._dataset.shards(), kept_only=kept_only)
        own = None if own_keys is None else pa.array(own_keys, pa.large_string())
        hits = nearest(unit_length(queries).astype(np.float32), shards, count, own).to_pylist()
        by_shard = defaultdict(list)
        for hit in hits:
            by_shard[hit["shard"]].append(hit)
        for number, some in by_shard.items():
            with self._dataset.open(shard_name(number)) as shard:
                shard.only_keys = pa.array([hit["key"] for hit in some], pa.string())
                for hit in some:
                    hit |= _described(shard, column.field, hit["key"], hit["item"])
        names = ["query", "key", "score", "status", "text"]
        names += ["item", "start", "end"] * (column.field in self._spec.span_fields)
        return {name: [hit[name] for hit in hits] for name in names}

    def neighbors(self, column: ColumnName, against: ColumnName, count: int) -> Iterator[pa.Table]:
        """Take the kept samples in blocks, and compare each block with every shard."""
        _check_count(count)
        shards, keys, vectors = self._dataset.shards(), list[pa.Array](), list[Array]()

        def answered() -> pa.Table:
            own, others = pa.concat_arrays(keys), self._vectors(against, shards, kept_only=True)
            hits = nearest(np.concatenate(vectors), others, count, own)
            del keys[:], vectors[:]
            found = own.take(hits["query"]), hits["key"], ranks_of(hits) + 1, hits["score"]
            return pa.table([*found, hits["item"]], ["key", "neighbor", "rank", "score", "item"])

        for shard in self._vectors(column, shards, kept_only=True):
            keys.append(shard.keys.cast(pa.large_string()))
            vectors.append(self._of_each_sample(column, shard))
            if sum(some.nbytes for some in vectors) >= _QUERY_BYTES_AT_ONCE:
                yield answered()
        if keys:
            yield answered()

    def _of_each_sample(self, column: ColumnName, shard: ShardVectors) -> Array:
        """Return one vector for each sample: its first item's, or the mean of its chunks'."""
        if column.field not in self._spec.span_fields:
            return np.asarray(shard.vectors[shard.starts])
        return unit_length(np.add.reduceat(shard.vectors, shard.starts)).astype(np.float32)

    def _vectors(
        self, column: ColumnName, names: Sequence[str], *, kept_only: bool
    ) -> Iterator[ShardVectors]:
        for name in names:
            if not len(shard := ShardArrays(self._shards, name)):
                continue
            starts, items = shard.all_items(column)
            owners = np.repeat(np.arange(len(shard)), np.diff(starts, append=len(items.places)))
            rows = np.arange(len(owners))
            if kept_only:
                if not len(kept := shard.kept()):
                    continue
                counts, numbers = shard.survivors(column.field, kept, every=True)
                rows = starts[own := np.repeat(kept, counts)] + numbers
                shard.require_stored(column, items.take(rows), own, numbers)
            rows = rows[
                items.are_stored[rows] & ~self._are_excluded(name, len(shard))[owners[rows]]
            ]
            if len(rows):
                positions, firsts = np.unique(owners[rows], return_index=True)
                vectors = stacked(items.take(rows), items.read(rows[0])["embedding"][None])
                vectors = vectors.astype(np.float32, copy=False)
                lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
                vectors /= np.maximum(lengths, 1e-30)[:, None]
                keys = shard.values("key").take(positions)
                yield ShardVectors(name, keys, firsts, rows - starts[owners[rows]], vectors)

    def _are_excluded(self, name: str, count: int) -> Array:
        if not (self._labels or self._exclusions):
            return np.zeros(count, bool)
        with self._dataset.open(name) as shard:
            dropped = {
                k for k, d in shard.decisions.items() if reason_code(d.reason) in self._labels
            }
            samples = shard.samples.values()
            return np.array(
                [bool(s.key in dropped or first_match(self._exclusions, s)) for s in samples]
            )


def _check_count(count: int) -> None:
    if count < 1:
        raise PipelineError(f"`k` is {count}. Ask for at least one result.")


def _described(shard: ShardReader, field: str, key: str, number: int) -> dict[str, Any]:
    """Return a hit's status, text and span. The text is the match, or else the sample's first."""
    sample, decision = shard.samples[key], shard.decisions.get(key)
    matched = sample.texts.get(field, [])[number:]
    _, start, end = (
        place_of(sample, field, number) if matched or field in sample.clips else (0, 0, 0)
    )
    for written in clip_captions(shard.fields.values()).get(field, [])[:1]:
        matched = sample.texts[written][number:]
    text = (matched or next(filter(None, sample.texts.values()), [""]))[0]
    status = decision.status if decision else "pending"
    return {"status": status, "text": text, "start": start, "end": end}
