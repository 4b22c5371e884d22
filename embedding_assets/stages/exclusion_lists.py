"""Reads what `exclude` and `resembles` list: the keys in a file, and the images in a folder."""

from typing import NamedTuple

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.list_files import lines_of
from embedding_assets.filters.exclude import Exclude
from embedding_assets.filters.resembles import Resembles
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.sources.image_files import may_be_an_image
from embedding_assets.sources.listing import walk
from embedding_assets.store.file_digests import digests_of
from embedding_assets.store.locations import Location, caching_listings
from embedding_assets.store.store import Store


class Listed(NamedTuple):
    """The keys and images that one filter lists."""

    keys: frozenset[str]
    images: dict[str, str]
    """Maps each image's digest to the path of its first file, relative to the pipeline file."""

    @property
    def digest(self) -> str:
        return digest_of(sorted(self.keys), self.images)


def read_lists(entry: Exclude | Resembles, pipeline: Pipeline, store: Store) -> Listed:
    """Read a filter's file of keys and its folder of images.

    A missing file or folder is an error, as treating it as empty would lift every exclusion.
    """
    keys, images = frozenset[str](), {}
    if entry.keys is not None:
        keys = _keys(entry, pipeline.locate(entry.keys))
    if entry.images is not None:
        found = _digests(entry, pipeline.locate(entry.images), pipeline, store)
        images = {digest: f"{entry.images}/{name}" for name, digest in reversed(found.items())}
    return Listed(keys, images)


def read_listed_image(pipeline: Pipeline, path: str, digest: str) -> bytes:
    """Return the bytes of an image in `Listed.images`, which must not have changed since."""
    data = pipeline.locate(path).read_bytes()
    if digest_bytes(data) != digest:
        raise EmbeddingAssetsError(f"{path} changed in mid-run. Run again.")
    return data


def _keys(entry: Exclude | Resembles, file: Location) -> frozenset[str]:
    if not file.is_file():
        raise PipelineError(
            f"{entry.label}: there is no file {file}. Correct `keys`, which is relative to the "
            "pipeline file. To list nothing, leave that file empty."
        )
    return lines_of(file.read_bytes(), f"{entry.label}: {file}")


def folder_digests_file(entry: Exclude | Resembles, store: Store) -> Location:
    return store.exclusions / f"folder-{digest_of(entry.images)}.json"


def _digests(
    entry: Exclude | Resembles, folder: Location, pipeline: Pipeline, store: Store
) -> dict[str, str]:
    """Return each image's digest, by its path in the folder. Only files with a new stamp are
    read."""
    with caching_listings(folder):
        if not folder.is_dir():
            raise PipelineError(
                f"{entry.label}: there is no folder {folder}. Correct `images`, which is relative "
                "to the pipeline file."
            )
        found = {
            prefix + name: (folder / (prefix + name)).stat()
            for prefix, names in walk(folder, pipeline.own_folders())
            for name in filter(may_be_an_image, names)
        }
    for name in (name for name in found if name != name.encode(errors="replace").decode()):
        raise PipelineError(f"{entry.label}: {name!r} in {folder} is not Unicode. Rename it.")
    stamps = {name: status.stamp for name, status in found.items() if status.size}
    return digests_of(
        folder, stamps, store, folder_digests_file(entry, store).relative_to(store.root)
    )
