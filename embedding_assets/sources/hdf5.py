"""Reads HDF5 files with a group per sample, which holds texts and tensors or encoded images."""

import io
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import h5py
import numpy as np
from pydantic import model_validator

from embedding_assets.core.decoding import Encoded
from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError, SampleError, unknown
from embedding_assets.core.options import Limits, Name, invalid
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.sources import listing
from embedding_assets.sources.archives import refuse_archive
from embedding_assets.sources.base import (
    Found,
    ImageReader,
    Part,
    ScanContext,
    TextColumns,
    printable,
)
from embedding_assets.sources.captions import Captions, is_inside
from embedding_assets.sources.containers import ContainerReader
from embedding_assets.sources.file_set import Contents, FileSetSource
from embedding_assets.sources.image_files import size_problem
from embedding_assets.store.files import hdf5_reader
from embedding_assets.store.locations import Location, Locator

SUFFIXES = (".h5", ".hdf5", ".hdf", ".h5py")
_UNDECODED = re.compile("[\udc80-\udcff]")
_ROW_VALUES = 256
"""Datasets of up to this many elements, such as labels, go into the source row."""


class Hdf5Source(FileSetSource, Encoded):
    """Reads HDF5 files in which each top-level group is a sample."""

    suffixes = SUFFIXES
    images_are_files = False

    images: dict[Name, str] = {}
    """For each image field, the name of its dataset inside a group."""
    texts: TextColumns = {}
    """For each text field, the names of its datasets inside a group."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.images and not self.texts:
            raise invalid("name the groups' datasets under `texts`, `images` or both.")
        return self

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return self.texts

    @property
    def media_fields(self) -> tuple[str, ...]:
        return tuple(self.images)

    def reader(self, locate: Locator) -> ImageReader:
        return _Hdf5Reader(self.root(locate))

    def parts(self, scan: ScanContext) -> list[Part]:
        is_one_file = scan.locate(self.path).is_file()

        def place(name: str, _: int, sample: Sample) -> Found:
            origin = f"{name} group {sample.key}"
            if not is_one_file:  # Every file numbers its groups from 0.
                sample.key = printable(f"{name}/{sample.key}")
            return Found(sample, origin, name)

        return self.containers(scan, self._read, place)

    def _read(self, path: Location, name: str, limits: Limits) -> Contents:
        samples = []
        datasets: dict[str, None] = {}
        groups = _Groups(self, name, limits)
        with open_source_file(path) as file:
            for key in sorted(file, key=listing.natural):
                if isinstance(group := file.get(key), h5py.Group):
                    datasets.update(dict.fromkeys(group))
                    samples.append(groups.sample(key, group))
        if not samples:
            raise PipelineError(f"{name} has no groups. An hdf5 source needs one group per sample.")
        texts = [text for text in groups.texts if not any(is_inside(text, d) for d in datasets)]
        for dataset in (*self.images.values(), *texts):
            if dataset not in datasets:
                raise PipelineError(
                    f"{name}: {unknown('dataset', dataset, datasets)} Correct the name under "
                    "`source:` in the pipeline file."
                )
        for message in groups.captions.unknown_names():
            raise PipelineError(f"{name}: {message}")
        return samples, [*groups.unreadable.values(), *groups.captions.warnings()]


class _Groups:
    """Turns one file's groups into samples."""

    def __init__(self, source: Hdf5Source, name: str, limits: Limits) -> None:
        self._source, self._name, self._limits = source, name, limits
        self._encoding = source.encoding or "utf-8"
        self.texts = [text for names in source.texts.values() for text in names]
        self.captions = Captions()
        self.unreadable: dict[str, str] = {}

    def sample(self, key: str, group: h5py.Group) -> Sample:
        source, origin = self._source, f"{self._name} group {key}"
        row = {n: self._other(n, partial(group.attrs.get, n), origin) for n in group.attrs}
        images: dict[str, ImageRef] = {}
        texts: dict[str, list[str]] = {}
        problem = ""
        try:
            for member, entry in group.items():
                fields = [field for field, wanted in source.images.items() if wanted == member]
                if fields and isinstance(entry, h5py.Dataset):
                    images |= dict.fromkeys(fields, _image_ref(entry, self._name, self._limits))
                elif any(text == member or is_inside(text, member) for text in self.texts):
                    row[member] = _plain(_text(entry), self._encoding)
                elif (
                    isinstance(entry, h5py.Dataset)
                    and entry.size is not None
                    and entry.size <= _ROW_VALUES
                ):
                    row[member] = self._other(member, partial(entry.__getitem__, ()), origin)
            for field, names in source.texts.items():
                texts[field] = [t for n in names for t in self.captions.candidates(row, n, origin)]
        except SampleError as error:
            problem = str(error)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise
            problem = f"bad_row: {origin} cannot be read ({error})"
        return source.sample(key, texts, images, row, self._limits, problem)

    def _other(self, name: str, read: Callable[[], Any], origin: str) -> Any:
        """Read a value that is neither a text nor an image. An unreadable value gives None and a
        warning, and does not fail its sample."""
        try:
            return _plain(read(), self._encoding, "strict")
        except (OSError, ValueError, TypeError) as error:
            if getattr(error, "errno", None):
                raise
            warning = f"{origin}: {name!r} cannot be read ({error}). Such values are null."
            self.unreadable.setdefault(name, warning)
            return None


def open_source_file(path: Location) -> h5py.File:
    try:
        return hdf5_reader(path)
    except OSError as error:
        if error.errno:
            raise
        with path.open() as file:
            refuse_archive(file, path.name)
        raise PipelineError(
            f"{path} is not a whole HDF5 file ({error}). Copy it again, or check `source.kind`."
        ) from None


def _plain(value: Any, encoding: str, errors: str = "surrogateescape") -> Any:
    if isinstance(value, np.longdouble | np.clongdouble):  # `tolist` leaves them as they are.
        return float(value) if isinstance(value, np.longdouble) else complex(value)
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), encoding, errors)
    if isinstance(value, list | tuple):
        return [_plain(element, encoding, errors) for element in value]
    if isinstance(value, dict):
        return {name: _plain(inner, encoding, errors) for name, inner in value.items()}
    if isinstance(value, str) and _UNDECODED.search(value):  # h5py decodes attributes itself.
        value = value.encode(errors="surrogateescape")
    return value.decode(encoding, errors) if isinstance(value, bytes) else value


def _text(entry: object) -> Any:
    """Read the strings of a dataset or group. A 1-D uint8 array is one string, and a group or a
    record becomes a dict."""
    if isinstance(entry, h5py.Group):
        return {name: _text(inner) for name, inner in entry.items()}
    if not isinstance(entry, h5py.Dataset) or entry.size is None:
        return None
    value = entry[()]
    if entry.dtype.names:
        return {name: value[name] for name in entry.dtype.names}
    return value.tobytes() if entry.dtype == np.uint8 and entry.ndim == 1 else value


def image_bytes(dataset: h5py.Dataset) -> bytes:
    """Return a dataset's image as file bytes: an encoded image as it is, or an array as .npy."""
    if not dataset.size:
        return b""
    value = dataset[...]  # As an array, a string of fixed length keeps its trailing NULs.
    if isinstance(value, np.ndarray) and value.dtype == object and value.size == 1:
        value = value.item()
    if isinstance(value, np.ndarray) and value.ndim > 1:
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return buffer.getvalue()
    return value if isinstance(value, bytes) else bytes(np.asarray(value).tobytes())


def _image_ref(dataset: h5py.Dataset, name: str, limits: Limits) -> ImageRef:
    problem = size_problem(dataset.nbytes, limits)
    data = b"" if problem else image_bytes(dataset)
    problem = problem or size_problem(len(data), limits)  # A ragged dataset's size shows only now.
    digest = "" if problem else digest_bytes(data)
    return ImageRef(name, len(data), member=dataset.name, digest=digest, problem=problem)


class _Hdf5Reader(ContainerReader):
    def _open(self, path: Location) -> h5py.File:
        return open_source_file(path)

    def _read(self, file: h5py.File, ref: ImageRef) -> bytes:
        dataset = file.get(ref.member)
        return b"" if dataset is None else image_bytes(dataset)
