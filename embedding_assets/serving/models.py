"""Gives the stages access to a pipeline's models. A worker uses them without importing torch."""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, TypeVar

from embedding_assets.compute.batching import Encoded
from embedding_assets.compute.options import Compute
from embedding_assets.core.references import ColumnName
from embedding_assets.core.threads import POLL_SECONDS, in_background, interleaved, result_of
from embedding_assets.encoders.base import ImageEncoder
from embedding_assets.images import simd
from embedding_assets.images.preparation import Preparation
from embedding_assets.images.transform import SimdTransform, Transform
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.serving.catalog import Catalog
from embedding_assets.serving.pool import ServerPool
from embedding_assets.serving.server import Loaded
from embedding_assets.store.fields import ItemRequest
from embedding_assets.store.store import Store
from embedding_assets.video.sampling import Sampling

T = TypeVar("T")
Request = list[tuple[ItemRequest, Any]]
"""Items with their inputs, which go to one server together."""


class Answer(NamedTuple):
    """One batch of a request, as a server encoded it."""

    items: list[ItemRequest]
    """All items of the request. `batch.positions` are indexes into this list."""
    batch: Encoded
    server: int
    info: dict[str, Any]


class Models(Catalog):
    """A catalog that also loads its models and runs them, through the model servers."""

    def __init__(
        self, pipeline: Pipeline, store: Store, compute: Compute, servers: ServerPool | None = None
    ) -> None:
        """Make a pool of servers, unless a worker process passes the driver's `servers`."""
        super().__init__(pipeline, store)
        self.servers = servers or ServerPool(pipeline, self, compute)

    def preparation(self, column: ColumnName, *, may_import: bool = True) -> Preparation | None:
        """Return how a stored column's images become pixels. It is None only without `may_import`.

        Encoders with the same transform share one resized image. If one of them names a precision,
        Pillow resizes for all of them; otherwise the faster SIMD resize does.
        """

        def ask(name: str) -> Preparation | None:
            if may_import and self.own_preparation(name, may_import=False) is None:
                self.servers.first().find_preparation(self.id_of(name))
            return self.own_preparation(name, may_import=may_import)

        if not isinstance(own := ask(column.encoder), Transform) or not simd.is_available():
            return own
        for name, encoder in self.spec.columns.items():
            if name.field == column.field and encoder.precision != "auto":
                if (other := ask(name.encoder)) is None:
                    return None
                if other.fingerprint == own.fingerprint:
                    return own
        return SimdTransform(**dict(own))

    def sampling(self, column: ColumnName) -> Sampling | None:
        """Return how a column's encoder takes videos, or None if it takes images."""
        encoder, prepare = self.spec.models[column.encoder], self.preparation(column)
        assert isinstance(encoder, ImageEncoder)
        assert prepare is not None
        return encoder.sampling(self.checkpoint(column.encoder), prepare)

    def load(self, name: str, meanwhile: Callable[[], None] = lambda: None) -> Loaded:
        """Wait until a server has the model. `meanwhile` may raise to stop the wait."""
        loading = in_background(partial(self.servers.load, self.id_of(name)))
        return result_of(loading, meanwhile, POLL_SECONDS)

    def encode(
        self,
        name: str,
        requests: Iterable[Request],
        at_once: int,
        since: float,
        meanwhile: Callable[[], None],
    ) -> Generator[Answer, None, None]:
        """Send requests to the servers, `at_once` at a time, and yield the batches as they end.

        `requests` is advanced on other threads, so it decodes while earlier requests are encoded.
        Work that began at an earlier time `since` is served first.
        """
        model, began = self.id_of(name), time.time()

        def answers(request: Request) -> Generator[Answer, None, None]:
            items, inputs = map(list, zip(*request, strict=True))
            with closing(self.servers.lend(model, since)) as loan:
                server, number, loaded = next(loan)
                keys = [item.key for item in items]
                with closing(server.encode(model, inputs, keys, began)) as batches:
                    del request, inputs  # A server in another process has its own copy.
                    for batch in batches:
                        yield Answer(items, batch, number, loaded.info)

        return interleaved(map(answers, requests), at_once, meanwhile)
