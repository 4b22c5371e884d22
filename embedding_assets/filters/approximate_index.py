"""A FAISS index in a process of its own.

FAISS and torch each bring an OpenMP runtime, and on macOS the second to load ends the process. The
child runs this file as a script: `multiprocessing` would import the user's script again, and
refuses a daemonic parent. So this file imports nothing of ours.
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
_MOST_COMPARISONS = 2048


@contextmanager
def index_process() -> Iterator[Callable[..., Any]]:
    """`call(method, *arguments)` on an `_Index`. ChildProcessError says why its process ended."""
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
    def train(self, sample: NDArray[Any], bits: int, threshold: float) -> None:
        import faiss

        sample = _even_width(sample)
        index: Any = faiss.index_factory(sample.shape[1], f"IMI2x{bits},SQfp16")
        index.by_residual = False
        quantizer: Any = faiss.downcast_index(index.quantizer)
        quantizer.pq.cp.niter, quantizer.pq.cp.min_points_per_centroid = 6, 1
        index.train(sample)
        # The further apart two copies may be, the more cells can lie between them.
        effort = min(max((1 - threshold) / 0.05, 1), 4) ** 2
        index.nprobe = round(_PROBED_CELLS * effort)
        index.max_codes = round(_MOST_COMPARISONS * effort)
        self._index = index

    def add(self, vectors: NDArray[Any], rows: NDArray[Any]) -> None:
        self._index.add_with_ids(_even_width(vectors), rows)

    def nearest(self, vectors: NDArray[Any]) -> Any:
        """For each, an added row that is probably the nearest, or -1."""
        return self._index.search(_even_width(vectors), 1)[1][:, 0]


def _even_width(vectors: NDArray[Any]) -> NDArray[Any]:
    """A multi-index cuts each vector in half."""
    return np.pad(vectors, ((0, 0), (0, 1))) if vectors.shape[1] % 2 else vectors


def _serve() -> None:
    """Ends with its input, so it never outlives a killed parent."""
    index, answers = _Index(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What FAISS prints is no answer.
    with suppress(EOFError):
        while True:
            method, *arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(index, method)(*arguments), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
