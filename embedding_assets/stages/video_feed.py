"""Feeds a model with the frames of videos, and joins its outputs into one item for each video."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from embedding_assets.compute.clock import Clock
from embedding_assets.core.errors import SampleError
from embedding_assets.core.sample import Arrays, Span
from embedding_assets.core.threads import interleaved
from embedding_assets.stages.encoding import LATER_PART, Inputs, Sink
from embedding_assets.stages.spool import Spool
from embedding_assets.store.fields import ItemRequest
from embedding_assets.video.base import Video
from embedding_assets.video.sampling import ModelInput, Sampling, Wanted, model_inputs


class VideoItem(NamedTuple):
    """An item that a column lacks, and the video that it is made from."""

    column: str
    sampling: Sampling
    request: ItemRequest
    span: Span | None
    video: str
    """The digest of the file."""
    open: Callable[[], Video]

    def spool_key(self, part: int) -> tuple[str, str, int]:
        return self.column, self.request.digest, part


@dataclass
class _Unfinished:
    total: int
    chosen: Arrays
    outputs: dict[int, Arrays] = field(default_factory=dict)
    remark: str = ""


class VideoFeed:
    """Turns videos into a model's inputs, and joins the model's outputs into one item each.

    The feed is the `Sink` of its own inputs, and passes an item on when all its parts are back. A
    video is decoded once, also for the items of the encoders that come `later`. Their inputs wait
    in the spool, as long as the spool has room.
    """

    def __init__(
        self,
        sink: Sink,
        sampling: Sampling,
        spool: Spool,
        clock: Clock,
        later: Sequence[VideoItem] = (),
    ) -> None:
        self._sink, self._sampling, self._spool, self._clock = sink, sampling, spool, clock
        self._later, self.info = _by_video(later), sink.info
        self._unfinished: dict[str, _Unfinished] = {}

    def inputs(self, items: Sequence[VideoItem], threads: int) -> Inputs:
        videos = map(self._parts, _by_video(items).values())
        with closing(interleaved(videos, threads, lambda: None)) as parts:
            for request, part in parts:
                if isinstance(part, SampleError):
                    yield request, str(part)
                elif part.number:
                    name = f"{request.digest}{LATER_PART}{part.number}"
                    yield request._replace(digest=name), part.inputs
                else:
                    self._unfinished[request.digest] = _Unfinished(part.total, part.chosen)
                    yield request, part.inputs

    def _parts(
        self, items: list[VideoItem]
    ) -> Generator[tuple[ItemRequest, ModelInput | SampleError], None, None]:
        """Yield the parts of the items of one video, from the spool or by decoding."""
        lacking = []
        for item in items:
            if (parts := self._spooled(item)) is None:
                lacking.append(item)
            else:
                yield from ((item.request, part) for part in parts)
        if not lacking:
            return
        later = [] if self._spool.is_full else self._later.get(lacking[0].video, [])
        everything = [*lacking, *(item for item in later if item.spool_key(0) not in self._spool)]
        wanted = [Wanted(item.sampling, item.request.digest, item.span) for item in everything]
        unfinished = set(range(len(lacking)))
        try:
            with self._clock.timing("read"):
                video = lacking[0].open()
            with closing(model_inputs(video, wanted)) as made:
                for position, part in iter(lambda: self._timed(made), None):
                    if position >= len(lacking):
                        if isinstance(part, ModelInput):
                            key = everything[position].spool_key(part.number)
                            self._spool.put(key, pickle.dumps(part, 5))
                        continue
                    if isinstance(part, SampleError) or part.number + 1 == part.total:
                        unfinished.remove(position)
                    yield lacking[position].request, part
        except SampleError as error:
            yield from ((lacking[position].request, error) for position in unfinished)

    def _timed(self, parts: Iterator[Any]) -> Any:
        with self._clock.timing("decode"):
            return next(parts, None)

    def _spooled(self, item: VideoItem) -> Iterator[ModelInput] | None:
        if (first := self._spool.get(item.spool_key(0))) is None:
            return None
        keys = list(map(item.spool_key, range(pickle.loads(first).total)))
        if not all(key in self._spool for key in keys):
            return None
        return (pickle.loads(self._spool.get(key) or b"") for key in keys)

    def extend(
        self, digests: list[str], items: Sequence[Arrays], remarks: list[str], info: dict[str, Any]
    ) -> None:
        for name, arrays, remark in zip(digests, items, remarks, strict=True):
            digest, _, number = name.partition(LATER_PART)
            if (item := self._unfinished.get(digest)) is None:  # Another part has failed.
                continue
            item.outputs[int(number or 0)], item.remark = arrays, item.remark or remark
            if len(item.outputs) == item.total:
                self._unfinished.pop(digest, None)
                outputs = [item.outputs[part] for part in range(item.total)]
                result = self._sampling.result(outputs, item.chosen)
                self._sink.extend([digest], [result], [item.remark], info)

    def fail(self, digest: str, reason: str) -> None:
        self._unfinished.pop(digest := digest.partition(LATER_PART)[0], None)
        self._sink.fail(digest, reason)

    def checkpoint(self) -> None:
        self._sink.checkpoint()


def _by_video(items: Sequence[VideoItem]) -> dict[str, list[VideoItem]]:
    found = defaultdict[str, list[VideoItem]](list)
    for item in items:
        found[item.video].append(item)
    return found
