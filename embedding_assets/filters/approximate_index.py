"""Runs a FAISS index in a child process.

FAISS and torch each bring an OpenMP runtime, and on macOS loading the second one ends the process.
The child runs this file as a script, because `multiprocessing` would import the user's script
again, and refuses a daemonic parent. So this file imports nothing from this package.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PROBED_CELLS = 128
_MOST_COMPARISONS = 8192
"""The comparisons for each query, with up to two vectors in a cell. A fuller index needs more for
the same recall."""
_CANDIDATES = 4


@contextmanager
def index_process() -> Iterator[Callable[..., Any]]:
    """Start the child process, and yield `call(method, *arguments)`, which calls its `_Index`.

    If the child has ended, `call` raises ChildProcessError with the cause.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)

        def call(*request: Any) -> Any:
            assert child.stdin
            assert child.stdout
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                pickle.dump(request, child.stdin)
                child.stdin.flush()
                return pickle.load(child.stdout)
            child.communicate()
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            status = child.returncode
            raise ChildProcessError(signal.strsignal(-status) if status < 0 else last)

        try:
            yield call
        finally:
            if child.returncode is None:
                child.kill()
                child.communicate()


class _Index:
    """A multi-index of product codes, which take a byte for about six dimensions."""

    def train(self, sample: NDArray[Any], bits: int, threshold: float) -> None:
        import faiss

        # Narrow vectors lose too much in so few bytes, and take little room anyway.
        each = 6 if sample.shape[1] >= 192 else 2
        parts = 2 * -(-sample.shape[1] // (2 * each))
        code_bits = min(8, len(sample).bit_length() - 1)
        index: Any = faiss.index_factory(parts * each, f"IMI2x{bits},PQ{parts}x{code_bits}np")
        index.by_residual, self._index = False, index
        for quantizer in (faiss.downcast_index(index.quantizer).pq, index.pq):  # type: ignore[attr-defined]
            quantizer.cp.niter, quantizer.cp.min_points_per_centroid = 6, 1
        index.train(sample := self._padded(sample))
        errors = np.square(index.pq.decode(index.pq.compute_codes(sample[-4096:])) - sample[-4096:])
        self._set_up(threshold, float(np.quantile(errors.sum(axis=1), 0.99)))

    def _set_up(self, threshold: float, error: float) -> None:
        """Set the search's effort and its distance limit for a threshold.

        `error` is the 99th percentile of the squared distance between a vector and its code.
        """
        # The further apart two copies may be, the more cells can lie between them.
        effort = min(max((1 - threshold) / 0.05, 1), 4) ** 2
        self._index.nprobe = round(_PROBED_CELLS * effort)
        self._comparisons = _MOST_COMPARISONS * effort
        self._error, self._farthest = error, 2 * (1 - threshold) + 2 * error + 0.02

    def save(self, path: str) -> None:
        import faiss

        faiss.write_index(self._index, path)
        with open(path, "ab") as file:  # FAISS does not read past the index's end.
            file.write(np.float64(self._error).tobytes())
            file.flush()
            os.fsync(file.fileno())

    def load(self, path: str, threshold: float) -> None:
        import faiss

        self._index = faiss.read_index(path)
        self._set_up(threshold, np.fromfile(path, offset=os.path.getsize(path) - 8).item())

    def add(self, vectors: NDArray[Any], ids: NDArray[Any]) -> None:
        self._index.add_with_ids(self._padded(vectors), ids)

    def remove(self, ids: NDArray[Any]) -> None:
        if len(ids):
            self._index.remove_ids(ids)

    def candidates(self, vectors: NDArray[Any]) -> tuple[Any, Any]:
        """Return pairs that may be near: a position in `vectors`, and an id."""
        fullness = max(1, self._index.ntotal / (2 * self._index.nlist))
        self._index.max_codes = round(self._comparisons * fullness)
        distances, ids = self._index.search(self._padded(vectors), _CANDIDATES)
        is_near = (ids >= 0) & (distances < self._farthest)
        return is_near.nonzero()[0], ids[is_near]

    def _padded(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return np.pad(vectors, ((0, 0), (0, self._index.d - vectors.shape[1])))


def _serve() -> None:
    """Answer calls until standard input closes, so the child never outlives a killed parent."""
    index, answers = _Index(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What FAISS prints is no answer.
    with suppress(EOFError):
        while True:
            method, *arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(index, method)(*arguments), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
