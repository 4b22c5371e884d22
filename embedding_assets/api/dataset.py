"""Reading a pipeline's results. This imports no Dagster, and torch only to encode a query."""

import os
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from embedding_assets.api.search import Hit, Search
from embedding_assets.core.errors import EmbeddingAssetsError, unknown
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.pipeline.loading import load_pipeline
from embedding_assets.scan.signature import LastScan
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import DatasetReader, NotStoredError
from embedding_assets.store.samples import samples_if_any
from embedding_assets.versions.history import History
from embedding_assets.versions.replay import Replay
from embedding_assets.versions.sharing import last_run_by_another, sharing_warning

if TYPE_CHECKING:
    import pandas as pd

    from embedding_assets.api.encoder import Input


class Dataset:
    """What a pipeline has stored. Make one with `open_dataset`, and a new one after a run."""

    def __init__(
        self, pipeline_file: str | os.PathLike[str], version: int | str | None = None
    ) -> None:
        history = self._history = History(load_pipeline(pipeline_file))
        self._pipeline, self._store, self._version = history.pipeline, history.store, None
        if version is not None:
            replay = Replay(history, history.find(version))
            self._pipeline, self._store = replay.pipeline, replay.store
            self._version = replay.store.version.number
        self._spec = self._pipeline.spec
        if not self._store.has(self._store.order):
            raise EmbeddingAssetsError(
                f"There is nothing in {self._store.root} yet. Run `embedding-assets run "
                f"{pipeline_file}` first."
            )
        self._opened: tuple[int, DatasetReader] | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self._history.pipeline.file, self._version)

    def _new_reader(self) -> DatasetReader:
        return DatasetReader(self._store, self._spec.fields, self._pipeline.images().read)

    @property
    def _reader(self) -> DatasetReader:
        if self._opened is None or self._opened[0] != os.getpid():  # A forked worker opens its own.
            self._opened = os.getpid(), self._new_reader()
        return self._opened[1]

    @cached_property
    def _shard_of(self) -> dict[str, str]:
        return self._reader.order()

    @property
    def columns(self) -> list[str]:
        """Every `encoder/field` of the pipeline."""
        return list(map(str, self._spec.columns))

    def table(self) -> "pd.DataFrame":
        """A row for each sample, in source order: key, shard, status, reason, texts and scores.

        `reason` is empty for a kept sample. A text field with candidates holds lists. A sample that
        has been scanned but not yet filtered has the status `pending`.
        """
        import pandas as pd

        rows = {row["key"]: row for row in self._rows()}
        ordered = [rows[key] for key in self._shard_of if key in rows]
        source, scores = self._spec.source, [entry.label for entry in self._spec.filters]
        texts = self._spec.field_names("text")
        for field in texts:
            listed = field in source.text_columns and source.has_candidates(field)
            if not listed and all(len(row[field]) < 2 for row in ordered):
                for row in ordered:
                    row[field] = "".join(row[field])
        names = ["key", "shard", "status", "reason", *texts, *scores]
        return pd.DataFrame(ordered, columns=names).astype(dict.fromkeys(scores, "float64"))

    def _rows(self) -> Iterator[dict[str, Any]]:
        store, fields = self._store, self._spec.field_names("text")
        for name in store.shards():
            shard = self._reader.shard(name) if store.has(store.manifest(name)) else None
            for sample in samples_if_any(store.listing(name), store.read_table):
                built = shard.samples.get(sample.key) if shard else None
                decision: Decision | None = None
                if shard and built and built.texts == built.texts | sample.texts:
                    sample, decision = built, shard.decisions.get(sample.key)
                yield {
                    "key": sample.key,
                    "shard": name,
                    "status": decision.status if decision else "pending",
                    "reason": decision.reason if decision else "",
                    **{field: list(sample.texts.get(field, [])) for field in fields},
                    **(decision.best_scores() if decision else {}),
                }

    def _check(self, column: ColumnName) -> None:
        if column not in self._spec.columns:
            raise NotStoredError(unknown("column", str(column), self.columns))

    def get(self, key: str, column: str, *, item: int = 0, array: str | None = None) -> Array:
        """One array of a sample, also of one that a score filtered. KeyError if there is none.

        `item` picks a candidate caption, and `array` (or `column:array`) another than the main one.
        """
        ref = ArrayRef.parse(f"{column}:{array}" if array else column)
        self._check(ref.column)
        if key not in self._shard_of:
            raise NotStoredError(f"There is no sample with the key {key!r}. Keys are strings.")
        shard = self._reader.shard(self._shard_of[key])
        if key not in shard.samples:
            raise NotStoredError(f"The sample {key!r} has not been built yet. Run the pipeline.")
        return shard.array(key, ref, item)

    @cached_property
    def _search(self) -> Search:
        return Search(self._pipeline, self._new_reader())

    def search(
        self,
        text: str | None = None,
        *,
        image: "Input | None" = None,
        k: int = 10,
        column: str | None = None,
    ) -> "pd.DataFrame":
        """The `k` samples nearest to a text or an image, best first: key, score, status, text.

        `image` is a path, encoded bytes or a Pillow image. `column` is needed where several fit.
        The score is a cosine. Every sample that has a vector is compared, also a filtered one.
        """
        import pandas as pd

        if text is not None and image is None:
            hits = self._search.by_text(text, k, column)
        elif image is not None and text is None:
            hits = self._search.by_image(image, k, column)
        else:
            raise TypeError("Give either a text or `image`.")
        return pd.DataFrame(hits, columns=list(Hit._fields))

    def torch(self, columns: Sequence[str]) -> Any:
        """A `torch.utils.data.Dataset` of the kept samples, safe with DataLoader workers.

        Each element has `key`, and a tensor for each of `columns`: `encoder/field`, or
        `encoder/field:array`. Of several candidates it gives the first that survived.
        """
        from embedding_assets.api.torch_dataset import TorchDataset

        refs = {
            name: ArrayRef.parse(name)
            for name in ([columns] if isinstance(columns, str) else columns)
        }
        for ref in refs.values():
            self._check(ref.column)
        with self._reader as reader:
            shard_keys = [(kept.shard.name, kept.key) for kept in reader.kept()]
        return TorchDataset(shard_keys, partial(self._element, refs))

    def _element(self, refs: dict[str, ArrayRef], shard: str, key: str) -> dict[str, Array]:
        kept = self._reader.shard(shard).kept_sample(key)
        return {name: kept.array(ref) for name, ref in refs.items()}


def open_dataset(
    pipeline_file: str | os.PathLike[str], version: int | str | None = None
) -> Dataset:
    """The results of the pipeline in `pipeline_file`. It warns if that has changed since a run.

    With `version`, a number or a tag, the results as they were then, whatever runs do meanwhile.
    """
    data = Dataset(pipeline_file, version)
    history, ran, problems = data._history, LastScan.of(data._store).pipeline, []
    if version is not None:
        return data
    if other := last_run_by_another(history):
        if own := next(history.own(), None):
            data, ran = Dataset(pipeline_file, own.number), own.digest
            shown = f"These are the results of your file's last run, version {own.number}."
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
