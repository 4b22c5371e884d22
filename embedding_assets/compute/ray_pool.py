"""Long-lived Ray actors that take a few tasks at a time, and are replaced when they die."""

import logging
import math
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from embedding_assets.compute.options import Compute
from embedding_assets.core.errors import (
    DeviceError,
    EmbeddingAssetsError,
    PipelineError,
    install_hint,
)
from embedding_assets.core.threads import POLL_SECONDS, in_background, result_of

_ATTEMPTS = 3
_PATIENCE_SECONDS = 60
_GRACE_SECONDS = 10
_FEWEST_SLOTS = 4


class ActorResources(NamedTuple):
    """The number of Ray workers, and the CPUs and GPUs that each one gets."""

    workers: int
    cpus: float
    gpus: float

    @property
    def slots(self) -> int:
        """The most tasks for one actor at a time: one for each core, and enough to keep its GPU
        busy."""
        return max(_FEWEST_SLOTS, int(self.cpus))


def share_out(compute: Compute, nodes: Sequence[dict[str, float]]) -> ActorResources:
    """Return how many workers to start, and what each gets of the nodes' CPUs and GPUs."""
    gpus, cuda = compute.gpus_per_worker, compute.device.startswith("cuda")
    if gpus is None:
        gpus = float(cuda or (compute.device != "cpu" and any(node.get("GPU") for node in nodes)))
    if cuda and not gpus:
        raise PipelineError(
            f"`compute.gpus_per_worker: 0` leaves no GPU for the device {compute.device!r}. "
            "Change one of the two."
        )
    slots = {
        number: math.floor(1 / gpus + 1e-9) * int(node.get("GPU", 0)) if gpus else 1
        for number, node in enumerate(nodes)
        if node.get("CPU")
    }
    if not any(slots.values()):
        if compute.address:  # A worker that waits for room is what makes the autoscaler add a node.
            return ActorResources(compute.workers or 1, compute.cpus_per_worker or 1, gpus)
        raise PipelineError(
            f"No Ray node has {'a GPU' if gpus else 'a CPU'} to give. Set `compute.address` to a "
            "cluster that has one, or set `compute.device: auto` and `compute.gpus_per_worker: 0`."
        )
    workers = compute.workers or sum(slots.values())
    # Workers beyond the GPUs do not crowd these nodes, but wait for new ones.
    crowding = min(workers / sum(slots.values()), 1 if gpus else math.inf)
    fair = min(nodes[n]["CPU"] / math.ceil(room * crowding) for n, room in slots.items() if room)
    return ActorResources(
        workers, compute.cpus_per_worker or (fair if fair < 1 else int(fair)), gpus
    )


class RayPool:
    """Starts Ray actors, hands tasks out to them, and replaces the actors that die.

    An actor is made as `kind(*arguments, cores)`, and has the methods `ready()` and `run(task)`.
    """

    def __init__(self, compute: Compute, kind: type, *arguments: object) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise PipelineError(f"`engine: ray` needs Ray; {install_hint('ray')}.") from None
        self._ray: Any = ray
        self._connected = not ray.is_initialized()
        if self._connected:
            self._connect(compute.address)
        self._compute, self._kind, self._arguments = compute, kind, arguments
        self._waiting: deque[Any] = deque()
        self._deaths: Counter[Any] = Counter()
        self._workers: list[Any] = []
        self._starting: dict[Any, Any] = {}
        self._busy: dict[Any, tuple[Any, Any]] = {}
        """Each call's worker and task. A worker that is not in `_workers` ends with its calls."""
        self._request: Any = None
        self._settled = False
        """Whether `share` was worked out from nodes of the kind that is wanted."""
        try:
            self.share = share_out(compute, self._nodes())
        except PipelineError:
            self.close()
            raise

    def _nodes(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def _settle(self, warn: Callable[[str], None]) -> None:
        """Ask for a kind of node that has been scaled to zero, and share it out when it comes."""
        compute, nodes = self._compute, self._nodes()
        if (share := share_out(compute, nodes)) != self.share:
            for actor in (*self._workers, *self._starting.values()):
                if not self._tasks_of(actor):
                    self._ray.kill(actor)
            self.share, self._workers, self._starting = share, [], {}
        # Ray does not tell whether it could add a GPU, so CPUs work while we ask for one.
        optional = not share.gpus and compute.gpus_per_worker is None and compute.device == "auto"
        gpu = bool(share.gpus or optional)
        self._settled = not compute.address or any(
            node.get("CPU") and (node.get("GPU") or not gpu) for node in nodes
        )
        if not self._settled and self._request is None:
            self._request = self._ray.remote(num_gpus=share.gpus or int(gpu))(lambda: None).remote()
            advice = (
                " Until then, workers use CPUs. Set `compute.gpus_per_worker` to 1 to wait for it, "
                "or to 0 not to ask."
            )
            warn(
                f"No Ray node has a {'GPU' if gpu else 'CPU'} to give, so the autoscaler is asked "
                f"for one.{advice * optional}"
            )

    def _connect(self, address: str | None) -> None:
        own = {} if address else {"include_dashboard": False}
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            self._ray.init(
                address or "local", logging_level=logging.ERROR, log_to_driver=False, **own
            )
        except (ConnectionError, ValueError) as error:
            raise EmbeddingAssetsError(
                f"Ray could not be reached at {address} ({error}). Check `compute.address`, or "
                "remove it to start Ray on this host."
            ) from None
        # Ray's own handler exits at once, so a cancelled run would keep its GPU slot.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)

    def _start_actor(self) -> None:
        share = self.share
        remote = self._ray.remote(
            num_cpus=share.cpus,
            num_gpus=share.gpus,
            scheduling_strategy="SPREAD",
            max_concurrency=share.slots,
            # Ray shows every GPU of the node to a worker that was given none.
            runtime_env=None if share.gpus else {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}},
        )
        actor = remote(self._kind).remote(*self._arguments, max(1, int(share.cpus)))
        # It gets work only once it is up, so that a worker that finds no room holds up nothing.
        self._starting[actor.ready.remote()] = actor

    def submit(self, task: Any) -> None:
        self._waiting.append(task)

    def drop_waiting(self) -> None:
        self._waiting.clear()

    def _tasks_of(self, actor: Any) -> list[Any]:
        return [task for other, task in self._busy.values() if other is actor]

    def _hand_out(self, warn: Callable[[str], None]) -> None:
        """Start the actors that are needed, and send waiting tasks to the least busy ones.

        A worker takes a further task only while enough are left for all the other workers. A task
        on which a worker died runs alone, so that its neighbours are not blamed for a death.
        """
        if not self._settled:
            self._settle(warn)
        wanted = min(self.share.workers, len(self._waiting) + len(self._busy))
        for _ in range(wanted - len(self._workers) - len(self._starting)):
            self._start_actor()
        while self._waiting and self._workers:
            actor = min(self._workers, key=lambda actor: len(self._tasks_of(actor)))
            if tasks := self._tasks_of(actor):
                spare = len(self._waiting) > len(tasks) * (self.share.workers - 1)
                alone = any(self._deaths[task] for task in (*tasks, self._waiting[0]))
                if len(tasks) >= self.share.slots or not spare or alone or not self._settled:
                    return
            task = self._waiting.popleft()
            self._busy[actor.run.remote(task)] = actor, task

    def next_result(self, warn: Callable[[str], None]) -> tuple[Any, Any]:
        """Wait for the next task to end, and return the task and its result.

        If workers keep dying on a task, its result is an error.
        """
        while True:
            self._hand_out(warn)
            # On another thread, as Ray swallows the error with which Dagster cancels a run.
            wait = partial(
                self._ray.wait, [*self._busy, *self._starting], timeout=_PATIENCE_SECONDS
            )
            done, _ = result_of(in_background(wait), lambda: None, POLL_SECONDS)
            if not done:
                if not self._busy:
                    warn(
                        f"Waiting for Ray to find {self.share.cpus:g} CPUs and "
                        f"{self.share.gpus:g} GPUs for a worker."
                    )
                continue
            actor, task = self._busy.pop(done[0], None) or (self._starting.pop(done[0]), None)
            try:
                if isinstance(result := self._ray.get(done[0]), DeviceError):
                    self._ray.kill(actor)  # Its CUDA context would fail every further task.
                    raise result
            except self._ray.exceptions.RayTaskError:
                raise
            except (self._ray.exceptions.RayError, DeviceError) as error:
                self._workers = [other for other in self._workers if other is not actor]
                self._deaths[task] += 1
                if task is None:
                    if self._deaths[task] >= _ATTEMPTS * self.share.workers:
                        raise _repeated_death_error(task, error) from None
                elif self._deaths[task] >= _ATTEMPTS:
                    return task, error if isinstance(error, DeviceError) else _repeated_death_error(
                        task, error
                    )
                else:
                    warn(f"A Ray worker died on {task}. Another takes it over.")
                    self._waiting.appendleft(task)
                continue
            if task is None:
                self._workers.append(actor)
                continue
            if actor not in self._workers and not self._tasks_of(actor):
                self._ray.kill(actor)
            self._hand_out(warn)
            return task, result

    def close(self) -> None:
        if self._busy:  # Let shards that are nearly done end, rather than leave their locks behind.
            self._ray.wait(list(self._busy), num_returns=len(self._busy), timeout=_GRACE_SECONDS)
        busy = (actor for actor, _ in self._busy.values())
        for actor in (*self._workers, *self._starting.values(), *busy):
            self._ray.kill(actor)
        if self._request is not None:
            self._ray.cancel(self._request)
        if self._connected:
            self._ray.shutdown()


def _repeated_death_error(task: object, error: Exception) -> EmbeddingAssetsError:
    when = "as they started" if task is None else f"on {task}"
    return EmbeddingAssetsError(
        f"Ray workers died {_ATTEMPTS} times {when}. "
        "Check that every node has embedding-assets installed and enough memory, then run again; "
        f"finished shards are kept.\n{str(error).strip()[-1000:]}"
    )
