"""HDF5 files with a group per sample, holding texts and either ready tensors or encoded images."""

import io
import threading
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, Self

import h5py
import numpy as np
from pydantic import model_validator

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.options import Limits, Name, invalid
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.sources import listing
from embedding_assets.sources.base import (
    Found,
    ImageReader,
    Part,
    ScanContext,
    Source,
    TextColumns,
    as_texts,
    size_problem,
)
from embedding_assets.sources.decoding import Encoded
from embedding_assets.store.files import hdf5_reader
from embedding_assets.store.locations import Location, Locator

SUFFIXES = (".h5", ".hdf5", ".hdf", ".h5py")
_ROW_VALUES = 256
"""Datasets of up to this many elements, such as labels, go into the source row."""


class Hdf5Source(Source, Encoded):
    images_are_files = False

    images: dict[Name, str] = {}
    """Per field, the dataset's name inside each group."""
    texts: TextColumns = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.images and not self.texts:
            raise invalid("name the groups' datasets under `texts`, `images` or both.")
        return self

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return self.texts

    @property
    def image_fields(self) -> tuple[str, ...]:
        return tuple(self.images)

    def reader(self, locate: Locator) -> ImageReader:
        return _Hdf5Reader(self.root(locate))

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        return self._stamps(locate, SUFFIXES, ignored)

    def samples(self, scan: ScanContext) -> Iterator[Found]:
        root, location = self.root(scan.locate), scan.locate(self.path)
        for path in listing.find_files(location, SUFFIXES, scan.ignored, scan.warn):
            name = path.relative_to(root)
            part = scan.part(self, path, name, partial(self._read, path, name, scan.limits))
            for sample in part.samples:
                origin = f"{name} group {sample.key}"
                if path != location:  # Every file numbers its groups from 0.
                    sample.key = f"{name}/{sample.key}"
                yield Found(sample, origin)

    def _read(self, path: Location, name: str, limits: Limits) -> Part:
        samples = []
        datasets: dict[str, None] = {}
        with open_source_file(path) as file:
            for key in sorted(file, key=listing.natural):
                if isinstance(group := file.get(key), h5py.Group):
                    datasets.update(dict.fromkeys(group))
                    samples.append(self._sample(key, group, name, limits))
        if not samples:
            raise PipelineError(f"{name} has no groups. An hdf5 source needs one group per sample.")
        for dataset in (*self.images.values(), *(n for ns in self.texts.values() for n in ns)):
            if dataset not in datasets:
                raise PipelineError(
                    f"{name}: {unknown('dataset', dataset, datasets)} Correct the name under "
                    "`source:` in the pipeline file."
                )
        return Part(samples, [])

    def _sample(self, key: str, group: h5py.Group, name: str, limits: Limits) -> Sample:
        plain = partial(_plain, encoding=self.encoding or "utf-8")
        row = {name: plain(value) for name, value in group.attrs.items()}
        images: dict[str, ImageRef] = {}
        problem = ""
        try:
            for member, dataset in group.items():
                if not isinstance(dataset, h5py.Dataset):
                    continue
                fields = [field for field, wanted in self.images.items() if wanted == member]
                if fields:
                    images |= dict.fromkeys(fields, _image_ref(dataset, name, limits))
                elif any(member in names for names in self.texts.values()):
                    row[member] = plain(_text(dataset))
                elif dataset.size is not None and dataset.size <= _ROW_VALUES:
                    row[member] = plain(dataset[()])
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise
            problem = f"bad_row: {name} group {key} cannot be read ({error})"
        texts = {
            field: [text for dataset in names for text in as_texts(row.get(dataset))]
            for field, names in self.texts.items()
        }
        return self.sample(key, texts, images, row, limits, problem)


def open_source_file(path: Location) -> h5py.File:
    try:
        return hdf5_reader(path)
    except OSError as error:
        if error.errno:
            raise
        raise PipelineError(
            f"{path} is not a whole HDF5 file ({error}). Copy it again, or check `source.kind`."
        ) from None


def _plain(value: Any, encoding: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), encoding)
    if isinstance(value, list | tuple):
        return [_plain(element, encoding) for element in value]
    return value.decode(encoding, "surrogateescape") if isinstance(value, bytes) else value


def _text(dataset: h5py.Dataset) -> Any:
    """A string or a list of them, however long. A row of bytes is one string."""
    if dataset.size is None:
        return None
    value = dataset[()]
    return value.tobytes() if dataset.dtype == np.uint8 and dataset.ndim == 1 else value


def image_bytes(dataset: h5py.Dataset) -> bytes:
    """An encoded image as it is; pixels or a tensor in NumPy's file format."""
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


class _Hdf5Reader(ImageReader):
    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._name = ""
        self._file: h5py.File | None = None
        self._lock = threading.RLock()

    def read(self, ref: ImageRef) -> bytes:
        with self._lock:
            if self._file is None or self._name != ref.path:
                self.close()
                self._name, self._file = ref.path, open_source_file(self.root / ref.path)
            dataset = self._file.get(ref.member)
            return b"" if dataset is None else image_bytes(dataset)

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.close()
                self._file = None
