"""`open_dataset` and `Dataset`, which read a pipeline's results from Python.

This module never imports Dagster. A search imports torch only if it has to encode its query.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pydantic import ValidationError

from embedding_assets.api.batches import record_batches
from embedding_assets.api.lookup import Lookup
from embedding_assets.api.matrix import read_matrix
from embedding_assets.api.samples import MissingColumnError, Request, Samples
from embedding_assets.api.search import Search
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, unknown
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import Array, ImageRef
from embedding_assets.encoders.base import Encoder
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.encoders.video import USUAL_FRAMES
from embedding_assets.execution.graph import Graph
from embedding_assets.pipeline.loading import load_pipeline
from embedding_assets.scan.signature import LastScan
from embedding_assets.sources.parquet_reader import SharedUnpacking
from embedding_assets.store.reader import DatasetReader, NotStoredError
from embedding_assets.store.shard_arrays import BulkReadContext
from embedding_assets.versions.history import History
from embedding_assets.versions.images import VersionImages
from embedding_assets.versions.replay import Replay
from embedding_assets.versions.snapshot import LostVersionError, Snapshot
from embedding_assets.versions.warnings import last_run_by_another, sharing_warning
from embedding_assets.video.frames import Frames

if TYPE_CHECKING:
    import pandas as pd
    from PIL import Image

    from embedding_assets.api.encoder import Input

_MOST_THREADS = 4
_TRIMMED = "tokens", "trim"


class Dataset:
    """Read-only access to a pipeline's results: its samples, scores and stored arrays.

    Create one with `open_dataset`, and open a new one after each run. `table` lists the samples.
    `get`, `matrix`, `batches` and `torch` read arrays. `search` and `neighbors` find similar
    samples.
    """

    def __init__(
        self, pipeline_file: str | os.PathLike[str], version: int | str | None = None
    ) -> None:
        history = self._history = History(load_pipeline(pipeline_file))
        self._pipeline, self._store = history.pipeline, history.store
        self._replay = None if version is None else Replay(history, history.find(version))
        if replay := self._replay:
            self._pipeline, self._store = replay.pipeline, replay.store
        self._spec = self._pipeline.spec
        if not self._store.has(self._store.order):
            raise EmbeddingAssetsError(
                f"There is nothing in {self._store.root} yet. Run `embedding-assets run "
                f"{pipeline_file}` first."
            )
        self._opened: tuple[int, DatasetReader] | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        version = self._replay.store.version.number if self._replay else None
        return type(self), (self._history.pipeline.file, version)

    def _new_reader(self) -> DatasetReader:
        replay = self._replay
        images = VersionImages(self._history, replay) if replay else self._pipeline.images()
        return DatasetReader(self._store, self._spec.fields, images.read)

    @property
    def _reader(self) -> DatasetReader:
        if self._opened is None or self._opened[0] != os.getpid():  # A forked worker opens its own.
            self._opened = os.getpid(), self._new_reader()
        return self._opened[1]

    @cached_property
    def _recorded(self) -> Snapshot | None:
        if isinstance(self._store, Snapshot):
            return self._store
        return next((Snapshot(self._store, version) for version in self._history), None)

    def _together(self, shard: str) -> Mapping[str, str]:
        """Return the ids of a shard's tables in the recorded version, or {} if there is none."""
        with suppress(LostVersionError):
            return self._recorded.ids(shard) if self._recorded else {}
        return {}

    def _shards(self) -> BulkReadContext:
        return BulkReadContext(self._new_reader(), self._together)

    @property
    def columns(self) -> list[str]:
        """The names of the encoders' stored columns, each as `encoder/field`."""
        return list(map(str, self._spec.columns))

    def table(self, columns: Sequence[str] = ()) -> "pd.DataFrame":
        """Return a pandas DataFrame with one row for each sample, in source order.

        The DataFrame has `key`, `shard`, `status`, `reason`, the text fields and the filters'
        scores. It also has `split` if the pipeline has splits, and the source columns named in
        `columns`.

        `reason` is empty for a kept sample, unless `overrides` restored the sample. A text field
        with several candidates holds lists. A sample that has been scanned but not yet filtered has
        the status `pending`.
        """
        from embedding_assets.api.table import read_table

        return read_table(self._spec, self._reader, _listed(columns))

    def _check(self, column: ColumnName) -> None:
        if column not in self._spec.columns:
            raise NotStoredError(unknown("column", str(column), self.columns))

    def get(self, key: str, column: str, *, item: int = 0, array: str | None = None) -> Array:
        """Return one sample's array from a stored column, such as `"dino/image"`.

        This also works for a sample that was filtered by a score. `item` picks one of several
        candidate captions. `array`, or `column:array`, picks an array other than the encoder's main
        one. Raises KeyError if the array is not stored.
        """
        ref = ArrayRef.parse(f"{column}:{array}" if array else column)
        self._check(ref.column)
        return self._lookup.array(key, ref, item)

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self._shards())

    def matrix(
        self, column: str, keys: Iterable[str] | None = None, split: str | None = None
    ) -> tuple[list[str], Array]:
        """Return `(keys, matrix)`, where row `i` of the matrix is the array of `keys[i]`.

        By default the rows are the kept samples, in the same order as in `torch`. Pass `keys` to
        choose the samples and their order; these may include filtered samples. Pass `split` to take
        only the samples of that split. A sample with several candidate captions gives the array of
        the first one that passed the filters.
        """
        self._check((ref := ArrayRef.parse(column)).column)
        wanted = None if keys is None else _listed(keys)
        for key in (key for key in wanted or () if not isinstance(key, str)):
            raise NotStoredError(f"There is no sample with the key {key!r}. Keys are strings.")
        chosen = None if wanted is None else pa.array(wanted, pa.large_string())
        samples = Samples(self._shards(), self._spec.splits, split, chosen)
        pooled = "embedding" in self._spec.columns[ref.column].array_names
        threads = min(max(self._spec.compute.threads - 1, 1), _MOST_THREADS)
        return read_matrix(samples, ref, pooled, threads)

    @cached_property
    def _search(self) -> Search:
        with Graph(self._history.pipeline) as graph:  # Today's lists count for a version too.
            return Search(self._pipeline, self._shards(), graph.exclusions.known())

    def search(
        self,
        text: str | Sequence[str] | None = None,
        *,
        image: "Input | Sequence[Input] | None" = None,
        key: str | Sequence[str] | None = None,
        vector: npt.ArrayLike | None = None,
        k: int = 10,
        column: str | None = None,
        all: bool = False,
    ) -> "pd.DataFrame":
        """Return a DataFrame of the `k` kept samples nearest to a query, best first.

        Give one query: a `text`, an `image` (a path, encoded bytes or a Pillow image), a sample's
        `key`, or a `vector`. You can also give a list of queries of one kind.

        The result has `key`, `score`, `status` and `text`. The score is the cosine similarity. For
        a list of queries, `query` holds each query's position. A search of chunks gives the best
        chunk's `text`, `item`, `start` and `end`.

        `column` names the stored column to search, and is required if several fit the query.
        `all=True` also searches filtered samples, but never excluded ones.
        """
        import pandas as pd

        if len(given := [q for q in (text, image, key, vector) if q is not None]) != 1:
            raise TypeError("Give one of a text, `image`, `key` and `vector`.")
        search, query = self._search, cast(Any, given[0])
        is_list = isinstance(query, Iterable) and not isinstance(query, str | bytes)
        is_list = np.ndim(query) > 1 if vector is not None else is_list
        if not (queries := list(query) if is_list else [query]):
            raise PipelineError("The list of queries is empty. Give at least one.")
        if vector is not None:
            asked = search.column(column, "a vector"), np.asarray(queries, np.float64)
        elif key is not None:
            asked = search.by_keys(queries, column)
        else:
            asked = (search.by_images if text is None else search.by_texts)(queries, column)
        found = search.results(asked, k, None if key is None else queries, kept_only=not all)
        return pd.DataFrame(found).drop(columns=[] if is_list else ["query"])

    def neighbors(self, column: str, k: int, against: str | None = None) -> "pd.DataFrame":
        """Return a DataFrame of the `k` nearest neighbors of every kept sample.

        The result has `key`, `neighbor`, `rank` and `score`. Each sample's vector in `column` is
        compared with the other samples' vectors in `against`, which defaults to `column`. If
        `against` holds chunks, `item` gives the number of the best chunk. The search is exact, and
        holds only part of the vectors in memory.
        """
        import pandas as pd

        own, other = (self._search.column(name, "a sample") for name in (column, against or column))
        names = [
            "key",
            "neighbor",
            "rank",
            "score",
            *["item"] * (other.field in self._spec.span_fields),
        ]
        found = [table.select(names) for table in self._search.neighbors(own, other, k)]
        return pa.concat_tables(found).to_pandas() if found else pd.DataFrame(columns=names)

    def torch(
        self,
        columns: Sequence[str],
        *,
        split: str | None = None,
        captions: Literal["first", "random"] = "first",
        transform: "Callable[[Image.Image], Any] | None" = None,
        frames: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return the kept samples as a `torch.utils.data.Dataset`, safe with DataLoader workers.

        Each element is a dict with `key` and an entry for each name in `columns`. A stored column
        (`encoder/field` or `encoder/field:array`) gives a tensor. A text field gives its text, a
        source column its value, and `split` the sample's split.

        An image field gives a uint8 tensor of shape (3, height, width), or the result of calling
        `transform` on the Pillow image. A field of videos or clips gives the same for each frame,
        stacked. `frames` chooses the frames as in a pipeline file, and defaults to `{"count": 8}`.

        `captions` picks among the texts and clips that passed the filters. With `"random"`, torch
        draws one at each access.

        The returned dataset has `collate`, for a DataLoader's `collate_fn`, and `buckets()`, which
        makes a batch sampler.
        """
        from embedding_assets.api.torch_dataset import Pixels, TorchDataset

        if captions not in ("first", "random"):
            raise PipelineError(unknown("`captions` value", captions, ["first", "random"]))
        refs, request = self._request(columns, every_caption=captions == "random")
        spec = self._spec
        ragged = [name for name, ref in refs.items() if _is_ragged(spec.columns[ref.column], ref)]
        parts = Samples(self._shards(), spec.splits, split).parts(request)
        try:
            chosen = USUAL_FRAMES if frames is None else Frames.model_validate(frames)
        except ValidationError as error:
            raise PipelineError(f"frames: {error.errors()[0]['msg']}") from None
        pixels = Pixels(SharedUnpacking(self._read_image), transform, chosen)
        with self._naming_all_columns():
            return TorchDataset(refs, request, parts, ragged, pixels, spec.fields)

    def batches(self, columns: Sequence[str], split: str | None = None) -> pa.RecordBatchReader:
        """Stream the kept samples as Arrow record batches, in the same order as `matrix`.

        Each batch has `key` and each name in `columns`. A name may be a stored column of pooled
        vectors (as fixed-size lists), a text field (its first surviving text), a source column, or
        `split`. Only one shard is in memory at a time.
        """
        refs, request = self._request(columns, every_caption=False)
        other = [
            n
            for n, ref in refs.items()
            if "embedding" not in self._spec.columns[ref.column].array_names
        ]
        for name in (*(field.name for field in request.media), *other):
            raise PipelineError(
                f"`batches` gives pooled vectors, and {name} has none. Use `torch`."
            )
        with self._naming_all_columns():
            samples = Samples(self._shards(), self._spec.splits, split)
            return record_batches(samples, refs, request, _listed(columns))

    def _request(
        self, columns: Sequence[str], *, every_caption: bool
    ) -> tuple[dict[str, ArrayRef], Request]:
        """Sort the names into stored columns, fields and source columns."""
        spec, names = self._spec, [name for name in _listed(columns) if name != "key"]
        refs = {n: ref for n in names if (ref := ArrayRef.parse(n)).column in spec.columns}
        return refs, Request(
            list(dict.fromkeys(ref.column for ref in refs.values())),
            [name for name in spec.field_names("text") if name in names],
            [field for field in spec.media_fields if field.name in names],
            [name for name in names if name not in refs and name not in self._own_names],
            [name for name in names if name in spec.cluster_names],
            splits="split" in names and bool(spec.splits),
            every_caption=every_caption,
        )

    @property
    def _own_names(self) -> list[str]:
        spec = self._spec
        return [*(f.name for f in spec.fields), *spec.cluster_names, *["split"] * bool(spec.splits)]

    @contextmanager
    def _naming_all_columns(self) -> Iterator[None]:
        """Make the error for an unknown source column list stored columns and fields too."""
        try:
            yield
        except MissingColumnError as error:
            valid = [*self.columns, *self._own_names, *error.source_columns]
            raise NotStoredError(unknown("column", error.name, dict.fromkeys(valid))) from None

    def _read_image(self, ref: ImageRef) -> bytes:
        return self._reader.read_image(ref)


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _is_ragged(encoder: Encoder, ref: ArrayRef) -> bool:
    if ref.array == "pooled":
        return False
    return isinstance(encoder, TextEncoder) and (encoder.output, encoder.padding) == _TRIMMED


def open_dataset(
    pipeline_file: str | os.PathLike[str], version: int | str | None = None
) -> Dataset:
    """Open the results of the pipeline in `pipeline_file` for reading.

    Warns if the file has changed since its last run. Pass `version`, a number or a tag, to read the
    results as they were at that version. Later runs do not affect such a dataset.
    """
    data = Dataset(pipeline_file, version)
    history, ran, problems = data._history, LastScan.of(data._store).pipeline, list[str]()
    if version is not None:
        if erased := history.find(version).erasure_warning():
            warnings.warn(erased, stacklevel=2)
        return data
    if other := last_run_by_another(history):
        if own := next(history.own(), None):
            data, ran = Dataset(pipeline_file, own.number), own.digest
            shown = f"These are the results of your file's last run, version {own.number}."
            problems += filter(None, [own.erasure_warning()])
        else:
            ran, shown = "", "These are that file's results, as yours has not been run."
        problems.append(sharing_warning(history, other, shown))
    if ran not in ("", history.pipeline.digest):
        problems.append(
            f"{pipeline_file} has changed since it was last run, and these are the results of that "
            "run. Run the pipeline to bring them up to date."
        )
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return data
