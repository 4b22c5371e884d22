"""Hands shards out to this machine's workers, and passes on what they report."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from queue import Empty, SimpleQueue

from embedding_assets.core.errors import (
    DeviceError,
    EmbeddingAssetsError,
    NoRoomError,
    OutputsChangedError,
)
from embedding_assets.core.threads import POLL_SECONDS, in_background
from embedding_assets.execution.build_shard import StaleInputsError, Task, build_shard
from embedding_assets.execution.events import (
    Ended,
    Event,
    Notice,
    Outcome,
    Report,
)
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.host import Host, workers_for
from embedding_assets.execution.summary import NothingUsableError
from embedding_assets.stages.base import WHOLE, Stage
from embedding_assets.stages.shard import Shard

_MOST_FAILURES_IN_A_ROW = 3
"""The run stops after this many failed shards in a row, as every shard is likely to fail."""
_STOPS_THE_RUN = NoRoomError, DeviceError, NothingUsableError, OutputsChangedError
"""The errors that stop the run at once, as they are not the fault of the shard that met them."""


class Engine:
    """Builds partitions on this machine's workers, and yields the outcomes.

    Workers never wait for the caller, so the caller may take its time to record each outcome.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._one_model_at_a_time = graph, False

    def close(self) -> None:
        """End the model servers, which gives back the devices' memory."""
        self._graph.models.servers.close()

    def update(
        self, stages: Sequence[Stage], partitions: Sequence[str], report: Report
    ) -> Iterator[Outcome]:
        """Bring the partitions up to date in stages of one phase, and yield each outcome.

        A shard that fails does not stop the others. The first error is raised after them.
        """
        self._graph.store.open()
        given, passes = set(), _one_model_each(stages)
        try:
            for part in passes if self._one_model_at_a_time else [stages]:
                with closing(self._outcomes(part, partitions, report)) as outcomes:
                    for outcome in outcomes:
                        given.add(outcome[:2])
                        yield outcome
        except NoRoomError:
            if self._one_model_at_a_time or len(passes) == 1:
                raise
            report(Notice("The models do not fit on the device together, so they take turns."))
            self._one_model_at_a_time = True
            again = self.update(stages, partitions, report)
            yield from (outcome for outcome in again if outcome[:2] not in given)

    def _outcomes(
        self, stages: Sequence[Stage], partitions: Sequence[str], report: Report
    ) -> Generator[Outcome, None, None]:
        graph, names, settled = self._graph, tuple(stage.name for stage in stages), []
        follows = any(graph.last_filter in stage.upstream for stage in stages)
        if graph.last_filter.spans_shards and follows and graph.last_filter not in stages:
            with graph.cached_listings():
                settled.append(Freshness(graph.store).version(graph.last_filter, WHOLE))
        options = tuple(settled), len(partitions) == 1
        errors, in_a_row = list[BaseException](), 0
        with closing(
            self._events([Task(p, names, *options) for p in partitions], report)
        ) as events:
            for event in events:
                report(event)
                if isinstance(event, Outcome):
                    yield event
                elif isinstance(event, Ended):
                    if isinstance(event.error, _STOPS_THE_RUN):
                        errors.insert(0, event.error)
                        break
                    errors += filter(None, [event.error])
                    if not isinstance(event.error, StaleInputsError):  # That is its own fault.
                        in_a_row = in_a_row + 1 if event.error else 0
                    if in_a_row == _MOST_FAILURES_IN_A_ROW:
                        break
        if errors:
            graph.models.servers.close()  # So that a retry loads its models anew.
            raise errors[0]

    def _events(self, tasks: list[Task], report: Report) -> Generator[Event, None, None]:
        """Build the tasks and yield their events.

        Closing the generator stops the tasks, which keep their finished rows.
        """
        if tasks[0].partition == WHOLE:
            for stage in tasks[0].stages:
                yield from self._on_this_thread(tasks[0]._replace(stages=(stage,)), report)
            return
        workers, waiting = workers_for(self._graph, len(tasks)), deque(tasks)
        events: SimpleQueue[Event] = SimpleQueue()
        host, unfinished = Host(self._graph, tasks[0].stages, workers), set(tasks)

        def hand_out() -> None:
            with suppress(IndexError):
                while task := waiting.popleft():
                    try:
                        host.build(task, min(workers, len(unfinished)), events.put)
                        events.put(Ended(None))
                    except BaseException as error:
                        if isinstance(error, _STOPS_THE_RUN):
                            waiting.clear()
                        events.put(Ended(error))
                    unfinished.discard(task)

        with closing(host):
            try:
                for _ in range(min(host.width, len(tasks))):
                    in_background(hand_out)
                left = len(tasks)
                while left:
                    # A signal that reaches another thread is handled only when this one wakes.
                    with suppress(Empty):
                        yield (event := events.get(timeout=POLL_SECONDS))
                        left -= isinstance(event, Ended)
            except BaseException:
                waiting.clear()
                host.stop()
                with suppress(OSError, EmbeddingAssetsError):  # The next run makes up for it.
                    host.write_indexes()
                raise
            host.write_indexes()

    def _on_this_thread(self, task: Task, report: Report) -> list[Outcome]:
        graph, outcomes = self._graph, list[Outcome]()

        def follow(event: Event) -> None:
            if isinstance(event, Outcome):
                outcomes.append(event._replace(waits={event.stage: event.seconds}))
            else:
                report(event)

        shard = Shard(task.partition, graph.dataset, graph.compute.threads)
        build_shard(graph, task, shard, follow)
        graph.write_indexes()
        return outcomes


def _one_model_each(stages: Sequence[Stage]) -> list[Sequence[Stage]]:
    """Split the stages into consecutive groups that each run at most one model."""
    cuts = [position for position, stage in enumerate(stages) if stage.uses_model][1:]
    return [stages[start:stop] for start, stop in pairwise([0, *cuts, len(stages)])]
