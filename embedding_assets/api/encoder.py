"""`load_encoder` and `Encoder`, which run a pipeline's encoder on inputs outside its dataset."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.encoders.base import ImageEncoder
from embedding_assets.encoders.precomputed import Precomputed
from embedding_assets.images.decode import Picture
from embedding_assets.pipeline import recipes
from embedding_assets.pipeline.loading import load_pipeline, parse_spec
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.video import open_video

Input = str | bytes | os.PathLike[str] | Image.Image


class Encoder:
    """Encodes new texts, images or videos as a pipeline does. Create one with `load_encoder`."""

    def __init__(
        self,
        pipeline: str | os.PathLike[str] | Pipeline,
        name: str,
        model: str | None,
        device: str | None,
        modality: str | None = None,
    ) -> None:
        """Load the model. For a `precomputed` encoder, `modality` chooses the model's tower."""
        if isinstance(pipeline, Pipeline):
            spec, base, store = pipeline.spec, pipeline.base, pipeline.store()
        elif os.fspath(pipeline) in recipes.names() and not os.path.isfile(pipeline):
            spec = parse_spec(recipes.text(os.fspath(pipeline)), os.fspath(pipeline))
            base, store = Path.cwd(), None
        else:
            loaded = load_pipeline(pipeline)
            spec, base, store = loaded.spec, loaded.base, loaded.store()
            store.check()
        if name not in spec.encoders:
            raise PipelineError(f"{pipeline}: {unknown('encoder', name, spec.encoders)}")
        options = spec.encoders[name]
        if model is not None:
            options = options.model_copy(update={"model": model, "revision": None})
            base = Path.cwd()
        if isinstance(options, Precomputed):
            options = options.for_queries(modality or options.modality)
        checkpoint = options.resolve(base, store)
        self._inference = options.load(checkpoint, spec.compute.overridden(device=device))
        self._limits, self._sampling = spec.limits, None
        self._preparation = None
        if isinstance(options, ImageEncoder) and (prepare := options.preparation(checkpoint)):
            self._preparation, self._sampling = prepare, options.sampling(checkpoint, prepare)

    def encode(
        self,
        inputs: Input | Sequence[Input],
        *,
        prefix: str | None = None,
        tensors: Literal["numpy", "torch"] = "numpy",
    ) -> dict[str, Any]:
        """Encode one input or a list of inputs, and return the arrays that a run would store.

        The result maps each array's name, such as `embedding`, to an array with a leading batch
        axis. `tensors="torch"` gives torch tensors in place of NumPy arrays. Nothing is written to
        the store.

        A text encoder takes strings. An image or video encoder takes paths, encoded bytes or Pillow
        images. `prefix` replaces a text encoder's own prefix. Token arrays of unequal length are
        padded on the right, and `attention_mask` marks the padding.
        """
        if tensors not in ("numpy", "torch"):
            raise ValueError(unknown("`tensors`", tensors, ("numpy", "torch")))
        batch = (
            [inputs]
            if isinstance(inputs, str | bytes | os.PathLike | Image.Image)
            else list(inputs)
        )
        model: Any = self._inference.model
        if not batch:
            raise ValueError("There is nothing to encode: `inputs` is empty.")
        if self._preparation is not None:
            if prefix:
                raise ValueError("An image encoder takes no prefix.")
            items = self._of_files(list(map(_content, batch)))
        elif all(isinstance(text, str) for text in batch):
            texts = [text if str(text).strip() else "" for text in batch]
            items = self._inference.encode(model.prepare(texts, prefix))
        else:
            raise TypeError("A text encoder takes strings.")
        pads = {"input_ids": model.info.get("pad_token_id")} if "input_ids" in items[0] else None
        arrays = {name: _stack(name, [item[name] for item in items], pads) for name in items[0]}
        if tensors == "numpy":
            return arrays
        import torch

        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _of_files(self, files: list[bytes]) -> list[Arrays]:
        def encode(inputs: list[Arrays]) -> list[Arrays]:
            return self._inference.encode(self._inference.model.prepare(inputs))

        limits, prepare = self._limits, self._preparation
        if sampling := self._sampling:
            return [
                sampling.encode(open_video(f, limits), None, encode, digest_bytes(f)) for f in files
            ]
        assert prepare is not None
        return encode(
            [prepare(Picture(f, limits.max_image_pixels), digest_bytes(f)) for f in files]
        )


def _content(image: Input) -> bytes:
    if isinstance(image, Image.Image):
        file = io.BytesIO()
        lossless = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else image
        lossless.save(file, "PNG", compress_level=0, exif=image.getexif())
        return file.getvalue()
    if not isinstance(image, bytes | str | os.PathLike):
        raise TypeError(
            f"An image is a path, encoded bytes or a Pillow image, not {type(image).__name__}. "
            "For an array of pixels, use `PIL.Image.fromarray`."
        )
    return image if isinstance(image, bytes) else Path(image).read_bytes()


def _stack(name: str, arrays: list[Array], pads: dict[str, Any] | None) -> Array:
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    if pads is None:
        raise ValueError("These images come out at different sizes. Encode them one at a time.")
    longest = max(arrays, key=len)
    batch = np.full((len(arrays), *longest.shape), pads.get(name, 0), longest.dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch


def load_encoder(
    pipeline: str | os.PathLike[str],
    name: str,
    *,
    model: str | None = None,
    device: str | None = None,
) -> Encoder:
    """Load the encoder called `name`, to encode inputs that are not in the dataset.

    `pipeline` is the path of a pipeline file or the name of a recipe. With a pipeline file, the
    model is loaded at the commit that its store pins. `model` replaces the encoder's model with
    another hub name or a local folder. `device` overrides the pipeline's `compute.device`.
    """
    return Encoder(pipeline, name, model, device)
