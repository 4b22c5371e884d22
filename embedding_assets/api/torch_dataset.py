"""The torch Dataset of the kept samples, and its collate function.

The dataset holds a few large arrays and no Python object for each sample, so a forked worker copies
nothing.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa
import torch

from embedding_assets.api.buckets import BucketSampler
from embedding_assets.api.samples import Part, Request
from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.sample import Array, ImageRef, Span
from embedding_assets.core.source_columns import ColumnType, as_type
from embedding_assets.images.decode import Picture
from embedding_assets.store.fields import Field, clip_captions
from embedding_assets.store.items import Items
from embedding_assets.store.reader import array_in
from embedding_assets.video import NO_LIMITS, open_video
from embedding_assets.video.frames import Frames

if TYPE_CHECKING:
    from PIL import Image

Element = dict[str, Any]


@dataclass(frozen=True)
class Pixels:
    """Reads and decodes the images and the videos of a dataset's elements."""

    read: Callable[[ImageRef], bytes]
    transform: "Callable[[Image.Image], Any] | None"
    frames: Frames

    def of_image(self, ref: ImageRef) -> Any:
        return self._value(Picture(self.read(ref), sys.maxsize))  # Its size has been admitted.

    def of_video(self, ref: ImageRef, span: Span | None) -> Any:
        video = open_video(self.read(ref), NO_LIMITS)
        numbers, places = np.unique(self.frames.choose(video.timeline, span), return_inverse=True)
        values = [self._value(self.frames.cropped(frame)) for frame in video.frames(numbers)]
        return _stacked([values[place] for place in places])

    def _value(self, picture: Picture) -> Any:
        if picture.tensor is not None:
            return torch.from_numpy(picture.tensor)
        pixels = picture.pixels("apply", "white")
        if self.transform is not None:
            return self.transform(pixels)
        return torch.from_numpy(np.array(pixels)).permute(2, 0, 1)


class TorchDataset(torch.utils.data.Dataset[Element]):
    """A map-style torch Dataset of the kept samples. Create one with `Dataset.torch`."""

    def __init__(
        self,
        arrays: Mapping[str, ArrayRef],
        request: Request,
        parts: Iterable[Part],
        ragged: Sequence[str],
        pixels: Pixels,
        fields: Sequence[Field],
    ) -> None:
        """`ragged` names the `arrays` whose length varies, with a row for each token of a text."""
        self._cells = {
            name: _Cells()
            for name in (*request.source_columns, *request.clusters, *["split"] * request.splits)
        }
        parts = list(map(self._without_cells, parts))
        self._arrays, self._request = dict(arrays), request
        self._pixels, self._clip_captions = pixels, clip_captions(fields)
        self._keys = _joined([part.keys for part in parts], pa.large_string())
        self._items = {c: Items.joined(part.items[c] for part in parts) for c in request.columns}
        self._values = {f.name: _joined([p.values[f.name] for p in parts]) for f in request.media}
        self._spans = {
            f: _joined([p.spans[f] for p in parts]) for f in (parts[0].spans if parts else ())
        }
        for field in request.texts:
            self._values[field] = _joined([p.values[field] for p in parts], pa.large_string())
        for cells in self._cells.values():
            cells.finish()
        self._starts: dict[str, Array] = {}
        """The offset of each sample's first entry, for fields where some samples have several."""
        for field in parts[0].counts if parts else ():
            if (counts := np.concatenate([[0], *(p.counts[field] for p in parts)])).max() > 1:
                self._starts[field] = counts.cumsum()
        self.collate = Collate({name: self._padding(arrays[name]) for name in ragged})
        """The function to pass to a DataLoader as `collate_fn`."""

    def _without_cells(self, part: Part) -> Part:
        """Take the Python objects out of a shard's part before the next is read."""
        for name, cells in self._cells.items():
            cells.extend(part.cells.get(name, part.splits))
        return replace(part, cells={}, splits=())

    def _padding(self, ref: ArrayRef) -> int:
        segments = self._items[ref.column].segments if ref.array == "input_ids" else ()
        return int(segments[0].facts.info["pad_token_id"]) if segments else 0

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Element:
        index = range(len(self._keys))[operator.index(index)]
        drawn = {
            field: starts.item(index) + int(torch.randint(count, ()))
            if (count := starts.item(index + 1) - starts.item(index)) > 1
            else starts.item(index)
            for field, starts in self._starts.items()
        }
        for clips, texts in self._clip_captions.items():  # A clip comes with its own texts.
            linked = [field for field in (clips, *texts) if field in drawn]
            drawn |= dict.fromkeys(linked, drawn[linked[0]])
        element = {"key": self._keys[index].as_py()}
        places = ((c, items, drawn.get(c.field, index)) for c, items in self._items.items())
        read = {c: items.read(at) for c, items, at in places if items.places.item(at)[0] >= 0}
        for name, ref in self._arrays.items():
            arrays = read.get(ref.column)  # An optional field may have none.
            element[name] = arrays and torch.from_numpy(array_in(arrays, ref))
        for field in self._request.texts:
            element[field] = self._values[field][drawn.get(field, index)].as_py()
        for media in self._request.media:
            name = media.name
            if not (file := ImageRef(**self._values[name][index].as_py())).digest:
                element[name] = None
            elif media.modality == "image":
                element[name] = self._pixels.of_image(file)
            else:
                span = (
                    self._spans[name][drawn.get(name, index)].as_py()
                    if name in self._spans
                    else None
                )
                element[name] = self._pixels.of_video(file, span)
        for name, cells in self._cells.items():
            element[name] = cells[index]
        return element

    def buckets(
        self,
        batch_size: int,
        *,
        column: str | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> BucketSampler:
        """Return a DataLoader `batch_sampler` that batches samples with arrays of equal shape.

        Shapes are compared in `column`, or by default in every stored column that `collate` does
        not pad. In distributed training, each `rank` gets different batches.
        """
        if column is not None and column not in self._arrays:
            raise PipelineError(f"To group by shape: {unknown('column', column, self._arrays)}")
        names = [column] if column else [n for n in self._arrays if n not in self.collate.padding]
        shapes = [np.zeros((len(self), 1), np.int32)]
        for ref in (self._arrays[name] for name in names if len(self)):
            items = self._items[ref.column]
            if not len(at := np.flatnonzero(items.are_stored)):
                continue
            stored = items.take(at).shapes(ref.array or next(iter(items.read(at[0]))))
            found = np.zeros((len(items.places), stored.shape[1]), np.int32)
            found[at] = stored
            shapes.append(
                found[self._starts[ref.field][:-1]] if ref.field in self._starts else found
            )
        options = batch_size, shuffle, drop_last, seed, rank, world_size
        return BucketSampler(np.hstack(shapes), *options)


class _Cells:
    """The values of one source column. Numbers share one type, and a list of them is a tensor."""

    def __init__(self) -> None:
        self._type, self._parts, self._is_nested = ColumnType(), list[pa.Array](), False

    def extend(self, values: Sequence[Any]) -> None:
        for value in values:
            self._type.add(value)
        self._is_nested |= any(isinstance(value, list | dict) for value in values)
        self._parts.append(pa.array(map(msgspec.json.encode, values), pa.large_binary()))

    def finish(self) -> None:
        self._values, self._parts = _joined(self._parts, pa.large_binary()), []
        kind = self._kind = self._type.arrow
        self._numbers = pa.types.is_list(kind) and pa.types.is_primitive(kind.value_type)

    def __getitem__(self, index: int) -> Any:
        value = msgspec.json.decode(self._values[index].as_py())
        if self._is_nested and not self._numbers:
            return value
        value = pa.scalar(as_type(value, self._kind), self._kind).as_py()
        is_whole = self._numbers and value is not None and None not in value
        return torch.tensor(value) if is_whole else value


@dataclass(frozen=True)
class Collate:
    """A DataLoader `collate_fn` that pads and stacks the elements of a batch.

    Token arrays are padded on the right, and `<column>:attention_mask` is added for them. Numbers
    and other tensors of equal shape are stacked. Everything else stays a list.
    """

    padding: Mapping[str, int]
    """The padding value for each name that is padded."""

    def __call__(self, elements: Sequence[Element]) -> Element:
        batch: Element = {}
        for name in elements[0]:
            values = [element[name] for element in elements]
            if name not in self.padding or any(value is None for value in values):
                batch[name] = _stacked(values)
                continue
            batch[name] = torch.nn.utils.rnn.pad_sequence(values, True, self.padding[name])
            lengths = torch.tensor([len(value) for value in values])
            mask = torch.arange(batch[name].shape[1]) < lengths[:, None]
            batch.setdefault(f"{ArrayRef.parse(name).column}:attention_mask", mask.long())
        return batch


def _stacked(values: list[Any]) -> Any:
    if all(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        stacks = len({value.shape for value in values}) == 1
    else:
        stacks = all(isinstance(value, int | float) for value in values)
    return torch.utils.data.default_collate(values) if stacks else values


def _joined(parts: list[pa.Array], kind: pa.DataType | None = None) -> pa.Array:
    return pa.concat_arrays([p.cast(kind or p.type) for p in parts] or [pa.array([], kind)])
