"""Works out which partitions are fresh, which means up to date with their inputs."""

from collections.abc import Collection, Mapping

from embedding_assets.stages.base import WHOLE, Stage
from embedding_assets.store.store import Store

Versions = Mapping[tuple[Stage, str], str | None]


class Freshness:
    """Finds and caches the version of each stage's partitions, as they are at one moment.

    A stale partition has the version None. A partition is fresh only if all that it reads is.
    """

    def __init__(self, store: Store, known: Versions | None = None) -> None:
        self._store, self._versions = store, dict(known or {})

    def inputs(self, stage: Stage, partition: str) -> str | None:
        """Return the digest of the partition's inputs, or None while one of them is stale."""
        versions = []
        for shard in self._store.shards() if partition == WHOLE else [partition]:
            for parent in stage.upstream:
                if (version := self.shard_version(parent, shard)) is None:
                    return None
                versions.append(version)
        return stage.inputs(partition, versions)

    def version(self, stage: Stage, partition: str) -> str | None:
        if (stage, partition) not in self._versions:
            inputs = self.inputs(stage, partition)
            self._versions[stage, partition] = inputs and stage.version(partition, inputs)
        return self._versions[stage, partition]

    def shard_version(self, stage: Stage, shard: str) -> str | None:
        """Return a shard's version in a stage, even if the stage spans shards."""
        if not stage.spans_shards:
            return self.version(stage, shard)
        return self.version(stage, WHOLE) and stage.part_version(shard)

    def without(self, built: Collection[str]) -> "Freshness":
        """Return a new `Freshness` for use after the partitions in `built` were built.

        What was fresh in other shards is not checked again, unless it follows a stage that spans
        shards.
        """
        changed = {*built, WHOLE}
        kept = {
            (stage, partition): version
            for (stage, partition), version in self._versions.items()
            if version and partition not in changed and not _follows_all_shards(stage)
        }
        return Freshness(self._store, kept)

    def mark(self, stage: Stage, partition: str, version: str | None) -> None:
        """Set a partition's version after a build, or to None for a scan that is not stored."""
        self._versions[stage, partition] = version


def _follows_all_shards(stage: Stage) -> bool:
    return any(parent.spans_shards for parent in stage.upstream)
