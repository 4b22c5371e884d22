"""Long-lived Ray actors that take one task at a time, and are replaced when they die."""

import logging
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from embedding_assets.compute.options import Compute
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, install_hint

_ATTEMPTS = 3
_PATIENCE_SECONDS = 60


class Share(NamedTuple):
    workers: int
    cpus: float
    gpus: float


def share_out(compute: Compute, nodes: Sequence[dict[str, float]]) -> Share:
    """How many workers there are, and what each gets of the nodes' CPUs and GPUs."""
    gpus = compute.gpus_per_worker
    if gpus is None:
        gpus = float(compute.device != "cpu" and any(node.get("GPU") for node in nodes))
    slots = {
        number: math.floor(1 / gpus + 1e-9) * int(node.get("GPU", 0)) if gpus else 1
        for number, node in enumerate(nodes)
        if node.get("CPU")
    }
    if not any(slots.values()):
        raise PipelineError(
            f"No Ray node has {'a GPU' if gpus else 'a CPU'} to give. Check `compute.address`, or "
            "lower `compute.gpus_per_worker`."
        )
    workers = compute.workers or sum(slots.values())
    crowding = workers / sum(slots.values())
    fair = min(nodes[n]["CPU"] / math.ceil(room * crowding) for n, room in slots.items() if room)
    return Share(workers, compute.cpus_per_worker or (fair if fair < 1 else int(fair)), gpus)


class RayPool:
    """`make(threads)` builds a worker's function inside its actor. The function is kept."""

    def __init__(self, compute: Compute, make: Callable[[int], Callable[[Any], Any]]) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise PipelineError(f"`engine: ray` needs Ray; {install_hint('ray')}.") from None
        self._ray: Any = ray
        self._connected = not ray.is_initialized()
        if self._connected:
            self._connect(compute.address)
        self._make = make
        self._idle: list[Any] = []
        self._starting: dict[Any, Any] = {}
        self._busy: dict[Any, tuple[Any, Any]] = {}
        try:
            nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
            self.share = share_out(compute, nodes)
        except PipelineError:
            self.close()
            raise

    def _connect(self, address: str | None) -> None:
        own = {} if address else {"include_dashboard": False}
        try:
            self._ray.init(
                address or "local", logging_level=logging.ERROR, log_to_driver=False, **own
            )
        except (ConnectionError, ValueError) as error:
            raise EmbeddingAssetsError(
                f"Ray could not be reached at {address} ({error}). Check `compute.address`, or "
                "remove it to start Ray on this host."
            ) from None

    def _hire(self) -> None:
        share = self.share
        kind = self._ray.remote(
            num_cpus=share.cpus, num_gpus=share.gpus, scheduling_strategy="SPREAD"
        )
        actor = kind(_Actor).remote(self._make, max(1, int(share.cpus)))
        # It gets work only once it is up, so that a worker that finds no room holds up nothing.
        self._starting[actor.ready.remote()] = actor

    def map(self, tasks: Sequence[Any], warn: Callable[[str], None]) -> Iterator[Any]:
        """Each task's result, as it comes. After a result that is an exception no task is begun,
        and it is raised once the running ones have ended."""
        waiting = deque(tasks)
        failure: Exception | None = None
        deaths: Counter[Any] = Counter()
        while self._busy or (waiting and failure is None):
            wanted = min(self.share.workers, len(waiting) + len(self._busy))
            for _ in range(wanted - len(self._idle) - len(self._busy) - len(self._starting)):
                self._hire()
            while waiting and self._idle and failure is None:
                actor, task = self._idle.pop(0), waiting.popleft()
                self._busy[actor.run.remote(task)] = actor, task
            done, _ = self._ray.wait([*self._busy, *self._starting], timeout=_PATIENCE_SECONDS)
            if not done:
                if not self._busy:
                    warn(
                        f"Waiting for Ray to find {self.share.cpus:g} CPUs and "
                        f"{self.share.gpus:g} GPUs for a worker."
                    )
                continue
            actor, task = self._busy.pop(done[0], None) or (self._starting.pop(done[0]), None)
            try:
                result = self._ray.get(done[0])
            except self._ray.exceptions.RayTaskError as error:
                result = error
            except self._ray.exceptions.RayError as error:
                deaths[task] += 1
                if deaths[task] >= _ATTEMPTS * (1 if task is not None else self.share.workers):
                    failure = failure or _keeps_dying(task, error)
                elif task is not None:
                    warn(f"A Ray worker died on {task}. Another takes it over.")
                    waiting.appendleft(task)
                continue
            self._idle.append(actor)
            if isinstance(result, Exception):
                failure = failure or result
            elif task is not None:
                yield result
        if failure is not None:
            raise failure

    def close(self) -> None:
        for actor in (*self._idle, *self._starting.values(), *(a for a, _ in self._busy.values())):
            self._ray.kill(actor)
        if self._connected:
            self._ray.shutdown()


def _keeps_dying(task: object, error: Exception) -> EmbeddingAssetsError:
    when = "as they started" if task is None else f"on {task}"
    return EmbeddingAssetsError(
        f"Ray workers died {_ATTEMPTS} times {when}. "
        "Check that every node has embedding-assets installed and enough memory, then run again; "
        f"finished shards are kept.\n{str(error).strip()[-1000:]}"
    )


class _Actor:
    def __init__(self, make: Callable[[int], Callable[[Any], Any]], threads: int) -> None:
        self._function = make(threads)

    def ready(self) -> None:
        pass

    def run(self, task: Any) -> Any:
        return self._function(task)
