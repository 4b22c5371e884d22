"""Calls an object's methods from another process of this host, over a Unix socket.

Each call has a connection of its own, and runs on a thread of its own. A method that returns a
generator is advanced by the caller, and the generator is closed if the caller's process dies.
"""

import pickle
import shutil
import socket
import struct
import tempfile
import traceback
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from embedding_assets.core.errors import EmbeddingAssetsError, ProcessEndedError
from embedding_assets.core.threads import in_background

_LONGEST_FOLDER = 70
"""The longest temporary folder path to use, as a socket's whole path may have about 100 bytes."""


class _ClosedError(ConnectionError):
    """The other side has closed the connection."""


def _send(link: socket.socket, value: object) -> None:
    """Send a pickled value. Arrays go beside the pickle, so neither side copies them under the
    GIL."""
    arrays: list[pickle.PickleBuffer] = []
    data = pickle.dumps(value, 5, buffer_callback=arrays.append)
    parts = [memoryview(data), *(array.raw() for array in arrays)]
    link.sendall(struct.pack(f"q{len(parts)}q", len(parts), *map(len, parts)))
    for part in filter(len, parts):
        link.sendall(part)


def _receive(link: socket.socket) -> Any:
    def exactly(size: int) -> bytes:
        data = link.recv(size, socket.MSG_WAITALL)
        while len(data) < size and (more := link.recv(size - len(data), socket.MSG_WAITALL)):
            data += more
        if len(data) < size:
            raise _ClosedError
        return data

    (count,) = struct.unpack("q", exactly(8))
    bounds = list(accumulate(struct.unpack(f"{count}q", exactly(8 * count)), initial=0))
    whole = memoryview(exactly(bounds[-1]))
    data, *arrays = (whole[start:stop] for start, stop in pairwise(bounds))
    return pickle.loads(data, buffers=arrays)


def picklable_error(error: BaseException) -> BaseException:
    """Return the error, or a stand-in that can be pickled, with its traceback as a note."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(error, EmbeddingAssetsError):
        copy.add_note("In another process:\n" + "".join(traceback.format_exception(error)))
    return copy


class Remote:
    """A proxy for an object in another process. It can be pickled, and used on many threads."""

    def __init__(self, address: str, key: str, description: str) -> None:
        """Make a proxy. `description` names the process in the error that says it has ended."""
        self._address, self._key, self._description = address, key, description

    def __reduce__(self) -> tuple[object, ...]:
        return Remote, (self._address, self._key, self._description)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: object) -> Any:
        answers = self._answers((self._key, method, arguments))
        kind, value = next(answers)
        if kind == "generator":
            return self._values(answers)
        answers.close()
        return value

    def _answers(self, message: object) -> Generator[tuple[str, Any], None, None]:
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(None)
            while True:
                try:
                    if message is not None:
                        link.connect(self._address)
                    _send(link, message)
                    message, (kind, value) = None, _receive(link)
                except (ConnectionError, FileNotFoundError):
                    raise ProcessEndedError(
                        f"{self._description} ended unexpectedly, perhaps for lack of memory. Run "
                        "again; finished shards are kept. Fewer `--workers` need less memory."
                    ) from None
                if kind == "raised":
                    raise value
                yield kind, value

    @staticmethod
    def _values(answers: Generator[tuple[str, Any], None, None]) -> Generator[Any, None, None]:
        with closing(answers):
            while (answer := next(answers))[0] == "yielded":
                yield answer[1]


def listen() -> socket.socket:
    """Open a socket in a new folder that only this user can enter."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_FOLDER else "/tmp"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{tempfile.mkdtemp(prefix='embedding-', dir=parent)}/socket")
    listener.listen(socket.SOMAXCONN)
    return listener


def remove_socket(address: str) -> None:
    shutil.rmtree(Path(address).parent, ignore_errors=True)


def serve(listener: socket.socket, find: Callable[[str], object]) -> None:
    """Answer calls until the listener is shut down. `find` gives an object by its key."""
    listener.settimeout(None)
    with suppress(OSError):
        while True:
            in_background(partial(_answer, listener.accept()[0], find))


def _answer(link: socket.socket, find: Callable[[str], object]) -> None:
    with link, suppress(ConnectionError):
        link.settimeout(None)
        try:
            key, method, arguments = _receive(link)
            value = getattr(find(key), method)(*arguments)
            if isinstance(value, Generator):
                with closing(value):
                    _send(link, ("generator", None))
                    _receive(link)
                    for item in value:
                        _send(link, ("yielded", item))
                        _receive(link)
                value = None
            _send(link, ("returned", value))
        except _ClosedError:  # The caller wants no more values.
            pass
        except BaseException as error:
            _send(link, ("raised", picklable_error(error)))


class SharedObjects:
    """Lets other processes call objects of this process, until it is closed."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self._listener = listen()
        self.address: str = self._listener.getsockname()
        in_background(partial(serve, self._listener, objects.__getitem__))

    def remote(self, key: str) -> Any:
        return Remote(self.address, key, "The process that drives the run")

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        remove_socket(self.address)
