"""Reading a pipeline's results. This imports no Dagster, and torch only to encode a query."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from embedding_assets.api.search import Hit, Search
from embedding_assets.core.errors import EmbeddingAssetsError, unknown
from embedding_assets.core.options import ArrayRef
from embedding_assets.core.sample import Array
from embedding_assets.pipeline.loading import load_pipeline
from embedding_assets.pipeline.pipeline import Workspace
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import DatasetView, NotStoredError
from embedding_assets.store.samples import samples_if_any

if TYPE_CHECKING:
    import pandas as pd

    from embedding_assets.api.encoder import Input


class Dataset:
    """What a pipeline has stored. Make one with `open_dataset`, and a new one after a run."""

    def __init__(self, pipeline_file: str | os.PathLike[str]) -> None:
        pipeline = load_pipeline(pipeline_file)
        self._file, self._spec = pipeline.file, pipeline.spec
        self._workspace = Workspace(pipeline)
        self._workspace.store.check()
        if not self._workspace.store.order.exists():
            raise EmbeddingAssetsError(
                f"There is nothing in {self._workspace.store.root} yet. Run `embedding-assets run "
                f"{pipeline_file}` first."
            )
        self._opened: tuple[int, DatasetView] | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self._file,)

    @property
    def _view(self) -> DatasetView:
        if self._opened is None or self._opened[0] != os.getpid():  # A forked worker opens its own.
            self._opened = os.getpid(), self._workspace.view()
        return self._opened[1]

    @cached_property
    def _shard_of(self) -> dict[str, str]:
        return self._view.order()

    @property
    def columns(self) -> list[str]:
        """Every `encoder/field` of the pipeline."""
        return list(self._spec.columns)

    def table(self) -> "pd.DataFrame":
        """A row for each sample, in source order: key, shard, status, reason, texts and scores.

        `reason` is empty for a kept sample. A text field with candidates holds lists. A sample that
        has been scanned but not yet filtered has the status `pending`.
        """
        import pandas as pd

        rows = {row["key"]: row for row in self._rows()}
        ordered = [rows[key] for key in self._shard_of if key in rows]
        source, scores = self._spec.source, [entry.label for entry in self._spec.filters]
        for field in source.text_columns:
            if not source.has_candidates(field) and all(len(row[field]) < 2 for row in ordered):
                for row in ordered:
                    row[field] = "".join(row[field])
        names = ["key", "shard", "status", "reason", *source.text_columns, *scores]
        return pd.DataFrame(ordered, columns=names).astype(dict.fromkeys(scores, "float64"))

    def _rows(self) -> Iterator[dict[str, Any]]:
        store = self._workspace.store
        for shard in store.shards():
            view = self._view.shard(shard) if store.manifest(shard).exists() else None
            for sample in samples_if_any(store.listing(shard)):
                built = view.samples.get(sample.key) if view else None
                decision: Decision | None = None
                if view and built and built.texts == sample.texts:
                    decision = view.decisions.get(sample.key)
                yield {
                    "key": sample.key,
                    "shard": shard,
                    "status": decision.status if decision else "pending",
                    "reason": decision.reason if decision else "",
                    **{
                        field: sample.texts.get(field, [])
                        for field in self._spec.source.text_columns
                    },
                    **(decision.best_scores() if decision else {}),
                }

    def _check(self, column: str) -> None:
        if column not in self._spec.columns:
            raise NotStoredError(unknown("column", column, self.columns))

    def get(self, key: str, column: str, *, item: int = 0, array: str | None = None) -> Array:
        """One array of a sample, also of one that a score filtered. KeyError if there is none.

        `item` picks a candidate caption, and `array` (or `column:array`) another than the main one.
        """
        ref = ArrayRef(column, array) if array else ArrayRef.parse(column)
        self._check(ref.column)
        if key not in self._shard_of:
            raise NotStoredError(f"There is no sample with the key {key!r}. Keys are strings.")
        view = self._view.shard(self._shard_of[key])
        if key not in view.samples:
            raise NotStoredError(f"The sample {key!r} has not been built yet. Run the pipeline.")
        return view.array(key, ref, item)

    @cached_property
    def _search(self) -> Search:
        return Search(self._workspace)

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
        shard_keys = [(kept.view.shard, kept.key) for kept in self._view.kept()]
        self._view.close()
        return TorchDataset(shard_keys, partial(self._element, refs))

    def _element(self, refs: dict[str, ArrayRef], shard: str, key: str) -> dict[str, Array]:
        kept = self._view.sample(shard, key)
        return {name: kept.array(ref) for name, ref in refs.items()}


def open_dataset(pipeline_file: str | os.PathLike[str]) -> Dataset:
    """The results of the pipeline in `pipeline_file`."""
    return Dataset(pipeline_file)
