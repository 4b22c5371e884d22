"""Checks that a model still gives the values that are stored, so that no column mixes two kinds.

A fingerprint covers the weights and the options, but not the libraries that run them. So a few
stored rows are encoded again after a library has changed, and a probe whenever the model loads.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec
import numpy as np

from embedding_assets.core.corrections import Correction, OldItem
from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import OutputsChangedError, SampleError
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Arrays
from embedding_assets.images.transform import resize_info
from embedding_assets.media import MEDIA
from embedding_assets.serving.models import Models
from embedding_assets.serving.server import Loaded
from embedding_assets.store import tables
from embedding_assets.store.fields import ItemRequest
from embedding_assets.video import open_video

_LIBRARIES = {
    name: name
    for name in (
        "torch",
        "transformers",
        "tokenizers",
        "sentence_transformers",
        "diffusers",
        "timm",
    )
} | {"open_clip": "open_clip_torch"}
"""The libraries that can change a model's values, as module name to distribution name."""
_ROWS_TRIED = 8
_WHY = "whose model gives other values since a library changed"


class _Record(msgspec.Struct):
    """The stored results of one encoder's checks."""

    verdicts: dict[str, bool] = {}
    """Whether two sets of library versions give the same values, keyed by a digest of both sets."""
    probes: dict[str, list[float]] = {}
    """The probe's result, keyed by a digest of the library versions and the precision."""
    epoch: int = 0
    """How often the probe's result has changed though no library's version did."""


@cache
def _installed() -> dict[str, str]:
    found = {}
    for module, distribution in _LIBRARIES.items():
        with suppress(PackageNotFoundError):
            found[module] = version(distribution).partition("+")[0]
    return found


def _changed_libraries(info: Mapping[str, Any]) -> dict[str, str]:
    """Return the versions that made a segment and are not the installed ones."""
    recorded = {m: v.partition("+")[0] for m, v in info.get("versions", {"torch": "?"}).items()}
    return {m: v for m, v in recorded.items() if m in _LIBRARIES and v != _installed().get(m)}


def _differ(stored: Any, now: Any, tolerance: float) -> bool:
    stored, now = np.asarray(stored), np.asarray(now)
    if stored.shape != now.shape or stored.dtype.kind != "f":
        return not np.array_equal(stored, now)
    stored = stored.astype(np.float64)
    return bool(np.linalg.norm(stored - now) > tolerance * np.linalg.norm(stored))


class ValueCheck:
    """Checks that one encoder's model still gives the values that are stored.

    The results of the checks are kept in the store, under the encoder's fingerprint.
    """

    def __init__(self, models: Models, encoder: str) -> None:
        self._models, self._store, self._encoder = models, models.store, encoder
        self._tried: Counter[str] = Counter()
        self.warn: Callable[[str], None] = lambda message: None

    @property
    def _name(self) -> str:
        return f"models/outputs-{self._models.fingerprint(self._encoder)}.json"

    def _read(self) -> _Record:
        found = tables.read_json(self._store.root / self._name)
        return msgspec.convert(found or self._store.others.read_json(self._name) or {}, _Record)

    @contextmanager
    def _editing_record(self) -> Iterator[_Record]:
        with self._store.lock("models"):
            yield (record := self._read())
            self._store.write_json(self._store.root / self._name, record)

    @cached_property
    def epoch(self) -> int:
        return self._read().epoch

    def forget(self) -> None:
        """Read the epoch again, after `OutputsChangedError`."""
        vars(self).pop("epoch", None)

    def changes(self) -> list[str]:
        """Return a name that counts the changes to the model's values, or no name if there were
        none."""
        count = self.epoch + list(self._read().verdicts.values()).count(False)
        return [f"outputs-{count}"] * bool(count)

    def corrections(self, column: ColumnName) -> list[Correction]:
        """Return the corrections that make a stored item stale once the model's values change."""
        name, differs = f"libraries-{digest_of(_installed())[:16]}", partial(self._differs, column)
        found = [Correction(name, _WHY, differs, self._is_in_doubt)]
        if epoch := self.epoch:
            name = f"outputs-{epoch}"
            found.insert(0, Correction(name, _WHY, lambda old: old.info.get("epoch", 0) != epoch))
        return found

    def _is_in_doubt(self, info: Mapping[str, Any]) -> bool:
        if not (changed := _changed_libraries(info)):
            return False
        pair = digest_of(changed, _installed())
        if not self._tried[pair] and self._read().verdicts.get(pair):
            self._tried[pair] = _ROWS_TRIED
        return self._tried[pair] < _ROWS_TRIED

    def _differs(self, column: ColumnName, old: OldItem) -> bool:
        """Encode a stored row again, and return whether its values differ.

        If one row differs, all rows that the same library versions made count as different.
        """
        pair = digest_of(changed := _changed_libraries(old.info), _installed())
        if self._tried[pair] < 0 or (verdict := self._read().verdicts.get(pair)) is False:
            self._tried[pair] = -1
            return True
        if not self._store.writable or (agrees := self._agrees(column, old)) is None:
            return False  # A plan loads no model.
        self._tried[pair] += 1
        if agrees != verdict:
            with self._editing_record() as record:
                record.verdicts[pair] = agrees and record.verdicts.get(pair, True)
        if not agrees:
            libraries = ", ".join(f"{name} {_installed().get(name)}" for name in changed)
            self.warn(
                f"{self._encoder} gives other values under {libraries}, "
                "so its rows are computed again."
            )
        return not agrees

    def _agrees(self, column: ColumnName, old: OldItem) -> bool | None:
        """Return whether a row still encodes to its stored arrays, or None if it cannot be
        encoded."""
        models, value, now = self._models, old.read(), dict[str, Any]()

        def encode(inputs: list[Any]) -> list[Arrays]:
            request = [(ItemRequest("a stored row", 0, old.digest), entry) for entry in inputs]
            results: dict[int, Arrays] = {}
            for answer in models.encode(self._encoder, [request], 1, 0, lambda: None):
                now.update(answer.info)
                results.update(zip(answer.batch.positions, answer.batch.items, strict=True))
                for failure in answer.batch.failures:
                    raise failure.reason
            return [results[position] for position in range(len(inputs))]

        try:
            if isinstance(value, str):
                [arrays] = encode([value])
            else:
                preparation, limits = models.preparation(column), models.spec.limits
                assert preparation is not None
                now.update(resize_info(preparation))
                if sampling := models.sampling(column):
                    video = open_video(value[0], limits)
                    arrays = sampling.encode(video, value[1], encode, old.digest)
                else:
                    [arrays] = encode([preparation(MEDIA["image"].open(value, limits), old.digest)])
        except SampleError:
            return None
        is_rough = now["precision"] != "float32"
        tolerance = 0.1 if is_rough else 0.01 if "resize" in now or "bfloat16" in now else 0.002
        if any(old.info.get(way) != now.get(way) for way in ("precision", "resize", "decoder")):
            tolerance = 0.3
        return not any(_differ(a, arrays.get(n), tolerance) for n, a in old.arrays().items())

    def check_probe(self, loaded: Loaded) -> None:
        """Compare a loaded model's probe result with the stored one, before any row is computed.

        Raises `OutputsChangedError` if the model's values have changed.
        """
        key, record = digest_of(_installed(), precision := loaded.info["precision"]), self._read()
        tolerance = 0.002 if precision == "float32" else 0.1
        if loaded.probe and (
            key not in record.probes or _differ(record.probes[key], loaded.probe, tolerance)
        ):
            with self._editing_record() as record:
                if _differ(record.probes.setdefault(key, loaded.probe), loaded.probe, tolerance):
                    record.probes, record.epoch = {key: loaded.probe}, record.epoch + 1
        if record.epoch != self.epoch:
            raise OutputsChangedError(
                f"{self._encoder} no longer gives the values that are stored, perhaps since a "
                "library changed, so all its rows are computed again. Run again."
            )
