"""Writes a version's exports again, into a folder of their own."""

import posixpath
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from embedding_assets.core.errors import PipelineError
from embedding_assets.exports import destination_type
from embedding_assets.exports.base import Output
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.scan.signature import source_signature
from embedding_assets.store import files
from embedding_assets.store.locations import Location, local
from embedding_assets.store.store import Store
from embedding_assets.versions.history import History, Version
from embedding_assets.versions.images import VersionImages
from embedding_assets.versions.replay import Replay

_UNFINISHED = ".embedding-assets-unfinished"
"""A marker file that stays until the export is whole, so that a killed export can be repeated."""


@dataclass
class Exported:
    """The result of `export_version`."""

    files: dict[Location, int] = field(default_factory=dict)
    """The number of files written into each folder."""
    left_out: dict[str, Location | str] = field(default_factory=dict)
    """For each sample that was left out, the image whose bytes are no longer in the source."""
    warnings: list[str] = field(default_factory=list)


def export_version(history: History, version: Version, to: Location) -> Exported:
    """Write each of a version's exports into `to/<export name>`. The store is only read."""
    replay, result = Replay(history, version), Exported()
    exports = replay.pipeline.spec.exports
    if not exports:
        raise PipelineError(
            f"Version {version.number} has no exports. Read it with "
            f"`open_dataset(FILE, version={version.number})`."
        )
    marker, state = to / _UNFINISHED, version.state.encode()
    resumes = marker.is_file() and marker.read_bytes() == state
    for folder in (to / name for name in exports):
        if folder.is_inside(history.store.root):
            raise PipelineError(f"{folder} is inside the store. Give `--to` a folder outside it.")
        if to.is_file() or folder.is_file() or (folder.files_below() and not resumes):
            raise PipelineError(
                f"{to if to.is_file() else folder} is in the way. Give `--to` a new folder."
            )
    listed = _listed_around(history.pipeline, to)
    with (
        closing(VersionImages(history, replay)) as images,
        tempfile.TemporaryDirectory() as scratch,
        closing(Store(local(Path(scratch)), history.store.pipeline)) as ledgers,
    ):
        ledgers.open()
        files.replace(marker, state, Path(f"{marker}.tmp") if to.is_local else ledgers.temporary())
        if any(export.holds_images for export in exports.values()):
            result.left_out = images.lacking()
        for name, export in exports.items():
            absent = result.left_out if export.holds_images else {}
            dataset = replay.reader(images.read, lambda key, absent=absent: key not in absent)  # type: ignore[misc]
            placed = export.model_copy(update={"existing": "replace"}) if resumes else export
            destination, count = destination_type(placed)(placed, to / name, ledgers), 0
            for partition, outputs in replay.outputs(name, dataset, to / name):
                count += destination.update(partition, map(_inside, outputs), version.state)
                destination.add_to_index(partition)
            destination.write_index()
            result.files[to / name] = count
    marker.unlink()
    if _listed_around(history.pipeline, to) != listed:
        result.warnings.append(
            f"{to} is inside the source, so the next run would read these files as samples. Move "
            "them out of it."
        )
    return result


def _listed_around(pipeline: Pipeline, folder: Location) -> str | None:
    """Return the source's signature if `folder` is inside the source, or else None."""
    with suppress(PipelineError):  # The source may have gone.
        if folder.is_inside(pipeline.spec.source.root(pipeline.locate)):
            return source_signature(pipeline)
    return None


def _inside(output: Output) -> Output:
    """Confine an output's path to the folder. A path beside the image may lead out of it."""
    return output._replace(path=posixpath.normpath(f"/{output.path}").lstrip("/"), rivals=())
