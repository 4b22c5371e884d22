"""The export `musubi_cache`: the latent and text caches that kohya-ss/musubi-tuner trains on."""

import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Annotated, BinaryIO

from pydantic import Field, field_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import LocationText, Name, invalid
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import MICROSECONDS, Array, Sample
from embedding_assets.core.templates import template
from embedding_assets.exports.base import Existing, Export, Output, Scope, checked_path_length
from embedding_assets.exports.safetensors_file import write_safetensors
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.store.fields import clip_captions
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import KeptSample
from embedding_assets.video.formats import VIDEO_EXTENSIONS

_FORMAT_VERSION = "1.0.1"
_SIZES = {"frames", "height", "width"}


class MusubiCache(Export):
    """Writes the cache folder of musubi-tuner: a file of latents for each image or clip, and a
    file of text states for each sample. A recipe sets all of these options."""

    summary = "Latent and text caches for kohya-ss/musubi-tuner, in one folder."
    file_format = "numpy"

    path: LocationText
    """The folder, which is the trainer's `cache_directory`."""
    text: ArrayRef
    """The output of a text encoder that has `output: tokens`."""
    latents: ArrayRef
    """The output of a `vae` encoder. Its buckets then follow the trainer's rule."""
    suffix: Annotated[str, Field(pattern=r"^[a-z0-9]+$")]
    """The trainer's short name for the architecture, such as `zi`. It ends the files' names."""
    architecture: Name
    """The trainer's full name for the architecture, such as `z_image`, for the files' metadata."""
    text_tensor: Name
    """The name of the text tensor without its dtype, such as `varlen_t5`."""
    latents_tensor: str = "latents_{frames}x{height}x{width}"
    """The name of the latent tensor without its dtype. The sizes are those of the tensor."""

    @field_validator("latents_tensor")
    @classmethod
    def _check_template(cls, text: str) -> str:
        if not set(template(text).columns) <= _SIZES:
            raise invalid("it may hold only {frames}, {height} and {width}.")
        return text

    @property
    def identity(self) -> tuple[object, ...]:
        """Includes the suffix, so that caches for several architectures can share a folder."""
        return self.kind, self.path, self.suffix

    @property
    def spans_shards(self) -> bool:
        """Always true, because only the whole dataset shows which files do not belong there."""
        return True

    def references(self) -> list[Reference]:
        return [
            Reference(("text",), self.text, "text", ("hidden_state",)),
            Reference(("latents",), self.latents, "image or video", ("mean", "bucket")),
        ]

    def claim(self, sample: Sample) -> str:
        """Return the start of the sample's file names. The trainer's folder has no subfolders."""
        stem, extension = posixpath.splitext(sample.key)
        is_a_path = extension[1:].lower() in EXTENSIONS | VIDEO_EXTENSIONS
        name = (stem if is_a_path else sample.key).replace("\\", "/").replace("/", "__")
        name = f"_{name}" if name.startswith(".") else name  # The trainer passes over hidden files.
        return checked_path_length(name, len(f"_00000-000_0000x0000_{self.suffix}.safetensors"))

    def trainer_reads(self, folder: Location) -> list[str]:
        endings = f"_{self.suffix}.safetensors", f"_{self.suffix}_te.safetensors"
        return [n for n in folder.names() if n.endswith(endings) and not n.startswith(".")]

    def outputs(self, scope: Scope) -> Iterator[Output]:
        for kept in scope.all_kept():
            stem, clips = self.claim(kept.sample), kept.numbers(self.latents)
            texts = kept.numbers(self.text)
            # A text that was written for one clip needs a file, and so a stem, of its own.
            described = clip_captions(kept.shard.fields.values()).get(self.latents.field, ())
            if self.text.field in described:
                groups = [(f"{stem}-{number}", number, [number]) for number in clips]
            else:
                groups = [
                    (
                        stem,
                        texts[0],
                        list(clips if self.latents.field in kept.sample.clips else clips[:1]),
                    )
                ]
            for own_stem, text, numbers in groups:
                yield self._text_file(scope, kept, own_stem, text)
                yield from (self._latent_file(scope, kept, own_stem, n) for n in numbers)

    def _text_file(self, scope: Scope, kept: KeptSample, stem: str, number: int) -> Output:
        caption = "".join(kept.sample.texts[self.text.field][number : number + 1])
        path = f"{stem}_{self.suffix}_te.safetensors"
        return self._file(scope, kept, self.text, number, path, {"caption1": caption})

    def _latent_file(self, scope: Scope, kept: KeptSample, stem: str, number: int) -> Output:
        reader = kept.shard.column(self.latents.column)
        arrays = reader.read(item := kept.shard.item(kept.key, self.latents.column, number))
        is_video, metadata = "times" in arrays, {}
        width, height = arrays["bucket" if is_video else "original_size"].tolist()
        if is_video:
            if reader.info(item).get("autoencoder") != "3d":
                raise PipelineError(
                    f"{self.latents} was encoded frame by frame, and the trainer needs the latents "
                    "of a 3D autoencoder, such as Wan's. Check that encoder's `model`."
                )
            spans = kept.sample.clips.get(self.latents.field)
            rate = reader.info(item)["fps"] or 1000
            start = round(spans[number][0] * rate / MICROSECONDS) if spans else 0
            stem += f"_{start:05d}-{len(arrays['times']):03d}"
            metadata["frame_count"] = str(len(arrays["times"]))
        path = f"{stem}_{width:04d}x{height:04d}_{self.suffix}.safetensors"
        metadata |= {"width": str(width), "height": str(height)}
        return self._file(scope, kept, self.latents, number, path, metadata)

    def _file(
        self,
        scope: Scope,
        kept: KeptSample,
        ref: ArrayRef,
        number: int,
        path: str,
        metadata: dict[str, str],
    ) -> Output:
        metadata = {"architecture": self.architecture, "format_version": _FORMAT_VERSION} | metadata
        checksum = kept.shard.item(kept.key, ref.column, number).checksum
        write = partial(self._write, scope, kept.shard.name, kept.key, ref, number, metadata)
        tensor = self.text_tensor if ref == self.text else self.latents_tensor
        is_bfloat16 = kept.info(ref).get("bfloat16", False)
        return Output(
            path, digest_of(self.code_version, tensor, is_bfloat16, checksum, metadata), write
        )

    def _write(
        self,
        scope: Scope,
        shard: str,
        key: str,
        ref: ArrayRef,
        number: int,
        metadata: dict[str, str],
        file: BinaryIO,
        _: Existing | None,
    ) -> None:
        reader = scope.dataset.shard(shard)
        array = reader.array(key, ref, number)
        is_bfloat16 = (
            reader.column(ref.column).info(reader.item(key, ref.column, number)).get("bfloat16")
        )
        name = self.text_tensor if ref == self.text else self._latents_name(array)
        name += "_bfloat16" if is_bfloat16 else f"_{array.dtype.name}"
        write_safetensors(file, {name: array}, [name] if is_bfloat16 else (), metadata)

    def _latents_name(self, array: Array) -> str:
        frames = array.shape[1] if array.ndim == 4 else 1
        sizes = {"frames": frames, "height": array.shape[-2], "width": array.shape[-1]}
        return template(self.latents_tensor).fill(sizes)
