"""Captioners, which generate a text from an image or a video and a prompt."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from pydantic import JsonValue, PositiveInt, field_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import invalid
from embedding_assets.core.sample import Arrays
from embedding_assets.core.templates import template
from embedding_assets.encoders.base import ImageEncoder
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.whole_image import WholeImage
from embedding_assets.images.decode import Picture
from embedding_assets.images.preparation import Preparation
from embedding_assets.store.store import Store
from embedding_assets.video.frames import Frames
from embedding_assets.video.sampling import Sampling

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model

_USUAL_CHARACTERS = 240
_FRAME_SIDE = 512


class _ByShape(WholeImage):
    """Passes whole images, sorted by shape. A processor cuts images of one shape into the same
    tiles, so such images can share a batch."""

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        is_turned = orientation > 4
        return height / width if is_turned else width / height, width * height


class _SmallFrame(_ByShape):
    """Shrinks a video's frames, because the model is shown several at once."""

    def __call__(self, picture: Picture, digest: str) -> Arrays:
        image = picture.pixels("apply", "white").copy()
        image.thumbnail((_FRAME_SIDE, _FRAME_SIDE))
        return {"pixels": np.asarray(image)}


class Captioner(ImageEncoder):
    """The base of every captioner. Its one array, `text`, holds the generated text as UTF-8."""

    # Options of encoders that a captioner does not have.
    fields: ClassVar[None] = None  # type: ignore[misc]
    dtype: ClassVar[str] = "uint8"  # type: ignore[misc]
    only: ClassVar[str] = "all"  # type: ignore[misc]

    prompt: str = "Describe this image in one sentence."
    """What the model is asked. `{name}` stands for the sample's value in that source column or text
    field."""
    fallback_for: str | None = None
    """A text field of the source. A sample that has such a text keeps it, and none is generated."""
    image: str | None = None
    """The field of images, videos or clips to describe. By default it is the source's first."""
    frames: Frames | None = None
    """The frames of a video or a clip that the model is shown. The default is `{count: 4}`."""

    @field_validator("prompt")
    @classmethod
    def _check_prompt(cls, prompt: str) -> str:
        try:
            template(prompt)
        except ValueError:
            raise invalid(
                "it has a stray brace. Write {column} for a value, and {{ or }} for a brace."
            ) from None
        return prompt

    @field_validator("frames")
    @classmethod
    def _check_frames(cls, frames: Frames | None) -> Frames | None:
        if frames and not (frames.count or frames.max):
            raise invalid("the model is shown all of them at once. Set `count`, or `max`.")
        return frames

    @property
    def array_names(self) -> tuple[str, ...]:
        return ("text",)

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        return _USUAL_CHARACTERS

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        settings = self.settings("model", "revision", "trust_remote_code", "fallback_for", "image")
        return digest_of("generated", self.code_version, checkpoint.identity, settings)[:16]

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation:
        return _SmallFrame() if self.frames else _ByShape()

    def sampling(self, checkpoint: Checkpoint, prepare: Preparation) -> Sampling | None:
        def text(arrays: Arrays) -> Arrays:
            return {"text": arrays["text"]}

        return Sampling(self.frames, prepare, text, is_stacked=True) if self.frames else None

    def for_videos(self) -> Self:
        """Return a copy of this captioner with the default frames and prompt for videos."""
        prompt = self.prompt
        if "prompt" not in self.model_fields_set:
            prompt = "Describe this video in one sentence."
        return self.model_copy(update={"frames": self.frames or Frames(count=4), "prompt": prompt})


class TransformersCaptioner(Captioner):
    """Writes a text for each image, video or clip, with a model that `AutoModelForImageTextToText`
    loads."""

    max_new_tokens: PositiveInt = 128
    """The most tokens to generate. A longer text is cut there, and the run counts such texts."""
    processor: dict[str, JsonValue] = {}
    """Settings that replace those of the model's image processor, such as `{do_image_splitting:
    false}`."""
    chat_template: dict[str, JsonValue] = {}
    """Variables of the model's chat template. `enable_thinking` is false unless it is set here."""

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        return min(4 * self.max_new_tokens, _USUAL_CHARACTERS)

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        checkpoint = super().resolve(base, store)
        names = "preprocessor_config.json", "processor_config.json"
        if not any(checkpoint.has(self.subfolder or "", name) for name in names):
            raise PipelineError(
                f"The model {self.model!r} has no image processor. `generated_texts` needs an "
                "image-text-to-text model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        return checkpoint

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        from embedding_assets.encoders.models.generating import ImageTextToText

        settings = self.prompt, self.max_new_tokens, self.processor, self.chat_template
        return ImageTextToText(self, checkpoint, device, *settings)


CAPTIONER_KINDS: dict[str, type[Captioner]] = {"transformers": TransformersCaptioner}
