"""Describes how a pipeline is joined to the Dagster project around it."""

from typing import NamedTuple

import dagster as dg

from embedding_assets.orchestration import internals, provenance
from embedding_assets.orchestration.resources import COMPUTE, WORKER
from embedding_assets.pipeline.pipeline import Pipeline


class Wiring(NamedTuple):
    """A pipeline, with its upstream assets and the key of its compute resource."""

    pipeline: Pipeline
    deps: tuple[dg.AssetKey, ...] = ()
    """The user's assets that write the source."""
    compute_key: str = COMPUTE

    @property
    def resource_keys(self) -> set[str]:
        return {self.compute_key, WORKER}

    def starter_tags(self, instance: dg.DagsterInstance) -> dict[str, str]:
        """Return the tags for an event of `source_scan` or `refresh` made outside its own step."""
        parents = {key: provenance.latest_of_any_kind(instance, key) for key in self.deps}
        return internals.provenance_tags(internals.CONSTANT_VERSION, "1", parents)
