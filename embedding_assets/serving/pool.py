"""Starts a host's model servers, and lends the least busy one for each request."""

import heapq
import sys
import threading
from collections.abc import Generator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from embedding_assets.compute.child_process import ChildProcess
from embedding_assets.compute.options import Compute
from embedding_assets.core.threads import in_background
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.serving.catalog import Catalog, ModelId
from embedding_assets.serving.server import Loaded, ModelServer

_REQUESTS_PER_SERVER = 3
"""Three keep a device busy: one runs, one is queued, and one is being sent and collated."""


@dataclass
class _Member:
    server: ModelServer
    process: ChildProcess[ModelServer] | None
    requests: int = 0
    loads: dict[str, Future[Loaded]] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return name in self.loads and self.loads[name].done() and not self.loads[name].exception()


class ServerPool:
    """Manages one model server for each device, and lends the servers to workers.

    The pool lives in the process that drives the run, and workers call it from theirs. The first
    server runs in the pool's process too, unless `use_processes` was called. The servers of further
    GPUs start once the first is busy, so that a small job does not wait for them.
    """

    def __init__(self, pipeline: Pipeline, catalog: Catalog, compute: Compute) -> None:
        self._pipeline, self._catalog, self._compute = pipeline, catalog, compute
        self._members: list[_Member] = []
        self._waiting: list[tuple[float, int, ModelId, Future[_Member]]] = []
        """A heap of the requests that wait for a server, the oldest shard's first."""
        self._lock, self._tickets, self.in_processes = threading.RLock(), count(), False

    def use_processes(self) -> None:
        """From now on, give every server a process of its own, where workers can reach it."""
        with self._lock:
            if self._members and not self._members[0].process:
                self.close()
            self.in_processes = True

    def import_libraries(self) -> None:
        """Start importing torch in the first server's process, while this one does other work."""
        if "torch" not in sys.modules and self._compute.workers != 1:
            self.use_processes()
            in_background(self.first().import_libraries)

    def _member(self, number: int) -> _Member:
        with self._lock:
            if number == len(self._members) and (number or self.in_processes):
                make = partial(ModelServer.of, self._pipeline, self._compute, number)
                process = ChildProcess(make, "A model server's process", runs_models=True)
                self._members.append(_Member(process.remote, process))
            elif number == len(self._members):
                self._members.append(_Member(ModelServer(self._catalog, self._compute, 0), None))
            return self._members[number]

    def first(self) -> ModelServer:
        return self._member(0).server

    def _load_on(self, number: int, model: ModelId) -> Future[Loaded]:
        with self._lock:
            if model.name not in (member := self._member(number)).loads:
                member.loads[model.name] = in_background(partial(member.server.load, model))
                member.loads[model.name].add_done_callback(lambda _: self._hand_out())
            return member.loads[model.name]

    def load(self, model: ModelId) -> Loaded:
        """Load a model on the first device. A failed load is not tried again by other shards."""
        return self._load_on(0, model).result()

    def lend(
        self, model: ModelId, since: float
    ) -> Generator[tuple[ModelServer, int, Loaded], None, None]:
        """Yield a server that has the model, with its number. Closing the generator gives it
        back."""
        devices, turn = self.load(model).devices, Future[_Member]()
        with self._lock:
            if self._members[0].requests:
                for number in range(len(devices)):
                    self._load_on(number, model)
            heapq.heappush(self._waiting, (since, next(self._tickets), model, turn))
            self._hand_out()
        member = turn.result()
        try:
            yield member.server, self._members.index(member), member.loads[model.name].result()
        finally:
            with self._lock:
                member.requests -= 1
                self._hand_out()

    def _hand_out(self) -> None:
        """Give each waiting request the least busy server, the oldest shard's requests first.

        That order makes the shards end one after another. If all ended together, the devices would
        stand idle while every worker wrote its exports.
        """
        with self._lock:
            while self._waiting:
                *_, model, turn = self._waiting[0]
                able = [member for member in self._members if member.has(model.name)]
                if (least := min(able, key=lambda m: m.requests, default=None)) is None:
                    turn.set_exception(CancelledError())  # The model was unloaded meanwhile.
                elif least.requests < _REQUESTS_PER_SERVER:
                    least.requests += 1
                    turn.set_result(least)
                else:
                    return
                heapq.heappop(self._waiting)

    def warnings(self, name: str) -> list[str]:
        """Return a warning for each further device that could not load a model, and so is not
        used."""
        with self._lock:
            loads = [member.loads.get(name) for member in self._members]
        return [
            f"{first.result().devices[number]} is not used for {name!r}. {load.exception()}"
            for first in filter(None, loads[:1])
            for number, load in enumerate(loads)
            if load and load.done() and load.exception()
        ]

    def activity(self) -> str:
        """Return what the servers are doing: "encode", "load", or "" if they are idle."""
        with self._lock:
            if any(member.requests for member in self._members):
                return "encode"
            loads = (load for member in self._members for load in member.loads.values())
            return "" if all(load.done() for load in loads) else "load"

    def forget_failures(self) -> None:
        """Forget failed loads, so that a retry tries them again. If a server has died, replace
        all."""
        with self._lock:
            if any(member.process and member.process.has_ended for member in self._members):
                self.close()
            for member in self._members:
                member.loads = {n: load for n, load in member.loads.items() if member.has(n)}

    def unload(self, name: str) -> None:
        with self._lock:
            holders = [member for member in self._members if member.has(name)]
            for member in self._members:
                member.loads.pop(name, None)
        for member in holders:
            member.server.unload(name)

    def close(self) -> None:
        """End the servers. They start again if a model is asked for."""
        with self._lock:
            members, self._members = self._members, []
            self._hand_out()
        for ended in [in_background((m.process or m.server).close) for m in members]:
            ended.result()
