"""Real runs in processes of their own, struck at a chosen change to the disk.

A server imports torch and Dagster once and forks each run, which then costs under a second.
"""

import multiprocessing
import os
import signal
import threading
import traceback
from collections import Counter
from typing import NamedTuple

from embedding_assets.core.errors import EmbeddingAssetsError, explain
from embedding_assets.execution import build_shard
from embedding_assets.store import files
from embedding_assets.store.columns import Column
from tests.kit.project import Project

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(
    [
        "embedding_assets.cli.commands",
        "embedding_assets.encoders.models.processors",
        "embedding_assets.encoders.models.text",
        "embedding_assets.encoders.models.vision",
        "embedding_assets.orchestration.launch",
        "transformers.models.bert.modeling_bert",
        "transformers.models.dinov2.modeling_dinov2",
        "tests.faults.processes",
    ]
)


class Step(NamedTuple):
    """One moment of a run."""

    stage: str
    unit: str
    action: str
    """write, rename (just before it), renamed (just after it) or remove."""
    path: str
    target: str = ""
    number: int = 0
    """Among the steps of its stage, unit and action, whose order threads do not change."""

    @property
    def moment(self):
        return self.stage, self.unit, self.action, self.number


class Ending(NamedTuple):
    status: int
    """Negative for the signal that killed it."""
    message: str = ""
    steps: tuple = ()


class _Saboteur:
    """Lists a process's steps, and strikes at the step `at`."""

    def __init__(self, root, fault, at):
        self.steps, self._root, self._fault, self._at = [], str(root), fault, at
        self._thread, self._counts, self._struck = threading.local(), Counter(), False
        build, write, replace, unlink = build_shard._build, files._Sink.write, os.replace, os.unlink
        make_current, one_at_a_time = Column.make_current, threading.Lock()

        def building(graph, stage, shard, *rest):
            self._thread.place = stage.name, shard.name
            return build(graph, stage, shard, *rest)

        def making_current(column, store):
            """Whichever shard ends first does it, so it is a step of none."""
            stage, _ = place = self._thread.place
            with one_at_a_time:
                self._thread.place = stage, "first to end"
                try:
                    make_current(column, store)
                finally:
                    self._thread.place = place

        def writing(sink, data):
            half = len(data) // 2
            written = write(sink, data[:half])
            self._step("write", sink.name)
            if fault == "full disk" and self._struck:  # And it stays full.
                self._fill(sink)
            return written + write(sink, data[half:])

        def replacing(path, target):
            self._step("rename", path, target)
            replace(path, target)
            self._step("renamed", path, target)

        def unlinking(path, **options):
            unlink(path, **options)
            self._step("remove", path)

        build_shard._build, files._Sink.write, Column.make_current = (
            building,
            writing,
            making_current,
        )
        os.replace, os.unlink, os.remove = replacing, unlinking, unlinking

    @staticmethod
    def _fill(sink):
        """From now on the kernel itself refuses this file's writes."""
        full = os.open("/dev/full", os.O_RDWR)
        os.dup2(full, sink.fileno())
        os.close(full)

    def _step(self, action, path, target=""):
        path, target = (str(p).removeprefix(f"{self._root}/") for p in (path, target))
        if path.startswith(("store/", "out/", "img/")) and not path.endswith("alive"):
            place = *getattr(self._thread, "place", ("scan", "")), action
            self.steps.append(step := Step(*place, path, target, self._counts[place]))
            self._counts[place] += 1
            if self._at and step.moment == self._at.moment:
                self._struck = True
                if self._fault != "full disk":
                    os.kill(os.getpid(), self._fault)


def _run(root, command, fault, at, pipe):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    saboteur, project = _Saboteur(root, fault, at), Project(root)
    status, message = 0, ""
    try:
        if command is None:
            project.run()
        else:
            status, _, message = project.cli(command, "pipeline.yaml")
    except KeyboardInterrupt:
        status = 130
    except (EmbeddingAssetsError, OSError) as error:
        status, message = 1, str(explain(error) if isinstance(error, OSError) else error)
    except Exception:
        status, message = 70, traceback.format_exc()
    pipe.send(Ending(status, message, tuple(saboteur.steps)))


class Run:
    """`command` goes through the command line, and so `run` through Dagster; None runs the core.

    `fault` is a signal or "full disk".
    """

    def __init__(self, project, command=None, fault=None, at=None):
        self._pipe, theirs = _server.Pipe(duplex=False)
        self._process = _server.Process(
            target=_run, args=(project.root, command, fault, at, theirs)
        )
        self._process.start()
        theirs.close()

    def wait(self):
        try:
            assert self._pipe.poll(300), "The run hangs."
            ending = self._pipe.recv()
        except EOFError:
            ending = None
        except BaseException:
            self._process.kill()
            raise
        finally:
            self._process.join()
            self._pipe.close()
        code = self._process.exitcode
        return ending if ending and not code else Ending(code)
