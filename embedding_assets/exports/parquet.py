"""A Parquet file for each shard: key, texts, scores and vectors."""

from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import LocationText
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.exports.base import (
    Existing,
    Export,
    Output,
    Scope,
    array_references,
)
from embedding_assets.store.reader import KeptSample

_ROW_GROUP = 4096


class ParquetExport(Export):
    summary = "Parquet files of the kept samples: key, texts, scores and vectors."
    file_format = "parquet"

    path: LocationText
    arrays: dict[str, ArrayRef] = {}
    """Per Parquet column, a column of pooled vectors."""

    @property
    def folder(self) -> str:
        return self.path

    def references(self) -> list[Reference]:
        return array_references(self.arrays, needs=("embedding",))

    def outputs(self, scope: Scope) -> Iterator[Output]:
        # A shard with nothing kept has no file: its vectors' width, and so its schema, is unknown.
        if samples := scope.kept():
            refs = self.arrays.values()
            rows = [
                (_plain_values(kept), [kept.checksums(ref) for ref in refs]) for kept in samples
            ]
            write = partial(self._write, samples)
            yield Output(
                f"{scope.shard}.parquet",
                self.content(rows),
                write,
                len(samples),
                samples[0].order(),
            )

    def _write(self, samples: list[KeptSample], file: BinaryIO, _: Existing | None) -> None:
        first = self._table(samples[:_ROW_GROUP])
        with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for start in range(_ROW_GROUP, len(samples), _ROW_GROUP):
                writer.write_table(self._table(samples[start : start + _ROW_GROUP]))

    def _table(self, samples: list[KeptSample]) -> pa.Table:
        columns = [("key", pa.array([kept.key for kept in samples], pa.string()))]
        for field in samples[0].sample.texts:
            captions = [kept.captions(field) for kept in samples]
            first = [texts[0] if texts else None for texts in captions]
            columns.append((field, pa.array(first, pa.string())))
            columns.append((f"{field}_all", pa.array(captions, pa.list_(pa.string()))))
        scores = [kept.decision.best_scores() for kept in samples]
        columns += [(name, pa.array([row[name] for row in scores])) for name in scores[0]]
        for name, ref in self.arrays.items():
            if name in dict(columns):
                raise PipelineError(
                    f"The parquet export already has a column named {name!r}, for a key, text or "
                    "score. Give that entry of `arrays` another name."
                )
            vectors = np.stack([kept.array(ref) for kept in samples])
            columns.append(
                (name, pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]))
            )
        return pa.table([values for _, values in columns], [name for name, _ in columns])


def _plain_values(kept: KeptSample) -> tuple[object, ...]:
    captions = {field: kept.captions(field) for field in kept.sample.texts}
    return kept.key, captions, kept.decision.best_scores()
