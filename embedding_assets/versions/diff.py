"""Finds the kept samples that differ between two versions, and says why each one differs."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from embedding_assets.core.errors import reason_code
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.store.columns import ColumnReader
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import DatasetReader, ShardReader
from embedding_assets.store.store import Store
from embedding_assets.store.tables import NoFacts
from embedding_assets.versions.history import Version
from embedding_assets.versions.snapshot import Snapshot

Kind = Literal["added", "removed", "changed"]
KINDS: tuple[Kind, ...] = ("added", "removed", "changed")
_Match = tuple[ColumnName, ColumnName]
"""A column's names in the old version and in the new."""


class Change(NamedTuple):
    """One kept sample that was added, removed or changed, with the reason."""

    kind: Kind
    key: str
    why: str


def changed_options(old: Version, new: Version) -> dict[str, str]:
    def shown(version: Version, path: str) -> str:
        known = path in version.options
        return json.dumps(version.options[path], ensure_ascii=False) if known else "unset"

    return {
        path: f"{path}: {shown(old, path)} -> {shown(new, path)}"
        for path in old.options | new.options
        if old.options.get(path) != new.options.get(path)
    }


def _matched_columns(old: Version, new: Version) -> list[_Match]:
    """Pair the stored columns of two versions by name, allowing for renames.

    A new name is paired with a name that has gone from the same field. A column with the same
    fingerprint is preferred.
    """
    then, now = ([ArrayRef.parse(name).column for name in v.columns] for v in (old, new))
    matches = [(column, column) for column in now if column in then]
    renamed = [
        (a, b) for a in then for b in now if a.field == b.field and a not in now and b not in then
    ]
    renamed.sort(key=lambda m: _fingerprint(old, m[0]) != _fingerprint(new, m[1]))
    for a, b in renamed:
        if not any(a == match[0] or b == match[1] for match in matches):
            matches.append((a, b))
    return matches


def _fingerprint(version: Version, column: ColumnName) -> str:
    return version.fingerprints[f"embeddings/{column}"]


def _no_image(_: ImageRef) -> bytes:
    raise AssertionError("Images are compared by their digests.")


class Diff:
    """Yields each `Change` between two versions. It reads only the shards whose tables differ."""

    def __init__(self, store: Store, old: Version, new: Version) -> None:
        self._old, self._new = (Snapshot(store, v, as_recorded=True) for v in (old, new))
        self._before = DatasetReader(self._old, self._old.fields, _no_image)
        self._after = DatasetReader(self._new, self._new.fields, _no_image)
        self._options = changed_options(old, new)
        self._columns = _matched_columns(old, new)
        self._dataset_filter_kinds = {
            label: version.options.get(f"filters.{label}.kind")
            for version in (old, new)
            for label in version.dataset_filters
        }
        """Maps the label of each filter that needs every shard to the filter's kind."""

    def __iter__(self) -> Iterator[Change]:
        old, new = self._old, self._new
        shards = [s for s in max(old.shards(), new.shards(), key=len) if old.ids(s) != new.ids(s)]
        left = {key: shard for shard in shards for key in self._left(shard)}
        with self._before, self._after:
            for shard in (shard for shard in shards if new.ids(shard)):
                with self._after.open(shard) as after:
                    yield from self._changes_in(after, left)
            for key, shard in left.items():
                if self._before.shard(shard).decisions[key].status == "kept":
                    yield Change("removed", key, "gone from the source")

    def _left(self, shard: str) -> list[str]:
        """Return the keys that have left the shard. They may now be in another shard."""

        def keys(snapshot: Snapshot) -> list[str]:
            if not snapshot.has(path):
                return []
            return list(snapshot.read_table(path, NoFacts, ["key"])[0]["key"].to_pylist())

        if self._old.id_of(path := self._old.manifest(shard)) == self._new.id_of(path):
            return []
        return sorted(set(keys(self._old)).difference(keys(self._new)))

    def _changes_in(self, after: ShardReader, left: dict[str, str]) -> Iterator[Change]:
        old, new, shard = self._old, self._new, after.name
        with self._before.open(shard) as same:
            known = same.decisions if old.ids(shard) else {}
            edited = old.id_of(old.manifest(shard)) != new.id_of(new.manifest(shard))
            edited |= any(field.column for field in (*old.fields, *new.fields))
            columns = [
                (a, b)
                for a, b in self._columns
                if _receipt(old, a, shard) != _receipt(new, b, shard)
            ]
            for key, now in after.decisions.items():
                if key in left:
                    before = self._before.shard(left.pop(key))
                    yield from self._compare(before, after, now, True, self._columns)
                elif key in known:
                    yield from self._compare(same, after, now, edited, columns)
                elif now.status == "kept":
                    yield Change("added", key, "new in the source")

    def _compare(
        self,
        before: ShardReader,
        after: ShardReader,
        now: Decision,
        edited: bool,
        columns: list[_Match],
    ) -> Iterator[Change]:
        key, then = now.key, before.decisions[now.key]
        if "kept" not in (then.status, now.status):
            return
        edits = _edits(before, after, key) if edited else []
        edits += self._changed_options_under(
            *(f"generated_texts.{e.removeprefix('new ')}." for e in edits)
        )
        for former, column in () if edits else columns:
            if _arrays_differ(before.column(former), after.column(column), key):
                encoder = (
                    f"{kind}_embeddings.{column.encoder}." for kind in ("text", "image", "video")
                )
                edits += [f"new arrays in {column}", *self._changed_options_under(*encoder)]
        if then.status != now.status:
            dropped = then if now.status == "kept" else now
            outcome = f"{dropped.status} ({dropped.reason})"
            causes = self._causes(edits, reason_code(dropped.reason))
            if dropped is then:
                yield Change("added", key, "; ".join([f"was {outcome}", *causes]))
            else:
                yield Change("removed", key, "; ".join([f"now {outcome}", *causes]))
        elif edits:
            yield Change("changed", key, "; ".join(edits))
        elif then.captions != now.captions:
            yield Change(
                "changed",
                key,
                "; ".join(["other captions survive", *self._changed_options_under("filters.")]),
            )

    def _changed_options_under(self, *prefixes: str) -> list[str]:
        return [text for path, text in self._options.items() if path.startswith(prefixes)]

    def _causes(self, edits: list[str], code: str) -> list[str]:
        if causes := [*edits, *self._changed_options_under(f"filters.{code}.")]:
            return causes
        if (
            code == "overrides"
            or "overrides.keep" in self._old.version.options | self._new.version.options
        ):
            return ["the lists under `overrides` or other samples changed"]
        if code in self._dataset_filter_kinds:
            is_list = self._dataset_filter_kinds[code] == "exclude"
            return [
                "what is excluded changed" if is_list else "other samples came, went or changed"
            ]
        return self._changed_options_under("source.", "limits.")


def _receipt(snapshot: Snapshot, column: ColumnName, shard: str) -> str | None:
    home = snapshot.embeddings(column)
    return snapshot.id_of(home / snapshot.followed(home) / f"{shard}.parquet")


def _edits(before: ShardReader, after: ShardReader, key: str) -> list[str]:
    """Return a phrase for each edit to a sample's fields or source row.

    An image or a generated text that a gate held back is unknown, which is written `[""]`.
    """
    if (then := before.samples[key]) == (now := after.samples[key]):
        return []
    old, new = map(_values_of, (then, now))
    for shard, values in ((before, old), (after, new)):
        decision = shard.decisions[key]
        if decision.status == "filtered" and reason_code(decision.reason) != "no_text":
            values |= {
                name: [""] for name, f in shard.fields.items() if f.column and not values[name]
            }
    edits = [
        f"new {field}" if field in new else f"no {field} any more"
        for field in old | new
        if old.get(field) != new.get(field) and [""] not in (old.get(field), new.get(field))
    ]
    return edits or ["new values in its row"] * (then.row_json != now.row_json)


def _values_of(sample: Sample) -> dict[str, list[Any]]:
    files = {field: [ref.digest] for field, ref in sample.images.items()}
    return {**sample.texts, **files, **sample.clips}


def _arrays_differ(before: ColumnReader, after: ColumnReader, key: str) -> bool:
    """Whether a sample's arrays differ, among the items that both columns have computed."""
    pairs = zip(before.items.get(key, ()), after.items.get(key, ()), strict=False)
    return any(a.checksum != b.checksum and a.state == b.state == "done" for a, b in pairs)
