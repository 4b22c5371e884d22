"""Reading a source with no store, which takes a millisecond."""

from typing import NamedTuple

from embedding_assets.core.options import Limits
from embedding_assets.sources import SOURCE_KINDS
from embedding_assets.sources.base import ScanContext
from embedding_assets.store.locations import Locator


class Scanned(NamedTuple):
    samples: list
    warnings: list

    @property
    def captions(self):
        """Each sample's key and candidates, in order."""
        return [(sample.key, sample.texts["caption"]) for sample in self.samples]

    @property
    def failures(self):
        return {sample.key: sample.reason for sample in self.samples if sample.status == "failed"}


def scan(kind, path, limits=None, **options):
    context = ScanContext(Locator(path.parent), Limits(**limits or {}))
    source = SOURCE_KINDS[kind](kind=kind, path=path.name, **options)
    return Scanned([found.sample for found in source.samples(context)], context.warnings)


def scan_table(folder, content, name="t.csv", **options):
    """A table whose key is `id` and whose text is `caption`, unless `options` differ."""
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return scan("table", folder / name, **{"key": "id", "texts": {"caption": "caption"}, **options})


def run_source(project, kind, path, **options):
    """Run a source into tars, with no encoder."""
    exports = {"tars": {"kind": "webdataset", "path": "shards"}}
    return project.configure(source={"kind": kind, "path": path, **options}, exports=exports).run()
