"""The section `overrides`: the user's own lists of samples to keep and to drop."""

from collections.abc import Container
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import PrivateAttr

from embedding_assets.core.errors import PipelineError, reason_code
from embedding_assets.core.list_files import ListFile
from embedding_assets.core.options import PathText, locate
from embedding_assets.filters.base import Filter
from embedding_assets.store.decisions import Decision
from embedding_assets.store.order import keys_in_order
from embedding_assets.store.store import Store, shard_name


class Overrides(Filter):
    """Lists of keys that overrule every filter but `exclude`.

    They change the outcome of the listed samples alone. No other sample takes the place of one
    that is dropped, no copy is touched, and nothing is erased.
    """

    kind: ClassVar[str] = "overrides"  # type: ignore[misc]
    name: ClassVar[None] = None  # type: ignore[misc]
    scores_kept_samples = False

    keep: PathText | None = None
    """A text file with a key on each line. These samples are kept, whatever the filters say."""
    drop: PathText | None = None
    """A text file with a key on each line. These samples are dropped."""

    _files: dict[str, ListFile] = PrivateAttr(default_factory=dict)

    def locate_files(self, base: Path) -> None:
        named = {"keep": self.keep, "drop": self.drop}.items()
        self._files = {o: ListFile(locate(base, p), f"overrides.{o}") for o, p in named if p}

    @property
    def rule(self) -> str:
        return f"what is not in {self.drop}" if self.drop else ""

    def public_options(self) -> dict[str, Any]:
        return {}

    def listed(self, option: str) -> frozenset[str]:
        return self._files[option].lines if option in self._files else frozenset()

    def list_digests(self, *options: str) -> list[str]:
        chosen = (name for name in options or self._files if name in self._files)
        return [self._files[name].digest() for name in chosen]

    def check(self) -> None:
        self.list_digests()
        for key in sorted(self.listed("keep") & self.listed("drop"))[:1]:
            raise PipelineError(
                f"overrides: {key!r} is in both {self.keep} and {self.drop}. Remove it from one."
            )

    def keeps(self, key: str) -> bool:
        return key.strip() in self.listed("keep")

    def by_shard(self, store: Store) -> dict[str, dict[str, bool]]:
        """Return each shard's listed keys, and whether each is to be kept."""
        wanted = pa.array(self.listed("keep") | self.listed("drop"), pa.string())
        found: dict[str, dict[str, bool]] = {}
        for page, shards in keys_in_order(store) if len(wanted) else ():
            is_listed = pc.is_in(pc.utf8_trim_whitespace(page), wanted).to_numpy()
            for key, number in zip(
                page.filter(is_listed).to_pylist(), shards[is_listed], strict=True
            ):
                found.setdefault(shard_name(number), {})[key] = self.keeps(key)
        return found

    def restore(self, decision: Decision, filters: Container[str]) -> bool:
        """Keep a sample if one of these filters dropped it, and return whether one did."""
        if decision.status != "filtered" or (code := reason_code(decision.reason)) not in filters:
            return False
        decision.status, decision.reason = "kept", f"overrides: kept in spite of {code}"
        return True

    def remove(self, decision: Decision) -> None:
        decision.reject("filtered", f"{self.label}: it is listed under `drop`")
