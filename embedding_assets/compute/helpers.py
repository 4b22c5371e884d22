"""Processes for work that is mostly Python, which would keep the GIL from the model's thread.

The standard library's pools do not fit: their workers import the user's main script again, outlive
a killed parent and its locks, and pass every result through one thread in 64 kB steps.
"""

import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.memory import rare_collections

T = TypeVar("T")
Tell = Callable[[Any], None]

AVAILABLE = os.name == "posix"
_GRACE_SECONDS = 10
_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc gives each image's memory back, and the next must fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve()"


def _send(link: socket.socket, value: object) -> None:
    """Arrays travel beside the pickle, so that neither side copies them while it holds the GIL."""
    arrays: list[pickle.PickleBuffer] = []
    data = pickle.dumps(value, 5, buffer_callback=arrays.append)
    parts = [memoryview(data), *(array.raw() for array in arrays)]
    link.sendall(struct.pack(f"q{len(parts)}q", len(parts), *map(len, parts)))
    for part in parts:
        link.sendall(part)


def _receive(link: socket.socket) -> Any:
    def exactly(size: int) -> bytes:
        data = link.recv(size, socket.MSG_WAITALL)
        while len(data) < size and (more := link.recv(size - len(data), socket.MSG_WAITALL)):
            data += more
        if len(data) < size:
            raise EOFError
        return data

    (count,) = struct.unpack("q", exactly(8))
    bounds = list(accumulate(struct.unpack(f"{count}q", exactly(8 * count)), initial=0))
    whole = memoryview(exactly(bounds[-1]))
    data, *arrays = (whole[start:stop] for start, stop in pairwise(bounds))
    return pickle.loads(data, buffers=arrays)


class _Helper:
    def __init__(self) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(None)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its helpers.
                env=os.environ | _SETTINGS,
            )

    def call(self, function: Callable[[Tell], Any], told: Tell) -> tuple[str, Any]:
        try:
            _send(self._link, function)
            while (answer := _receive(self._link))[0] == "told":
                told(answer[1])
        except (EOFError, ConnectionError):
            raise EmbeddingAssetsError(
                f"A helper process ended with status {self._process.wait()}, perhaps for lack of "
                "memory. Run again; finished shards are kept. `--workers 1` uses no such process."
            ) from None
        return answer  # type: ignore[no-any-return]

    def close(self) -> None:
        """As Ctrl-C would, so that it commits what it has finished."""
        with self._process, self._link:
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
            self._process.kill()


class Helpers:
    """Up to `most` processes, each started when the others are found busy."""

    def __init__(self, most: int) -> None:
        self._room, self._idle = threading.Semaphore(most), list[_Helper]()

    def call(self, function: Callable[[Tell], T], told: Tell = lambda _: None) -> T:
        """`function` must pickle. What it tells is given to `told`, which may raise to stop it."""
        with self._room:
            helper = None
            with suppress(IndexError):
                helper = self._idle.pop()
            helper = helper or _Helper()
            try:
                kind, value = helper.call(function, told)
            except BaseException:
                helper.close()
                raise
            self._idle.append(helper)
        if kind == "raised":
            raise value
        return value  # type: ignore[no-any-return]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def portable(error: Exception) -> Exception:
    """The error, or a stand-in that pickles, with its traceback as a note."""
    where = "In another process:\n" + "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(where)
    return copy


@rare_collections()
def _serve() -> None:
    def end_with_the_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of a job.
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    link = socket.socket(fileno=int(sys.argv[1]))
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function = _receive(link)
            try:
                answer = "returned", function(lambda news: _send(link, ("told", news)))
            except Exception as error:
                answer = "raised", portable(error)
            _send(link, answer)
    os._exit(0)
