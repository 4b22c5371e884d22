"""A child process that holds one object, and ends when its parent does.

The standard library's pools do not fit: their workers import the user's main script again, outlive
a killed parent and its locks, and pass every result through one thread in 64 kB steps.
"""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar, cast

from embedding_assets.compute.remote import Remote, listen, remove_socket, serve
from embedding_assets.core.memory import limit_arenas, rare_collections
from embedding_assets.core.threads import in_background, settle

T = TypeVar("T")

_GRACE_SECONDS = 5
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _main; _main()"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
"""Allocator settings that keep freed memory. Without them, each batch's memory is given back, and
the next batch must fault it in again."""


class ChildProcess(Generic[T]):
    """Starts a process that holds one object, whose methods are called through `remote`.

    Calls may be made right away. They wait until the process has made its object.
    """

    def __init__(self, make: Callable[[], T], description: str, *, runs_models: bool = False):
        """Start the process. `make` is pickled, and called in the child to make the object.

        Only with `runs_models` may the child's numeric libraries use every core.
        """
        with listen() as listener:
            self._address = listener.getsockname()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(listener.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which then stops its children.
                env={**_KEEP_MEMORY, **os.environ, **({} if runs_models else _ONE_THREAD)},
            )
        assert self._process.stdin is not None
        self._input = self._process.stdin
        pickle.dump(pickle.dumps(make), self._input)
        self._input.flush()
        self.remote = cast(T, Remote(self._address, "", description))

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        with suppress(BrokenPipeError, subprocess.TimeoutExpired):
            self._input.close()
            self._process.wait(_GRACE_SECONDS)
        self._process.kill()
        self._process.wait()
        remove_socket(self._address)


@rare_collections()
def _main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of a job.
    limit_arenas()
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    made: Future[object] = Future()
    try:
        make = pickle.load(sys.stdin.buffer)
        in_background(partial(serve, listener, lambda _: made.result()))
        # The read returns when the parent closes the pipe, or dies.
        ending = in_background(partial(os.read, 0, 1))
        ending.add_done_callback(lambda _: _exit(listener))
        # On the main thread, as a plugin may set a signal handler when it is imported.
        settle(made, lambda: pickle.loads(make)())
        threading.Event().wait()
    finally:
        _exit(listener)


def _exit(listener: socket.socket) -> None:
    """End the process at once.

    An ordinary exit would wait for work that nobody wants, and take seconds to unload torch.
    """
    try:
        remove_socket(listener.getsockname())
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(0)
