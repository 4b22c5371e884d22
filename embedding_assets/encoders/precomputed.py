"""Encoders that import vectors computed elsewhere, from a source column or from .npy files."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import PathText, invalid
from embedding_assets.core.sample import Modality
from embedding_assets.encoders.base import Encoder, ImageEncoder
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.encoders.video import VideoTransformer
from embedding_assets.encoders.vision import VisionEncoder
from embedding_assets.encoders.whole_image import WholeImage
from embedding_assets.images.preparation import Preparation
from embedding_assets.store.store import Store

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model


class Precomputed(Encoder):
    """Takes in vectors that you already have, one for each sample.

    It runs no model on the samples.
    """

    slow_imports = ()

    model: str = ""
    """The model that made the vectors. It only encodes queries and filters' prompts."""
    query_prefix: str | None = None
    """Words to put before a search query."""
    column: str | None = None
    """The source column that holds the vectors, as lists of numbers or as printed lists."""
    files: PathText | None = None
    """Local .npy files with a vector in each row, in place of `column`. Give one file, a folder or
    a pattern."""
    keys: PathText | None = None
    """One file for each of `files`, with the key of each row: a .txt file with a key on each line,
    an .npy file, or a table. The two lists are paired in the order of their names."""
    key_column: str = "key"
    """The source column that holds the keys, in a table under `keys`."""
    only: Literal["all"] = "all"
    """It is always `all`, because taking in a vector costs no model time."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.column is None) == (self.files is None):
            raise invalid("set either `column` to a source column, or `files` to .npy files.")
        if (self.keys is None) != (self.files is None):
            raise invalid("`files` and `keys` go together: each row of an array needs its key.")
        if self.fields and len(self.fields) > 1:
            raise invalid("the vectors belong to one field. Name only that.", "fields")
        return self

    @property
    def array_names(self) -> tuple[str, ...]:
        return ("embedding",)

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        return 768  # Only reading them would tell.

    def for_queries(self, modality: str) -> Encoder:
        """Return the encoder that turns a text or an image into a vector like these."""
        if not self.model:
            raise PipelineError(
                "To compare a query with precomputed vectors, set `model` on their encoder to the "
                "model that made them."
            )
        names = {"model", "revision", "subfolder", "trust_remote_code", "precision"}
        shared = self.model_dump(include=names) | {"kind": "transformers"}
        if modality == "text":
            return TextEncoder(**shared, query_prefix=self.query_prefix)
        return (VideoTransformer if self.modality == "video" else VisionEncoder)(**shared)

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        if self.model:
            return super().resolve(base, store)
        return Checkpoint(self.kind, self.kind, (), base, store)

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        """Return a fingerprint that leaves out where the vectors come from, because they are
        compared by value."""
        return digest_of(self.kind, self.code_version, self.dtype)[:16]

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        raise AssertionError("Only the encoders of `for_queries` are loaded.")


class PrecomputedTexts(Precomputed):
    """Takes in vectors that you already have, one for each sample.

    It runs no model on the samples.
    """

    modality = "text"


class PrecomputedImages(Precomputed, ImageEncoder):
    """Takes in image vectors that were computed elsewhere."""

    modality: ClassVar[Modality] = "image"

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation:
        return WholeImage()


class PrecomputedVideos(PrecomputedImages):
    """Takes in video vectors that were computed elsewhere."""

    modality = "video"
