"""Building partitions in this process."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from itertools import pairwise

from embedding_assets.core.errors import EmbeddingAssetsError, NoRoomError
from embedding_assets.execution.builder import Builder, StaleInputsError, throttled
from embedding_assets.execution.freshness import Freshness, Versions
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.observer import Inbox, Observer, Outcome
from embedding_assets.execution.stream import Job, Stream
from embedding_assets.execution.summary import NothingUsableError
from embedding_assets.stages.base import WHOLE, BuildStats, Stage

MOST_FAILURES_IN_A_ROW = 3
"""More point to a cause that every shard will meet."""


class LocalEngine:
    _has_workers = False

    def __init__(self, graph: Graph) -> None:
        self._graph, self._inbox = graph, Inbox()
        self._stream: Stream | None = None
        self._jobs: dict[str, Job] = {}
        self._expected: dict[str, None] = {}
        self._settled: Versions = {}
        self._failures_in_a_row = 0
        self._one_model_at_a_time = False

    @property
    def has_given_up(self) -> bool:
        return self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW

    def close(self) -> None:
        self._end_stream()

    def _end_stream(self) -> None:
        stream, self._stream, self._jobs = self._stream, None, {}
        if stream is not None:
            stream.close()

    def expect(self, partitions: Sequence[str]) -> None:
        """The next calls of `update` will ask for these, so the stream need not drain between."""
        self._end_stream()
        self._expected, self._failures_in_a_row = dict.fromkeys(partitions), 0

    def update(
        self, stages: Sequence[Stage], partitions: Sequence[str], observer: Observer
    ) -> Iterator[Outcome]:
        """Make the partitions fresh in stages of one phase, giving each outcome once it is stored.

        A shard that fails does not stop the others. The first error is raised after them.
        """
        self._graph.store.open()
        self._graph.models.failures.clear()
        if self.has_given_up:  # This is a retry.
            self._failures_in_a_row = 0
        if stages[0].spans_shards and not self._has_workers:
            return (self.update_one(stage, WHOLE, observer) for stage in stages)
        return self._update_shards(list(stages), partitions, observer)

    def update_one(
        self, stage: Stage, partition: str, observer: Observer, settled: Versions | None = None
    ) -> Outcome:
        """On this thread."""
        store, builder = self._graph.store, Builder(self._graph)
        store.open()
        progress = throttled(partial(observer.progress, stage.name, partition))
        surveying = store.survey() if partition == WHOLE else nullcontext()
        with builder.lock(partition, observer), surveying:
            stats = BuildStats(progress, observer.warning)
            outcome = builder.update(stage, partition, Freshness(store, settled), stats)
        self._graph.write_indexes()
        observer.finished(outcome := outcome._replace(waits={stage.name: outcome.seconds}))
        return outcome

    def _update_shards(
        self, stages: list[Stage], partitions: Sequence[str], observer: Observer
    ) -> Iterator[Outcome]:
        given = set()
        try:
            for part in _passes(stages) if self._one_model_at_a_time else [stages]:
                with closing(self._streamed(part, partitions, observer)) as outcomes:
                    for outcome in outcomes:
                        given.add(outcome[:2])
                        yield outcome
        except NoRoomError:
            if self._one_model_at_a_time or len(_passes(stages)) == 1:
                raise
            observer.warning("The models do not fit on the device together, so they take turns.")
            self._one_model_at_a_time, self._failures_in_a_row = True, 0
            self._graph.models.close()
            again = self.update(stages, partitions, observer)
            yield from (outcome for outcome in again if outcome[:2] not in given)

    def settled(self, stages: Sequence[Stage]) -> Versions:
        """`dataset_selection`'s version, so that each shard after it need not check all shards."""
        last = self._graph.last_filter
        if not last.spans_shards or not any(last in stage.upstream for stage in stages):
            return {}
        with self._graph.survey():
            return {(last, WHOLE): Freshness(self._graph.store).version(last, WHOLE)}

    def _later(self, partitions: Sequence[str]) -> list[str]:
        """What is expected after these."""
        for partition in partitions:
            self._expected.pop(partition, None)
        return [] if self._one_model_at_a_time else list(self._expected)

    def _send(self, stages: list[Stage], partitions: Sequence[str]) -> None:
        """Have these begun, and the first of those that come after them."""
        later = self._later(partitions)
        if self._stream is None or self._stream.stages != stages:
            self._end_stream()
            self._stream = Stream(self._graph, stages, len(partitions) + len(later))
            self._settled = self.settled(stages)
        for partition in (*partitions, *later[: self._stream.window]):
            if partition not in self._jobs:
                job = self._stream.add(partition, self._inbox, self._settled)
                job.ended.add_done_callback(lambda _: self._inbox.wake())
                self._jobs[partition] = job

    def _outcomes(
        self, stages: list[Stage], partition: str, observer: Observer
    ) -> Generator[Outcome, None, BaseException | None]:
        """Of one shard that was sent. Returns what stopped it."""
        job, ended = self._jobs.pop(partition), False
        while not ended:
            ended = job.ended.done()
            self._inbox.pass_on(observer, wait=not (ended or job.outcomes))
            while job.outcomes:
                yield job.outcomes.popleft()
        if not self._jobs:
            self._end_stream()
        return job.ended.exception()

    def _streamed(
        self, stages: list[Stage], partitions: Sequence[str], observer: Observer
    ) -> Generator[Outcome, None, None]:
        failure: BaseException | None = None
        try:
            self._send(stages, partitions)
            for partition in partitions:
                error = yield from self._outcomes(stages, partition, observer)
                if isinstance(error, NoRoomError | NothingUsableError):  # Not this shard's fault.
                    self._failures_in_a_row = MOST_FAILURES_IN_A_ROW
                    raise error
                if not isinstance(error, StaleInputsError):  # That says nothing of other shards.
                    self._failures_in_a_row = self._failures_in_a_row + 1 if error else 0
                failure = failure or error
                if failure and self.has_given_up:
                    raise failure
        except BaseException:
            self._end_stream()
            with suppress(OSError, EmbeddingAssetsError):  # The next run makes up for it.
                self._graph.write_indexes()
            raise
        self._graph.write_indexes()
        if failure is not None:
            raise failure


def _passes(stages: list[Stage]) -> list[list[Stage]]:
    """The stages, cut before each encoder but the first."""
    cuts = [position for position, stage in enumerate(stages) if stage.uses_model][1:]
    return [stages[start:stop] for start, stop in pairwise([0, *cuts, len(stages)])]
