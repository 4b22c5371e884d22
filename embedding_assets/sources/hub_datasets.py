"""Reads `hf://datasets/owner/name[@revision]/path`: a hub dataset, pinned to one commit.

The dataset's files go into the hub's own download cache, as they do for `load_dataset`.
"""

import errno
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from embedding_assets.core import hub
from embedding_assets.core.digests import digest_of
from embedding_assets.core.options import HUB_DATASET
from embedding_assets.store import tables
from embedding_assets.store.status import Status
from embedding_assets.store.store import Store


def _parts(address: str) -> tuple[str, str | None, str]:
    """Split an address into its repository, its revision and the path inside the repository."""
    if (found := re.fullmatch(rf"{HUB_DATASET}(?:/(.*))?", address)) is None:
        raise FileNotFoundError(errno.ENOENT, "No such dataset", address)
    return found[1], found[2] and unquote(found[2]), found[3] or ""


class HubDatasets:
    """Lists and downloads the files of hub datasets, each at its pinned commit.

    A pin includes the list of files, so a dataset that is in the download cache needs no network.
    """

    def __init__(self, store: Callable[[], Store] | None = None) -> None:
        self._store = store
        self._pins: dict[tuple[str, str | None], dict[str, Any]] = {}

    @staticmethod
    def _pin_name(name: str, revision: str | None) -> str:
        return f"pin-{digest_of('dataset', name, revision)}.json"

    def _pin(self, name: str, revision: str | None) -> dict[str, Any]:
        if (name, revision) not in self._pins:
            store, file = self._store and self._store(), self._pin_name(name, revision)
            if (pin := tables.read_json(store.models / file) if store else None) is None:
                commit, files = hub.dataset_files(name, revision)
                pin = {"dataset": name, "revision": revision, "commit": commit, "files": files}
            self._pins[name, revision] = pin
        return self._pins[name, revision]

    def pin(self, address: str, store: Store) -> None:
        """Save a dataset's commit in the store, unless the store has one already.

        Call this before a scan and under the scan's lock, so that two concurrent first runs use the
        same commit.
        """
        name, revision, _ = _parts(address)
        self._pins.pop((name, revision), None)
        if not tables.is_intact(file := store.models / self._pin_name(name, revision)):
            store.write_json(file, self._pin(name, revision))

    def commit(self, address: str) -> str:
        return str(self._pin(*_parts(address)[:2])["commit"])

    def pinned(self, address: str) -> str:
        """Return the address with the pinned commit as its revision."""
        name, _, path = _parts(address)
        return f"hf://datasets/{name}@{self.commit(address)}/{path}".rstrip("/")

    def stat(self, address: str) -> Status:
        name, revision, path = _parts(address)
        files = self._pin(name, revision)["files"]
        if path in files:
            return _status(*files[path])
        if path and not any(file.startswith(f"{path}/") for file in files):
            raise FileNotFoundError(errno.ENOENT, "No such file in the dataset", address)
        return Status("directory")

    def objects(self, address: str) -> dict[str, Status]:
        name, revision, path = _parts(address)
        files, prefix = self._pin(name, revision)["files"], path and f"{path}/"
        return {f.removeprefix(prefix): _status(*files[f]) for f in files if f.startswith(prefix)}

    def on_disk(self, address: str, stamp: str) -> AbstractContextManager[Path]:
        self.stat(address)
        name, _, path = _parts(address)
        return nullcontext(hub.download(name, path, self.commit(address), "dataset"))


def _status(size: int, blob: str) -> Status:
    """Return a file's status. The stamp comes from the blob id, so a file that a later commit
    leaves unchanged is not read again."""
    return Status("file", size, f"{size}:{blob}")
